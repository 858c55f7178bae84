"""Compares dae-jax with LightGBM, miceforest, MissForest and MIDAS at imputing 30% of a table.

    python -m benchmarks.imputation --tables=DIR --output=docs/results/imputation.csv

DIR contains the tables in `TABLE_NAMES` as .parquet files. The script needs the `benchmark`
extra, and takes about forty minutes on two cores.

The missingness mechanisms are `random` (MCAR); `others` (MAR), a logistic function of fully
observed columns; and `own` (MNAR), a function of the value itself. `others` and `own` use at most
4,000 rows per table. The `tuning` cases score the baselines' settings on a masked subset of the
values that are observed under `random`.

A numeric column's R² is 1 − MSE / (the MSE of imputing the column's mean), with imputed values
rounded in integer columns. R² and the categorical error rate, in percent, are averaged over
columns.
"""

import functools
import time
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import scipy.optimize
import scipy.special

from benchmarks.harness import Row, read_table, run_cases
from benchmarks.imputers import BASELINE_IMPUTERS, SEARCH_GRIDS
from dae_jax.estimators import DenoisingImputer

TABLE_NAMES = ("adult", "bike", "california", "letter", "obesity", "spam")
MISSING_FRACTION = 0.3
METHODS: dict[str, Callable[[pd.DataFrame], pd.DataFrame]] = {
    "dae-jax": lambda table: DenoisingImputer().fit_transform(table),
    **BASELINE_IMPUTERS,
}


def load_masked_table(name: str, mechanism: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the table `name`, and a copy with values masked under `mechanism`."""
    table, rng = read_table(name), np.random.default_rng(0)
    if mechanism == "random":
        return table, table.mask(rng.random(table.shape) < MISSING_FRACTION)
    table = table.sample(min(len(table), 4000), random_state=0)
    ranks = table.rank(pct=True).fillna(0.5).to_numpy()
    is_fully_observed = rng.permutation(table.shape[1]) < 0.3 * table.shape[1]
    covariates = ranks[:, is_fully_observed] @ rng.normal(
        size=(is_fully_observed.sum(), len(is_fully_observed))
    )
    covariates = (
        covariates if mechanism == "others" else ranks * rng.choice([-1, 1], len(is_fully_observed))
    )
    probabilities = np.column_stack(
        [compute_missing_probabilities(covariate) for covariate in covariates.T]
    )
    return table, table.mask(
        (rng.random(table.shape) < probabilities) & ~(is_fully_observed & (mechanism == "others"))
    )


def compute_missing_probabilities(covariate: np.ndarray) -> np.ndarray:
    """Returns the probability that each row's value is masked, given the row's `covariate`.

    The probability is a logistic function of the standardised `covariate`, with an intercept that
    makes the mean probability `MISSING_FRACTION`.
    """
    covariate = (covariate - covariate.mean()) / covariate.std()
    intercept = scipy.optimize.brentq(
        lambda offset: scipy.special.expit(covariate + offset).mean() - MISSING_FRACTION, -20, 20
    )
    return scipy.special.expit(covariate + intercept)


def score_imputation(
    table: pd.DataFrame, incomplete_table: pd.DataFrame, imputed_table: pd.DataFrame
) -> Row:
    """Returns the mean R² and categorical error of `imputed_table`, relative to `table`.

    Only the values that are missing in `incomplete_table` and observed in `table` are scored.
    """
    r2_scores, error_rates = [], []
    for name in incomplete_table.columns[(incomplete_table.isna() & table.notna()).any()]:
        series = table[name]
        is_masked = incomplete_table[name].isna() & series.notna()
        expected_values, actual_values = series[is_masked], imputed_table[name][is_masked]
        if pd.api.types.is_numeric_dtype(series):
            mean, is_integer = incomplete_table[name].mean(), (series.dropna() % 1 == 0).all()
            actual_values, mean = (
                (actual_values.round(), round(mean)) if is_integer else (actual_values, mean)
            )
            if baseline_mse := ((mean - expected_values) ** 2).mean():
                r2_scores.append(1 - ((actual_values - expected_values) ** 2).mean() / baseline_mse)
        else:
            error_rates.append(100 * (actual_values.astype(object) != expected_values).mean())
    return {
        "r2": pd.Series(r2_scores).mean(),
        "category_error": pd.Series(error_rates, dtype=float).mean(),
    }


def benchmark_imputer(mechanism: str, method: str) -> Iterator[Row]:
    """Yields the scores and seconds of `method` on each table, masked under `mechanism`."""
    for name in TABLE_NAMES:
        table, incomplete_table = load_masked_table(name, mechanism)
        start_time = time.perf_counter()
        imputed_table = METHODS[method](incomplete_table)
        seconds = time.perf_counter() - start_time
        yield (
            {"table": name}
            | score_imputation(table, incomplete_table, imputed_table)
            | {"seconds": seconds}
        )


def tune_baseline(method: str) -> Iterator[Row]:
    """Yields the validation scores of each setting in the search grid of `method`."""
    for name in ("california", "obesity"):
        observed_table = load_masked_table(name, "random")[1].sample(2000, random_state=0)
        incomplete_table = observed_table.mask(
            np.random.default_rng(1).random(observed_table.shape) < 0.15
        )
        for settings in SEARCH_GRIDS[method]:
            label = " ".join([name, *(f"{key}={value}" for key, value in settings.items())])
            yield {"table": label} | score_imputation(
                observed_table,
                incomplete_table,
                BASELINE_IMPUTERS[method](incomplete_table, **settings),
            )


if __name__ == "__main__":
    cases = {
        f"{mechanism}-{method}": functools.partial(benchmark_imputer, mechanism, method)
        for mechanism in ("random", "others", "own")
        for method in METHODS
    }
    run_cases(
        cases
        | {
            f"tuning-{method}": functools.partial(tune_baseline, method)
            for method in BASELINE_IMPUTERS
        },
        "runs/imputation.csv",
    )
