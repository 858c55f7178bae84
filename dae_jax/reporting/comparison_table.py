"""The cells and notes of a comparison's table, as plain text for any output format."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd


def format_cells(statistics: pd.DataFrame, label_names: Sequence[str]) -> pd.DataFrame:
    """Formats the statistics of a comparison.

    Args:
        statistics: One row per metric and condition.
        label_names: The columns of `statistics` that identify a condition.

    Returns:
        A frame of text, without empty columns. A metric is named only in its first row.
    """
    rows = []
    for metric, block in statistics.groupby("metric", sort=False):
        digits = _count_decimal_places(block)
        for index, row in enumerate(block.to_dict("records")):
            mean = _format_estimate(row["mean"], row["half_width"], digits)
            difference = _format_estimate(
                row["difference"], row["difference_half_width"], digits, sign="+"
            )
            mean, difference = (
                text + f" (n={count})" * (0 < count < row["run_count"])
                for text, count in ((mean, row["value_count"]), (difference, row["pair_count"]))
            )
            if row["is_baseline"] and len(block) > 1:
                difference = "baseline"
            p_value = row["holm_p_value"]
            rows.append(
                {"metric": "" if index else metric}
                | {name: row[name] for name in label_names}
                | {"runs": str(row["run_count"]), "failed": str(row["failed_count"] or "")}
                | {"mean": mean, "difference": difference}
                | {"p (Holm)": "" if math.isnan(p_value) else f"{p_value:.2g}"}
            )
    cells = pd.DataFrame(rows, dtype=object)
    return cells.loc[:, (cells != "").any()]


def _count_decimal_places(block: pd.DataFrame) -> int:
    """Returns enough decimal places for two digits of a typical interval, and at least 2."""
    typical_mean = block["mean"].abs().dropna().median()
    widths = block[["half_width", "difference_half_width"]].to_numpy()
    widths = widths[widths > 1e-6 * typical_mean]
    scale = np.median(widths) if len(widths) else typical_mean / 10
    return max(2, 1 - math.floor(math.log10(scale))) if scale > 0 else 2


def _format_estimate(mean: float, half_width: float, digits: int, sign: str = "") -> str:
    if math.isnan(mean):
        return ""
    return f"{mean:{sign}z.{digits}f}" + f" ± {half_width:.{digits}f}" * math.isfinite(half_width)


def list_notes(
    statistics: pd.DataFrame, baseline: str, statuses: pd.Series, other_settings: Sequence[str]
) -> list[str]:
    """Lists the sentences that define the columns of the table and explain its empty cells.

    Args:
        statistics: One row per metric and condition.
        baseline: A description of the baseline.
        statuses: The status of each run.
        other_settings: The names of the settings that vary, but do not label the conditions.

    Returns:
        The sentences that apply.
    """
    is_tested, has_baseline = statistics.pair_count > 1, statistics.baseline != ""
    test_count, failure_counts = is_tested.sum(), statuses[statuses != "ok"].value_counts()
    failures = ", ".join(f"{count} {status}" for status, count in failure_counts.items())
    counts = statistics[["value_count", "pair_count"]]
    is_applicable_by_note = {
        "± is the half-width of the 95% t interval over seeds.": statistics.value_count > 1,
        f"Differences are from {baseline}, paired by seed.": has_baseline,
        "p is from a two-sided paired t-test, with Holm's correction over the family of all "
        f"{test_count} test{'s' * int(test_count > 1)} in this table.": is_tested,
        "p is undefined where the difference is the same for every seed.": (
            is_tested & statistics.p_value.isna()
        ),
        f"Failed runs ({failures}) are counted, but excluded from the statistics.": statuses
        != "ok",
        "n is the number of seeds used, where it is less than the number of runs.": (
            (counts > 0) & counts.lt(statistics.run_count, axis=0)
        ),
        "A difference is empty if no seed has a result for both the condition and its baseline.": (
            has_baseline & (statistics.pair_count == 0)
        ),
        "A difference is empty if the condition has no baseline, or several.": (
            ~has_baseline & ~statistics.is_baseline
        ),
        f"These settings also vary: {', '.join(other_settings)}.": bool(other_settings),
    }
    return [note for note, mask in is_applicable_by_note.items() if np.asarray(mask).any()]
