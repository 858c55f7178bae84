"""Tests of the power transform and the PCA projection."""

import numpy as np
import pytest
import scipy.sparse
from sklearn.decomposition import PCA

from dae_jax import Config, DaeError, Dataset, Split, load_model, save_model, train
from dae_jax.estimators import DenoisingAutoencoder
from dae_jax.preprocessing.splits import prepare_splits

PIXELS = np.random.default_rng(0).integers(256, size=(120, 6, 6), dtype=np.uint8)


def prepare_array(x, **settings):
    return prepare_splits(Dataset(Split(x)), Config(**{"valid_size": 0} | settings))


def make_low_rank_rows(row_count, seed=0):
    """Returns a noisy rank-2 [row_count, 12] matrix in [0, 1], sampled with the random `seed`."""
    mixing_matrix = np.random.default_rng(0).normal(size=(2, 12))
    rng = np.random.default_rng(seed)
    signal = 0.5 + 0.05 * rng.uniform(-1, 1, (row_count, 2)) @ mixing_matrix
    return signal + rng.normal(0, 1e-3, signal.shape)


@pytest.fixture(scope="module")
def pca_model():
    config = Config(architecture="dense", components=2, hidden=32, noise=0.05, epochs=150)
    return train(make_low_rank_rows(400), config).model


@pytest.mark.parametrize("power", [0.5, 4])
def test_power_is_applied_after_scaling_and_inverted(power):
    inputs, flattened_pixels = prepare_array(PIXELS, power=power), PIXELS.reshape(120, 36)
    transformed_values = inputs.train.rows.take()
    np.testing.assert_allclose(transformed_values, (flattened_pixels / 255) ** power, rtol=1e-5)
    np.testing.assert_allclose(
        inputs.preprocessor.unscale_and_clip(transformed_values), flattened_pixels, atol=1e-3
    )


@pytest.mark.parametrize("power", [None, 3])
def test_components_match_partly_whitened_sklearn_pca(power):
    inputs = prepare_array(PIXELS, power=power, components=5, valid_size=20)
    values = (PIXELS.reshape(120, 36) / 255) ** (power or 1)
    pca = PCA(5, svd_solver="full").fit(values[inputs.train.rows.index])
    stds = np.sqrt(pca.explained_variance_ * 99 / 100)
    expected = pca.transform(values[inputs.valid.rows.index]) / np.sqrt(stds * stds.mean())
    np.testing.assert_allclose(np.abs(inputs.valid.rows.take()), np.abs(expected), atol=1e-4)
    assert inputs.train.rows.take().var(0).mean() == pytest.approx(1, abs=1e-4)


def test_full_rank_projection_is_lossless():
    inputs = prepare_array(PIXELS, components=36)
    reconstructed_pixels = inputs.preprocessor.unscale_and_clip(inputs.train.rows.take())
    np.testing.assert_allclose(reconstructed_pixels, PIXELS.reshape(120, 36), atol=1e-2)


def test_sparse_and_dense_rows_have_equal_components():
    x = (PIXELS.reshape(120, 36) > 200).astype(np.float32)
    dense_data, sparse_data = (
        prepare_array(matrix, components=4, scaling="shared")
        for matrix in (x, scipy.sparse.csr_array(x))
    )
    np.testing.assert_allclose(
        sparse_data.train.rows.take(), dense_data.train.rows.take(), atol=1e-5
    )


def test_pca_model_returns_original_columns(pca_model):
    x = make_low_rank_rows(50, seed=1)
    assert np.abs(pca_model.denoise(x) - x).mean() < 0.2 * np.abs(x - x.mean(0)).mean()
    np.testing.assert_allclose(
        pca_model.decode(pca_model.encode(x)), pca_model.denoise(x), atol=1e-5
    )
    incomplete_rows = np.where(np.eye(50, 12, dtype=bool), np.nan, x)
    imputed_rows, missing_mask = pca_model.impute(incomplete_rows), np.isnan(incomplete_rows)
    np.testing.assert_array_equal(imputed_rows[~missing_mask], x[~missing_mask])
    assert (
        np.abs(imputed_rows - x)[missing_mask].mean()
        < 0.25 * np.abs(x - x.mean(0))[missing_mask].mean()
    )


def test_full_rank_projection_imputes_gaussian_conditional_mean():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 4)) @ rng.normal(size=(4, 4))
    preprocessor = prepare_array(x, components=4, scaling="none").preprocessor
    incomplete_rows = np.where([True, False, False, False], np.nan, x)
    centred_rows = x - x.mean(0)
    expected = (
        centred_rows[:, 1:] @ np.linalg.lstsq(centred_rows[:, 1:], centred_rows[:, 0], None)[0]
        + x[:, 0].mean()
    )
    imputed_rows = preprocessor.unscale_and_clip(preprocessor.compute_inputs(incomplete_rows))
    np.testing.assert_allclose(imputed_rows[:, 0], expected, atol=1e-3)


@pytest.mark.parametrize("components", [5, 30, 40])
def test_projection_imputes_probabilistic_pca_mean_for_any_batch(components):
    rng = np.random.default_rng(components)
    x = rng.normal(size=(400, 40)) * 0.85 ** np.arange(40) @ rng.normal(size=(40, 40))
    x += 0.03 * rng.normal(size=x.shape)
    (projection,) = prepare_array(x, components=components, scaling="none").preprocessor.transforms
    variances, axes = np.linalg.eigh(np.cov(x.T, bias=True))
    variances[:-components] = variances[:-components].sum() / max(1, 40 - components)
    covariance, expected = axes * variances @ axes.T, x[:30] - x.mean(0)
    missing_mask = rng.random((30, 40)) < np.linspace(0, 1, 30)[:, None]
    for row, row_mask in zip(expected, missing_mask, strict=True):
        weights = np.linalg.solve(covariance[~row_mask][:, ~row_mask], row[~row_mask])
        row[row_mask] = covariance[row_mask][:, ~row_mask] @ weights
    actual = projection.apply(incomplete_rows := np.where(missing_mask, np.nan, x[:30]))
    np.testing.assert_allclose(actual, expected @ projection.axes, atol=5e-3)
    np.testing.assert_allclose(projection.apply(incomplete_rows[9:10]), actual[9:10], atol=1e-3)


def test_missing_value_does_not_raise_outlier_score(pca_model):
    x = make_low_rank_rows(60, seed=1)
    incomplete_rows = np.where(np.arange(12) == np.arange(60)[:, None] % 12, np.nan, x)
    assert pca_model.score(incomplete_rows).mean() < 1.05 * pca_model.score(x).mean()


def test_score_includes_residual_of_discarded_components(pca_model):
    x = make_low_rank_rows(50, seed=1)
    x[0] = x[0, ::-1] + 0.1 * (-1) ** np.arange(12)
    errors = (pca_model.denoise(x) - x) / pca_model.preprocessor.scale
    np.testing.assert_allclose(pca_model.score(x)[1:], (errors**2).sum(1)[1:], rtol=0.05, atol=0.02)
    assert pca_model.score(x)[0] > 10 * pca_model.score(x)[1:].max()


def test_transform_round_trips_through_save_model(pca_model, tmp_path):
    save_model(pca_model, tmp_path / "model")
    x = make_low_rank_rows(9, seed=2)
    np.testing.assert_array_equal(load_model(tmp_path / "model").encode(x), pca_model.encode(x))


def test_estimator_score_is_computed_before_power_transform():
    x = np.tile(np.random.default_rng(0).uniform(0.1, 0.6, (100, 1)), 8)
    settings = {"architecture": "dense", "hidden": 4, "epochs": 0, "scaling": "shared"}
    untrained_estimator = DenoisingAutoencoder(power=16, **settings).fit(x)
    # The untrained model outputs about 0.5 ** (1 / 16) = 0.96 everywhere.
    assert untrained_estimator.score(x) == pytest.approx(
        -np.mean((x - 0.5 ** (1 / 16)) ** 2), rel=0.2
    )


def test_resume_rejects_changed_transform(tmp_path):
    settings = {"hidden": 4, "epochs": 0}
    train(PIXELS, Config(**settings), workdir=tmp_path)
    with pytest.raises(DaeError, match="power was None, and is now 2"):
        train(PIXELS, Config(power=2, **settings), workdir=tmp_path)


@pytest.mark.parametrize(
    ("x", "settings", "message"),
    [
        (PIXELS, {"components": 37}, "rank 36:"),
        (PIXELS[:10], {"components": 20, "valid_size": 0}, "rank 9:"),
        (np.ones((20, 4)), {"components": 1}, "rank 0:"),
        (np.eye(3, 5001), {"components": 2}, "at most 5,000 columns"),
        (make_low_rank_rows(20) - 1, {"power": 2}, "set scaling to shared"),
        (PIXELS, {"components": 3, "blank": 0.2, "architecture": "dense"}, "blank has no effect"),
        (
            PIXELS,
            {"components": 3, "loss": "cross_entropy"},
            "cross_entropy need .* unset components",
        ),
        (PIXELS, {"components": 3, "method": "rbm"}, "cross_entropy need .* unset components"),
    ],
)
def test_train_rejects_inapplicable_transform(x, settings, message):
    with pytest.raises(DaeError, match=message):
        train(x, Config(**settings))


def test_components_reject_categorical_columns(table):
    with pytest.raises(DaeError, match="is categorical"):
        train(table, Config(architecture="dense", components=2))
