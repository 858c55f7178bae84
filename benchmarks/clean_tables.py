"""Measures false positives of `score` and `denoise` on error-free tables, and recall of typos.

    python -m benchmarks.clean_tables --tables=data/tables

All results are percentages. Each table has 1,000 complete training rows. A typo multiplies a number
by ten or misspells a word, and a swap replaces a value with that of another row. The outlier rules
of `score` were developed on other samples, whereas the correction rules of `denoise` were also
developed on the samples used here. No rule was developed on the tables magic, shoppers or students.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

import dae_jax
from benchmarks.harness import Row, read_table, run_cases
from benchmarks.synthetic_tables import FAMILIES, generate_table
from benchmarks.typos import inject_errors
from dae_jax.tasks.outliers.conformal import FDR, find_discoveries

_REAL_TABLES = (
    "adult", "bike", "california", "default", "letter", "magic", "obesity", "shoppers", "spam",
    "students",
)  # fmt: skip
_ROW_COUNT = 1000
_SEED_COUNTS = dict.fromkeys(FAMILIES, 10) | dict.fromkeys(_REAL_TABLES, 3)


def sample_tables(name: str, seed: int, new_row_count: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns training rows of the table `name`, and at most `new_row_count` held-out rows.

    `seed` determines the sample.
    """
    if name in FAMILIES:
        table = generate_table(name, _ROW_COUNT + new_row_count, seed)
    else:
        table = read_table(name).dropna().sample(frac=1, random_state=seed, ignore_index=True)
    return table[:_ROW_COUNT], table[_ROW_COUNT:][:new_row_count].reset_index(drop=True)


def find_differences(table: pd.DataFrame, other_table: pd.DataFrame) -> np.ndarray:
    return table.to_numpy(object) != other_table.to_numpy(object)


def benchmark_score_command() -> Iterator[Row]:
    """Yields the percentage of clean tables with a false positive, and the recall of typos."""
    rows = []
    for name, seed_count in _SEED_COUNTS.items():
        for seed in range(seed_count):
            training_table, held_out_table = sample_tables(name, seed, _ROW_COUNT)
            model = dae_jax.fit_detector(training_table)
            corrupted_table = inject_errors(held_out_table, "typo", np.random.default_rng(seed), 10)
            has_typo = find_differences(held_out_table, corrupted_table).any(1)
            tables = {
                "training": training_table,
                "new": held_out_table,
                "corrupted": corrupted_table,
            }
            outlier_masks = {
                table_name: _mark_outliers(model, table) for table_name, table in tables.items()
            }
            rows.append(
                {
                    "table": name,
                    "training_tables_marked": outlier_masks["training"].any(),
                    "new_tables_marked": outlier_masks["new"].any(),
                    "typos_found": outlier_masks["corrupted"][has_typo].mean(),
                }
            )
    yield from _summarize_rows(rows)


def benchmark_denoise_command() -> Iterator[Row]:
    """Yields the percentages of correct values and of injected errors that `denoise` changes.

    Each table has up to 3,000 held-out rows, and up to 1,000 injected errors of each type.
    """
    rows = []
    for name in _SEED_COUNTS:
        training_table, held_out_table = sample_tables(name, 0, 3 * _ROW_COUNT)
        model = dae_jax.train(training_table, dae_jax.Config(task="impute")).model.unchecked()
        changed_mask = find_differences(held_out_table, model.denoise(held_out_table))
        row = {"table": name, "values_changed": changed_mask.mean()}
        if (is_flag := held_out_table.columns.str.startswith("rare_flag")).any():
            row["flags_changed"] = changed_mask[:, is_flag].mean()
        for metric_prefix, error_type in {"typos": "typo", "swaps": "swap"}.items():
            clean_table = held_out_table[:_ROW_COUNT]
            corrupted_table = inject_errors(
                clean_table, error_type, np.random.default_rng(0), _ROW_COUNT
            )
            replaced_mask = find_differences(corrupted_table, model.denoise(corrupted_table))
            row[f"{metric_prefix}_found"] = replaced_mask[
                find_differences(clean_table, corrupted_table)
            ].mean()
        rows.append(row)
    yield from _summarize_rows(rows)


def _mark_outliers(model: dae_jax.Model, table: pd.DataFrame) -> np.ndarray:
    return find_discoveries(model.p_values(table), FDR)


def _summarize_rows(rows: list[Row]) -> list[Row]:
    """Returns the mean of each metric in `rows` for each table, as a percentage.

    Two final rows average those means over the real tables and over the synthetic tables.
    """
    means = 100 * pd.DataFrame(rows).groupby("table", sort=False).mean()
    totals = means.groupby(np.where(means.index.isin(FAMILIES), "all synthetic", "all real")).mean()
    return pd.concat([means, totals]).reset_index(names="table").to_dict("records")


if __name__ == "__main__":
    cases = {"score": benchmark_score_command, "denoise": benchmark_denoise_command}
    run_cases(cases, "docs/results/clean_tables.csv")
