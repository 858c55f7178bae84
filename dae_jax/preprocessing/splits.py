"""Splits and preprocesses a dataset for training, and encodes its labels."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from dae_jax.config import Config, as_tuple
from dae_jax.errors import DaeError
from dae_jax.io.dataset import Dataset, Split, concatenate_rows, draw_stratified_sample
from dae_jax.io.rows import Rows, make_fixed_permutation
from dae_jax.preprocessing.imputation_policy import exclude_from_imputation, force_imputation
from dae_jax.preprocessing.input_check import check_inputs, fit_input_statistics
from dae_jax.preprocessing.labels import LabelEncoder, encode_labels, fit_label_encoder, has_label
from dae_jax.preprocessing.preprocessor import Preprocessor
from dae_jax.preprocessing.raw_values import order_input_columns, parse_frame
from dae_jax.preprocessing.scaling import fit_preprocessor, with_transforms
from dae_jax.tables import streaming
from dae_jax.tables.columns import Column
from dae_jax.tables.schema import infer_columns
from dae_jax.tables.streaming import DiskBackedArray, StreamedTable, get_table_sample


@dataclasses.dataclass(frozen=True, eq=False)
class EncodedSplit:
    """Model inputs and their encoded labels, with optional weights that have a mean of 1."""

    rows: Rows
    labels: np.ndarray
    weights: np.ndarray | None = None

    @property
    def labelled_mask(self) -> np.ndarray:
        """The mask of the rows that have a label."""
        return has_label(self.labels)

    def select_rows(self, indices: np.ndarray) -> "EncodedSplit":
        """Returns the rows at `indices`."""
        weights = None if self.weights is None else self.weights[indices]
        return EncodedSplit(self.rows.select_rows(indices), self.labels[indices], weights)

    def select_labelled_rows(self) -> "EncodedSplit | None":
        """Returns the rows that have a label, or None if there are none."""
        indices = np.flatnonzero(self.labelled_mask)
        return self.select_rows(indices) if len(indices) else None

    def sample_rows(self, size: int) -> "EncodedSplit":
        """Returns a deterministic sample of at most `size` rows, in their original order."""
        return self.select_rows(np.sort(make_fixed_permutation(len(self.rows))[:size]))


@dataclasses.dataclass(frozen=True, eq=False)
class PreparedData:
    """The splits of a dataset, with the preprocessor and the label encoder fitted on it."""

    preprocessor: Preprocessor
    label_encoder: LabelEncoder | None
    train: EncodedSplit
    valid: EncodedSplit | None
    test: EncodedSplit | None

    def get_labelled_split(self, name: str) -> EncodedSplit | None:
        """Returns the labelled rows of the split `name` ("train", "valid" or "test"), or None."""
        split: EncodedSplit | None = getattr(self, name)
        return split and split.select_labelled_rows()

    def merge_train_and_valid_rows(self) -> Rows:
        """Returns the training and validation rows, in their original order."""
        rows = _concatenate_splits(self.train, self.valid).rows
        return dataclasses.replace(rows, index=np.sort(rows.index))

    def merge_labelled_splits(self) -> EncodedSplit:
        """Returns the labelled training and validation rows."""
        return _concatenate_splits(*map(self.get_labelled_split, ("train", "valid")))

    def hold_out_unlabelled_only(self) -> "PreparedData":
        """Returns a copy whose validation split is 10% of the unlabelled rows, up to 2,000 rows."""
        split = _concatenate_splits(self.train, self.valid)
        indices = np.flatnonzero(~split.labelled_mask)
        valid_count = min(len(indices) // 10, 2000)
        valid_indices = np.sort(indices[make_fixed_permutation(len(indices))[:valid_count]])
        train_split = split.select_rows(np.delete(np.arange(len(split.rows)), valid_indices))
        valid_split = split.select_rows(valid_indices) if valid_count else None
        return dataclasses.replace(self, train=train_split, valid=valid_split)

    def build_finetune_split(self, with_unlabelled: bool) -> EncodedSplit:
        """Returns the rows of one fine-tuning epoch, starting with the labelled training rows.

        If `with_unlabelled` is true, the unlabelled training rows are included, and the labelled
        rows are repeated as often as possible without exceeding 25% of the result.
        """
        indices = np.flatnonzero(self.train.labelled_mask)
        if with_unlabelled:
            unlabelled_indices = np.flatnonzero(~self.train.labelled_mask)
            repeat_count = max(1, len(unlabelled_indices) // (3 * len(indices)))
            indices = np.concatenate([np.tile(indices, repeat_count), unlabelled_indices])
        return self.train.select_rows(indices)

    def compute_fingerprint(self, schema_text: str = "") -> str:
        """Returns a CRC-32 of all values, labels and splits, and of `schema_text`."""
        checksum = zlib.crc32(schema_text.encode())
        # The block size is included because it changes the shuffle order of streamed rows.
        checksum += self.train.rows.block_row_count - 1
        checksum = zlib.crc32(self.preprocessor.offset.tobytes(), checksum)
        checksum = zlib.crc32(self.preprocessor.scale.tobytes(), checksum)
        for split in filter(None, (self.train, self.valid, self.test)):
            checksum = zlib.crc32(split.labels.tobytes(), checksum)
            if split.weights is not None:
                checksum = zlib.crc32(split.weights.tobytes(), checksum)
            # Transforms are excluded, because their rounding errors differ between machines.
            for chunk in self.preprocessor.make_untransformed_rows(split.rows).iter_chunks():
                checksum = zlib.crc32(np.ascontiguousarray(chunk).data, checksum)
        return f"{checksum:08x}"


def _concatenate_splits(*optional_splits: EncodedSplit | None) -> EncodedSplit:
    """Concatenates those of `optional_splits` that are not None. They must share one source."""
    splits = [split for split in optional_splits if split]
    indices = np.hstack([split.rows.index for split in splits])
    rows = dataclasses.replace(splits[0].rows, index=indices)
    weights = [split.weights for split in splits if split.weights is not None]
    labels = np.hstack([split.labels for split in splits])
    return EncodedSplit(rows, labels, np.hstack(weights) if weights else None)


def prepare_splits(
    dataset: Dataset,
    config: Config,
    needs_unit_range: bool = False,
    infer_schema: Callable[..., tuple[Column, ...]] = infer_columns,
    fit_scaling: Callable[..., Preprocessor] = fit_preprocessor,
) -> PreparedData:
    """Splits `dataset`, and fits its preprocessor and its label encoder.

    Args:
        dataset: The training rows, with any test rows and unlabelled rows.
        config: The settings for parsing, scaling and splitting.
        needs_unit_range: Whether the likelihood requires values in [0, 1].
        infer_schema: The function that infers a table's columns, which depends on the run's format.
        fit_scaling: The function that fits the preprocessor, which depends on the run's format.

    Returns:
        The encoded splits.

    Raises:
        DaeError: If a setting does not apply to the data, a value is invalid, or the test or
            unlabelled rows are encoded differently from the training rows.
    """
    x, y, weights = dataset.train.x, dataset.train.y, dataset.train.weights
    if y is None and (config.label_kind or weights is not None):
        raise DaeError("label_kind and weights have no effect without labels: pass labels.")
    if weights is not None and (weights == 0).any():
        y = np.where(weights > 0, y.astype(object), None)
    label_encoder = fit_label_encoder(y, config.label_kind, config.decimal, is_image=x.ndim > 2)
    labels = encode_labels(y, label_encoder, len(dataset.train))
    valid_indices = _select_validation_indices(dataset, labels, config)
    train_indices = np.delete(np.arange(len(labels)), valid_indices)

    sources, columns = [x], _infer_table_columns(x, train_indices, config, infer_schema)
    if dataset.unlabelled is not None:
        sources.append(Split(dataset.unlabelled).x)
        extra_count = sources[1].shape[0]
        train_indices = np.concatenate([train_indices, len(labels) + np.arange(extra_count)])
        labels = np.concatenate([labels, encode_labels(None, label_encoder, extra_count)])
    if {isinstance(get_table_sample(rows), pd.DataFrame) for rows in sources} != {bool(columns)}:
        raise DaeError("The labelled and the unlabelled rows must both be tables, or both arrays.")
    raw_values = _parse_tables(sources, columns) if columns else concatenate_rows(sources)
    if columns:
        raw_rows = Rows(raw_values, np.arange(len(labels)))
        categorical = as_tuple(config.categorical)
        columns = exclude_from_imputation(columns, get_table_sample(x), raw_rows, categorical)
    columns = force_imputation(columns, as_tuple(config.force_impute))
    if needs_unit_range and config.components:
        raise DaeError("RBMs and cross_entropy need values in [0, 1]: unset components.")
    raw_train_rows = Rows(raw_values, train_indices)
    preprocessor = fit_scaling(
        raw_train_rows, columns, config.scaling, needs_unit_range, config.missing
    )
    preprocessor = with_transforms(preprocessor, raw_train_rows, config.power, config.components)

    checked_sources = [("The test rows", dataset.test.x)] if dataset.test else []
    checked_sources += [("The unlabelled rows", source) for source in sources[1:]]
    for subject, source in checked_sources:
        reference_rows = Rows(raw_values, train_indices[train_indices < x.shape[0]])
        statistics = fit_input_statistics(preprocessor, reference_rows, checks_noise=False)
        check_inputs(preprocessor, statistics, get_table_sample(source), subject)

    if weights is not None:
        weights, labelled_mask = np.pad(weights, (0, len(labels) - len(weights))), has_label(labels)
        weights = np.where(labelled_mask, weights / weights[labelled_mask].mean(), 1)
        weights = weights.astype(np.float32)
    all_rows = EncodedSplit(preprocessor.make_input_rows(raw_values), labels, weights)
    train_split, test_split = all_rows.select_rows(train_indices), None
    if dataset.test is not None:
        test_labels = encode_labels(dataset.test.y, label_encoder, len(dataset.test))
        test_split = EncodedSplit(_encode_test_rows(dataset.test.x, preprocessor), test_labels)
    valid_split = all_rows.select_rows(valid_indices) if len(valid_indices) else None
    # Every chunk is read, so that an invalid value is rejected before training starts.
    for split in filter(None, (valid_split, test_split)):
        if sum(np.isnan(chunk).any() for chunk in split.rows.iter_chunks()):
            preprocessor = dataclasses.replace(preprocessor, has_missing=True)
    return PreparedData(preprocessor, label_encoder, train_split, valid_split, test_split)


def _parse_tables(tables: list[Any], columns: tuple[Column, ...]) -> np.ndarray | DiskBackedArray:
    """Returns the unscaled input `columns` of all `tables`, on disk if any table is streamed."""
    inputs = order_input_columns(columns)
    frames = (frame for table in tables for frame in streaming.iterate_table_chunks(table))
    chunks = (parse_frame(frame, inputs) for frame in frames)
    is_streamed = any(isinstance(table, StreamedTable) for table in tables)
    return DiskBackedArray(chunks, len(inputs)) if is_streamed else concatenate_rows(list(chunks))


def _encode_test_rows(x: Any, preprocessor: Preprocessor) -> Rows:
    if not isinstance(x, StreamedTable):
        return preprocessor.rows(x)
    columns = preprocessor.adapt_to_frame(x.sample).columns
    return preprocessor.make_input_rows(_parse_tables([x], columns))


def _infer_table_columns(
    x: Any, train_indices: np.ndarray, config: Config, infer_schema: Any
) -> tuple[Column, ...]:
    """Returns the columns of the table `x`; for an array, validates `config` and returns ()."""
    if isinstance(x, StreamedTable):
        x, train_indices = x.sample, np.flatnonzero(np.isin(x.sample_indices, train_indices))
    if not isinstance(x, pd.DataFrame):
        if config.ignore or config.categorical or config.decimal or config.dayfirst is not None:
            raise DaeError(
                "ignore, categorical, decimal and dayfirst have no effect on arrays: unset them."
            )
        if scipy.sparse.issparse(x) and config.scaling == "columns":
            raise DaeError("scaling=columns cannot standardise sparse rows: set scaling to auto.")
        if scipy.sparse.issparse(x) and config.missing:
            raise DaeError("missing has no effect on sparse rows: store missing values as NaN.")
        return ()
    names = as_tuple(config.ignore), as_tuple(config.categorical)
    return infer_schema(x, train_indices, *names, config.decimal, config.missing, config.dayfirst)


def _select_validation_indices(dataset: Dataset, labels: np.ndarray, config: Config) -> np.ndarray:
    """Returns the published validation indices of `dataset`, or a sample stratified by `labels`."""
    row_count, valid_size = len(labels), config.valid_size
    if valid_size is None and config.task == "impute" and dataset.train.y is None:
        # Held-out rows also have values to impute, and those are imputed less accurately.
        valid_size = min(row_count // 20, 500)
    elif valid_size is None:
        valid_size = dataset.published_valid or min(row_count // 10, 10_000)
    valid_count = max(1, round(valid_size * row_count)) if 0 < valid_size < 1 else int(valid_size)
    if valid_count >= row_count:
        raise DaeError(f"valid_size is {valid_count} of {row_count} rows: leave some for training.")
    if dataset.published_valid:
        return np.arange(row_count - valid_count, row_count)
    strata = has_label(labels) if labels.dtype.kind == "f" else labels
    return draw_stratified_sample(strata, valid_count)
