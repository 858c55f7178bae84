"""Compares the ladder network, self-training, supervised training and an SVM by label count.

    python -m experiments.few_labels

Each run keeps the labels of an equal number of training rows per class, and treats the other rows
as unlabelled. No labelled row is held out for validation. A run of `ladder-long` takes about three
minutes on one core, and has about 1.4% error on MNIST with 100 labels. Rerunning the command
resumes the experiment.
"""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from absl import flags
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import dae_jax
from dae_jax import plots
from dae_jax.cli.console import run_binary
from dae_jax.cli.options import DATA_DIR_HELP
from dae_jax.errors import lookup_option
from dae_jax.io.dataset import Dataset, Split
from dae_jax.io.files import parse_local_path, write_text
from dae_jax.reporting import tables
from experiments.recipes import LONG_LADDER_PRESETS

_MAX_TUNING_ROW_COUNT = 2000


def evaluate_network(train: Split, test: Split, **settings: Any) -> float:
    """Trains a network with `settings` on `train`, and returns its error on `test` in percent."""
    config = dae_jax.Config(task="predict", valid_size=0, **settings)
    return dae_jax.train(Dataset(train, test), config).rows[0]["test_error"]


def select_labelled_rows(train: Split) -> Split:
    """Returns the rows of `train` whose label is not NaN."""
    has_label = ~np.isnan(train.y)
    return Split(train.x[has_label], train.y[has_label])


def evaluate_long_ladder(train: Split, test: Split, seed: int) -> float:
    """Trains a ladder network on `train` with `seed`, and returns its error on `test` in percent.

    The settings are the entry of `LONG_LADDER_PRESETS` for fully or for partly labelled data.
    """
    is_fully_labelled = len(select_labelled_rows(train)) == len(train)
    return evaluate_network(train, test, seed=seed, **LONG_LADDER_PRESETS[is_fully_labelled])


def evaluate_supervised_only(train: Split, test: Split, seed: int) -> float:
    """Trains a ladder network with `seed` on only the labelled rows of `train`.

    Returns:
        The classification error on `test`, in percent.
    """
    return evaluate_network(select_labelled_rows(train), test, seed=seed, method="ladder")


def evaluate_svm(train: Split, test: Split, seed: int) -> float:
    """Returns the error on `test` of an RBF SVM tuned on the labelled rows of `train`."""
    train, max_value = select_labelled_rows(train), train.x.max()
    x, x_test = (split.x.reshape(len(split), -1) / max_value for split in (train, test))
    grid = {"C": [1, 10], "gamma": np.array([0.5, 1, 2, 4]) / (2 * x.var(0).sum())}
    search = GridSearchCV(
        SVC(), grid, refit=False, cv=min(5, *np.unique(train.y, return_counts=True)[1])
    )
    search.fit(x[:_MAX_TUNING_ROW_COUNT], train.y[:_MAX_TUNING_ROW_COUNT])
    return 100 * (1 - SVC(**search.best_params_).fit(x, train.y).score(x_test, test.y))


METHODS: dict[str, Callable[..., float]] = {
    "ladder-long": evaluate_long_ladder,
    "ladder": functools.partial(evaluate_network, method="ladder"),
    "self-training": functools.partial(evaluate_network, architecture="dense"),
    "labels-alone": evaluate_supervised_only,
    "svm": evaluate_svm,
}
DATA = flags.DEFINE_list("data", "mnist", "Dataset names or files.")
DATA_DIR = flags.DEFINE_string("data_dir", None, DATA_DIR_HELP)
WORKDIR = flags.DEFINE_string("workdir", "runs/few_labels", "Directory for the tables and figure.")
LABEL_COUNTS = flags.DEFINE_list("labels", "100,1000,all", "Label counts.")
SELECTED_METHODS = flags.DEFINE_list("methods", list(METHODS), "The methods to run.")
DRAW_COUNT = flags.DEFINE_integer("draws", 5, "Label subsets to sample, with seeds starting at 1.")
USE_VALIDATION = flags.DEFINE_boolean(
    "valid", False, "Evaluate on validation rows instead of the test set."
)


def make_splits(data: Dataset, label_count: str, seed: int) -> tuple[Split, Split]:
    """Returns training and test splits of `data`, keeping `label_count` training labels.

    The other training labels are set to NaN. `seed` determines which labels are kept.
    """
    x, y, test = data.train.x, data.train.y.astype(float), data.test
    if USE_VALIDATION.value or test is None:
        validation_count = data.published_valid or len(y) // 4
        test = Split(x[-validation_count:], y[-validation_count:])
        x, y = x[:-validation_count], y[:-validation_count]
    if label_count != "all":
        shuffled_indices = np.random.default_rng(seed).permutation(len(y))
        rank_in_class = pd.Series(y[shuffled_indices]).groupby(y[shuffled_indices]).cumcount()
        y[shuffled_indices[rank_in_class >= int(label_count) // len(set(y))]] = np.nan
    return Split(x, y), Split(test.x, test.y.astype(float))


def format_summary(runs: pd.DataFrame) -> str:
    """Returns a Markdown table of each method's mean error and run count in `runs`."""
    table_rows = [
        {"data": name, "measured on": split, "labels": label_count}
        | {
            method: f"{tables.format_mean_and_interval(method_runs.error)} ({len(method_runs)})"
            for method in METHODS
            if len(method_runs := setting_runs[setting_runs.method == method])
        }
        for (name, split, label_count), setting_runs in runs.groupby(["data", "split", "labels"])
    ]
    return tables.format_markdown(table_rows)


def main() -> None:
    workdir, split = parse_local_path(WORKDIR.value), "valid" if USE_VALIDATION.value else "test"
    path, key_columns = workdir / "few_labels.csv", ["data", "split", "labels", "method", "draw"]

    def read_completed_runs() -> list[Any]:
        return pd.read_csv(path).to_dict("records") if path.exists() else []

    for name in DATA.value:
        data = dae_jax.load_dataset(name, data_dir=DATA_DIR.value)
        draws = range(1, DRAW_COUNT.value + 1)
        for draw, label_count, method in itertools.product(
            draws, LABEL_COUNTS.value, SELECTED_METHODS.value
        ):
            train, test = make_splits(data, label_count, draw)
            run_key = [data.name, split, len(select_labelled_rows(train)), method, draw]
            # If every row is labelled, `labels-alone` is identical to `ladder`, and `svm` would
            # need a kernel matrix of all rows, so both are skipped.
            if label_count == "all" and method in ("labels-alone", "svm"):
                continue
            if run_key not in [
                [row[column] for column in key_columns] for row in read_completed_runs()
            ]:
                start_time = time.process_time()
                error = lookup_option("method", method, METHODS)(train, test, seed=draw)
                metrics = {
                    "error": round(error, 3),
                    "core_seconds": round(time.process_time() - start_time),
                }
                print(*run_key, *metrics.values(), flush=True)
                rows = pd.DataFrame(
                    [*read_completed_runs(), dict(zip(key_columns, run_key, strict=True)) | metrics]
                )
                tables.write_csv(path, rows.sort_values(key_columns))
    runs = pd.read_csv(path)
    write_text(workdir / "few_labels.md", format_summary(runs))
    plotted_runs = runs[(runs.data == data.name) & (runs.split == split)]
    plots.save_figure(plots.plot_error_by_label_count(plotted_runs), workdir / "few_labels.png")
    print(f"{format_summary(runs)}Wrote few_labels.csv, .md and .png in {workdir}")


if __name__ == "__main__":
    run_binary(main)
