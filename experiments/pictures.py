"""Plots samples of each benchmark dataset, and first-layer filters at four masking noise levels.

    python -m experiments.pictures

The noise levels mask 0, 10, 25 and 50% of the pixels. The script takes about a minute on two cores.
"""

from absl import flags

import dae_jax
from dae_jax import plots
from dae_jax.cli.console import open_progress_bar, run_binary
from dae_jax.cli.options import DATA_DIR_HELP
from dae_jax.io.files import parse_local_path
from experiments.published import PUBLISHED_ERRORS

DATASETS = flags.DEFINE_list(
    "datasets",
    [f"{name}-generated" for name in PUBLISHED_ERRORS],
    "Datasets to plot; the filters are trained on the first.",
)
DATA_DIR = flags.DEFINE_string("data_dir", None, DATA_DIR_HELP)
WORKDIR = flags.DEFINE_string("workdir", "runs/figures", "Directory for the two images.")
EPOCHS = flags.DEFINE_integer("epochs", 20, "Epochs per layer.")


def main() -> None:
    workdir, samples, first_split = parse_local_path(WORKDIR.value), {}, None
    for name in DATASETS.value:
        data = dae_jax.load_dataset(name, data_dir=DATA_DIR.value)
        samples[data.name], first_split = data.train.x[:14].copy(), first_split or data.train
    assert first_split is not None
    image_shape = first_split.x.shape[1:]
    plots.save_figure(plots.plot_batches(samples, image_shape), workdir / "samples.png")

    config = dae_jax.Config(
        hidden=256, corruption="mask_exact", noise=(0, 0.1, 0.25, 0.5), lam=float("inf"),
        learning_rate=0.01, epochs=EPOCHS.value,
    )  # fmt: skip
    with open_progress_bar() as progress:
        result = dae_jax.train(first_split.x, config, progress=progress, keep_models=True)
    kernels = {
        f"ν = {row['noise']:.0%}": model.params["layers"][0]["encoder"]["kernel"]
        for row, model in zip(result.rows, result.models, strict=True)
        if model
    }
    plots.save_figure(plots.filters(kernels, image_shape), workdir / "filters.png")
    print(f"Wrote samples.png and filters.png in {workdir}")


if __name__ == "__main__":
    run_binary(main)
