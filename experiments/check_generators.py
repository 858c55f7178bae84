"""Compares the generated `rect` and `convex` datasets with the original datasets.

    python -m experiments.check_generators --convex=convex.npz

The comparison uses image statistics and SVM errors, and takes about four minutes on two cores. On
the original test set, the errors of SVMs trained on the generated and on the original data should
differ by at most 1.5 percentage points.
"""

import dataclasses
from typing import Any

import numpy as np
import scipy.ndimage
from absl import flags

from dae_jax.cli.console import run_binary
from dae_jax.cli.options import DATA_DIR_HELP
from dae_jax.datasets.loading import load_dataset
from dae_jax.datasets.named import GENERATED_SUFFIX, load_named_dataset
from dae_jax.io.dataset import Dataset
from dae_jax.io.files import parse_local_path, write_text
from dae_jax.reporting import tables
from experiments import svm
from experiments.columns import BUDGETS

CONVEX = flags.DEFINE_string("convex", "convex", "The original convex: its name, or an .npz file.")
DATA_DIR = flags.DEFINE_string("data_dir", None, DATA_DIR_HELP)
WORKDIR = flags.DEFINE_string("workdir", "runs/figures", "Directory for generators.md.")
# With rect's 1,200 training rows, the error's variance is too high for a single sample.
SAMPLE_COUNTS = {"rect": 5, "convex": 1}


def compute_image_statistics(dataset: Dataset) -> dict[str, str]:
    """Returns statistics of every tenth test image of `dataset`, as strings keyed by name.

    The images are binarised. The statistics are the mean pixel value, the mean numbers of edges and
    of connected components, and the quartiles of the foreground area for each label.
    """
    assert dataset.test is not None
    x, y = dataset.test.x[::10] > 0, dataset.test.y[::10]
    edge_counts = np.diff(x, axis=1).sum((1, 2)) + np.diff(x, axis=2).sum((1, 2))
    component_counts = [scipy.ndimage.label(image, np.ones((3, 3)))[1] for image in x]
    statistics = {
        "mean": f"{x.mean():.3f}",
        "edges": f"{edge_counts.mean():.1f}",
        "pieces": f"{np.mean(component_counts):.2f}",
    }
    for label in (0, 1):
        quartiles = np.percentile(x[y == label].sum((1, 2)), [25, 50, 75])
        statistics[f"area quartiles, label {label}"] = " ".join(
            f"{quartile:.0f}" for quartile in quartiles
        )
    return statistics


def compute_svm_error(dataset: Dataset, **field_overrides: Any) -> float:
    """Returns the test error in percent of an RBF SVM that is tuned and trained on `dataset`.

    `field_overrides` replace fields of `dataset`, such as its test split.
    """
    # rect is small enough for the largest grid.
    budget = BUDGETS["paper" if len(dataset.train) < 2000 else "cpu"]
    modified_dataset = dataclasses.replace(dataset, **field_overrides)
    return svm.search_hyperparameters(modified_dataset, "rbf", budget.gammas, budget.c_values)[
        "test_error"
    ]


def main() -> None:
    table_rows = []
    for name, source in (("rect", "rect"), ("convex", CONVEX.value)):
        original_dataset = load_dataset(source, data_dir=DATA_DIR.value)
        generated_datasets = [
            load_named_dataset(name + GENERATED_SUFFIX, None, seed)
            for seed in range(SAMPLE_COUNTS[name])
        ]
        baseline_error = compute_svm_error(
            original_dataset, published_valid=generated_datasets[0].published_valid
        )
        table_rows.append(
            {"set": name}
            | compute_image_statistics(original_dataset)
            | {"SVM on the original": f"{baseline_error:.2f}"}
        )
        transfer_error = tables.format_mean_and_interval(
            [
                compute_svm_error(generated_dataset, test=original_dataset.test)
                for generated_dataset in generated_datasets
            ]
        )
        table_rows.append(
            {"set": generated_datasets[0].name}
            | compute_image_statistics(generated_datasets[0])
            | {"SVM on the original": transfer_error}
        )
        if len(generated_datasets) > 1:
            table_rows[-1]["SVM on itself"] = tables.format_mean_and_interval(
                list(map(compute_svm_error, generated_datasets))
            )
    write_text(
        parse_local_path(WORKDIR.value) / "generators.md", tables.format_markdown(table_rows)
    )
    print(tables.format_markdown(table_rows))


if __name__ == "__main__":
    run_binary(main)
