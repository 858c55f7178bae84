"""The properties of the training data on which presets depend."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import numpy as np

from dae_jax.io.rows import get_rows_per_chunk
from dae_jax.model.features import FeatureSpec
from dae_jax.model.heads import Head
from dae_jax.model.networks import Layer
from dae_jax.preprocessing.splits import PreparedData


@dataclasses.dataclass(frozen=True)
class DataSummary:
    """A summary of the training rows after preprocessing.

    Attributes:
        row_count: The number of training rows.
        labelled_row_count: The number of training rows that have a label.
        self_training_row_count: The number of rows in an epoch of self-training.
        has_validation_labels: Whether any held-out row has a label.
        head: The output type (classification or regression), or None without labels.
        column_count: The number of columns before any projection.
        features: The layout of the first layer's input features.
        has_missing_values: Whether any value is missing.
        is_bounded: Whether all inputs lie in [0, 1].
        is_standardised: Whether each column is standardised separately.
        is_projected: Whether the inputs are principal components.
        has_shared_scale: Whether all columns have one scale and no transform, as pixels do.
        has_column_names: Whether the data is a table.
        is_sparse: Whether the data is a sparse matrix.
        get_sample: A function that returns a few hundred preprocessed training rows.
        get_large_sample: A function that returns up to `get_rows_per_chunk` preprocessed training
            rows, or up to 512 if that is more.
        initial_layers: The layers of the model from which training starts, if any.
    """

    row_count: int
    labelled_row_count: int
    self_training_row_count: int
    has_validation_labels: bool
    head: Head | None
    column_count: int
    features: FeatureSpec
    has_missing_values: bool
    is_bounded: bool
    is_standardised: bool
    is_projected: bool
    has_shared_scale: bool
    has_column_names: bool
    is_sparse: bool
    get_sample: Callable[[], np.ndarray]
    get_large_sample: Callable[[], np.ndarray]
    initial_layers: tuple[Layer, ...] = ()

    @property
    def is_tabular(self) -> bool:
        """Whether the data is a table, or an array with missing values or mixed scales."""
        return self.has_column_names or self.has_missing_values or self.is_standardised

    @classmethod
    def from_inputs(cls, inputs: PreparedData) -> Self:
        """Returns the summary of the training split of `inputs`."""
        preprocessor, labelled_split = inputs.preprocessor, inputs.get_labelled_split("train")
        if preprocessor.has_projection:
            features = FeatureSpec(preprocessor.transformed_width)
        else:
            accepts_missing = preprocessor.has_missing or bool(preprocessor.category_counts)
            shape = () if preprocessor.columns else preprocessor.row_shape
            cycles = tuple(
                (index, float(period / preprocessor.scale[index]))
                for index, periods in preprocessor.time_periods.items()
                for period in periods
            )
            counts = len(preprocessor.offset), preprocessor.category_counts
            features = FeatureSpec(*counts, accepts_missing, shape, cycles)
        rows = inputs.train.rows
        large_sample_size = max(512, get_rows_per_chunk(preprocessor.width))
        self_training_rows = inputs.build_finetune_split(True).rows if labelled_split else ()
        return cls(
            row_count=len(rows),
            labelled_row_count=len(labelled_split.rows) if labelled_split else 0,
            self_training_row_count=len(self_training_rows),
            has_validation_labels=inputs.get_labelled_split("valid") is not None,
            head=inputs.label_encoder.head if inputs.label_encoder else None,
            column_count=preprocessor.width,
            features=features,
            has_missing_values=preprocessor.has_missing,
            is_bounded=preprocessor.is_in_unit_range,
            is_standardised=preprocessor.scaling == "columns",
            is_projected=preprocessor.has_projection,
            has_shared_scale=preprocessor.scaling == "shared" and not preprocessor.transforms,
            has_column_names=bool(preprocessor.columns),
            is_sparse=rows.is_sparse,
            get_sample=functools.cache(rows.sample_rows().take),
            get_large_sample=functools.cache(rows.sample_rows(large_sample_size).take),
        )
