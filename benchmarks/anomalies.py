"""Measures anomaly ranking on ADBench datasets, with clean and with contaminated training data.

    python -m benchmarks.anomalies --adbench=data/adbench

Each detector is one benchmark case. All cases together take about 15 minutes on two cores.
In the clean setting, a detector is trained on half of the inliers, and scores the other inliers and
the anomalies. In the contaminated setting, it is trained on all rows, and scores the same rows.
Each split has at most 10,000 random rows. The defaults of dae-jax were tuned on the datasets at
even indices in the sorted list of file names.
"""

import functools
import pathlib
import time
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from absl import flags
from sklearn.metrics import average_precision_score, roc_auc_score

from benchmarks.detectors import DETECTORS
from benchmarks.harness import Row, run_cases
from dae_jax.estimators import DenoisingDetector

_DIRECTORY = flags.DEFINE_string("adbench", "data/adbench", "The directory of .npz sets.")
_SEEDS, _MAX_ROW_COUNT = range(3), 10_000


class Task(NamedTuple):
    """One split of a dataset, on which a detector is trained and evaluated.

    Attributes:
        names: The result columns that identify the dataset and the training setting.
        seed: The seed of the split and of the detector.
        train: The training rows.
        test: The rows to score, or None to score `train`.
        y: The label of each scored row: 1 for an anomaly, and 0 for an inlier.
    """

    names: Row
    seed: int
    train: np.ndarray
    test: np.ndarray | None
    y: np.ndarray


def generate_tasks() -> Iterator[Task]:
    for index, path in enumerate(sorted(pathlib.Path(_DIRECTORY.value).glob("*.npz"))):
        with np.load(path) as arrays:
            x, y = arrays["X"].astype(float), arrays["y"]
        task_labels = {
            "set": path.stem.partition("_")[2],
            "half": ("tuning", "held out")[index % 2],
        }
        for seed in _SEEDS:
            shuffled_indices = np.random.default_rng(seed).permutation(len(y))
            inlier_indices = shuffled_indices[y[shuffled_indices] == 0]
            train_indices = inlier_indices[: len(inlier_indices) // 2]
            remaining_indices = np.random.default_rng([seed, 1]).permutation(
                np.setdiff1d(shuffled_indices, train_indices)
            )
            test_indices, sample_indices = (
                remaining_indices[:_MAX_ROW_COUNT],
                shuffled_indices[:_MAX_ROW_COUNT],
            )
            yield Task(
                task_labels | {"training": "clean"},
                seed,
                x[train_indices[:_MAX_ROW_COUNT]],
                x[test_indices],
                y[test_indices],
            )
            yield Task(
                task_labels | {"training": "contaminated"},
                seed,
                x[sample_indices],
                None,
                y[sample_indices],
            )


def measure_ranking(detector_name: str) -> Iterator[Row]:
    """Yields the AUROC, AUPRC and fit time of the detector `detector_name` on each dataset.

    The final rows aggregate the datasets, with the mean AUROC and AUPRC and the median fit time.
    """
    rows = []
    # Skip a task whose sample contains no anomaly, which can occur if anomalies are rare.
    for task in (task for task in generate_tasks() if task.y.any()):
        start_time = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            scorer = DETECTORS[detector_name](task.train, task.seed)
            seconds, scores = time.perf_counter() - start_time, scorer(task.test)
        metric_fns = {"auroc": roc_auc_score, "auprc": average_precision_score}
        metrics = {name: 100 * metric_fn(task.y, scores) for name, metric_fn in metric_fns.items()}
        rows.append(task.names | metrics | {"fit_seconds": seconds})
    rows_by_dataset = pd.DataFrame(rows).groupby(["training", "half", "set"])
    # Only the first seed compiles, so the maximum fit time includes compilation.
    table = rows_by_dataset.agg(
        {"auroc": "mean", "auprc": "mean", "fit_seconds": "max"}
    ).reset_index()
    yield from table.to_dict("records")
    aggregations = {"auroc": "mean", "auprc": "mean", "fit_seconds": "median"}
    for subset in (table, table.assign(half="both")):
        means = subset.groupby(["training", "half"]).agg(aggregations).reset_index()
        yield from means.assign(set="all").to_dict("records")


def measure_calibration() -> Iterator[Row]:
    """Yields three calibration metrics of `DenoisingDetector`, per dataset and on average.

    The metrics are percentages: the inliers with a p-value of at most 0.05, the inliers among the
    rows marked as outliers, and the anomalies that are marked as outliers.
    """
    rows = []
    for task in generate_tasks():
        detector = DenoisingDetector(random_state=task.seed).fit(task.train)
        table = detector.explain(task.train if task.test is None else task.test)
        is_outlier, is_inlier = table.outlier.to_numpy(), task.y == 0
        metrics = {
            "false_alarms": (table.p_value[is_inlier] <= 0.05).mean(),
            "false_discoveries": (is_outlier & is_inlier).sum() / max(1, is_outlier.sum()),
            "power": is_outlier[~is_inlier].mean() if task.y.any() else np.nan,
        }
        rows.append(task.names | {name: 100 * value for name, value in metrics.items()})
    table = pd.DataFrame(rows).groupby(["training", "half", "set"]).mean().reset_index()
    means = table.groupby("training").mean(numeric_only=True).reset_index()
    yield from pd.concat([table, means.assign(half="both", set="all")]).to_dict("records")


def time_million_rows() -> Iterator[Row]:
    """Yields the seconds that dae-jax and nearest neighbours take to score 1,000,000 rows.

    Each detector is first fitted on 100,000 rows. All rows are sampled with replacement from an
    ADBench dataset, with Gaussian noise added.
    """
    for name in ("11_donors", "1_ALOI"):
        with np.load(pathlib.Path(_DIRECTORY.value, f"{name}.npz")) as arrays:
            x, rng = arrays["X"].astype(float), np.random.default_rng(0)
        x = x[rng.integers(len(x), size=1_100_000)]
        x += 0.05 * x.std(0) * rng.standard_normal(x.shape)
        row: Row = {"set": name.partition("_")[2]}
        for detector_name in ("ours", "neighbours"):
            scorer, start_time = DETECTORS[detector_name](x[:100_000], 0), time.perf_counter()
            scorer(x[100_000:])
            row[f"{detector_name}_seconds"] = time.perf_counter() - start_time
        yield row


if __name__ == "__main__":
    cases = {name: functools.partial(measure_ranking, name) for name in DETECTORS}
    other_cases = {"calibration": measure_calibration, "million_rows": time_million_rows}
    run_cases(cases | other_cases, "docs/results/anomalies.csv")
