import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from dae_jax.estimators import (
    DenoisingAutoencoder,
    DenoisingClassifier,
    DenoisingDetector,
    DenoisingImputer,
    DenoisingRegressor,
)
from dae_jax.model import losses

# scikit-learn's checks fit data of many shapes, and the dense architecture compiles fastest.
SMALL_SETTINGS = {"architecture": "dense", "hidden": 8, "epochs": 2}


@parametrize_with_checks([DenoisingImputer(**SMALL_SETTINGS)])
def test_imputer_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks(
    [
        DenoisingAutoencoder(**SMALL_SETTINGS),
        DenoisingDetector(),
        DenoisingRegressor(**SMALL_SETTINGS, finetune_epochs=20, finetune_learning_rate=0.05),
        DenoisingClassifier(**SMALL_SETTINGS, finetune_epochs=20, finetune_learning_rate=0.05),
    ]
)
def test_other_estimators_pass_sklearn_checks(estimator, check):
    check(estimator)


def test_grid_search_compiles_once_and_selects_best_learning_rate(digits):
    traces = []

    def count_loss_traces(outputs, targets):
        traces.append(1)
        return losses.squared(outputs, targets)

    x = digits.train.x.reshape(-1, 64)[:1201]
    estimator = DenoisingAutoencoder(hidden=16, epochs=10, loss=count_loss_traces)
    estimator.fit(x[:800])
    trace_count = len(traces)
    search = GridSearchCV(estimator, {"learning_rate": [1e-5, 0.02]}, cv=3, refit=False).fit(x)
    assert search.best_params_ == {"learning_rate": 0.02} and len(traces) == trace_count


@pytest.mark.parametrize("warm_start", [True, False])
def test_second_fit_starts_from_fitted_weights_only_with_warm_start(warm_start, digits):
    x = digits.train.x
    estimator = DenoisingAutoencoder(hidden=16, epochs=2, warm_start=warm_start)
    fitted_code = estimator.fit(x).transform(x)
    # Without a training step, the second fit keeps its initial weights.
    initial_code = estimator.set_params(epochs=0).fit(x).transform(x)
    assert np.allclose(initial_code, fitted_code, atol=1e-6) == warm_start


def test_frame_pipeline_round_trips_through_save_and_load(table, tmp_path):
    x = table.drop(columns="kind")
    pipeline = make_pipeline(DenoisingAutoencoder(hidden=32, ensemble=1), LogisticRegression())
    assert pipeline.set_output(transform="pandas").fit(x, table.kind).score(x, table.kind) == 1
    pipeline[0].save(tmp_path)
    loaded_estimator = DenoisingAutoencoder.load(tmp_path)
    assert list(loaded_estimator.feature_names_in_) == list(x) and loaded_estimator.hidden == (32,)
    code = loaded_estimator.transform(x.iloc[:, ::-1])
    np.testing.assert_array_equal(code, pipeline[0].transform(x))
    assert (loaded_estimator.inverse_transform(code).depth - x.depth).abs().mean() < 2


def test_unseen_category_and_out_of_range_value_score_as_outliers(table, digits):
    rows = table.dropna().iloc[[0, 0]].assign(kind=lambda frame: [frame.kind.iloc[0], "wasp"])
    inlier_score, outlier_score = (
        DenoisingAutoencoder(architecture="dense", hidden=32).fit(table).score_samples(rows)
    )
    assert outlier_score < inlier_score - 1.5
    images = digits.test.x[[0, 0]].astype(float)
    images[:, 3, 3] = 16, 160
    inlier_score, outlier_score = (
        DenoisingAutoencoder(hidden=16, epochs=2).fit(digits.train.x).score_samples(images)
    )
    assert inlier_score - outlier_score == pytest.approx(9**2)


def test_impute_preserves_dtypes_index_and_observed_values(table):
    x = table.set_index("id").astype({"côte": "category"})
    x["count"], x["flag"] = x.mass.round().astype("Int64"), (x.depth > -10).astype("boolean")
    x.loc[x.index[5::20], "flag"] = None
    imputed_frame = DenoisingAutoencoder(architecture="dense", hidden=32).fit(x).impute(x)
    assert not imputed_frame.isna().any().any() and (imputed_frame.flag == (x.depth > -10)).all()
    pd.testing.assert_frame_equal(imputed_frame.mask(x.isna()), x)


def test_pixel_imputation_has_lower_error_than_mean(digits):
    x = digits.train.x.astype(float)
    missing_mask = np.random.default_rng(0).random(x.shape) < 0.3
    incomplete_images = np.where(missing_mask, np.nan, x)
    imputed_images = DenoisingAutoencoder().fit(incomplete_images).impute(incomplete_images)
    assert (imputed_images[~missing_mask] == x[~missing_mask]).all()
    assert (
        np.square(imputed_images - x)[missing_mask].mean()
        < 0.4 * np.square(x.mean(0) - x)[missing_mask].mean()
    )


def test_sparse_input_is_densified_only_in_chunks(monkeypatch):
    x = scipy.sparse.random(6000, 2000, density=0.002, format="csr", random_state=0)
    row_counts, toarray = [], scipy.sparse.csr_array.toarray
    monkeypatch.setattr(
        scipy.sparse.csr_array,
        "toarray",
        lambda matrix: row_counts.append(matrix.shape[0]) or toarray(matrix),
    )
    assert DenoisingAutoencoder(hidden=4, epochs=1).fit(x).transform(x).shape == (6000, 4)
    assert 0 < max(row_counts) < 1000


def test_classifier_treats_none_as_unlabelled(table):
    labels = [label if i % 4 == 0 else None for i, label in enumerate(table.kind)]
    classifier = DenoisingClassifier(architecture="dense", hidden=16)
    x = table.drop(columns="kind")
    assert classifier.fit(x, labels).score(x, table.kind) == pytest.approx(1, abs=0.02)
    assert classifier.classes_.tolist() == ["007", "ant", "bee"]
    assert classifier.score(x, labels) == classifier.score(x[::4], labels[::4])
