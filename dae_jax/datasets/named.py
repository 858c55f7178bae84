"""Loading of built-in and TFDS datasets by name."""

import contextlib
import functools
import hashlib
import pathlib
from collections.abc import Callable

import numpy as np

from dae_jax.config import get_cache_directory
from dae_jax.datasets import generators
from dae_jax.datasets.archives import ARCHIVES, Archive, Arrays
from dae_jax.errors import DaeError
from dae_jax.io.dataset import Dataset, build_dataset, draw_stratified_sample
from dae_jax.io.files import convert_errors, write_atomically

GENERATED_SUFFIX = "-generated"
_GENERATED_NAMES = [name + GENERATED_SUFFIX for name in generators.TRAIN_ROW_COUNTS]
DATASET_NAMES = ["digits", *ARCHIVES, *_GENERATED_NAMES]


def load_named_dataset(name: str, data_dir: pathlib.Path | None, seed: int = 0) -> Dataset:
    """Loads a dataset by name.

    Args:
        name: An element of `DATASET_NAMES`, or a TFDS name.
        data_dir: The directory that is searched for archives before downloading.
        seed: The random seed of a generated dataset.

    Returns:
        The dataset, with its published splits.

    Raises:
        DaeError: If `name` is unknown, or its files cannot be downloaded or are corrupt.
    """
    base_name, source = name.removesuffix(GENERATED_SUFFIX), "original"
    valid_count = ARCHIVES[base_name].valid_row_count if base_name in ARCHIVES else None
    if name == "digits":
        arrays, valid_count = _load_cached_arrays("digits", "scikit-learn", _load_digits), 240
    elif name in ARCHIVES:
        arrays = load_archive(ARCHIVES[name], data_dir)
    elif name in _GENERATED_NAMES:
        source = "generated"
        load_mnist = functools.partial(load_archive, ARCHIVES["mnist"], data_dir)
        arrays = generators.generate_dataset(base_name, load_mnist, seed)
    else:
        try:
            from dae_jax.datasets import builders
        except ImportError as error:
            raise DaeError(
                f"Unknown dataset {name!r}: pass a file or one of {', '.join(DATASET_NAMES)}, "
                "or install tensorflow-datasets."
            ) from error
        arrays, valid_count = builders.load_tfds_dataset(name, DATASET_NAMES)
    return build_dataset(arrays, published_valid=valid_count, name=name, source=source)


def load_archive(archive: Archive, data_dir: pathlib.Path | None) -> Arrays:
    """Returns the arrays of `archive` from `data_dir`, or from a TFDS download if absent."""
    checksums = "".join(archive.checksums.values())
    paths = [data_dir / archive.directory / name for name in archive.checksums] if data_dir else []
    if paths and all(path.exists() for path in paths):
        archive.verify_checksums(paths)
        return _load_cached_arrays(archive.name, checksums, lambda: archive.parse(paths))
    download_arrays = functools.partial(_download_archive, archive, data_dir)
    return _load_cached_arrays(archive.name, checksums, download_arrays)


def _download_archive(archive: Archive, data_dir: pathlib.Path | None) -> Arrays:
    directory = (data_dir or pathlib.Path("DIR")) / archive.directory
    hint = f"Put {', '.join(archive.checksums)} from {archive.url} in {directory}"
    hint += "" if data_dir else " and pass --data_dir=DIR"
    if (substitute_name := archive.name + GENERATED_SUFFIX) in DATASET_NAMES:
        hint += f", or use the synthetic {substitute_name}"
    with convert_errors(f"Could not download {archive.name} (", f"). {hint}.", max_length=80):
        from dae_jax.datasets import builders

        return builders.download_archive(archive)


def _load_cached_arrays(name: str, cache_key: str, load_arrays: Callable[[], Arrays]) -> Arrays:
    """Returns the arrays cached under `name` and `cache_key`, calling `load_arrays` on a miss."""
    version = hashlib.sha256(cache_key.encode()).hexdigest()[:12]
    path = get_cache_directory() / f"{name}-{version}.npz"
    # The cache is only an optimisation, so a corrupt or unwritable cache file is ignored.
    with contextlib.suppress(Exception), path.open("rb") as file, np.load(file) as cache:
        return {key: cache[key] for key in ("x_train", "y_train", "x_test", "y_test")}
    arrays = load_arrays()
    with contextlib.suppress(OSError), write_atomically(path) as partial_path:
        np.savez(partial_path, **arrays)  # type: ignore[arg-type]
    return arrays


def _load_digits() -> Arrays:
    """Returns scikit-learn's digits as stratified splits of 1,440 training and 357 test rows.

    The last 240 training rows are the validation split.
    """
    import sklearn.datasets

    digits = sklearn.datasets.load_digits()
    x, y = digits.images.astype(np.uint8), digits.target
    test_indices = draw_stratified_sample(y, 357)
    remaining_indices = np.setdiff1d(np.arange(len(y)), test_indices)
    valid_indices = remaining_indices[draw_stratified_sample(y[remaining_indices], 240)]
    train_indices = np.concatenate([np.setdiff1d(remaining_indices, valid_indices), valid_indices])
    train_arrays = {"x_train": x[train_indices], "y_train": y[train_indices]}
    return train_arrays | {"x_test": x[test_indices], "y_test": y[test_indices]}
