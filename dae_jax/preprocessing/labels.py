"""Label encoders, which convert labels to class indices or to standardised numbers."""

import dataclasses

import numpy as np
import pandas as pd

from dae_jax.errors import DaeError, lookup_option
from dae_jax.model.heads import ClassificationHead, Head, RegressionHead
from dae_jax.tables import value_formats
from dae_jax.tables.columns import Column
from dae_jax.tables.schema import infer_columns

MAX_CLASS_COUNT = 1000
UNLABELLED = -1
# Labels with at most this many distinct values are classes, even if they are numbers.
_SMALL_CLASS_COUNT = 20
_MAX_IMBALANCE_RATIO = 5


@dataclasses.dataclass(frozen=True, eq=False)
class ClassLabelEncoder:
    """Encodes a label as its index in the sorted `classes`, or `len(classes)` if it is unseen."""

    classes: np.ndarray

    @property
    def head(self) -> Head:
        """The classification head for these labels."""
        return ClassificationHead(len(self.classes))

    def format_summary(self, include_hint: bool) -> str:
        """Returns a description of the labels that states the number of classes.

        If `include_hint` is true and there are more than two classes, all numeric, the description
        also names the flag that selects regression.
        """
        is_numeric = value_formats.match_numbers(pd.Series(self.classes)).all()
        has_hint = bool(include_hint and is_numeric and len(self.classes) > 2)
        return f"{len(self.classes)} classes" + " (for regression, --label_kind=numbers)" * has_hint

    def encode_labels(self, y: np.ndarray) -> np.ndarray:
        """Encodes labels as class indices.

        Args:
            y: The labels.

        Returns:
            An int32 index for each label; `UNLABELLED` for a missing label.

        Raises:
            DaeError: If no label of `y` is a training class.
        """
        classes, (codes, unique_labels) = self.classes, pd.factorize(y)
        # Labels also match as strings, so the string "3" from a table matches the integer 3.
        index_by_label = {str(label): i for i, label in enumerate(classes)}
        index_by_label |= {label: i for i, label in enumerate(classes)}
        indices = [
            index_by_label.get(label, index_by_label.get(str(label), len(classes)))
            for label in unique_labels
        ]
        if indices and min(indices) == len(classes):
            raise DaeError(
                f"No test label (such as {unique_labels[0]!r}) is a training label (such as "
                f"{classes[0].item()!r}): use the same class names in both."
            )
        return np.array([*indices, UNLABELLED], np.int32)[codes]

    def decode_predictions(self, predictions: np.ndarray) -> np.ndarray:
        """Returns the class with the highest score in each row of `predictions`."""
        return self.classes[predictions.argmax(1)]


@dataclasses.dataclass(frozen=True)
class NumericLabelEncoder:
    """Encodes a label as (value − offset) / scale. Predictions are clipped to [`low`, `high`]."""

    column: Column
    offset: float
    scale: float
    low: float
    high: float

    @property
    def head(self) -> Head:
        """The regression head for these labels."""
        return RegressionHead()

    def format_summary(self, include_hint: bool) -> str:
        """Returns a description which states that the labels are numbers.

        If `include_hint` is true and the labels are integers, the description also names the flag
        that selects classification.
        """
        has_hint = include_hint and self.column.is_integer
        return "labels are numbers" + (" (for classes, --label_kind=classes)" if has_hint else "")

    def encode_labels(self, y: np.ndarray) -> np.ndarray:
        """Returns the standardised labels `y` as float32, with NaN for a missing label."""
        values = self.column.parse_values(pd.Series(y).infer_objects())
        return ((values - self.offset) / self.scale).astype(np.float32)

    def decode_predictions(self, predictions: np.ndarray) -> np.ndarray:
        """Returns [rows, 1] standardised `predictions` as a vector in the labels' units."""
        values = self.offset + self.scale * predictions[:, 0].astype(float)
        return values.clip(self.low, self.high)


LabelEncoder = ClassLabelEncoder | NumericLabelEncoder


def fit_label_encoder(
    y: np.ndarray | None, label_kind: str | None, decimal: str | None = None, is_image: bool = False
) -> LabelEncoder | None:
    """Fits a label encoder on the training labels `y`.

    Args:
        y: The training labels, if any.
        label_kind: "classes", "numbers", or None to infer it from `y`.
        decimal: The decimal mark of labels that are strings, or None to infer it.
        is_image: Whether the inputs are images, whose integer labels are classes by default.

    Returns:
        The encoder, or None if `y` is None.

    Raises:
        DaeError: If the labels are all missing, have mixed types, or have fewer than 2 or more than
            `MAX_CLASS_COUNT` classes.
    """
    if y is None:
        return None
    lookup_option("label_kind", label_kind, dict.fromkeys(("classes", "numbers")))
    labels = pd.Series(y).infer_objects()
    if not len(observed_labels := labels.dropna().infer_objects()):
        raise DaeError("Every label is missing: label some rows, or train without labels.")
    if label_kind == "numbers" or (not label_kind and _is_continuous(observed_labels, is_image)):
        return _fit_numeric_encoder(labels, decimal)
    unique_labels = pd.unique(y[~pd.isna(y)]).tolist()
    try:
        classes = np.array(sorted(unique_labels), y.dtype if y.dtype.kind in "biuf" else None)
    except TypeError:
        raise DaeError("The labels mix numbers and strings: convert them to one type.") from None
    if len(classes) < 2:
        raise DaeError(
            f"The labels have one class ({classes[0]}): add another, or train without labels."
        )
    if len(classes) > MAX_CLASS_COUNT:
        raise DaeError(
            f"The labels have {len(classes)} distinct values; the limit is {MAX_CLASS_COUNT} "
            "classes: merge some, or train without labels."
        )
    return ClassLabelEncoder(classes)


def _is_continuous(labels: pd.Series, is_image: bool) -> bool:
    """Returns whether `labels` should be regression targets rather than classes.

    Regression requires more than `_SMALL_CLASS_COUNT` distinct values, at least 90% of them
    numeric. Up to `MAX_CLASS_COUNT` distinct integers are still classes if their counts are
    balanced or `is_image` is true.
    """
    counts = labels.value_counts()
    values = counts.index[:: 1 + len(counts) // 100_000].to_series()
    if len(counts) <= _SMALL_CLASS_COUNT or value_formats.match_numbers(values).mean() < 0.9:
        return False
    strings = value_formats.convert_to_text(values)
    is_integer = value_formats.match_pattern(strings, r"-?\d+(\.0)?").all()
    is_balanced = counts.min() >= max(3, counts.max() / _MAX_IMBALANCE_RATIO)
    return not (is_integer and len(counts) <= MAX_CLASS_COUNT and (is_balanced or is_image))


def _fit_numeric_encoder(labels: pd.Series, decimal: str | None) -> NumericLabelEncoder:
    if value_formats.has_numeric_dtype(labels):
        column = Column("label", is_integer=bool((labels.dropna() % 1 == 0).all()))
    else:
        (column,) = infer_columns(labels.to_frame("label"), np.arange(len(labels)), decimal=decimal)
        format_fields = "decimal_mark", "is_integer", "number_format"
        column = Column("label", **{name: getattr(column, name) for name in format_fields})
    values = column.parse_values(labels)
    if np.isinf(values).any():
        raise DaeError("A label is infinite: remove its row, or leave the label empty.")
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    # Predictions may extrapolate by the label range, but non-negative labels stay non-negative.
    margin = high - low
    limits = max(low - margin, 0) if low >= 0 else low - margin, high + margin
    mean, std = float(np.nanmean(values)), float(np.nanstd(values))
    return NumericLabelEncoder(column, mean, std or 1.0, *limits)


def encode_labels(
    y: np.ndarray | None, label_encoder: LabelEncoder | None, row_count: int
) -> np.ndarray:
    """Returns `y` encoded by `label_encoder`, or `row_count` missing labels if either is None."""
    if y is not None and label_encoder is not None:
        return label_encoder.encode_labels(y)
    if isinstance(label_encoder, NumericLabelEncoder):
        return np.full(row_count, np.nan, np.float32)
    return np.full(row_count, UNLABELLED, np.int32)


def has_label(labels: np.ndarray) -> np.ndarray:
    """Returns the mask of the encoded `labels` that are not missing."""
    return ~np.isnan(labels) if labels.dtype.kind == "f" else labels != UNLABELLED
