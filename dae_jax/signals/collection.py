"""Reads images and signals from files, arrays or tables as [frames, *spatial, channels]."""

import dataclasses
import os
import pathlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from dae_jax.config import Config, as_tuple
from dae_jax.datasets.loading import is_image_source
from dae_jax.errors import DaeError, lookup_option
from dae_jax.io import image_files
from dae_jax.io.dataset import Dataset
from dae_jax.io.files import parse_local_path
from dae_jax.io.image_files import ImageStack
from dae_jax.preprocessing.raw_values import match_column_names, parse_frame
from dae_jax.preprocessing.write_back import replace_values
from dae_jax.tables import arrow, value_formats
from dae_jax.tables.columns import Column
from dae_jax.tables.schema import infer_columns

# For each layout: the number of spatial axes, and whether the first axis indexes frames.
LAYOUTS = {"image": (2, False), "images": (2, True), "signal": (1, False), "signals": (1, True)}
_MAX_CHANNEL_COUNT = 64


class NoValidPixelsError(DaeError):
    """Every pixel of an image file is nodata."""


@dataclasses.dataclass(frozen=True)
class SignalCollection:
    """Named stacks of frames, which are read on demand.

    Attributes:
        spatial_rank: The number of spatial axes: 1 for signals, and 2 for images.
        readers: For each name, a function that reads the stack.
        columns: The table column of each channel; empty if the data is not a table.
    """

    spatial_rank: int
    readers: Mapping[str, Callable[[], ImageStack]]
    columns: tuple[Column, ...] = ()

    def read_stack(self, name: str) -> ImageStack:
        """Returns the validated stack with the key `name`."""
        stack = self.readers[name]()
        validate_stack(stack.values, name)
        return stack


def list_image_files(path: pathlib.Path) -> dict[str, pathlib.Path]:
    """Returns the paths of the image files at `path`, keyed by file name or relative path.

    `path` is either one image file or a directory that is searched for image files.

    Raises:
        DaeError: If `path` does not exist.
    """
    if not path.exists():
        raise DaeError(f"There is no file {path}: check the path.")
    if not path.is_dir():
        return {path.name: path}
    return {file.relative_to(path).as_posix(): file for file in image_files.scan_directory(path)[0]}


def open_collection(
    data: Any, config: Config, paired_inputs: SignalCollection | None = None
) -> SignalCollection:
    """Opens images or signals without reading any image file.

    Args:
        data: The path of an image or a directory; an array, a list of arrays, or a table.
        config: The configuration, of which `layout`, `ignore` and `decimal` are used.
        paired_inputs: The collection of inputs, if `data` contains their targets. A target table is
            read with the columns of this collection.

    Returns:
        A collection with one stack for each file, list item, array or table.

    Raises:
        DaeError: If the path has no image, the layout is ambiguous, or the table has no signal.
    """
    data = data.train.x if isinstance(data, Dataset) else data
    data = arrow.convert_to_frame(data) if arrow.is_arrow_table(data) else data
    if is_image_source(data):
        paths = list_image_files(parse_local_path(data))
        readers = {name: partial(_read_largest_stack, path) for name, path in paths.items()}
        return SignalCollection(2, readers)
    if isinstance(data, str | os.PathLike):
        raise DaeError(f"{data} contains no {image_files.FORMAT_NAMES} file: check the path.")
    if isinstance(data, pd.DataFrame):
        paired_columns = paired_inputs.columns if paired_inputs else ()
        columns = paired_columns or select_signal_columns(data, config)
        values = read_table_signal(data, columns)
        return SignalCollection(1, {"the table": lambda: ImageStack(values)}, columns)
    if isinstance(data, list | tuple) and data and np.ndim(data[0]):
        default_layout = "signal" if _is_signal_shape(np.shape(data[0])) else "image"
        layout = (config.layout or default_layout).rstrip("s")
        items = {f"item {i}": item for i, item in enumerate(data)}
    else:
        layout, items = config.layout or infer_layout(np.shape(data)), {"the array": data}
    stacks = {name: reshape_to_stack(np.asanyarray(item), layout) for name, item in items.items()}
    readers = {name: partial(ImageStack, stack) for name, stack in stacks.items()}
    return SignalCollection(LAYOUTS[layout][0], readers)


def match_targets(inputs: SignalCollection, targets: SignalCollection) -> SignalCollection:
    """Returns the stacks of `targets`, keyed by the names of the matching stacks of `inputs`.

    Names that do not match exactly are compared without their extensions and letter case.

    Raises:
        DaeError: If an input has no matching target.
    """
    # A single target matches a single input under any name.
    names = inputs.readers if len(inputs.readers) == len(targets.readers) == 1 else targets.readers
    reader_by_stem = dict(zip(map(_get_stem, names), targets.readers.values(), strict=True))
    reader_by_stem = reader_by_stem if len(reader_by_stem) == len(targets.readers) else {}
    readers = {}
    for name in inputs.readers:
        if (reader := targets.readers.get(name, reader_by_stem.get(_get_stem(name)))) is None:
            raise DaeError(f"{name} has no target of the same name: add one, or remove the input.")
        readers[name] = reader
    return SignalCollection(targets.spatial_rank, readers)


def infer_layout(shape: tuple[int, ...]) -> str:
    """Returns the layout that `shape` implies, or raises `DaeError` if it is ambiguous."""
    if _is_signal_shape(shape):
        return "signal"
    if len(shape) == 4 or (len(shape) == 3 and min(shape[1:]) >= 8):
        return "images"
    if len(shape) == 3 and shape[2] == 3 and max(shape[:2]) <= 4 * min(shape[:2]):
        return "image"
    raise DaeError(
        f"An array of shape {shape} could be images or signals: set layout to image, images "
        "(one for each row), signal (with a column for each channel) or signals (one for each row)."
    )


def reshape_to_stack(array: np.ndarray, layout: str) -> np.ndarray:
    """Returns a view of `array`, which is in `layout`, as [frames, *spatial, channels]."""
    spatial_rank, has_frame_axis = lookup_option("layout", layout, LAYOUTS)
    stack = array if has_frame_axis else array[None]
    if stack.ndim not in (spatial_rank + 1, spatial_rank + 2):
        raise DaeError(f"The shape {array.shape} does not match layout={layout}: change either.")
    return stack if stack.ndim == spatial_rank + 2 else stack[..., None]


def validate_stack(stack: np.ndarray, name: str) -> np.ndarray:
    """Returns `stack` unchanged after validating it. Error messages refer to it as `name`.

    Raises:
        DaeError: If `stack` is empty or not numeric, has more than `_MAX_CHANNEL_COUNT` channels,
            or has missing or infinite values.
    """
    if stack.dtype.kind not in "iuf" or not stack.size:
        raise DaeError(f"There are no numbers in {name} (size {stack.size}, dtype {stack.dtype}).")
    if stack.shape[-1] > _MAX_CHANNEL_COUNT:
        raise DaeError(
            f"There are {stack.shape[-1]:,} channels in {name}, and the limit is "
            f"{_MAX_CHANNEL_COUNT}: put channels on the last axis, or set layout."
        )
    if np.ma.is_masked(stack) or not np.isfinite([stack.min(), stack.max()]).all():
        raise DaeError(f"There are missing or infinite values in {name}: impute them first.")
    return stack


def select_signal_columns(frame: pd.DataFrame, config: Config) -> tuple[Column, ...]:
    """Returns the numeric columns of `frame` that are signal channels.

    Binary columns, monotonic columns such as time, and the columns in `config.ignore` are excluded.

    Raises:
        DaeError: If no column remains.
    """

    def is_signal(column: Column) -> bool:
        if not column.is_numeric or column.binary_values:
            return False
        differences = np.diff(parse_frame(frame, [column])[:, 0])
        return bool((differences < 0).any() and (differences > 0).any())

    indices, ignored_names = np.arange(len(frame)), as_tuple(config.ignore)
    columns = infer_columns(frame, indices, ignored_names, (), config.decimal, None, False)
    if not (channels := tuple(filter(is_signal, columns))):
        raise DaeError("The table has no signal: no numeric column both rises and falls.")
    return channels


def read_table_signal(frame: pd.DataFrame, columns: tuple[Column, ...]) -> np.ndarray:
    """Returns `columns` of `frame` as [1, length, channels]; a missing value raises `DaeError`."""
    values = parse_frame(frame, columns)
    if len(invalid_indices := np.argwhere(~np.isfinite(values))):
        row_index, column_index = invalid_indices[0]
        raise DaeError(
            f"Column {columns[column_index].name!r} has no number in data row {row_index + 1}: "
            "impute the value, or train a model that ignores the column."
        )
    return values[None]


def write_table_signal(
    frame: pd.DataFrame, columns: tuple[Column, ...], signal: np.ndarray
) -> pd.DataFrame:
    """Returns a copy of `frame` with the [length, channels] `signal` written to `columns`."""
    output, write_mask = frame.copy(), np.ones(len(frame), bool)
    names = match_column_names(frame, columns)
    for column, name, values in zip(columns, names, signal.T, strict=True):
        dtype = getattr(frame[name].dtype, "numpy_dtype", frame[name].dtype)
        is_integer = dtype.kind in "iu"
        limits = (np.iinfo(dtype).min, np.iinfo(dtype).max) if is_integer else (-np.inf, np.inf)
        rounded_values = column.round_values(values, *limits)
        output[name] = replace_values(frame[name], write_mask, rounded_values, column)
    return output


def parse_numeric_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Returns a copy of `frame` in which columns of numeric strings are converted to numbers."""
    output = frame.copy()
    columns = infer_columns(frame, np.arange(len(frame)), dayfirst=False)
    for column, (name, series) in zip(columns, frame.items(), strict=True):
        if not (value_formats.has_numeric_dtype(series) or column.categories or column.time_format):
            unit = column.number_format.unit
            values = value_formats.parse_numbers(series, column.decimal_mark, None, unit)
            # Strings preserve the digits that float64 would lose.
            output[name] = series if values is None or (np.abs(values) >= 2**53).any() else values
    return output


def _read_largest_stack(path: pathlib.Path) -> ImageStack:
    if not (stacks := image_files.read_image_file(path).stacks):
        raise NoValidPixelsError(f"Every pixel of {path} is nodata or transparent: remove it.")
    return max(stacks, key=lambda stack: stack.values.size)


def _is_signal_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 or (len(shape) == 2 and shape[1] <= 8 < shape[0])


def _get_stem(name: str) -> str:
    return name.rpartition(".")[0].casefold()
