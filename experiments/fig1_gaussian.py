"""Reproduces Fig. 1 of Sanchez Giraldo: denoising samples of a two-dimensional Gaussian.

    python -m experiments.fig1_gaussian

The outputs align with the first principal component of the data: under 0.5% of their variance
should be orthogonal to that component. The script takes about 15 seconds.
"""

from dae_jax import plots
from dae_jax.cli.console import run_binary
from dae_jax.data.toys import GAUSSIAN
from experiments import toy


def main() -> None:
    clean_points, noisy_points = toy.sample_test_points(GAUSSIAN, toy.NOISE_STD)
    figure, axes = plots.panels(1, 3, (3.7, 5.2), sharex=True, sharey=True)
    for ax, activation in zip(axes[0], ("linear", "sigmoid", "relu"), strict=True):
        distance = "cross_entropy" if activation == "sigmoid" else "squared"
        result = toy.train_models(
            GAUSSIAN, hidden=10, activation=activation, tied=True, distance=distance
        )
        outputs = result.model.denoise(noisy_points)
        plots.plot_projection(ax, clean_points, noisy_points, outputs)
        ax.axline((0, 0), slope=1, color="k", linewidth=0.6, label="first principal component")
        name, off_axis_percent = (
            toy.ACTIVATION_TITLES[activation],
            toy.compute_off_axis_variance(outputs),
        )
        title = f"{name} units\n{off_axis_percent:.2f}% of variance off the line"
        ax.set(title=title, xlim=(-4, 4), ylim=(-4, 4), xlabel="x₁")
        print(title.replace("\n", ": "))
    axes[0, 0].set_ylabel("x₂")
    axes[0, 0].legend(markerscale=3, fontsize="small", loc="upper left")
    figure.suptitle(
        "Ten units and no bottleneck, yet noisy points land on the first principal component\n"
        f"(λ = 1, σ = {toy.NOISE_STD}; "
        f"{toy.compute_off_axis_variance(noisy_points):.0f}% of the inputs' variance "
        "is off the line)"
    )
    plots.save_figure(figure, toy.get_output_path("fig1_gaussian.png"))
    print(f"Wrote {toy.get_output_path('fig1_gaussian.png')}")


if __name__ == "__main__":
    run_binary(main)
