"""Dataset downloads through tensorflow-datasets (TFDS), without TensorFlow."""

import contextlib
import io
import pathlib
import sys
import tempfile
from collections.abc import Iterator

import jax
import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core.download import downloader

from dae_jax.datasets.archives import Archive, Arrays
from dae_jax.errors import DaeError, preserve_root_logger, summarize_error


@preserve_root_logger()
def download_archive(archive: Archive) -> Arrays:
    """Downloads `archive`, and returns its `x_train`, `y_train`, `x_test` and `y_test` arrays."""
    with _open_download_directory() as directory:
        manager = tfds.download.DownloadManager(download_dir=directory)
        downloads = manager.download([archive.url + name for name in archive.checksums])
        archive.verify_checksums(paths := list(map(pathlib.Path, downloads)))
        arrays = archive.parse(paths)
    dtypes = {"y_train": np.int64, "y_test": np.int64}
    return {key: np.array(array, dtypes.get(key), order="C") for key, array in arrays.items()}


@preserve_root_logger()
def load_tfds_dataset(name: str, builtin_names: list[str]) -> tuple[Arrays, int | None]:
    """Loads a registered TFDS dataset whose inputs all have the same shape.

    Args:
        name: The TFDS name, optionally with a configuration and a version.
        builtin_names: The dataset names that the error message suggests if `name` is unknown.

    Returns:
        The arrays, with keys such as `x_train`, and the number of validation rows that are
        appended to the training split (None if there are none).

    Raises:
        DaeError: If `name` is unknown, cannot be prepared, or has unsupported features.
    """
    # With community datasets enabled, a mistyped name would trigger a request for a remote index.
    with tfds.core.visibility.set_availables_tmp([tfds.core.visibility.DatasetType.TFDS_PUBLIC]):
        try:
            builder = tfds.builder(name)
            if not builder.is_prepared():
                builder = tfds.builder(name, file_format="array_record")
            with _open_download_directory() as directory:
                config = tfds.download.DownloadConfig(try_download_gcs=False)
                builder.download_and_prepare(download_dir=directory, download_config=config)
            names = [key for key in ("train", "validation", "test") if key in builder.info.splits]
            splits = {split: list(builder.as_data_source(split)) for split in names}
        except tfds.core.registered.DatasetNotFoundError:
            raise DaeError(
                f"Unknown dataset {name!r}: pass a file, a tensorflow-datasets name, "
                f"or one of {', '.join(builtin_names)}."
            ) from None
        except Exception as error:  # A builder may raise the exceptions of any library it uses.
            raise DaeError(
                f"tensorflow-datasets could not prepare {name!r} ({summarize_error(error)}). "
                "Check the network. If the builder requires TensorFlow, install it or save the "
                "data as .npz."
            ) from error
    supervised_keys = builder.info.supervised_keys or ("image", "label")
    keys = [jax.tree.leaves(feature_tree) for feature_tree in supervised_keys[:2]]
    if (features := next((leaves for leaves in keys if len(leaves) != 1), None)) is not None:
        raise DaeError(f"{name!r} combines the features {features}: save those you need as .npz.")
    (input_key,), (label_key,) = keys
    if "train" not in splits or input_key not in splits["train"][0]:
        raise DaeError(f"{name!r} has no training split of images: save the arrays as .npz.")
    validation_records = splits.pop("validation", [])
    splits["train"] += validation_records
    if len({np.shape(record[input_key]) for records in splits.values() for record in records}) > 1:
        raise DaeError(f"The inputs of {name!r} differ in size: resize them and save as .npz.")
    arrays = {}
    for split, records in splits.items():
        arrays[f"x_{split}"] = np.stack([record[input_key] for record in records])
        if label_key in records[0]:
            y = np.stack([record[label_key] for record in records])
            # TFDS encodes a withheld class label as −1.
            is_class = isinstance(builder.info.features[label_key], tfds.features.ClassLabel)
            missing_mask = is_class & (y == -1)
            if missing_mask.any():
                y = np.where(missing_mask, np.nan, y.astype(object))
            if not missing_mask.all():
                arrays[f"y_{split}"] = y
    return arrays, len(validation_records) or None


@contextlib.contextmanager
def _open_download_directory() -> Iterator[str]:
    """Configures TFDS for a download, and yields a temporary directory for its files."""
    # With the default of ten retries, an offline download takes over three minutes to fail.
    downloader.MAX_RETRIES = 2
    if not sys.stderr.isatty():
        tfds.disable_progress_bar()
    # With a persistent download directory, TFDS would reuse a corrupt file on the next attempt.
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        yield directory
