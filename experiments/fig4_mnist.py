"""Reproduces Fig. 4 of Sanchez Giraldo: the MNIST test error of a linear probe against λ.

    python -m experiments.fig4_mnist

λ (--lam) is the inverse weight of the consistency term, and λ = ∞ is the plain autoencoder. The
defaults are the paper's protocol: 2048 sigmoid units, cross-entropy for both loss terms, 30%
masking, 100 epochs, and 30 runs for each λ at one learning rate. The plain autoencoder also runs at
a second learning rate. The expected test error is 2.0% for the plain autoencoder, and 3.2% at λ =
10. All the runs take three and a half minutes on an H200; on two cores, each run takes five minutes
or more. Rerunning the command resumes the experiment, and rerunning it with more --seeds or values
of --lam trains only the new runs.
"""

import math

from absl import flags

import dae_jax
from dae_jax import plots
from dae_jax.backend.hardware import is_cpu_backend
from dae_jax.cli.console import open_progress_bar, run_binary
from dae_jax.cli.options import DATA_DIR_HELP
from dae_jax.io.files import parse_local_path, write_text
from dae_jax.reporting import tables as reports
from dae_jax.training.specs import Member

DATA = flags.DEFINE_string("data", "mnist", "A dataset name or a file.")
DATA_DIR = flags.DEFINE_string("data_dir", None, DATA_DIR_HELP)
WORKDIR = flags.DEFINE_string("workdir", "runs/fig4", "Directory for checkpoints.")
OUTPUT = flags.DEFINE_string("output", None, "Output directory (default: workdir).")
LAM = flags.DEFINE_list(
    "lam", None, "Values of λ, including inf. Default: inf,300,100,10; a GPU adds 1000 and 30."
)
LEARNING_RATE = flags.DEFINE_float("learning_rate", 0.01, "Learning rate for every λ.")
BASELINE_RATE = flags.DEFINE_float("baseline_rate", 0.03, "A second learning rate for λ = ∞.")
DISTANCE = flags.DEFINE_string("distance", "cross_entropy", "The encoding distance.")
SEEDS = flags.DEFINE_integer("seeds", 30, "Seeds per λ.", lower_bound=1)
HIDDEN = flags.DEFINE_integer("hidden", 2048, "Hidden units.")
EPOCHS = flags.DEFINE_integer("epochs", 100, "Epochs per run.")

NOISE_LEVEL = 0.3
METRICS = ["test_error", "corrupted_test_error", "tuned_corrupted_test_error"]


def list_settings() -> list[tuple[float, float]]:
    """Returns the requested pairs of `lam` and learning rate."""
    lams = [math.inf, 300, 100, 10] if is_cpu_backend() else [math.inf, 1000, 300, 100, 30, 10]
    settings = [(float(lam), LEARNING_RATE.value) for lam in LAM.value or lams]
    if (math.inf, LEARNING_RATE.value) not in settings:
        raise dae_jax.DaeError("--lam must include inf, the baseline of the comparison.")
    return list(dict.fromkeys([*settings, (math.inf, BASELINE_RATE.value)]))


def format_summary(result: dae_jax.Result) -> str:
    """Returns Markdown tables of the differences from each baseline, and of diagnostics."""
    tables = [
        result.compare(metrics=METRICS, baseline={"lam": math.inf, "learning_rate": rate})
        for rate in dict.fromkeys([LEARNING_RATE.value, BASELINE_RATE.value])
    ]
    tables.append(result.compare(metrics=["valid_error", "code_shift", "live_units"]))
    return "\n".join(table.to_markdown() for table in tables)


def main() -> None:
    output_directory, settings = parse_local_path(OUTPUT.value or WORKDIR.value), list_settings()
    members = [
        Member(seed, lam, NOISE_LEVEL, learning_rate)
        for seed in range(SEEDS.value)
        for lam, learning_rate in settings
    ]
    config = dae_jax.Config(
        hidden=HIDDEN.value, corruption="mask", epochs=EPOCHS.value, seeds=SEEDS.value,
        distance=DISTANCE.value if math.isfinite(min(settings)[0]) else None,
        eval_noise=NOISE_LEVEL,
    )  # fmt: skip
    data = dae_jax.load_dataset(DATA.value, data_dir=DATA_DIR.value)
    with open_progress_bar() as progress:
        result = dae_jax.train(
            data, config, workdir=WORKDIR.value, progress=progress, members=members
        )
    reports.write_csv(output_directory / "mnist_lambda.csv", result.rows)
    write_text(output_directory / "mnist_lambda.md", summary := format_summary(result))
    figure = plots.plot_error_by_lambda(result.to_frame())
    plots.save_figure(figure, output_directory / "fig4_mnist.png")
    print(f"{summary}\nWrote mnist_lambda.csv and fig4_mnist.png in {output_directory}")


if __name__ == "__main__":
    run_binary(main)
