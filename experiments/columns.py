"""The hyperparameter search for each method in the benchmark table of Vincent et al. (2008)."""

import dataclasses
import math
import pathlib
import statistics
from collections.abc import Sequence
from typing import Any

import dae_jax
from dae_jax.cli.console import open_progress_bar
from dae_jax.io.dataset import Dataset
from dae_jax.jobs.grid import SweepValues
from dae_jax.training.state import ResultRow
from experiments import svm
from experiments.published import NEARLY_BINARY_DATASETS
from experiments.recipes import BEST_PRESETS, EVALUATION_SEEDS, format_flags

METHODS = (
    "svm-rbf", "svm-poly", "dbn-1", "dbn-3", "mlp-3", "saa-3", "sda-3", "sda-3-consistent", "best",
)  # fmt: skip
GridValues = tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class SearchBudget:
    """The hyperparameter grid for one --budget.

    Epoch counts are for 10,000 rows; a smaller dataset gets up to four times as many. The stacked
    denoising autoencoder tries every pair of `noise_levels` and `denoising_rates`, and methods
    without corruption try an equal number of `learning_rates`. Each of `widening_rounds` is a
    (width, factors) pair: it retrains the previous round's best run at that width, with its
    fine-tuning learning rate times each factor, since wider layers need lower rates.
    """

    widths: tuple[int, ...]
    epochs: tuple[int, ...]
    finetune_epochs: int
    noise_levels: GridValues
    denoising_rates: GridValues
    learning_rates: GridValues
    finetune_rates: GridValues
    gammas: GridValues = (0.5, 1, 2, 4)
    degrees: GridValues = (3, 5, 8, 13)
    c_values: GridValues = (3, 30)
    max_row_count: int | None = None
    widening_rounds: tuple[tuple[int, GridValues], ...] = ()


BUDGETS = {
    "smoke": SearchBudget(
        (32,), (2,), 2, (0.25,), (0.02,), (0.003,), (0.01,), (2,), (3,), (10,), max_row_count=600
    ),
    "short": SearchBudget((512,), (20,), 20, (0.25,), (0.005, 0.02), (0.003, 0.01), (0.005,)),
    "cpu": SearchBudget(
        (512,), (40,), 40, (0.25, 0.4), (0.005, 0.02), (0.001, 0.003, 0.01, 0.03), (0.005,),
        widening_rounds=((1024, (0.1, 0.3, 1)), (2048, (0.5,))),
    ),
    "paper": SearchBudget(
        (1000, 2000, 3000), (10, 50, 300), 100, (0.1, 0.25, 0.4), (0.005, 0.02),
        (0.0003, 0.001, 0.003, 0.006, 0.01, 0.03), (0.001, 0.005),
        (0.5, 1, 2, 3, 4, 6), (2, 3, 4, 5, 8, 13), (1, 10, 100, 1000),
    ),
}  # fmt: skip


def search_hyperparameters(
    dataset: Dataset, dataset_name: str, method: str, budget: SearchBudget, workdir: pathlib.Path
) -> dict[str, Any]:
    """Searches the grid in `budget` for `method` on `dataset`, with checkpoints in `workdir`.

    Returns the settings with the lowest validation error, and their validation and test errors.
    `dataset_name` selects the preset and the visible unit type.
    """
    if method.startswith("svm"):
        kernel_name = method.removeprefix("svm-")
        return svm.search_hyperparameters(
            dataset,
            kernel_name,
            budget.gammas if kernel_name == "rbf" else budget.degrees,
            budget.c_values,
        )
    if method == "best":
        return evaluate_preset(dataset, BEST_PRESETS[dataset_name], budget, workdir)
    swept_names: tuple[str, ...] = ("finetune_learning_rate", "dropout")
    if method != "mlp-3":
        swept_names = ("lam", "noise", "learning_rate", *swept_names)
    config, sweep = build_network_sweep(dataset_name, method, budget, count_training_rows(dataset))
    runs = _train_sweep(dataset, method, config, sweep, workdir / "first-round")
    best_run = _select_best_run(runs)
    for width, factors in budget.widening_rounds:
        wide_sweep: dict[str, Any] = {name: [best_run[name]] for name in sweep} | {
            "hidden": _label_widths(method, [width]),
            "finetune_learning_rate": [
                factor * best_run["finetune_learning_rate"] for factor in factors
            ],
        }
        round_runs = _train_sweep(dataset, method, config, wide_sweep, workdir / f"width-{width}")
        runs += round_runs
        if any(run["status"] == "ok" for run in round_runs):
            best_run = _select_best_run(round_runs)
    selected_run = _select_best_run(runs)
    settings = " ".join(
        f"{name}={selected_run[name]:g}" for name in ("hidden", "epochs", *swept_names)
    )
    errors = {name: selected_run[name] for name in ("valid_error", "test_error")}
    errors_by_setting = " ".join(f"{run.get('valid_error', math.nan):.2f}" for run in runs)
    return errors | {
        "settings": settings,
        "tried": len(runs),
        "valid_error_by_setting": errors_by_setting,
    }


def _label_widths(method: str, widths: Sequence[int]) -> dict[Any, list[int]]:
    """Returns the value of `hidden` for each of `widths`, labelled by that width."""
    return {width: [width] * (1 if method == "dbn-1" else 3) for width in widths}


def _train_sweep(
    dataset: Dataset, method: str, config: dae_jax.Config, sweep: SweepValues, workdir: pathlib.Path
) -> list[ResultRow]:
    """Returns the result rows of `sweep`, even if every run diverged.

    `method` labels the progress bar. The other parameters are those of `train`.
    """
    try:
        with open_progress_bar(f"{dataset.name} {method}") as progress:
            result = dae_jax.train(dataset, config, sweep=sweep, workdir=workdir, progress=progress)
    except dae_jax.DivergedError as error:
        return list(error.rows)
    return result.rows


def _select_best_run(runs: list[ResultRow]) -> ResultRow:
    """Returns the successful run in `runs` with the lowest validation error.

    A tie is resolved in favour of the run with wider hidden layers. Ties are common on the `rect`
    dataset, which has 200 validation rows.
    """
    successful_runs = [run for run in runs if run["status"] == "ok"]
    if not successful_runs:
        raise dae_jax.DivergedError("Every setting diverged for this dataset and method.")
    return min(successful_runs, key=lambda run: (run["valid_error"], -run["hidden"]))


def evaluate_preset(
    dataset: Dataset, preset: dict[str, Any], budget: SearchBudget, workdir: pathlib.Path
) -> dict[str, Any]:
    """Trains `preset` on `dataset` in `workdir`, and returns its mean errors over seeds.

    The width and epoch counts of `preset` are reduced only if `budget.max_row_count` is set.
    """
    if budget.max_row_count:
        reduced_sizes = {"hidden": budget.widths, "epochs": budget.epochs[0]}
        reduced_sizes |= {"finetune_epochs": budget.finetune_epochs}
        preset = preset | {name: value for name, value in reduced_sizes.items() if name in preset}
    with open_progress_bar(f"{dataset.name} best") as progress:
        config = dae_jax.Config(**preset | EVALUATION_SEEDS)
        runs = dae_jax.train(dataset, config, workdir=workdir, progress=progress).rows
    if any(run["status"] != "ok" for run in runs):
        raise dae_jax.DivergedError(f"The preset for {dataset.name} diverged for some seeds.")
    errors = {
        metric: statistics.mean(run[metric] for run in runs)
        for metric in ("valid_error", "test_error")
    }
    errors_by_seed = " ".join(f"{run['test_error']:.3f}" for run in runs)
    return errors | {
        "settings": format_flags(preset),
        "tried": 1,
        "test_error_by_seed": errors_by_seed,
    }


def count_training_rows(dataset: Dataset) -> int:
    """Returns the number of training rows in `dataset`, excluding its validation rows."""
    return len(dataset.train) - (dataset.published_valid or 0)


def build_network_sweep(
    dataset_name: str, method: str, budget: SearchBudget, row_count: int
) -> tuple[dae_jax.Config, dict[str, Any]]:
    """Returns the fixed settings of `method`, and its sweep over the grid in `budget`.

    `row_count` scales the epoch counts, and `dataset_name` selects the RBM's visible unit type.
    """
    epoch_multiplier = 1 if budget.max_row_count else min(4, max(1, 10_000 / row_count))
    epoch_counts = [round(epoch_multiplier * epochs) for epochs in budget.epochs]
    visible_unit_type = (
        "bernoulli" if dataset_name in NEARLY_BINARY_DATASETS else "truncated_exponential"
    )
    uncorrupted_grid = {"learning_rate": budget.learning_rates}
    denoising_grid = {"noise": budget.noise_levels, "learning_rate": budget.denoising_rates}
    # mlp-3 has no pretraining, so its grid has the same size but varies the fine-tuning settings.
    # The optimal learning rates are lower for fine-tuning than for pretraining.
    supervised_grid = {
        "epochs": [0],
        "finetune_epochs": epoch_counts,
        "finetune_learning_rate": [learning_rate / 3 for learning_rate in budget.learning_rates],
        "dropout": (0.2, 0.0)[: len(budget.finetune_rates)],
    }
    settings_and_grids: dict[str, Any] = {
        "dbn": ({"method": "rbm", "visible": visible_unit_type}, uncorrupted_grid),
        "mlp-3": ({}, supervised_grid),
        "saa-3": ({"corruption": "none"}, uncorrupted_grid),
        "sda-3": ({"corruption": "mask_exact"}, denoising_grid),
        "sda-3-consistent": (
            {"corruption": "mask_exact", "lam": 10, "distance": "kl"},
            denoising_grid,
        ),
    }
    settings, grid = settings_and_grids["dbn" if method.startswith("dbn") else method]
    shared_grid = {
        "hidden": _label_widths(method, budget.widths),
        "epochs": epoch_counts,
        "finetune_epochs": [round(epoch_multiplier * budget.finetune_epochs)],
        "finetune_learning_rate": budget.finetune_rates,
    }
    # The paper fine-tunes on clean inputs.
    return dae_jax.Config(batch_size=128, finetune_noise=0, **settings), shared_grid | grid
