"""Pools the analyses of multiply imputed data."""

from typing import Any

import numpy as np
import pandas as pd
import scipy

from dae_jax.errors import DaeError


def pool(estimates: Any, errors: Any, df: float = np.inf, level: float = 0.95) -> pd.DataFrame:
    """Combines the estimates from several imputed copies of a dataset by Rubin's rules.

    The degrees of freedom are those of Barnard and Rubin (1999).

    Args:
        estimates: For each completed copy, a number or a vector, such as statsmodels' `params`.
        errors: The standard errors of `estimates`, such as statsmodels' `bse`.
        df: The degrees of freedom of one analysis, such as `df_resid`.
        level: The confidence level of the intervals.

    Returns:
        A frame with one row per estimated quantity. Its columns are `estimate`, `error`, `df`, the
        confidence limits `low` and `high`, and `missing_share`, which is the fraction of the
        estimate's variance that is due to missing values.

    Raises:
        DaeError: If there are fewer than two draws, the shapes differ, or a value is NaN.

    Examples:
        >>> pool([1.0, 2.0, 3.0], [1.0, 1.0, 1.0])[["estimate", "error"]].round(3).values.tolist()
        [[2.0, 1.528]]
    """
    estimates, errors = pd.DataFrame(list(estimates)), pd.DataFrame(list(errors))
    if len(estimates) < 2 or estimates.shape != errors.shape:
        raise DaeError(
            f"estimates has shape {estimates.shape} and errors has shape {errors.shape}: "
            "pass equal shapes, from two or more draws."
        )
    if estimates.isna().any(axis=None) or errors.isna().any(axis=None):
        raise DaeError("estimates or errors contains NaN: check the analysis of each draw.")
    errors = errors.reindex(columns=estimates.columns) if set(errors) == set(estimates) else errors
    mean, between_variance = estimates.mean(), (1 + 1 / len(estimates)) * estimates.var()
    total_variance = np.square(errors).mean().to_numpy() + between_variance
    missing_fraction = (between_variance / total_variance).fillna(0)
    observed_df = np.inf if np.isinf(df) else (df + 1) / (df + 3) * df * (1 - missing_fraction)
    pooled_df = 1 / (missing_fraction**2 / (len(estimates) - 1) + 1 / observed_df)
    error = np.sqrt(total_variance)
    half_width = scipy.special.stdtrit(pooled_df.clip(upper=1e9), (1 + level) / 2) * error
    limits = {"low": mean - half_width, "high": mean + half_width}
    columns = {"estimate": mean, "error": error, "df": pooled_df}
    return pd.DataFrame(columns | limits | {"missing_share": missing_fraction})
