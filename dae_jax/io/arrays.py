"""Readers of array files: .npy, .npz (dense or SciPy sparse), .amat and IDX."""

import gzip
import itertools
import math
import pathlib
import re
import warnings
from typing import IO, Any

import numpy as np
import scipy.sparse

from dae_jax.errors import DaeError
from dae_jax.io.dataset import Dataset, Split, build_dataset

_IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_IDX_PATTERN = re.compile(r"[-.]idx\d?(-\w+)?(\.gz)?$|ubyte(\.gz)?$", re.IGNORECASE)


def get_format_extension(path: pathlib.Path) -> str:
    """Returns the lowercase extension that identifies the file format of `path`.

    A `.gz` suffix is ignored, so `Data.CSV.gz` gives `.csv`. An IDX file name, such as
    `train-images-idx3-ubyte`, gives `.idx`.
    """
    name = path.name.lower()
    return ".idx" if _IDX_PATTERN.search(name) else pathlib.Path(name.removesuffix(".gz")).suffix


def open_binary(path: pathlib.Path) -> Any:
    """Opens `path` for binary reading, with decompression if its extension is `.gz`."""
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def read_idx(path: pathlib.Path) -> np.ndarray:
    """Returns the array in the IDX file at `path`, which may be compressed with gzip.

    Raises:
        ValueError: If the header is invalid or does not match the length of the data.
    """
    with open_binary(path) as file:
        content = file.read()
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _IDX_DTYPES:
        raise ValueError("the IDX header is invalid")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    values = np.frombuffer(content, _IDX_DTYPES[content[2]], offset=4 + shape.nbytes)
    return values.reshape(shape.tolist())


def read_amat(file: IO[bytes]) -> np.ndarray:
    """Parses `file`, which has one whitespace-separated row per line, as a 2-D float32 array."""
    with warnings.catch_warnings(action="ignore"):  # `Split` rejects an empty file later.
        return np.loadtxt(file, np.float32, ndmin=2)


def read_npy(path: pathlib.Path) -> np.ndarray:
    """Returns a read-only memory map of the .npy file at `path`."""
    return np.load(path, mmap_mode="r")


def _load_idx_dataset(path: pathlib.Path) -> Dataset:
    """Returns a dataset whose training inputs are the array in the IDX file at `path`.

    Labels are read from the same directory if it has a file whose name is `path.name` with "images"
    replaced by "labels" and "idx3" by "idx1", which is the MNIST convention.
    """
    label_path = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
    has_labels = label_path != path and label_path.exists()
    return Dataset(Split(read_idx(path), read_idx(label_path) if has_labels else None))


def _load_amat_dataset(path: pathlib.Path) -> Dataset:
    """Loads the .amat file at `path`.

    A `#sizes: INPUTS TARGETS …` header declares the numbers of input and target columns. If there
    is one target column and it contains integers, it is the label. Without that header, the last
    column is the label, unless it has non-integer values, it is the only column, or the column
    count is a square number of at least 64, which indicates a flattened image.

    Returns:
        A dataset with only a training split.

    Raises:
        ValueError: If the header declares more columns than the rows have.
    """
    with open_binary(path) as file:
        comments = b"".join(itertools.takewhile(re.compile(rb"\s*(#|$)").match, file))
        file.seek(0)
        values = read_amat(file)
    row_width = values.shape[1]
    if sizes_match := re.search(rb"^#sizes:\s*(\d+)\s+(\d+)", comments, re.MULTILINE):
        input_count, target_count = map(int, sizes_match.groups())
        if (column_count := input_count + target_count) > row_width:
            raise ValueError(f"#sizes declares {column_count} columns, but rows have {row_width}")
        x, y = values[:, :input_count], values[:, input_count] if target_count == 1 else None
        if y is None or (y % 1 > 0).any():
            return Dataset(Split(x))
        return Dataset(Split(x, y if np.isnan(y).any() else y.astype(int)))
    is_square = row_width >= 64 and math.isqrt(row_width) ** 2 == row_width
    if is_square or row_width < 2 or (values[:, -1] % 1 != 0).any():
        return Dataset(Split(values))
    return Dataset(Split(values[:, :-1], values[:, -1].astype(int)))


def _load_npz_dataset(path: pathlib.Path) -> Dataset:
    with np.load(path) as archive:
        if {"format", "shape", "data"} <= set(archive):
            return Dataset(Split(scipy.sparse.load_npz(path)))
        arrays = {key.lower(): archive[key] for key in archive}
    if len(arrays) == 1:
        return Dataset(Split(*arrays.values()))
    arrays = {f"{key}_train" if key in ("x", "y") else key: array for key, array in arrays.items()}
    if "x_train" not in arrays:
        raise DaeError(
            f"{path} contains {', '.join(arrays) or 'no arrays'}: name the arrays x_train and, "
            "optionally, y_train, x_test and y_test."
        )
    return build_dataset(arrays)


READERS = {
    ".npy": lambda path: Dataset(Split(read_npy(path))),
    ".npz": _load_npz_dataset,
    ".amat": _load_amat_dataset,
    ".idx": _load_idx_dataset,
}
