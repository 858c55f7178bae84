"""Reproduces the benchmark table of Vincent et al. (2008), and adds this library's tuned presets.

    python -m experiments.benchmark --budget=smoke --datasets=rect-generated,convex-generated
    python -m experiments.benchmark --budget=cpu --datasets=rect,convex=convex.npz,rot-generated

--budget selects the size of the search: `smoke` is a smoke test of about a minute, `short` tries
two settings per dataset and method, `cpu` tries eight settings and takes about five hours on one
core, and `paper` uses a grid similar to the published grids and needs a GPU. Rerunning the command
resumes the search.
"""

import dataclasses
import math
import pathlib
import shutil
import time
from typing import Any

import pandas as pd
from absl import flags

from dae_jax import plots
from dae_jax.cli.console import run_binary
from dae_jax.cli.options import DATA_DIR_HELP
from dae_jax.datasets.archives import ARCHIVES
from dae_jax.datasets.loading import load_dataset
from dae_jax.datasets.named import GENERATED_SUFFIX
from dae_jax.errors import DaeError, lookup_option
from dae_jax.io.dataset import Dataset, Split
from dae_jax.io.files import parse_local_path, write_text
from dae_jax.reporting import tables
from experiments import columns
from experiments.benchmark_report import format_results_table, plot_results
from experiments.published import PUBLISHED_ERRORS

DATASETS = flags.DEFINE_list(
    "datasets",
    [name + GENERATED_SUFFIX for name in PUBLISHED_ERRORS],
    "Rows: NAME for the official archive, NAME-generated, or NAME=FILE for an original as .npz.",
)
METHODS = flags.DEFINE_list("methods", list(columns.METHODS), "Methods: the table's columns.")
BUDGET = flags.DEFINE_enum("budget", "cpu", list(columns.BUDGETS), "Size of the search grid.")
DATA_DIR = flags.DEFINE_string("data_dir", None, DATA_DIR_HELP)
WORKDIR = flags.DEFINE_string("workdir", None, "Output directory (default runs/benchmark-BUDGET).")


def parse_dataset_entry(entry: str) -> tuple[str, str, str]:
    """Parses one `entry` of --datasets, which has the form NAME, NAME-generated or NAME=FILE.

    Returns:
        The dataset name, the source type ("original" or "generated"), and the name or path to pass
        to `load_dataset`.
    """
    name, _, path = entry.partition("=")
    dataset_name = name.removesuffix(GENERATED_SUFFIX)
    lookup_option("dataset", dataset_name, PUBLISHED_ERRORS)
    return dataset_name, "original" if dataset_name == name else "generated", path or name


def load_benchmark_dataset(
    dataset_name: str, name_or_path: str, max_row_count: int | None
) -> Dataset:
    """Loads `name_or_path` as the benchmark dataset `dataset_name`.

    If `max_row_count` is not None, each split is subsampled to at most that many rows.
    """
    dataset = load_dataset(name_or_path, data_dir=DATA_DIR.value)
    if dataset.test is None or dataset.test.y is None or dataset.train.y is None:
        raise DaeError(f"{name_or_path} needs the arrays x_train, y_train, x_test and y_test.")
    if max_row_count is None:
        return dataclasses.replace(dataset, published_valid=ARCHIVES[dataset_name].valid_row_count)

    # Subsample with a stride, because a test split may be sorted by label.
    def subsample_split(split: Split) -> Split:
        stride = max(1, len(split) // max_row_count)
        return Split(*(array[::stride][:max_row_count] for array in (split.x, split.y)))

    train, test = subsample_split(dataset.train), subsample_split(dataset.test)
    return dataclasses.replace(dataset, train=train, test=test, published_valid=len(train) // 6)


def get_output_directory() -> pathlib.Path:
    """Returns --workdir, or the default directory for --budget."""
    return parse_local_path(WORKDIR.value or f"runs/benchmark-{BUDGET.value}")


def read_completed_records() -> list[dict[str, Any]]:
    """Returns the rows of benchmark.csv in the output directory, or [] if the file is absent.

    Raises:
        DaeError: If the file was written with another --budget, or with older search grids.
    """
    path = get_output_directory() / "benchmark.csv"
    records = pd.read_csv(path).to_dict("records") if path.exists() else []
    if any(record["budget"] != BUDGET.value for record in records):
        raise DaeError(f"{path.parent} has results of another --budget: use another --workdir.")
    if records and "valid_error_by_setting" not in records[0]:
        raise DaeError(f"{path.parent} has results of other search grids: use another --workdir.")
    return records


def main() -> None:
    budget = columns.BUDGETS[BUDGET.value]
    entries = [parse_dataset_entry(entry) for entry in DATASETS.value]
    if not entries or not METHODS.value:
        raise DaeError("--datasets and --methods must each have at least one entry.")
    for method in METHODS.value:
        lookup_option("method", method, dict.fromkeys(columns.METHODS))
    workdir, records = get_output_directory(), read_completed_records()
    for dataset_name, source, name_or_path in entries:
        completed_methods = {
            record["method"]
            for record in records
            if (record["dataset"], record["source"]) == (dataset_name, source)
        }
        dataset = None
        for method in (method for method in METHODS.value if method not in completed_methods):
            dataset = dataset or load_benchmark_dataset(
                dataset_name, name_or_path, budget.max_row_count
            )
            start_time = time.monotonic()
            directory = workdir / "unfinished" / f"{dataset_name}-{source}-{method}"
            result = columns.search_hyperparameters(
                dataset, dataset_name, method, budget, directory
            )
            test_error, test_row_count = result["test_error"], len(dataset.test or ())
            standard_error = math.sqrt(test_error * (100 - test_error) / test_row_count)
            records.append({
                "dataset": dataset_name, "source": source, "method": method,
                "valid_error": round(result["valid_error"], 3), "test_error": round(test_error, 3),
                "ci95": round(1.96 * standard_error, 3),
                "published": PUBLISHED_ERRORS[dataset_name].get(method, math.nan),
                "settings": result["settings"], "tried": result["tried"],
                "seconds": round(time.monotonic() - start_time), "budget": BUDGET.value,
                "test_error_by_seed": result.get("test_error_by_seed"),
                "valid_error_by_setting": result.get("valid_error_by_setting"),
            })  # fmt: skip
            tables.write_csv(workdir / "benchmark.csv", records)
            shutil.rmtree(directory, ignore_errors=True)
    frame = pd.DataFrame(records)
    table = format_results_table(frame)
    write_text(workdir / "benchmark.md", table)
    plots.save_figure(plot_results(frame), workdir / "benchmark.png")
    print(f"{table}\nWrote benchmark.csv, benchmark.md and benchmark.png in {workdir}")


if __name__ == "__main__":
    run_binary(main)
