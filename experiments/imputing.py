"""Measures the consistency term's effect on imputing and denoising images with a dense layer.

    python -m experiments.imputing

It uses up to 4,500 training rows per dataset, and evaluates on the last 400, with one seed.
It takes about two minutes per dataset on one core. On MNIST with missing values, the consistency
term lowers the error by about 20%.
"""

import math
from typing import Any

import numpy as np
from absl import flags

import dae_jax
from dae_jax.cli.console import run_binary
from dae_jax.cli.options import DATA_DIR_HELP
from dae_jax.reporting import tables

DATA = flags.DEFINE_list("data", "mnist,bg-img-generated,digits", "Dataset names or files.")
DATA_DIR = flags.DEFINE_string("data_dir", None, DATA_DIR_HELP)


def compare_objectives(x: np.ndarray, scenario: str) -> dict[str, Any]:
    """Returns a table row of the RMSE on the images `x`, without and with the consistency term.

    The RMSE is measured on the last 400 images, in percent of the data range. `scenario` is "own
    gaps" to impute the incomplete training images, "new gaps" to impute held-out images after
    training on complete images, or "denoise" to remove Gaussian noise from held-out images.
    """
    rng, clean_images = np.random.default_rng(0), x[-400:]
    incomplete_images = np.where(rng.random(x.shape) < 0.3, np.nan, x)
    noisy_images, missing_mask = (
        clean_images + rng.normal(0, 0.3, clean_images.shape),
        np.isnan(incomplete_images[-400:]),
    )
    settings: Any = {"corruption": "gaussian"} if scenario == "denoise" else {"task": "impute"}
    config = dae_jax.Config(lam=[math.inf, "auto"], **settings)
    result = dae_jax.train(
        incomplete_images if scenario == "own gaps" else x[:-400], config, keep_models=True
    )
    errors = [
        model.denoise(noisy_images) - clean_images
        if scenario == "denoise"
        else (model.impute(incomplete_images[-400:]) - clean_images)[missing_mask]
        for model in result.models
    ]
    baseline_rmse, consistency_rmse = (
        f"{100 * np.sqrt(np.square(error).mean()):.2f}" for error in errors
    )
    return {"use": scenario, "plain": baseline_rmse, "auto": consistency_rmse}


def main() -> None:
    rows = []
    for name in DATA.value:
        x = dae_jax.load_dataset(name, data_dir=DATA_DIR.value).train.x[:4500]
        rows += [
            {"data": name} | compare_objectives(x / x.max(), scenario)
            for scenario in ("own gaps", "new gaps", "denoise")
        ]
    print(tables.format_markdown(rows))


if __name__ == "__main__":
    run_binary(main)
