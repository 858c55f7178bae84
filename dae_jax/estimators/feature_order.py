"""Reorders table columns for transformers whose output has the same columns as their input.

scikit-learn names and joins output columns by position, while models match them by name.
"""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import sklearn

from dae_jax.errors import DaeError
from dae_jax.tables import arrow
from dae_jax.tables.columns import match_columns, normalize_name


def get_output_container(estimator: Any) -> str:
    """Returns the output container of `estimator`: "default", "pandas" or "polars"."""
    config = getattr(estimator, "_sklearn_output_config", {})
    return config.get("transform", sklearn.get_config()["transform_output"])


def order_columns(x: Any, fitted_names: Sequence[str], container: str) -> Any:
    """Returns the table `x` with the columns `fitted_names` first, in that order.

    Args:
        x: A pandas, Polars or Arrow table. Any other input is returned unchanged.
        fitted_names: The columns that `fit` received; empty if it received an array.
        container: The result of `get_output_container`. Unless it is "default", `x` must have
            exactly the columns `fitted_names`.

    Returns:
        `x` with its columns reordered; as a pandas frame if scikit-learn would have to convert it.

    Raises:
        DaeError: If `container` is not "default", and a column of `x` is absent or unexpected.
    """
    require_exact_match = container != "default"
    is_other_library = arrow.is_arrow_table(x) and not type(x).__module__.startswith(container)
    if require_exact_match and is_other_library:
        # scikit-learn converts other libraries' tables without their column types.
        x = arrow.convert_to_frame(x)
    if not len(fitted_names) or not (isinstance(x, pd.DataFrame) or arrow.is_arrow_table(x)):
        return x
    names = list(getattr(x, "column_names", x.columns) if arrow.is_arrow_table(x) else x.columns)
    empty_frame = pd.DataFrame(columns=pd.Index(names, dtype=object, tupleize_cols=False))
    if not require_exact_match:
        # The model raises an error later if one of its input columns is absent.
        present_names = {normalize_name(str(name)) for name in names}
        fitted_names = [name for name in fitted_names if normalize_name(name) in present_names]
    ordered_names = match_columns(empty_frame, list(fitted_names))
    extra_names = list(empty_frame.columns.drop(ordered_names))
    if extra_names and require_exact_match:
        raise DaeError(
            f"Column {extra_names[0]!r} was not passed to fit, and set_output names only the "
            "fitted columns: remove it, or use set_output(transform='default')."
        )
    output_names = ordered_names + extra_names
    return x[output_names] if isinstance(x, pd.DataFrame) else x.select(output_names)
