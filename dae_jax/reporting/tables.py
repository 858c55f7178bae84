"""Formatting of result rows: means with confidence intervals, CSV and Markdown."""

import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy
import tabulate

from dae_jax.io.files import write_text


def compute_confidence_interval(values: Any) -> float:
    """Returns the half-width of the 95% Student's t confidence interval of the mean of `values`.

    The result is NaN if `values` has fewer than two elements.
    """
    values = np.asarray(values, np.float64)
    if len(values) < 2:
        return np.nan
    return scipy.special.stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / np.sqrt(len(values))


def apply_holm_correction(p_values: Any) -> np.ndarray:
    """Returns the `p_values` of a family of tests, adjusted by Holm's (1979) step-down method.

    Examples:
        >>> apply_holm_correction([0.04, 0.01, 0.03]).round(2).tolist()
        [0.06, 0.03, 0.06]
    """
    p_values = np.asarray(p_values, np.float64)
    order = np.argsort(p_values)
    sorted_values = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return sorted_values[np.argsort(order)].clip(max=1)


def format_mean_and_interval(values: Any, digits: int = 2) -> str:
    """Formats the mean of `values` and its 95% confidence interval with `digits` decimal places.

    Returns:
        The text "mean ± half-width", computed from the values that are not NaN. The interval is
        omitted if there is one such value, and the text is empty if there is none.

    Examples:
        >>> format_mean_and_interval([1.0, 2.0, 3.0])
        '2.00 ± 2.48'
    """
    values = pd.Series(values, dtype=float).dropna()
    if len(values) < 2:
        return f"{values.iloc[0]:.{digits}f}" if len(values) else ""
    return f"{values.mean():.{digits}f} ± {compute_confidence_interval(values):.{digits}f}"


def format_paired_difference(runs: pd.DataFrame, reference: pd.DataFrame, metric: str) -> str:
    """Formats the mean difference between two sets of runs, paired by their common seeds.

    Args:
        runs: Result rows with a `seed` column.
        reference: The result rows to subtract from `runs`.
        metric: The name of the column to compare.

    Returns:
        The signed mean difference and its 95% confidence interval.

    Examples:
        >>> runs = pd.DataFrame({"seed": [0, 1], "error": [3, 6]})
        >>> reference = pd.DataFrame({"seed": [0, 1], "error": [2, 4]})
        >>> format_paired_difference(runs, reference, "error")
        '+1.50 ± 6.35'
    """
    means, reference_means = (frame.groupby("seed")[metric].mean() for frame in (runs, reference))
    text = format_mean_and_interval(means - reference_means).replace("-0.00", "0.00")
    return f"+{text}" if text[:1].isdigit() else text


def format_markdown(rows: Sequence[dict[str, Any]]) -> str:
    """Formats `rows` as a Markdown table whose columns are aligned in plain text."""
    return tabulate.tabulate(rows, "keys", "github", disable_numparse=True) + "\n"


def write_csv(path: pathlib.Path, rows: Sequence[dict[str, Any]] | pd.DataFrame) -> None:
    """Writes `rows` to `path` atomically as CSV, with 10 significant digits."""
    write_text(path, pd.DataFrame(rows).to_csv(index=False, float_format="%.10g"))
