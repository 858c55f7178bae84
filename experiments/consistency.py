"""Evaluates the consistency term and three variants of it on three architectures and seven tasks.

    python -m experiments.consistency

Small models are trained with Gaussian noise on 14 × 14 MNIST without the digit 2. Each objective
sweeps the same noise levels and learning rates with ten paired seeds, and the validation error
selects the best setting for each task. It takes about ten minutes on one core. Rerunning the
command resumes the experiment, and rerunning it with more --seeds trains only the new runs.
"""

import dataclasses
import itertools
import math
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
from absl import flags
from jax import Array
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import roc_auc_score

import dae_jax
from dae_jax.backend.substitution import substitute_products
from dae_jax.cli.console import run_binary
from dae_jax.cli.options import DATA_DIR_HELP
from dae_jax.io.files import parse_local_path, write_text
from dae_jax.model import Denoising, Loss, Products
from dae_jax.model.architectures import Params, make_training_context
from dae_jax.model.objectives import Hyper
from dae_jax.model.registry import OBJECTIVES
from dae_jax.reporting import tables
from experiments.summary import compare_conditions, select_best_settings

DATA = flags.DEFINE_string("data", "mnist", "Square images of digits, with a test set.")
DATA_DIR = flags.DEFINE_string("data_dir", None, DATA_DIR_HELP)
WORKDIR = flags.DEFINE_string("workdir", "runs/consistency", "The output directory.")
SEEDS = flags.DEFINE_integer("seeds", 10, "The number of runs per setting.")
EPOCHS = flags.DEFINE_integer("epochs", 10, "The number of epochs per run.")
_ANOMALY_CLASS, _MAX_ROW_COUNT, _FEW_LABEL_COUNT = 2, 3000, 90
_NOISE_LEVELS = (0.2, 0.5)
_RUN_SETTINGS = ("lam", "noise", "learning_rate", "seed")


@dataclasses.dataclass(frozen=True)
class RampedDenoising(Denoising):
    """Ramps up the consistency weight over the first half of training (Laine and Aila, 2017)."""

    def loss(self, params: Params, hyper: Hyper, key: Array, x: Array) -> Loss:
        weight = jax.numpy.exp(-5 * jax.nn.relu(1 - 2 * hyper.get("progress", 1.0)) ** 2)
        return super().loss(params, {**hyper, "lam": hyper["lam"] / weight}, key, x)


@dataclasses.dataclass(frozen=True)
class MeanTeacherDenoising(Denoising):
    """Computes the clean code with an exponential moving average of the encoder's weights.

    This is the mean teacher method of Tarvainen and Valpola (2017).
    """

    def init(self, key: Array) -> Params:
        params = super().init(key)
        return params | {"teacher": params["encoder"]}

    def loss(self, params: Params, hyper: Hyper, key: Array, x: Array) -> Loss:
        assert self.distance is not None
        encoder_params = params["teacher"], params["encoder"]
        teacher_params = jax.lax.stop_gradient(
            jax.tree.map(
                lambda teacher_weight, student_weight: (
                    0.95 * teacher_weight + 0.05 * student_weight
                ),
                *encoder_params,
            )
        )
        inputs, _, noise_level = self.corrupt(key, x, hyper["noise"])
        noisy_code = self.layer.encode(params, inputs, make_training_context(key, noise_level))
        consistency_loss = self.distance(
            noisy_code, self.layer.encode({"encoder": teacher_params}, x)
        )
        row_losses = (
            self.compute_reconstruction_loss(params, noisy_code, x)
            + consistency_loss / hyper["lam"]
        )
        return Loss(row_losses, {}, {"teacher": teacher_params})


class ConvNetwork(nn.Module):
    """An encoder or decoder of two 3 × 3 convolutions at half the image resolution.

    The encoder applies space-to-depth before the convolutions. If `is_decoder` is set, the network
    applies depth-to-space after them instead.
    """

    is_decoder: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        side_length = x.shape[1] if self.is_decoder else math.isqrt(x.shape[1]) // 2
        if not self.is_decoder:
            x = (
                x.reshape(-1, side_length, 2, side_length, 2)
                .swapaxes(2, 3)
                .reshape(-1, side_length, side_length, 4)
            )
        for i, channel_count in enumerate((16, 4)):
            shape, x = (channel_count, 9 * x.shape[-1]), nn.relu(x) if i else x
            kernel = self.param(f"w{i}", nn.initializers.he_normal(1, 0), shape)
            x = substitute_products(Products()).convolve(x, kernel)
            x += self.param(f"b{i}", nn.initializers.zeros, (channel_count,))
        return (
            x.reshape(-1, side_length, side_length, 2, 2).swapaxes(2, 3) if self.is_decoder else x
        )


OBJECTIVES.update(ramped=RampedDenoising, averaged=MeanTeacherDenoising)
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "dense": {"hidden": 128, "learning_rate": (0.02, 0.06)},
    "residual": {
        "architecture": "residual", "width": 64, "depth": 1, "hidden": 64,
        "learning_rate": (0.004, 0.012),
    },
    "convolutional": {
        "encoder": ConvNetwork(), "decoder": ConvNetwork(True), "activation": "relu",
        "learning_rate": (0.004, 0.012),
    },
}  # fmt: skip
VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "eq. (2)": {"lam": "auto"},
    "stopped": {"lam": "auto", "stop_gradient": True},
    "averaged": {"lam": "auto", "method": "averaged"},
    "ramped": {"lam": "auto", "method": "ramped"},
}
LabelledImages = tuple[np.ndarray, np.ndarray]


def load_splits() -> tuple[LabelledImages, dict[str, LabelledImages]]:
    """Returns the training split of --data, and a dict of the "valid" and "test" splits.

    Each split is an (images, labels) pair, with the images downsampled by a factor of two. The
    training split excludes the digit `_ANOMALY_CLASS`.
    """
    data = dae_jax.load_dataset(DATA.value, data_dir=DATA_DIR.value)
    assert data.test is not None

    def downsample_images(x: np.ndarray, y: np.ndarray) -> LabelledImages:
        side_length = x.shape[1] // 2
        return (x.reshape(-1, side_length, 2, side_length, 2).mean((2, 4)) / x.max()).astype(
            np.float32
        ), y

    row_count, (x, y) = min(_MAX_ROW_COUNT, len(data.train) // 2), (data.train.x, data.train.y)
    inlier_indices = np.flatnonzero(y[:-row_count] != _ANOMALY_CLASS)[:row_count]
    valid_split, test_split = (
        (x[-row_count // 2 :], y[-row_count // 2 :]),
        (data.test.x[:2000], data.test.y[:2000]),
    )
    return downsample_images(x[inlier_indices], y[inlier_indices]), {
        "valid": downsample_images(*valid_split),
        "test": downsample_images(*test_split),
    }


def evaluate_model(
    model: Any, train_split: LabelledImages, held_out_splits: dict[str, LabelledImages]
) -> list[dict[str, Any]]:
    """Returns one row for each of `held_out_splits`, with the error of `model` on each task.

    An error is a misclassification rate, an RMSE or 1 − ROC AUC, multiplied by 100. The linear
    probes are fitted on `train_split`.
    """
    model = model.unchecked()
    code = model.encode(train_split[0])
    # Scaling the penalty makes the probes invariant to the scale of the code.
    penalty = code.var(0).mean()
    probe, few_label_probe = (
        RidgeClassifier(penalty * 10).fit(code[:label_count], train_split[1][:label_count])
        for label_count in (None, _FEW_LABEL_COUNT)
    )
    rows = []
    for split, (images, labels) in held_out_splits.items():
        rng, is_inlier = np.random.default_rng(0), labels != _ANOMALY_CLASS
        x, y = images[is_inlier], labels[is_inlier]
        missing_mask = rng.random(x.shape) < 0.3
        codes = model.encode(np.concatenate([x, x * ~missing_mask, np.roll(x, 1, 2)]))
        clean_code, masked_code, shifted_code = np.split(codes, 3)
        imputed_images = model.impute(np.where(missing_mask, np.nan, x))
        denoised_images = model.denoise(x + 0.8 * rng.standard_normal(x.shape, np.float32))
        errors = {
            "frozen features": 1 - probe.score(clean_code, y),
            "90 labels": 1 - few_label_probe.score(clean_code, y),
            "masked test rows": 1 - probe.score(masked_code, y),
            "shifted test rows": 1 - probe.score(shifted_code, y),
            "imputation": np.sqrt(np.square(imputed_images - x)[missing_mask].mean()),
            "anomalies": 1 - roc_auc_score(~is_inlier, model.score(images)),
            "unseen noise level": np.sqrt(np.square(denoised_images - x).mean()),
        }
        rows.append(
            {"split": split}
            | {task: round(100 * float(error), 3) for task, error in errors.items()}
        )
    return rows


def format_summary(runs: pd.DataFrame) -> str:
    """Returns a Markdown table that compares each variant in `runs` with the plain autoencoder.

    It compares test errors, at the settings with the lowest validation error for each task.
    """
    label_names, setting_names = ["use", "architecture", "variant"], ["noise", "learning_rate"]
    errors = runs.melt(
        ["architecture", "variant", *_RUN_SETTINGS, "split"], var_name="use", value_name="error"
    )
    valid_errors, test_errors = (errors[errors.split == split] for split in ("valid", "test"))
    best_settings = select_best_settings(valid_errors, "error", label_names, setting_names)
    best_errors = test_errors.merge(best_settings)[[*label_names, "seed", "error"]]
    comparison = compare_conditions(best_errors, label_names, ["error"], {"variant": "plain"})
    return comparison.to_markdown()


def main() -> None:
    workdir, (train_split, held_out_splits) = parse_local_path(WORKDIR.value), load_splits()
    rows: list[dict[str, Any]] = []
    common_settings: Any = {
        "corruption": "gaussian", "noise": _NOISE_LEVELS, "clipped": 0, "batch_size": 64,
        "epochs": EPOCHS.value, "seeds": SEEDS.value, "valid_size": 0,
    }  # fmt: skip
    for architecture, (index, variant) in itertools.product(ARCHITECTURES, enumerate(VARIANTS)):
        condition = {"architecture": architecture, "variant": variant}
        config = dae_jax.Config(
            **common_settings, **ARCHITECTURES[architecture], **VARIANTS[variant]
        )
        directory = workdir / f"{architecture}-{index}"
        result = dae_jax.train(train_split[0], config, workdir=directory, keep_models=True)
        rows += [
            condition | {name: run[name] for name in _RUN_SETTINGS} | row
            for run, model in zip(result.rows, result.models, strict=True)
            if model
            for row in evaluate_model(model, train_split, held_out_splits)
        ]
        print(architecture, variant, flush=True)
    tables.write_csv(workdir / "consistency.csv", rows)
    write_text(workdir / "consistency.md", table := format_summary(pd.DataFrame(rows)))
    print(f"{table}Wrote consistency.csv and consistency.md in {workdir}")


if __name__ == "__main__":
    run_binary(main)
