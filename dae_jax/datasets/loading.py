"""Loading and streaming of the dataset name or path that `--data` specifies."""

import contextlib
import dataclasses
import functools
import os
import pathlib
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError

from dae_jax.datasets.label_column import extract_label_column
from dae_jax.datasets.named import DATASET_NAMES, load_named_dataset
from dae_jax.errors import DaeError, lookup_option, summarize_error
from dae_jax.io import arrays, image_files, table_files
from dae_jax.io.dataset import Dataset, Split
from dae_jax.io.files import PathLike, parse_local_path
from dae_jax.io.image_files import FORMAT_NAMES
from dae_jax.io.parquet import ParquetTable
from dae_jax.tables.streaming import get_table_sample, load_or_sample_table
from dae_jax.tables.value_formats import MissingTokens

# A TFDS name, with an optional configuration and version.
_TFDS_NAME_PATTERN = re.compile(r"[\w-]+(/[\w.-]+)?(:[\d.*]+)?")
_READ_ERRORS = (
    ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error, pa.ArrowException, CalamineError,
)  # fmt: skip


def load_dataset(
    data: PathLike,
    test_data: PathLike | None = None,
    *,
    label: str | None = None,
    label_file: PathLike | None = None,
    test_label_file: PathLike | None = None,
    unlabelled_data: PathLike | None = None,
    header: bool | None = None,
    data_dir: PathLike | None = None,
    missing: MissingTokens = None,
    stream: bool | None = False,
) -> Dataset:
    """Loads a named dataset or a file, as `dae train` does.

    Args:
        data: A dataset name such as "mnist", or the path of a table or an array.
        test_data: A name or path that replaces the test split of `data`.
        label: The name of a table's label column.
        label_file: The path of the labels of an array, in .npy or IDX format.
        test_label_file: The path of the labels of `test_data`.
        unlabelled_data: The name or path of additional rows for pretraining.
        header: Whether the first row of a text table is a header. If None, it is detected.
        data_dir: The directory that is searched for archives before downloading.
        missing: The tokens that mark a missing label, instead of the default tokens.
        stream: Whether tables remain on disk, for `train` to read in chunks. If None, only large
            tables are streamed.

    Returns:
        The dataset, with unscaled values. `train` scales them.

    Raises:
        DaeError: If a source is unknown or unreadable, or an argument does not apply to it.

    Examples:
        >>> load_dataset("digits").train.x.shape
        (1440, 8, 8)
    """
    if test_label_file and not test_data:
        raise DaeError("test_label_file has no effect without test_data: pass both.")
    if not is_table(data) and (label is not None or header is not None):
        raise DaeError(f"label and header apply to tables, but {data} is not one: see label_file.")
    if stream and not any(is_table(name) for name in (data, test_data, unlabelled_data) if name):
        raise DaeError(f"stream applies to tables, but {data} is not a table: omit stream.")
    load_source = functools.partial(_load_source, header=header, data_dir=data_dir, stream=stream)
    dataset = load_source(data)
    train_split = _attach_labels(dataset.train, label, label_file, missing)
    test_split = dataset.test
    if test_data:
        test_dataset = load_source(test_data)
        test_split = test_dataset.test or test_dataset.train
        test_split = _attach_labels(test_split, label, test_label_file, missing)
    unlabelled = load_source(unlabelled_data).train.x if unlabelled_data else None
    return dataclasses.replace(dataset, train=train_split, test=test_split, unlabelled=unlabelled)


def is_image_source(data: Any) -> bool:
    """Returns whether `data` is the path of an image file or of a directory that contains one."""
    if not isinstance(data, str | os.PathLike):
        return False
    path = parse_local_path(data)
    if str(data) in DATASET_NAMES or is_table(path):
        return False
    if path.is_dir():
        return bool(image_files.scan_directory(path)[0])
    return image_files.is_image_file(path)


def load_signals(data: PathLike, header: bool | None, data_dir: PathLike | None) -> Any:
    """Loads images or signals for `train`.

    Args:
        data: A dataset name, or the path of an image, a directory of images, an array or a table.
        header: Whether the first row of a text table is a header. If None, it is detected.
        data_dir: The directory that is searched for archives before downloading.

    Returns:
        An array or a data frame; for image files, their path, so that they are read lazily.

    Raises:
        DaeError: If `data` is unreadable, is a directory without images, or is a table with a
            blank row between its data rows.
    """
    path = parse_local_path(data)
    if is_image_source(data):
        return path
    if arrays.get_format_extension(path) == ".npy":
        with convert_read_errors(path):
            return arrays.read_npy(path)
    if is_table(data):
        table = open_table(path, header)
        indices = np.hstack([[], *(chunk.index for chunk in _read_frames(table))])
        for i in getattr(table, "blank_row_indices", ()) if len(indices) else ():
            if indices[0] < i < indices[-1]:
                raise DaeError(
                    f"Data row {i + 1} of {path} is blank, and skipping it would shift "
                    "the signal: enter its values, or remove the row."
                )
    elif path.is_dir() and str(data) not in DATASET_NAMES:
        raise DaeError(f"{data} contains no {FORMAT_NAMES} file: check the path.")
    return load_dataset(data, header=header, data_dir=data_dir).train.x


def open_table(data: PathLike, header: bool | None) -> table_files.Table:
    """Calls `table_files.open_table` on `data`, and raises `DaeError` if it is unreadable."""
    with convert_read_errors(path := parse_local_path(data)):
        return table_files.open_table(path, header)


def select_inputs(dataset: Dataset, split: str, data: PathLike) -> list[Any]:
    """Returns the inputs of `split` ("train", "test" or "all") of the `dataset` named `data`."""
    train, test = dataset.train, dataset.test
    splits: dict[str, list[Any]] = {"train": [train], "test": [test], "all": [train, test]}
    if not (inputs := [subset.x for subset in lookup_option("split", split, splits) if subset]):
        raise DaeError(f"{data} has no test split: omit split.")
    return inputs


@dataclasses.dataclass(frozen=True)
class RowStream:
    """Input rows for inference, in chunks.

    Attributes:
        chunks: The arrays or data frames, in row order.
        row_count: The total number of rows, if it is known in advance.
        table: The table file that the chunks are read from, or None for any other source.
    """

    chunks: Iterator[Any]
    row_count: int | None = None
    table: table_files.Table | None = None


def open_stream(
    data: PathLike, chunk_size: int, split: str, header: bool | None, data_dir: PathLike | None
) -> RowStream:
    """Opens `data` for reading in chunks. Tables and .npy files are never fully loaded.

    Args:
        data: A dataset name, or the path of a table or an array.
        chunk_size: The maximum number of rows in a chunk.
        split: "train", "test" or "all". A table accepts only "all".
        header: Whether the first row of a text table is a header. If None, it is detected.
        data_dir: The directory that is searched for archives before downloading.

    Returns:
        The stream of the rows of `split`.

    Raises:
        DaeError: If `data` is unreadable or does not have `split`.
    """
    if is_table(data):
        if split != "all":
            raise DaeError("split has no effect on a table: omit split.")
        table = open_table(data, header)
        row_count = table.row_count if isinstance(table, ParquetTable) else None
        return RowStream(_split_chunks(_read_frames(table), chunk_size), row_count, table)
    inputs = select_inputs(load_dataset(data, header=header, data_dir=data_dir), split, data)
    row_count = sum(x.shape[0] for x in inputs)
    if isinstance(inputs[0], np.memmap):
        # A new memory map for each chunk releases the pages that have been read.
        path, starts = parse_local_path(data), range(0, row_count, chunk_size)
        return RowStream((arrays.read_npy(path)[i : i + chunk_size] for i in starts), row_count)
    return RowStream(_split_chunks(iter(inputs), chunk_size), row_count)


def _read_frames(table: table_files.Table) -> Iterator[pd.DataFrame]:
    with convert_read_errors(table.path):
        yield from table.read_chunks()


def _split_chunks(inputs: Iterator[Any], chunk_size: int) -> Iterator[Any]:
    return (x[i : i + chunk_size] for x in inputs for i in range(0, x.shape[0], chunk_size))


def is_table(data: PathLike) -> bool:
    """Returns whether `data` is the path of a table, and not the name of a built-in dataset."""
    return str(data) not in DATASET_NAMES and table_files.is_table(parse_local_path(data))


@contextlib.contextmanager
def convert_read_errors(path: pathlib.Path) -> Iterator[None]:
    """Converts the exceptions of a file reader to a one-line `DaeError` that names `path`."""
    if not path.exists():
        raise DaeError(f"There is no file {path}: check the path.")
    try:
        yield
    except DaeError:
        raise
    except _READ_ERRORS as error:
        hint = "Check that it is complete and that its format matches its extension."
        if re.search("utf-?8", str(error), re.IGNORECASE):
            hint = "Save it as UTF-8."
        summary = summarize_error(error).rstrip(".")
        raise DaeError(f"Cannot read {path}: {summary}. {hint}") from error


def _load_source(
    data: PathLike, header: bool | None, data_dir: PathLike | None, stream: bool | None
) -> Dataset:
    """Loads `data` as a dataset name or a file path, without extracting labels from a table."""
    path, name = parse_local_path(data), str(data)
    if is_image_source(data):
        raise DaeError(f"Only task denoise reads image files: stack the images of {data} as .npy.")
    reader = arrays.READERS.get(arrays.get_format_extension(path))
    is_file = reader or path.is_file() or is_table(path)
    if name in DATASET_NAMES or (_TFDS_NAME_PATTERN.fullmatch(name) and not is_file):
        directory = data_dir or os.environ.get("DAE_DATA_DIR")
        if directory and not parse_local_path(directory).is_dir():
            raise DaeError(f"The data directory {directory} does not exist: check data_dir.")
        return load_named_dataset(name, parse_local_path(directory) if directory else None)
    with convert_read_errors(path):
        if is_table(path):
            read_frames = functools.partial(_read_frames, table_files.open_table(path, header))
            dataset = Dataset(Split(load_or_sample_table(read_frames, stream)))
            table_files.check_no_total_row(get_table_sample(dataset.train.x), path)
        elif reader:
            dataset = reader(path)
        else:
            extensions = ", ".join([*arrays.READERS, *table_files.EXTENSIONS])
            raise DaeError(f"Unknown format of {path}: use one of {extensions}.")
    return dataclasses.replace(dataset, name=path.name.split(".")[0])


def _attach_labels(
    split: Split, label: str | None, label_file: PathLike | None, missing: MissingTokens
) -> Split:
    """Returns `split` with labels from the column `label` or from `label_file`, if one is set."""
    if label is not None and label_file:
        raise DaeError("label and label_file are mutually exclusive: omit one.")
    if label_file:
        path = parse_local_path(label_file)
        is_idx = arrays.get_format_extension(path) == ".idx"
        with convert_read_errors(path):
            return Split(split.x, arrays.read_idx(path) if is_idx else arrays.read_npy(path))
    if label is None or not isinstance(get_table_sample(split.x), pd.DataFrame):
        return split
    return extract_label_column(split.x, label, missing)
