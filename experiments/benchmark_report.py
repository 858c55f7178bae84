"""Formats and plots the results of the benchmark of Vincent et al. (2008)."""

import math
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from dae_jax import plots
from dae_jax.reporting import tables
from experiments.columns import METHODS
from experiments.published import PUBLISHED_ERRORS

_BAR_COLORS = {"svm-rbf": "0.6", "dbn-3": "0.45", "saa-3": "0.3", "sda-3": "C0", "best": "C1"}


def _group_results_by_dataset(results: pd.DataFrame) -> Any:
    """Groups `results` by dataset and source, in the order of the published table."""
    sort_order = {name: i for i, name in enumerate((*PUBLISHED_ERRORS, *METHODS))}
    results = results.sort_values(["dataset", "method"], key=lambda names: names.map(sort_order))
    return results.groupby(["dataset", "source"], sort=False)


def format_results_table(results: pd.DataFrame) -> str:
    """Returns the test errors in `results` as a Markdown table.

    An error is bold if its confidence interval overlaps that of the dataset's lowest error.
    """
    table_rows = []
    for (dataset_name, source), dataset_results in _group_results_by_dataset(results):
        best_record = dataset_results.loc[dataset_results.test_error.idxmin()]
        table_row = {"dataset": dataset_name, "source": source}
        for record in dataset_results.itertuples():
            text = f"{record.test_error:.2f} ± {record.ci95:.2f}"
            overlaps_best = (
                record.test_error - record.ci95 <= best_record.test_error + best_record.ci95
            )
            published_text = "" if math.isnan(record.published) else f" ({record.published:.2f})"
            table_row[record.method] = (f"**{text}**" if overlaps_best else text) + published_text
        table_rows.append(table_row)
    note = "Test error in percent ± its 95% interval, with the published figure in brackets."
    table = tables.format_markdown(table_rows)
    return f"{table}\n{note}\nBold intervals overlap the best of their row.\n"


def plot_results(results: pd.DataFrame) -> Figure:
    """Returns a figure with one bar chart per dataset of the test errors in `results`."""
    dataset_groups = list(_group_results_by_dataset(results))
    figure, axes = plots.panels(
        math.ceil(len(dataset_groups) / 4), min(4, len(dataset_groups)), (2.7, 1.9)
    )
    for ax in axes.flat[len(dataset_groups) :]:
        ax.set_axis_off()
    for ax, ((dataset_name, source), dataset_results) in zip(
        axes.flat, dataset_groups, strict=False
    ):
        plotted_results = dataset_results[dataset_results.method.isin(_BAR_COLORS)]
        bars = ax.barh(
            plotted_results.method,
            plotted_results.test_error,
            color=[_BAR_COLORS[method] for method in plotted_results.method],
        )
        ax.bar_label(bars, fmt="%.2f", padding=3, bbox={"color": "white", "pad": 0})
        ax.margins(x=0.35)
        ax.axvline(PUBLISHED_ERRORS[dataset_name]["sda-3"], color="black", linestyle=":")
        ax.set_title(f"{dataset_name} ({source})")
        ax.invert_yaxis()
    figure.supxlabel("Test error in percent. Dotted: SdA-3 as published in 2008, on original data.")
    return figure
