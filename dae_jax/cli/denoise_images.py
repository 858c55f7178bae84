"""Plans output paths for `dae denoise`, denoises image files, and reports skips and failures."""

import os
import pathlib
import sys
import warnings
from collections.abc import Callable

import numpy as np
from tqdm import tqdm

from dae_jax.errors import DaeError, escape_control_characters
from dae_jax.io import image_files
from dae_jax.signals import collection

# Maps (frames, file name, data range) to the denoised frames.
DenoiseFunction = Callable[[np.ndarray, str, float | None], np.ndarray]
_MAX_LISTED_NAMES = 50


def plan_outputs(
    input_path: pathlib.Path, output_path: pathlib.Path, overwrite: bool
) -> dict[pathlib.Path, pathlib.Path]:
    """Computes and validates every output path, so that errors are raised before training.

    Args:
        input_path: An image file, or a directory of them.
        output_path: An output directory, or an output file if `input_path` is a file.
        overwrite: Whether existing files in an output directory may be replaced.

    Returns:
        The output path of each input file.

    Raises:
        DaeError: If an output would change the image format, overwrite an input, conflict with a
            directory or a file, or replace an existing file while `overwrite` is false.
    """
    source_paths = collection.list_image_files(input_path)
    is_file_output = input_path.is_file() and bool(output_path.suffix) and not output_path.is_dir()
    if is_file_output:
        image_format, suffix = image_files.detect_format(input_path), output_path.suffix.lower()
        if suffix != input_path.suffix.lower() and image_files.FORMATS.get(suffix) != image_format:
            suffixes = [key for key, name in image_files.FORMATS.items() if name == image_format]
            raise DaeError(
                f"{input_path} is {image_format}, and its format is preserved: change the "
                f"extension of {output_path} to {suffixes[0]}."
            )
        output_paths = {input_path: output_path}
    elif image_files.is_image_file(output_path) and not output_path.is_dir():
        raise DaeError(f"{input_path} is a directory, so {output_path} must be a directory too.")
    else:
        output_paths = {path: output_path / name for name, path in source_paths.items()}
    input_ids = set(map(_get_file_id, output_paths))
    for target_path in output_paths.values():
        is_inside_input = target_path.resolve().is_relative_to(input_path.resolve())
        is_inside_input &= input_path.is_dir()
        if is_inside_input or (target_path.exists() and _get_file_id(target_path) in input_ids):
            raise DaeError(f"{target_path} is the input, or is inside it: choose another output.")
        if target_path.is_dir():
            raise DaeError(f"{target_path} is a directory: choose another output.")
        if not (parent := next(path for path in target_path.parents if path.exists())).is_dir():
            raise DaeError(f"{parent} is a file, not a directory: choose another output.")
    existing_paths = list(filter(os.path.lexists, output_paths.values()))
    if existing_paths and not (overwrite or is_file_output):
        raise DaeError(
            f"{output_path} already contains {_format_paths(existing_paths, output_path)}: choose "
            "another output, or pass --overwrite."
        )
    return output_paths


def report_skipped_files(input_path: pathlib.Path) -> None:
    """Prints a warning that lists the hidden and non-image entries of the directory `input_path`.

    Nothing is printed if `input_path` is a file or has no such entries.
    """
    if input_path.is_dir() and (skipped_paths := image_files.scan_directory(input_path)[1]):
        _print_message(
            f"warning: Skipped in {input_path}, as hidden or not a {image_files.FORMAT_NAMES} "
            f"file: {_format_paths(skipped_paths, input_path)}."
        )


def denoise_files(denoise_stack: DenoiseFunction, files: dict[pathlib.Path, pathlib.Path]) -> None:
    """Denoises image files, and continues with the remaining files if one of them fails.

    Args:
        denoise_stack: The function that denoises one stack of frames.
        files: The output path of each input file.

    Raises:
        DaeError: After the last file, if any file failed.
    """
    error_messages = []
    for input_path, output_path in tqdm(files.items(), "denoise", unit=" files", delay=1):
        try:
            with warnings.catch_warnings(record=True) as caught_warnings:
                image, name = image_files.read_image_file(input_path), str(input_path)
                stacks = [
                    denoise_stack(stack.values, name, stack.data_range) for stack in image.stacks
                ]
            messages = dict.fromkeys(str(warning.message) for warning in caught_warnings)
            for message in [*messages, *image.write_copy(output_path, stacks)]:
                _print_message(f"warning: {input_path}: {message}")
        except DaeError as error:
            error_messages.append(format_error(error, input_path))
    if error_messages:
        for error_message in error_messages[:-1]:
            _print_message(f"error: {error_message}")
        summary = f" Wrote {len(files) - len(error_messages):,} of {len(files):,} files."
        raise DaeError(error_messages[-1] + summary * (len(files) > 1))


def format_error(error: DaeError, path: pathlib.Path) -> str:
    """Returns the message of `error`, prefixed with `path` unless the message contains `path`."""
    return str(error) if f" {path}" in f" {error}" else f"{path}: {error}"


def _get_file_id(path: pathlib.Path) -> tuple[int, int]:
    stat_result = path.stat()
    return stat_result.st_dev, stat_result.st_ino


def _format_paths(paths: list[pathlib.Path], directory: pathlib.Path) -> str:
    names = ", ".join(path.relative_to(directory).as_posix() for path in paths[:_MAX_LISTED_NAMES])
    omitted_count = len(paths) - _MAX_LISTED_NAMES
    return f"{names} and {omitted_count:,} more" if omitted_count > 0 else names


def _print_message(message: str) -> None:
    tqdm.write(escape_control_characters(message), sys.stderr)
