"""Generates error-free tables with column types that cause false positives in outlier rules."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import stats

# Maps standard normal values and a shape parameter in [0, 1] to a column.
Marginal = Callable[[np.ndarray, float], np.ndarray]


def _convert_to_categories(normal_values: np.ndarray, shape: float) -> np.ndarray:
    ranks = np.floor(stats.norm.sf(normal_values) ** (-1 / (0.8 + shape))).astype(int)
    return np.char.add("type ", ranks.astype(str))


MARGINALS: dict[str, Marginal] = {
    "normal": lambda z, shape: (50 + 10 * z).round(2),
    "rare_flag": lambda z, shape: (stats.norm.sf(z) < 0.002 * 10**shape).astype(int),
    "rare_category": _convert_to_categories,
    "skewed": lambda z, shape: (100 * np.exp((0.5 + 1.5 * shape) * z)).round(2),
    "heavy_tailed": lambda z, shape: stats.t.ppf(stats.norm.cdf(z), 1.5 + 3 * shape).round(3),
    "count": lambda z, shape: stats.nbinom.ppf(stats.norm.cdf(z), 1, 0.9 - 0.8 * shape),
    "zero_inflated": lambda z, shape: (
        50 * np.expm1(2 * (z - stats.norm.isf(0.005 * 60**shape)).clip(0))
    ).round(2),
}
FAMILIES = (*MARGINALS, "mixed")


def generate_table(family: str, row_count: int, seed: int) -> pd.DataFrame:
    """Returns a table of `row_count` rows, generated with `seed`.

    It has three correlated normal columns and four columns of `family`, of which two are
    independent of the other columns.
    """
    rng = np.random.default_rng([seed, FAMILIES.index(family)])
    mixed_names = rng.choice(list(MARGINALS)[1:], 4, replace=False)
    marginal_names = ["normal"] * 3 + (mixed_names.tolist() if family == "mixed" else [family] * 4)
    shapes, loadings = rng.random(7), np.array([0.98, 0.98, 0.6, 0.9, 0.6, 0, 0])
    noise = rng.normal(size=(row_count, 8))
    latent_values = loadings * noise[:, :1] + np.sqrt(1 - loadings**2) * noise[:, 1:]
    return pd.DataFrame(
        {
            f"{name}_{i}": MARGINALS[name](latent_values[:, i], shapes[i])
            for i, name in enumerate(marginal_names)
        }
    )
