"""Reproduces Fig. 2 of Sanchez Giraldo: denoising samples of a two-dimensional Gaussian mixture.

    python -m experiments.fig2_mixture

The outputs of nonlinear units follow the principal curves of the data, and the outputs of linear
units collapse to a line as the noise grows. The script takes under a minute on two cores.
"""

from dae_jax import plots
from dae_jax.cli.console import run_binary
from dae_jax.data.toys import MIXTURE
from experiments import toy

AXIS_LIMITS = (-6.0, 10.0, -6.5, 2.5)
NOISE_LEVELS = (0.5, 1.0, 2.0, 4.0)


def main() -> None:
    figure, axes = plots.panels(3, 4, (3.7, 2.8), sharex=True, sharey=True)
    grid = plots.plane(AXIS_LIMITS, 17).reshape(-1, 2)
    clean_points, noisy_points = toy.sample_test_points(MIXTURE, toy.NOISE_STD)
    for column_index, (activation, title) in enumerate(toy.ACTIVATION_TITLES.items()):
        distance = "cross_entropy" if activation == "sigmoid" else "squared"
        noise = NOISE_LEVELS if activation == "linear" else toy.NOISE_STD
        result = toy.train_models(
            MIXTURE, hidden=20, activation=activation, tied=False, distance=distance, noise=noise
        )
        model = toy.list_successful_runs(result)[0][1]
        plots.plot_projection(
            axes[0, column_index], clean_points, noisy_points, model.denoise(noisy_points)
        )
        axes[0, column_index].set_title(f"{title} units, σ = {toy.NOISE_STD}")
        plots.vector_field(axes[1, column_index], clean_points, grid, model.denoise(grid))
        axes[1, column_index].set_title(f"{title} units: f(x) − x")
        if activation == "linear":
            linear_runs = toy.list_successful_runs(result)
    for ax, (row, model) in zip(axes[2], linear_runs, strict=True):
        clean_points, noisy_points = toy.sample_test_points(MIXTURE, row["noise"])
        outputs = model.denoise(noisy_points)
        plots.plot_projection(ax, clean_points, noisy_points, outputs)
        off_axis_percent = toy.compute_off_axis_variance(outputs)
        ax.set_title(f"Linear, σ = {row['noise']:g}: {off_axis_percent:.1f}% off a line")
    axes[0, 0].set(xlim=AXIS_LIMITS[:2], ylim=AXIS_LIMITS[2:])
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, markerscale=4
    )
    figure.suptitle(
        "Twenty untied units, λ = 1. Top: where noisy points land. Middle: the direction in which "
        "any point is moved.\nBottom: linear units can only keep principal components, and their "
        "outputs collapse to a line as the noise grows."
    )
    plots.save_figure(figure, toy.get_output_path("fig2_mixture.png"))
    print(f"Wrote {toy.get_output_path('fig2_mixture.png')}")


if __name__ == "__main__":
    run_binary(main)
