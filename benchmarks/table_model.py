"""Measures the table model's run time at several sizes, and the effect of the consistency term.

    python -m benchmarks.table_model --tables=DIR --output=docs/results/table_model.csv

It needs the `benchmark` extra, and takes about fifteen minutes on two idle cores. Times include
compilation.
"""

import functools
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchmarks.harness import Row, run_cases
from benchmarks.imputation import METHODS, load_masked_table, score_imputation
from dae_jax import Config, train
from dae_jax.reporting import tables


def generate_masked_table(row_count: int, column_count: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns a `row_count` × `column_count` table, and a copy with 30% of its values masked.

    Each column is a noisy nonlinear function of four latent factors.
    """
    rng = np.random.default_rng(0)
    values = np.tanh(rng.normal(size=(row_count, 4)) @ rng.normal(0, 0.7, (4, column_count)))
    table = pd.DataFrame(values + rng.normal(0, 0.2, values.shape)).add_prefix("x").round(3)
    return table, table.mask(rng.random(table.shape) < 0.3)


def benchmark_million_rows() -> Iterator[Row]:
    """Yields the time and R² of dae-jax and of LightGBM at imputing a table of 10⁶ rows."""
    table, incomplete_table = generate_masked_table(10**6, 10)
    for method in ("dae-jax", "LightGBM"):
        start_time = time.perf_counter()
        imputed_table = METHODS[method](incomplete_table)
        seconds = time.perf_counter() - start_time
        yield {
            "what": method,
            "seconds": seconds,
            "r2": score_imputation(table, incomplete_table, imputed_table)["r2"],
        }


def benchmark_column_counts() -> Iterator[Row]:
    """Yields the end-to-end time and R² of `dae impute` on 2,000 rows of 200 and 2,000 columns."""
    for column_count in (200, 2000):
        table, incomplete_table = generate_masked_table(2000, column_count)
        with tempfile.TemporaryDirectory() as directory:
            data_path = pathlib.Path(directory, "t.csv")
            output_path = pathlib.Path(directory, "imputed.csv")
            incomplete_table.to_csv(data_path, index=False)
            command = [
                sys.executable,
                "-m",
                "dae_jax",
                "impute",
                f"--data={data_path}",
                f"--output={output_path}",
            ]
            start_time = time.perf_counter()
            subprocess.run(
                command,
                check=True,
                capture_output=True,
                env=os.environ | {"DAE_CACHE_DIR": directory},
            )
            seconds = time.perf_counter() - start_time
            r2 = score_imputation(table, incomplete_table, pd.read_csv(output_path))["r2"]
        yield {"what": f"{column_count} columns", "seconds": seconds, "r2": r2}


def benchmark_consistency(name: str) -> Iterator[Row]:
    """Yields the imputation R² on 1,000 rows of the table `name`, for each of three `lam` values.

    Each row has the mean over five seeds, and the paired difference in percentage points from
    `lam=inf`, which disables the consistency term.
    """
    observed_table = load_masked_table(name, "random")[1].sample(1000, random_state=0)
    incomplete_table = observed_table.mask(
        np.random.default_rng(1).random(observed_table.shape) < 0.15
    )
    config = Config(task="impute", lam=[np.inf, 3, 0.3], seeds=5, ensemble=1)
    result = train(incomplete_table, config, keep_models=True)
    scores = [
        score_imputation(observed_table, incomplete_table, model.impute(incomplete_table))
        for model in filter(None, result.models)
    ]
    runs = pd.DataFrame(result.rows).join(pd.DataFrame(scores))
    for lam, rows in runs.groupby("lam", sort=False):
        r2_difference = tables.format_paired_difference(
            rows.assign(r2=100 * rows.r2), runs[np.isinf(runs.lam)].assign(r2=100 * runs.r2), "r2"
        )
        yield {"what": f"lam={lam:g}", "r2": rows.r2.mean(), "r2_gain_in_points": r2_difference}


if __name__ == "__main__":
    cases = {
        f"consistency-{name}": functools.partial(benchmark_consistency, name)
        for name in ("bike", "letter", "obesity")
    }
    run_cases(
        {"million-rows": benchmark_million_rows, "columns": benchmark_column_counts, **cases},
        "runs/table_model.csv",
    )
