"""Measures the coverage of 95% confidence intervals that are pooled over multiple imputations.

    python -m benchmarks.coverage --tables=DIR --output=docs/results/coverage.csv

The baseline is MICE with Bayesian linear regressions. The script takes about six minutes on two
cores. Each repetition samples 1,000 rows from a population, masks 30% of the values outside the
first column with a probability that depends on the first column, and pools 20 imputations. The
estimands are the means of the masked columns, and the slopes of a regression of the last column on
the other columns, with robust standard errors.

MICE is correctly specified for `gaussian`, and not for `california`.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.api as sm
from absl import flags

from benchmarks.harness import Row, read_table, run_cases
from benchmarks.imputation import compute_missing_probabilities
from dae_jax import pool
from dae_jax.estimators import DenoisingImputer

REPEAT_COUNT = flags.DEFINE_integer("repeats", 50, "Samples from each population.")
FIRST_SEED = flags.DEFINE_integer("first_seed", 0, "Seed of the first sample.")
ROW_COUNT, DRAW_COUNT = 1000, 20


def generate_gaussian_population() -> np.ndarray:
    """Returns 10⁶ rows of three correlated Gaussian predictors and a linear response."""
    rng = np.random.default_rng(0)
    x = rng.multivariate_normal(np.zeros(3), 0.6 * np.eye(3) + 0.4, 10**6)
    return np.column_stack([x, x @ [0.5, -0.3, 0.8] + rng.normal(size=len(x))])


def load_california_population() -> np.ndarray:
    """Returns four standardised columns of the California housing table."""
    columns = ["latitude", "housing_median_age", "median_income", "median_house_value"]
    table = read_table("california")[columns]
    return ((table - table.mean()) / table.std()).to_numpy()


def sample_mice_imputations(incomplete_rows: np.ndarray, seed: int) -> list[np.ndarray]:
    """Returns `DRAW_COUNT` imputations of `incomplete_rows`, sampled with `seed`.

    Each imputation uses ten iterations of van Buuren's `norm` method.
    """
    rng, missing_mask, imputations = np.random.default_rng(seed), np.isnan(incomplete_rows), []
    for _ in range(DRAW_COUNT):
        x = np.where(missing_mask, np.nanmean(incomplete_rows, 0), incomplete_rows)
        for i in list(np.flatnonzero(missing_mask.any(0))) * 10:
            predictors, observed_mask = sm.add_constant(np.delete(x, i, 1)), ~missing_mask[:, i]
            slopes, (residual_sum,), *_ = np.linalg.lstsq(
                predictors[observed_mask], x[observed_mask, i]
            )
            variance = residual_sum / rng.chisquare(observed_mask.sum() - len(slopes))
            slopes = rng.multivariate_normal(
                slopes,
                variance * np.linalg.inv(predictors[observed_mask].T @ predictors[observed_mask]),
            )
            x[~observed_mask, i] = rng.normal(
                predictors[~observed_mask] @ slopes, np.sqrt(variance)
            )
        imputations.append(x)
    return imputations


METHODS: dict[str, Callable[[np.ndarray, int], list[Any]]] = {
    "dae-jax": lambda x, seed: DenoisingImputer(random_state=seed).fit(x).sample(x, DRAW_COUNT),
    "MICE": sample_mice_imputations,
}


def compute_estimates(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns an array of estimates from `x`, and an array of their standard errors.

    The estimates are the means of all columns except the first, followed by the slopes of a linear
    regression of the last column on the other columns.
    """
    regression = sm.OLS(x[:, -1], sm.add_constant(x[:, :-1])).fit(cov_type="HC1")
    standard_errors = x[:, 1:].std(0, ddof=1) / np.sqrt(len(x))
    estimates = np.r_[x[:, 1:].mean(0), regression.params[1:]]
    return estimates, np.r_[standard_errors, regression.bse[1:]]


def measure_coverage(get_population: Callable[[], np.ndarray]) -> Iterator[Row]:
    """Yields the mean coverage, interval width and bias for each method and estimand.

    The samples are drawn from the array that `get_population` returns.
    """
    population = get_population()
    true_values, frames = compute_estimates(population)[0], []
    for seed in range(FIRST_SEED.value, FIRST_SEED.value + REPEAT_COUNT.value):
        rng = np.random.default_rng(seed)
        x = population[rng.integers(len(population), size=ROW_COUNT)]
        incomplete_rows = np.where(
            (rng.random(x.shape) < compute_missing_probabilities(x[:, 0])[:, None])
            & (np.arange(4) > 0),
            np.nan,
            x,
        )
        for method, sample_imputations in METHODS.items():
            estimates, standard_errors = zip(
                *map(compute_estimates, sample_imputations(incomplete_rows, seed)), strict=True
            )
            pooled_estimates = pool(estimates, standard_errors, df=ROW_COUNT - 4)
            metrics = {
                "coverage": 100.0
                * ((pooled_estimates.low < true_values) & (true_values < pooled_estimates.high)),
                "width": pooled_estimates.high - pooled_estimates.low,
                "bias": pooled_estimates.estimate - true_values,
            }
            estimand_names = [f"mean {i}" for i in (2, 3, 4)] + [f"slope {i}" for i in (1, 2, 3)]
            frames.append(pd.DataFrame({"method": method, "quantity": estimand_names} | metrics))
    means = pd.concat(frames).groupby(["method", "quantity"], sort=False, as_index=False).mean()
    yield from means.to_dict("records")


if __name__ == "__main__":
    cases = {
        "gaussian": functools.partial(measure_coverage, generate_gaussian_population),
        "california": functools.partial(measure_coverage, load_california_population),
    }
    run_cases(cases, "runs/coverage.csv")
