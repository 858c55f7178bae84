"""scikit-learn estimators. Their parameters are the fields of `Config`, with `random_state`."""

from dae_jax.config import document_settings
from dae_jax.estimators.detector import DenoisingDetector
from dae_jax.estimators.supervised import DenoisingClassifier, DenoisingRegressor
from dae_jax.estimators.unsupervised import DenoisingAutoencoder, DenoisingImputer

__all__ = [
    "DenoisingAutoencoder", "DenoisingClassifier", "DenoisingDetector", "DenoisingImputer",
    "DenoisingRegressor",
]  # fmt: skip

for _estimator_class in map(globals().__getitem__, __all__):
    document_settings(
        _estimator_class,
        vars(_estimator_class()),
        random_state="The first seed, or a RandomState to draw it from.",
        warm_start="Whether `fit` continues from the fitted model's weights and input scaling.",
        false_alarms="The false positive rate: the fraction of inliers that `predict` may mark.",
    )
