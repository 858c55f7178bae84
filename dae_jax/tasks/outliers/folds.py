"""Cross-fitted mixtures, which score each row without having been fitted on it.

A hash of a row's values selects its fold, whose mixtures were fitted on the other folds. Training
rows and new rows are therefore scored identically, and no row identity is stored.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dae_jax.backend.batched_solve import solve_batched
from dae_jax.backend.mapping import map_rows
from dae_jax.io.rows import Rows
from dae_jax.model import mixture
from dae_jax.model.features import FeatureSpec
from dae_jax.tasks.outliers.clustering import MixtureSpec, fit_mixture

# Small clusters detect isolated rows. A group of outliers would form a cluster, so the last two
# mixtures are fitted without the most distant rows.
_MIXTURE_SPECS = (
    MixtureSpec(64),
    MixtureSpec(24, scales_by_range=True),
    MixtureSpec(8),
    MixtureSpec(128, scales_by_range=True),
    MixtureSpec(256),
    MixtureSpec(32, trim_fraction=0.25),
    MixtureSpec(16, scales_by_range=True, trim_fraction=0.25),
)
_MIN_MEAN_CLUSTER_SIZE = 8
# Attributions and expected values use only this many of the mixtures, the first ones.
_ATTRIBUTION_MIXTURE_COUNT = 2
_MIN_ENERGY = 0.1

# A tuple with one mixture for each entry of `_MIXTURE_SPECS`. In the result of `fit_folds`, every
# array has a leading fold axis.
Mixtures = tuple[mixture.DenoiserMixture, ...]
_Reducer = Callable[[FeatureSpec, Mixtures, list[Array], Array], Array]


def fit_folds(spec: FeatureSpec, inputs: np.ndarray, has_shared_scale: bool, seed: int) -> Mixtures:
    """Fits the mixtures of every fold.

    Args:
        spec: The layout of `inputs`.
        inputs: A [rows, columns] array with standardised numbers, and NaN for missing values.
        has_shared_scale: Whether the numeric columns share one scale, which is then preserved.
        seed: The seed of the clustering.

    Returns:
        The mixtures, with a leading fold axis.
    """
    fold_count = int(np.clip(12_000 // len(inputs), 2, 5))
    hashes, rng = _hash_rows(inputs), np.random.default_rng(seed)
    # Only the first copy of a duplicated row is held out. The other copies stay in the training
    # data, as they would if the scored row were new.
    is_first_copy = np.isin(np.arange(len(inputs)), np.unique(hashes, return_index=True)[1])
    width_factor = min(1.0, math.sqrt(64 / spec.size))
    max_cluster_count = len(inputs) * (fold_count - 1) // fold_count // _MIN_MEAN_CLUSTER_SIZE
    mixture_specs = [
        MixtureSpec(
            max(1, min(max_cluster_count, round(width_factor * cluster_count))),
            scales_by_range and not has_shared_scale,
            trim_fraction,
        )
        for cluster_count, scales_by_range, trim_fraction in _MIXTURE_SPECS
    ]
    features = _impute_training_features(spec, inputs, mixture_specs[0], rng)

    def fit_fold(fold_index: int) -> Mixtures:
        is_training = ~(is_first_copy & (hashes % fold_count == fold_index))
        rows = features[is_training] if is_training.any() else features
        return tuple(fit_mixture(rows, spec.numeric, item, rng) for item in mixture_specs)

    return jax.tree.map(lambda *arrays: np.stack(arrays), *map(fit_fold, range(fold_count)))


def compute_energy(spec: FeatureSpec, folds: Mixtures, inputs: np.ndarray) -> np.ndarray:
    """Returns the energy of each row of `inputs`, whose column layout is `spec`.

    The energy is the geometric mean over the mixtures of the row's fold in `folds`.
    """
    return _map_by_fold(_average_energies, spec, folds, inputs)


def compute_attributions(spec: FeatureSpec, folds: Mixtures, inputs: np.ndarray) -> np.ndarray:
    """Returns the log-likelihood increase from replacing each value of `inputs`.

    Each row is evaluated by the mixtures of its fold in `folds`. `spec` is the column layout of
    `inputs`.
    """
    return _map_by_fold(_average_conditionals, spec, folds[:_ATTRIBUTION_MIXTURE_COUNT], inputs)[
        :, 0
    ]


def compute_expected_values(
    spec: FeatureSpec, folds: Mixtures, inputs: np.ndarray, mask: np.ndarray
) -> np.ndarray:
    """Returns the expectation of each value of `inputs`, given the other values of its row.

    The values where `mask` is true are treated as missing. Each row is evaluated by the mixtures of
    its fold in `folds`. `spec` is the column layout of `inputs`.
    """
    folds = folds[:_ATTRIBUTION_MIXTURE_COUNT]
    return _map_by_fold(_average_conditionals, spec, folds, inputs, mask)[:, 1]


def _hash_rows(inputs: np.ndarray) -> np.ndarray:
    """Returns a hash of each row of `inputs`, ignoring NaN payloads and the sign of zero."""
    bits = np.where(np.isnan(inputs), np.float32("inf"), inputs + np.float32(0)).view(np.uint32)
    column_salts = np.arange(1, inputs.shape[1] + 1, dtype=np.uint64) << np.uint64(32)
    return _mix_bits(_mix_bits(bits + column_salts).sum(1))


def _mix_bits(bits: np.ndarray) -> np.ndarray:
    bits = bits * np.uint64(0x9E3779B97F4A7C15)
    return bits ^ (bits >> np.uint64(32))


def _map_by_fold(
    function: _Reducer, spec: FeatureSpec, folds: Mixtures, inputs: np.ndarray, mask: Any = False
) -> np.ndarray:
    """Returns the result of `function` for each row of `inputs`, whose column layout is `spec`.

    Each row is evaluated with the mixtures of its fold in `folds`, with NaN where `mask` is true.
    """
    # The unmasked row selects the fold: any other fold was fitted on the masked values.
    hashes, inputs = _hash_rows(inputs), np.where(mask, np.float32("nan"), inputs)
    # Imputation costs more than scoring, so complete rows form separate groups.
    group_indices = 2 * (hashes % len(folds[0].scale)).astype(int) + np.isnan(inputs).any(1)
    results = []
    for group_index in np.unique(group_indices):
        mixtures = jax.tree.map(lambda array, fold=group_index // 2: array[fold], folds)
        rows = Rows(inputs, np.flatnonzero(group_indices == group_index))
        row_fn = _make_row_fn(function, spec, bool(group_index % 2))
        results.append(map_rows(row_fn, (), mixtures, rows))
    return np.concatenate(results)[group_indices.argsort(kind="stable").argsort()]


@functools.cache
def _make_row_fn(function: _Reducer, spec: FeatureSpec, has_missing: bool) -> Callable[..., Array]:
    """Returns a function for `map_rows` that calls `function(spec, mixtures, features, x)`.

    `features` contains one array per mixture: the rows `x`, expanded according to `spec`. If
    `has_missing` is true, each mixture imputes the missing values of its own array.
    """

    def evaluate_rows(layers: Any, mixtures: Mixtures, x: Array) -> Array:
        features, missing_mask = spec.expand_values(x), jnp.isnan(x)[:, spec.feature_columns]
        if not has_missing:
            return function(spec, mixtures, [features] * len(mixtures), x)
        # One shared imputation would have a high energy under the mixtures that did not compute it.
        arguments = features, missing_mask, solve_batched
        return function(
            spec, mixtures, [mixture.impute_features(item, *arguments) for item in mixtures], x
        )

    return evaluate_rows


def _average_energies(
    spec: FeatureSpec, mixtures: Mixtures, features: list[Array], x: Array
) -> Array:
    energies = jnp.stack(list(map(mixture.compute_energy, mixtures, features)))
    return jnp.exp(jnp.log(energies.clip(0) + _MIN_ENERGY).mean(0))


def _average_conditionals(
    spec: FeatureSpec, mixtures: Mixtures, features: list[Array], x: Array
) -> Array:
    conditionals = map(mixture.compute_conditionals, mixtures, [spec] * len(mixtures), features)
    attributions, means = (jnp.stack(arrays).mean(0) for arrays in zip(*conditionals, strict=True))
    return jnp.stack([jnp.where(jnp.isnan(x), 0, attributions), spec.collapse_features(means)], 1)


def _get_features(spec: FeatureSpec, mixtures: Mixtures, features: list[Array], x: Array) -> Array:
    return features[0]


def _impute_training_features(
    spec: FeatureSpec, inputs: np.ndarray, mixture_spec: MixtureSpec, rng: np.random.Generator
) -> np.ndarray:
    """Returns `inputs` expanded to the features of `spec`, with missing values imputed.

    The imputation starts from column means, and is refined by mixtures that are fitted with the
    hyperparameters `mixture_spec` and the random number generator `rng`.
    """
    features, is_missing = spec.expand_values(inputs, np), np.isnan(inputs)
    mask = is_missing[:, spec.feature_columns]
    incomplete_rows = Rows(inputs, np.flatnonzero(is_missing.any(1)))
    features = np.where(mask, np.ma.array(features, mask=mask).mean(0).filled(0), features)
    features, impute_fn = features.astype(np.float32), _make_row_fn(_get_features, spec, True)
    for _ in range(3 if len(incomplete_rows) else 0):
        mixtures = (fit_mixture(features, spec.numeric, mixture_spec, rng),)
        features[incomplete_rows.index] = map_rows(impute_fn, (), mixtures, incomplete_rows)
    return features
