"""Codecs for columns, preprocessors, input statistics and label encoders.

The string literals in this module are the keys in stored models, so they must not change.
"""

from dae_jax.preprocessing.column_shift import ColumnStatistics
from dae_jax.preprocessing.input_statistics import InputStatistics
from dae_jax.preprocessing.labels import NumericLabelEncoder
from dae_jax.preprocessing.preprocessor import Preprocessor
from dae_jax.preprocessing.transforms import Components, Power
from dae_jax.serialization import codecs
from dae_jax.serialization.codecs import INLINE_ARRAY, make_record_codec, make_sequence_codec
from dae_jax.signals.normalization import IntensityNormalizer
from dae_jax.signals.preprocessor import SignalPreprocessor
from dae_jax.tables.columns import Column, NumberFormat

_STYLE = make_record_codec(
    NumberFormat, prefix="prefix", suffix="suffix", decimal_count="digits", is_grouped="grouped"
)
COLUMN = make_record_codec(
    Column,
    name="name",
    categories="categories",
    exclusion_reason="left_out",
    decimal_mark="decimal",
    is_integer="whole",
    binary_values="levels",
    number_format=("style", _STYLE),
    missing_tokens="gaps",
    decimal_count="decimals",
    time_format="time",
    time_step="step",
    rare_counts="rare",
    not_imputed_reason="not_imputed",
)
_POWER = make_record_codec(Power, exponent="exponent")
_PCA = make_record_codec(Components, mean="mean", axes="axes", residual_variance="rest")
_TRANSFORM = codecs.make_union_codec({"power": (Power, _POWER), "components": (Components, _PCA)})
PREPROCESSOR = make_record_codec(
    Preprocessor,
    scaling="scaling",
    offset=("offset", INLINE_ARRAY),
    scale=("scale", INLINE_ARRAY),
    low=("low", INLINE_ARRAY),
    high=("high", INLINE_ARRAY),
    row_shape="row_shape",
    has_missing="has_missing",
    columns=("columns", make_sequence_codec(COLUMN)),
    transforms=("transforms", make_sequence_codec(_TRANSFORM)),
    sentinel_values="codes",
    unobserved_indices="unknown",
    margin="margin",
)
_NORMALIZER = make_record_codec(
    IntensityNormalizer, offset="offset", scale="scale", noise="noise", variance_slope="growth"
)
SIGNAL_PREPROCESSOR = make_record_codec(
    SignalPreprocessor,
    normalizer=("units", _NORMALIZER),
    data_range="white",
    clips_output="clips",
    columns=("columns", make_sequence_codec(COLUMN)),
    scales_by_noise_level="levelled",
)
_COLUMN_STATISTICS = make_record_codec(
    ColumnStatistics,
    observed_count="observed_count",
    minimum="minimum",
    maximum="maximum",
    mean="mean",
    std="std",
    is_trending="is_trending",
    missing_fraction="missing_fraction",
    novelty_fraction="novelty_fraction",
)
INPUT_STATISTICS = make_record_codec(
    InputStatistics,
    rms="typical",
    mean="mean",
    std="spread",
    signs="signs",
    low="low",
    high="high",
    columns=("columns", codecs.make_optional_codec(_COLUMN_STATISTICS)),
)
NUMERIC_LABEL_ENCODER = make_record_codec(
    NumericLabelEncoder,
    column=("column", COLUMN),
    offset="offset",
    scale="scale",
    low="low",
    high="high",
)
