"""Storage of a tree of arrays and JSON values, as Orbax arrays and a JSON description."""

import functools
import json
import pathlib
import shutil
import zlib
from typing import Any

import jax
import numpy as np

from dae_jax.errors import DaeError, preserve_root_logger, summarize_error
from dae_jax.io.files import PARTIAL_PREFIX, convert_errors, defer_interrupts

FORMAT_VERSION = 5
DESCRIPTION_FILE = "description.json"
_ARRAY_KEY, _EMPTY_ARRAY_KEY = "__array__", "__empty_array__"


@defer_interrupts
def write_tree(directory: pathlib.Path, content_type: str, tree: dict[str, Any]) -> None:
    """Writes `tree` atomically, with a checksum for each array and for the description.

    Args:
        directory: The output directory. Its previous content is replaced.
        content_type: The type of content that `tree` represents, "model" or "checkpoint".
        tree: Nested dicts and lists of NumPy arrays and JSON values.

    Raises:
        DaeError: If the files cannot be written.
    """
    arrays = {}

    def extract_array(path: Any, leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        if not leaf.size:  # Orbax rejects empty arrays.
            return {_EMPTY_ARRAY_KEY: leaf.shape, "dtype": leaf.dtype.name}
        name = jax.tree_util.keystr(path, simple=True, separator="-")
        arrays[name] = np.asarray(leaf, order="C")
        return {_ARRAY_KEY: name, "crc32": zlib.crc32(arrays[name].data)}

    json_tree = jax.tree.map_with_path(extract_array, tree)
    description = {"format_version": FORMAT_VERSION, "kind": content_type, **json_tree}
    text = json.dumps(description | {"crc32": _compute_checksum(description)})
    directory = directory.absolute()
    staging_directory = directory.with_name(f"{PARTIAL_PREFIX}new-{directory.name}")
    backup_directory = directory.with_name(f"{PARTIAL_PREFIX}old-{directory.name}")
    for stale_directory in (staging_directory, backup_directory):
        shutil.rmtree(stale_directory, ignore_errors=True)
    try:
        staging_directory.mkdir(parents=True)
        if arrays:  # Orbax rejects an empty tree.
            with preserve_root_logger():
                _create_checkpointer().save(staging_directory / "arrays", arrays)
            # Orbax writes the directory's absolute path here, but checks only that the file exists.
            (staging_directory / "arrays" / "commit_success.txt").write_bytes(b"")
        (staging_directory / DESCRIPTION_FILE).write_text(text, encoding="utf-8")
    except Exception as error:  # Orbax raises many exception types for a full disk.
        shutil.rmtree(staging_directory, ignore_errors=True)
        raise DaeError(
            f"Cannot write the {content_type} {directory} ({summarize_error(error)[:100]}): "
            "check that the disk has room and that the directory is writable."
        ) from error
    if directory.exists():
        directory.rename(backup_directory)
    staging_directory.rename(directory)
    shutil.rmtree(backup_directory, ignore_errors=True)


@defer_interrupts
def read_tree(directory: pathlib.Path, content_type: str) -> dict[str, Any]:
    """Reads the tree that `write_tree` stored in `directory`, and verifies its checksums.

    Args:
        directory: The input directory.
        content_type: The expected type, "model" or "checkpoint".

    Returns:
        The stored tree. Its arrays are NumPy arrays, so it loads on any number of devices.

    Raises:
        DaeError: If the stored format version exceeds `FORMAT_VERSION`, or the stored content
            type is not `content_type`.
        ValueError: If a checksum does not match.
    """
    text = (directory / DESCRIPTION_FILE).read_text(encoding="utf-8")
    description = json.loads(text)
    version, checksum = description["format_version"], description.pop("crc32", None)
    if version > FORMAT_VERSION:
        raise DaeError(
            f"{directory} has format_version {version}, so it is from a newer dae-jax or is "
            "damaged: upgrade dae-jax to open it."
        )
    if checksum is not None and checksum != _compute_checksum(description):
        raise ValueError(f"checksum mismatch in {DESCRIPTION_FILE}")
    if (stored_type := description["kind"]) != content_type:
        raise DaeError(f"{directory} holds a {stored_type}, not a {content_type}: check the path.")

    @functools.cache
    def restore_arrays() -> Any:
        with preserve_root_logger():
            return _create_checkpointer().restore(directory.absolute() / "arrays")

    def load_array(node: dict[str, Any]) -> Any:
        if _EMPTY_ARRAY_KEY in node:
            return np.empty(node[_EMPTY_ARRAY_KEY], node["dtype"])
        if _ARRAY_KEY not in node:
            return node
        array = np.array(restore_arrays()[node[_ARRAY_KEY]], order="C")
        if zlib.crc32(array.data) != node["crc32"]:
            raise ValueError(f"checksum mismatch in {node[_ARRAY_KEY]}")
        return array

    return json.loads(text, object_hook=load_array)


def translate_load_errors(directory: pathlib.Path, content_type: str, hint: str) -> Any:
    """Returns a context manager that re-raises any exception as a one-line `DaeError`.

    Args:
        directory: The directory that the block loads, for the error message.
        content_type: "model" or "checkpoint", for the error message.
        hint: The suggested remedy, which ends the error message.
    """
    prefix = f"The {content_type} in {directory} is truncated or damaged ("
    return convert_errors(prefix, f"): {hint}", max_length=100)


def _compute_checksum(description: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(description).encode())


def _create_checkpointer() -> Any:
    import orbax.checkpoint as ocp

    # Every host has the complete arrays, so a process saves and restores without synchronising.
    options = ocp.options.MultiprocessingOptions(
        primary_host=jax.process_index(), active_processes={jax.process_index()}
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)
