"""Measures the detector's attribution accuracy, AUROC and recall on rows with one incorrect value.

    python -m benchmarks.typos --tables=data/tables

For each of three seeds, 200 errors are injected into a table of at most 8,000 rows. A detector is
fitted on that table and scores its rows. A typo multiplies a number by ten or misspells a word, and
a swap replaces a value with that of another row. The baseline attributes the error to the value
that is least likely in its column.
"""

import functools
from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.harness import Row, read_table, run_cases
from dae_jax.estimators import DenoisingDetector

_TABLES = ("adult", "bike", "california", "letter", "obesity", "spam")
_MAX_ROW_COUNT, _ERROR_COUNT = 8000, 200


def inject_errors(
    table: pd.DataFrame, error_type: str, rng: np.random.Generator, row_count: int = _ERROR_COUNT
) -> pd.DataFrame:
    """Returns a copy of `table` with at most one error in each of its first `row_count` rows.

    If `error_type` is "swap", a value is replaced by a random value of the same column. If it is
    "typo", a number is multiplied by ten, or a letter is inserted into a string. `rng` makes the
    random choices.
    """
    numeric_names = table.select_dtypes("number").columns
    corrupted_table = table.astype(
        {name: float if name in numeric_names else object for name in table}
    )
    for row_index, name in enumerate(rng.choice(table.columns, row_count)):
        value = table[name][row_index]
        if pd.isna(value):
            continue
        if error_type == "swap":
            corrupted_table.loc[row_index, name] = rng.choice(table[name].dropna())
        elif name in numeric_names:
            corrupted_table.loc[row_index, name] = 10 * value
        else:
            insert_index, letter = rng.integers(len(value) + 1), chr(rng.integers(97, 123))
            corrupted_table.loc[row_index, name] = (
                value[:insert_index] + letter + value[insert_index:]
            )
    return corrupted_table


def find_least_likely_column(table: pd.DataFrame) -> pd.Series:
    """Returns, for each row of `table`, the column with the lowest marginal probability."""

    def compute_surprisal(series: pd.Series) -> pd.Series:
        if series.dtype.kind == "f":
            return 0.5 * ((series - series.mean()) / series.std()) ** 2
        return -np.log(series.map(series.value_counts(normalize=True)).astype(float))

    return table.apply(compute_surprisal).idxmax(axis=1)


def measure_detection(error_type: str) -> Iterator[Row]:
    rows = []
    for name, seed in ((name, seed) for name in _TABLES for seed in range(3)):
        table = read_table(name).sample(frac=1, random_state=seed, ignore_index=True)
        table = table[:_MAX_ROW_COUNT]
        corrupted_table = inject_errors(table, error_type, np.random.default_rng(seed))
        changed_mask = (corrupted_table != table.astype(corrupted_table.dtypes)) & table.notna()
        has_typo, error_columns = changed_mask.any(axis=1), changed_mask.idxmax(axis=1)
        explanation = (
            DenoisingDetector(random_state=seed).fit(corrupted_table).explain(corrupted_table)
        )
        metrics = {
            "reason": (explanation.reason == error_columns)[has_typo].mean(),
            "baseline_reason": (find_least_likely_column(corrupted_table) == error_columns)[
                has_typo
            ].mean(),
            "auroc": roc_auc_score(has_typo, explanation.score),
            "marked": explanation.outlier[has_typo].mean(),
        }
        rows.append({"table": name} | {key: 100 * value for key, value in metrics.items()})
    means = pd.DataFrame(rows).groupby("table").mean()
    means.loc["all"] = means.mean()
    yield from means.reset_index().to_dict("records")


if __name__ == "__main__":
    cases = {name: functools.partial(measure_detection, name) for name in ("typo", "swap")}
    run_cases(cases, "docs/results/typos.csv")
