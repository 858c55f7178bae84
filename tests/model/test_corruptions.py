import jax
import numpy as np
import pytest
import scipy.stats

from dae_jax.backend.prng import derive_key
from dae_jax.model import corruptions
from dae_jax.model.registry import CORRUPTIONS
from dae_jax.model.shuffle import draw_permutations

X = np.random.default_rng(0).uniform(0.1, 0.9, (2000, 50)).astype(np.float32)


def corrupt_rows(corruption, x, level):
    return np.asarray(jax.jit(corruption.__call__)(derive_key(0), x, level))


@pytest.mark.parametrize("name", ["mask", "mask_exact", "salt_pepper", "swap"])
def test_level_equals_corrupted_fraction(name):
    corruption = CORRUPTIONS[name]
    rows, reported_mask, _ = jax.device_get(jax.jit(corruption.corrupt)(jax.random.key(0), X, 0.2))
    changed_mask = rows != X
    assert changed_mask.mean() == pytest.approx(0.2, abs=0.005)
    assert not (changed_mask & ~reported_mask).any()


@pytest.mark.parametrize("width", [1, 2, 7, 64, 784])
def test_draw_permutations_returns_permutation_per_row(width):
    ranks = np.sort(jax.jit(draw_permutations, static_argnums=1)(derive_key(width), (20, width)))
    assert (ranks == np.arange(width)).all()


def test_mask_exact_selects_fixed_count_uniformly():
    mask = (corrupt_rows(corruptions.mask_exact, np.ones((40_000, 50), "f4"), 0.3) == 0) * 1.0
    assert (mask.sum(1) == 15).all()
    joint_frequencies = mask.T @ mask / len(mask)
    np.testing.assert_allclose(np.diag(joint_frequencies), 0.3, atol=0.01)
    np.testing.assert_allclose(
        joint_frequencies[~np.eye(50, dtype=bool)], 15 * 14 / (50 * 49), atol=0.007
    )


def test_gaussian_noise_is_normal():
    noise = np.ravel(corrupt_rows(corruptions.gaussian, X, 0.5) - X)
    assert scipy.stats.kstest(noise / 0.5, "norm").pvalue > 0.001


def test_salt_pepper_draws_both_extremes_equally():
    noisy_rows = corrupt_rows(corruptions.salt_pepper, X, 0.4)
    np.testing.assert_allclose(
        [(noisy_rows == 0).mean(), (noisy_rows == 1).mean()], 0.2, atol=0.005
    )


def test_swap_draws_independent_donor_per_value_from_same_column():
    x = np.arange(300 * 40, dtype=np.float32).reshape(300, 40)
    donor_indices, columns = np.divmod(corrupt_rows(corruptions.swap, x, 0.9), 40)
    assert (columns == np.arange(40)).all()
    assert min(len(set(row)) for row in donor_indices) > 20


def test_adjacent_fold_in_paths_give_uncorrelated_samples():
    keys = [derive_key(seed, layer, step) for seed in (0, 1) for layer in (0, 1) for step in (0, 1)]
    samples = np.array(
        [jax.random.uniform(key, (50_000,)) for key in [*keys, *jax.random.split(keys[0])]]
    )
    correlations = np.corrcoef(np.vstack([samples[:, 1:], samples[:, :-1]]))
    assert np.abs(correlations - np.eye(20)).max() < 0.02
