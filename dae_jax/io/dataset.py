"""Containers for the training and test data of a run."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from dae_jax.errors import DaeError
from dae_jax.io.rows import make_fixed_permutation
from dae_jax.tables import arrow
from dae_jax.tables.streaming import StreamedTable


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Input rows, with optional labels and sample weights.

    Attributes:
        x: The inputs: an array, a memory map, a sparse matrix or a data frame.
        y: One label per row. None or NaN marks a row as unlabelled.
        weights: One non-negative weight per row, which scales its term of the supervised loss.

    Raises:
        DaeError: If `x` is empty, has fewer than two dimensions or is a non-numeric array; if `y`
            or `weights` does not have one value per row; or if a weight is invalid.
    """

    x: Any
    y: Any = None
    weights: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.x, StreamedTable):
            object.__setattr__(self, "x", validate_rows(self.x))
        if self.weights is not None:
            weights, shape = np.asarray(self.weights, np.float64), (len(self),)
            if weights.shape != shape:
                raise DaeError(f"Sample weights have shape {weights.shape}: pass shape {shape}.")
            if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
                raise DaeError("Sample weights must be finite, non-negative, and not all zero.")
            object.__setattr__(self, "weights", weights)
        if self.y is None:
            return
        # NumPy would convert NaN in a list of strings to the string "nan".
        y = np.asarray(pd.Series(self.y) if isinstance(self.y, list | tuple) else self.y)
        if np.ma.is_masked(self.y):
            y = np.where(self.y.mask, np.nan, y.astype(object))
        y = y[:, 0] if y.shape[1:] == (1,) else y
        if y.shape != (len(self),):
            raise DaeError(f"Got {len(self)} rows but labels of shape {y.shape}: pass one per row.")
        object.__setattr__(self, "y", y)

    def __len__(self) -> int:
        return self.x.shape[0]


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """The data splits that are passed to `dae_jax.train`.

    Attributes:
        train: The training split, from which validation rows are held out.
        test: The test split, which is used only for evaluation.
        unlabelled: Additional rows without labels, which are used for pretraining.
        published_valid: The size of a named dataset's published validation split, which consists
            of the last rows of `train`.
        name: The name that appears in messages and directory names.
        source: "generated" if this library generated a named dataset's rows, else "original".
    """

    train: Split
    test: Split | None = None
    unlabelled: Any = None
    published_valid: int | None = None
    name: str = "data"
    source: str = "original"


def build_dataset(arrays: dict[str, Any], **attributes: Any) -> Dataset:
    """Returns a dataset with `attributes`; the keys of `arrays` are `x_train`, `y_test` etc."""
    test_split = Split(arrays["x_test"], arrays.get("y_test")) if "x_test" in arrays else None
    return Dataset(Split(arrays["x_train"], arrays.get("y_train")), test_split, **attributes)


def validate_rows(x: Any) -> Any:
    """Returns `x` as an array, a CSR matrix or a data frame, avoiding a copy where possible.

    Raises:
        DaeError: If `x` has fewer than two dimensions, is empty, or is a non-numeric array.
    """
    if scipy.sparse.issparse(x):
        x = scipy.sparse.csr_array(x)
    elif arrow.is_arrow_table(x):
        x = arrow.convert_to_frame(x)
    elif isinstance(x, np.ma.MaskedArray) and x.dtype.kind in "biuf":
        x = np.where(x.mask, np.nan, x.data) if x.mask.any() else x.data
    elif not isinstance(x, pd.DataFrame):
        x = np.asanyarray(x)
    if x.ndim < 2:
        raise DaeError(f"The data has shape {x.shape}: reshape it to [rows, columns].")
    if 0 in x.shape:
        raise DaeError(f"The data is empty (shape {x.shape}): pass at least one row and column.")
    if not isinstance(x, pd.DataFrame) and x.dtype.kind not in "biuf":
        raise DaeError(f"The array has dtype {x.dtype}, not real numbers: pass text as a table.")
    return x


def concatenate_rows(arrays: list[Any]) -> Any:
    """Concatenates dense or sparse `arrays` along the row axis.

    Returns:
        A CSR matrix if any input is sparse, or else an array with the first input's row shape.
        A single input is returned unchanged.

    Raises:
        DaeError: If the inputs have different numbers of columns.
    """
    if len(arrays) == 1:
        return arrays[0]
    column_counts = [int(np.prod(array.shape[1:])) for array in arrays]
    if len(set(column_counts)) > 1:
        raise DaeError(
            f"The inputs have different column counts, {column_counts}: pass the same columns."
        )
    if any(map(scipy.sparse.issparse, arrays)):
        return scipy.sparse.vstack(arrays, format="csr")
    return np.concatenate([np.reshape(array, (-1, *arrays[0].shape[1:])) for array in arrays])


def draw_stratified_sample(groups: np.ndarray, size: int) -> np.ndarray:
    """Draws a deterministic sample in which each group is represented proportionally.

    Args:
        groups: The group label of each row.
        size: The maximum number of rows to draw. The sample never contains all rows of a group.

    Returns:
        The sorted indices of the sampled rows.
    """
    permutation = make_fixed_permutation(len(groups))
    grouped_rows = pd.Series(groups[permutation]).groupby(groups[permutation])
    quantiles = ((grouped_rows.cumcount() + 1) / grouped_rows.transform("size")).to_numpy()
    selected_indices = np.argsort(quantiles, kind="stable")[:size]
    return np.sort(permutation[selected_indices[quantiles[selected_indices] < 1]])
