"""Input, output and model loading for the commands that apply a model."""

import dataclasses
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from absl import flags
from tqdm import tqdm

from dae_jax.cli import options
from dae_jax.datasets.loading import RowStream, load_dataset, open_stream
from dae_jax.errors import DaeError, escape_control_characters
from dae_jax.io import outputs
from dae_jax.io.dataset import Dataset, Split
from dae_jax.io.files import parse_local_path
from dae_jax.io.table_files import DelimitedTable, Table
from dae_jax.preprocessing import imputation_policy
from dae_jax.serialization.model_directory import load_model
from dae_jax.tasks.state import require_row_model
from dae_jax.trained_model import Model

_VALUES_PER_CHUNK = 2**22


def require_flags(command: str, flag_values: flags.FlagValues) -> None:
    """Raises `DaeError` if `flag_values` lacks a path flag that `command` requires."""
    for name in ["model"] * (command not in options.TRAINING_SETTINGS) + ["data", "output"]:
        if not flag_values[name].value:
            raise DaeError(f"dae {command} requires --{name}.")


def validate_output_path(
    output_name: str, input_name: str, suffixes: Sequence[str] = outputs.FORMATS
) -> pathlib.Path:
    """Checks the path of an output file.

    Args:
        output_name: The output path, as the user typed it.
        input_name: The value of --data.
        suffixes: The allowed file extensions.

    Returns:
        The output path.

    Raises:
        DaeError: If the extension of `output_name` is not in `suffixes`, or if the output path is
            the input file or is inside the input directory.
    """
    output_path, input_path = parse_local_path(output_name), parse_local_path(input_name)
    if output_path.suffix.lower() not in suffixes:
        raise DaeError(f"Unknown format of {output_path}: use one of {', '.join(suffixes)}.")
    if input_path.is_dir() and output_path.resolve().is_relative_to(input_path.resolve()):
        raise DaeError(f"{output_path} is inside the input: choose another output.")
    if output_path.exists() and input_path.exists() and output_path.samefile(input_path):
        raise DaeError(f"{output_path} is the input: choose another output.")
    return output_path


def load_stored_model(command: str, flag_values: flags.FlagValues) -> Model:
    """Loads the model that --model names.

    Args:
        command: The name of the command.
        flag_values: The parsed flags of `command`.

    Returns:
        The model, with --missing and --force_impute applied to its preprocessor.

    Raises:
        DaeError: If a training flag is set, or the model does not support `command`.
    """
    training_flags = set(options.TRAINING_SETTINGS.get(command, ())) - {"force_impute"}
    # With --draws, --seed also seeds the sampled imputations, so it applies to a stored model.
    training_flags -= {"seed"} if getattr(flag_values, "draws", None) else set()
    if unused_flags := sorted(name for name in training_flags if flag_values[name].present):
        raise DaeError(f"--{unused_flags[0]} has no effect with --model: pass it to dae train.")
    model = load_model(flag_values.model)
    if model.is_restoration and command == "denoise":
        return model
    require_row_model(model)
    preprocessor = model.preprocessor
    if flag_values.missing is not None:
        preprocessor = preprocessor.replace_missing_tokens(tuple(flag_values.missing))
    if forced_names := getattr(flag_values, "force_impute", None):
        columns = imputation_policy.force_imputation(preprocessor.columns, forced_names)
        preprocessor = dataclasses.replace(preprocessor, columns=columns)
    return dataclasses.replace(model, preprocessor=preprocessor)


def load_unlabelled_dataset(flag_values: flags.FlagValues) -> Dataset:
    """Returns the training split of `flag_values.data`, without its labels."""
    header, data_dir = flag_values.header, flag_values.data_dir
    dataset = load_dataset(flag_values.data, header=header, data_dir=data_dir, stream=None)
    return Dataset(Split(dataset.train.x), name=dataset.name)


def open_input_stream(model: Model, flag_values: flags.FlagValues) -> RowStream:
    """Returns a stream that reads `flag_values.data` in chunks of rows.

    The chunk size is chosen so that the inputs and hidden activations of `model` for one chunk
    total about `_VALUES_PER_CHUNK` values.
    """
    values_per_row = model.preprocessor.width + sum(layer.hidden for layer in model.layers)
    chunk_size = max(1, _VALUES_PER_CHUNK // values_per_row)
    header, data_dir = flag_values.header, flag_values.data_dir
    return open_stream(flag_values.data, chunk_size, flag_values.split, header, data_dir)


def track_row_progress(
    chunks: Iterator[Any], row_count: int | None, description: str
) -> Iterator[tuple[slice, Any]]:
    """Iterates over `chunks` while updating a progress bar.

    Args:
        chunks: The arrays or frames to iterate over.
        row_count: The total number of rows, or None if it is unknown.
        description: The label of the progress bar.

    Yields:
        The slice of row indices that a chunk covers, and the chunk.
    """
    start = 0
    with tqdm(total=row_count, unit=" rows", unit_scale=True, delay=1, desc=description) as bar:
        for chunk in chunks:
            yield slice(start, start := start + chunk.shape[0]), chunk
            bar.update(chunk.shape[0])


def write_output(
    path: pathlib.Path, chunks: Iterator[Any], source: Table | None, **write_options: Any
) -> None:
    """Writes `chunks` to `path`, and prints the sheet name and any dropped or escaped data.

    Args:
        path: The output file.
        chunks: The arrays or frames to write.
        source: The input table whose format is preserved, or None.
        **write_options: Keyword arguments of `outputs.write_chunks`.
    """
    for message in outputs.write_chunks(path, chunks, source, **write_options):
        print(escape_control_characters(message))


def report_blank_rows(stream: RowStream) -> None:
    """Prints the number of blank rows that the reader of `stream` skipped, if there were any."""
    if blank_indices := isinstance(stream.table, DelimitedTable) and stream.table.blank_row_indices:
        print(
            f"Skipped {len(blank_indices)} blank rows, the first being row {blank_indices[0] + 1}. "
            "To include a row whose values are all missing, write NA in one of its fields."
        )


def make_numbered_frame(array: np.ndarray, prefix: str, start: int) -> pd.DataFrame:
    """Returns `array` as a frame, with each row flattened to one dimension.

    Each column name is `prefix` followed by a number, and the numbers count up from `start`.
    """
    array = array.reshape(len(array), -1).astype(array.dtype.newbyteorder("="), copy=False)
    return pd.DataFrame(array, columns=[f"{prefix}{start + i}" for i in range(array.shape[1])])
