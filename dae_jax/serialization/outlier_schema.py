"""Codecs for outlier detectors, calibration scores and the marginal distributions of columns.

The string literals in this module are the keys in stored models, so they must not change.
"""

from dae_jax.model.mixture import DenoiserMixture
from dae_jax.serialization import codecs
from dae_jax.serialization.codecs import INLINE_ARRAY, make_record_codec, make_sequence_codec
from dae_jax.tasks.imputation.decimal_shifts import RoundNumbers
from dae_jax.tasks.imputation.marginals import Marginals
from dae_jax.tasks.outliers.conformal import CalibrationScores
from dae_jax.tasks.outliers.detector import Detector
from dae_jax.tasks.outliers.tails import Tails

_MIXTURE = make_record_codec(
    DenoiserMixture,
    scale="scale",
    means="means",
    weights="weights",
    precision="precision",
    negative_log_prior="rarity",
    log_volume="volume",
)
DETECTOR = make_record_codec(
    Detector,
    categories="categories",
    offset="offset",
    scale="unit",
    is_recurring="familiar",
    novelty_penalty="novelty",
    mixtures=("mixtures", make_sequence_codec(_MIXTURE)),
    column_order="column_order",
    lower_limit="lower_limit",
    upper_limit="upper_limit",
    penalty_scale="penalty_scale",
    group_exponents="discounts",
    median_energy="median_energy",
)
CALIBRATION_SCORES = make_record_codec(CalibrationScores, scores="scores", outlier_count="outliers")
_TAILS = make_record_codec(
    Tails,
    median=("median", INLINE_ARRAY),
    scale=("scale", INLINE_ARRAY),
    heaviness=("heaviness", INLINE_ARRAY),
    value_count=("value_count", INLINE_ARRAY),
    point_mass=("point_mass", INLINE_ARRAY),
    step=("step", INLINE_ARRAY),
)
_ROUND_NUMBERS = make_record_codec(
    RoundNumbers,
    resolution=("resolution", INLINE_ARRAY),
    fraction=("fraction", INLINE_ARRAY),
    recurring=("recurring", INLINE_ARRAY),
)
MARGINALS = make_record_codec(
    Marginals,
    counts="counts",
    tails=("tails", _TAILS),
    round_numbers=("round_numbers", codecs.make_optional_codec(_ROUND_NUMBERS)),
    is_estimated="is_estimated",
)
