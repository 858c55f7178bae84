"""Tests that a model's pure functions agree with its methods, under JAX transformations."""

import dataclasses
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from dae_jax import DaeError, Model, load_model
from dae_jax.io.rows import Rows
from dae_jax.model import Dense, FeatureSpec, Gaussian, Ladder, Layer
from dae_jax.preprocessing.labels import fit_label_encoder
from dae_jax.preprocessing.scaling import fit_preprocessor, with_transforms

FORMAT_DIRECTORY = pathlib.Path(__file__).parents[1] / "formats" / "5"
DENSE = Dense(3)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3)) @ RNG.normal(size=(3, 6)) + RNG.normal(0, 0.3, (40, 6))
MISSING_MASK = RNG.random(X.shape) < 0.15


def build_model(x, scaling="columns", architecture=DENSE, power=None, components=None, **options):
    """Returns a model with random weights, since agreement does not depend on training."""
    rows, rng = Rows.from_array(x), np.random.default_rng(0)
    preprocessor = fit_preprocessor(rows, (), scaling, False, **options)
    preprocessor = with_transforms(preprocessor, rows, power, components)
    layer = Layer(FeatureSpec(preprocessor.transformed_width), architecture, Gaussian())

    def draw_weights(path, leaf):
        low = 0.5 if "var" in jax.tree_util.keystr(path) else -0.5
        return rng.uniform(low, low + 1, leaf.shape).astype(np.float32)

    params = jax.tree.map_with_path(draw_weights, jax.eval_shape(layer.init, jax.random.key(0)))
    return Model(preprocessor, (layer,), {"layers": [params]})


def add_head(model, labels, label_kind):
    label_encoder = fit_label_encoder(labels, label_kind)
    kernel = np.linspace(-1, 2, 3 * label_encoder.head.output_count, dtype=np.float32)
    head = {"kernel": kernel.reshape(3, -1), "bias": kernel.reshape(3, -1)[0]}
    params = model.params | {"head": head}
    return dataclasses.replace(model, label_encoder=label_encoder, params=params)


def compute_gradient(function, x):
    return np.asarray(jax.jit(jax.grad(lambda x: jnp.nansum(function(x))))(x))


@pytest.fixture(scope="module")
def table_model():
    """Returns a fine-tuned ensemble whose table has categories, dates and missing values."""
    return load_model(FORMAT_DIRECTORY / "model").unchecked()


@pytest.fixture(scope="module")
def frame():
    return pd.read_csv(FORMAT_DIRECTORY / "table.csv")


def test_encode_fn_and_its_gradient_match_closed_form():
    images = np.abs(60 * X).clip(0, 255).round().reshape(40, 2, 3)
    images[0, 0] = 0, 255, 0
    model = build_model(images, "shared")
    encode, weights = model.get_encode_fn(), model.params["layers"][0]["encoder"]
    code = 1 / (1 + np.exp(-images.reshape(40, 6) / 255 @ weights["kernel"] - weights["bias"]))
    np.testing.assert_allclose(encode(images.astype(np.uint8)), code, atol=1e-6)
    np.testing.assert_allclose(jax.jit(jax.vmap(encode))(images), code, atol=1e-6)
    np.testing.assert_allclose(encode(images[0].ravel()), code[0], atol=1e-6)
    expected_gradient = (code * (1 - code) @ weights["kernel"].T / 255).reshape(images.shape)
    np.testing.assert_allclose(compute_gradient(encode, images), expected_gradient, atol=1e-8)


@pytest.mark.parametrize(
    "settings",
    [
        {"scaling": "shared", "power": 0.5, "components": 3},
        {"architecture": Ladder(3, width=4, depth=1), "missing": ("-999",)},
    ],
    ids=["power_and_pca", "ladder_and_sentinels"],
)
def test_reconstruct_fn_matches_denoise_with_finite_gradient(settings):
    model = build_model(X, **settings)
    x = np.where(MISSING_MASK, -999 if "missing" in settings else np.nan, 1.5 * X)
    reconstruct = model.get_reconstruct_fn()
    np.testing.assert_allclose(reconstruct(x), model.denoise(x), atol=2e-3)
    gradient = compute_gradient(reconstruct, x)
    assert np.isfinite(gradient).all() and gradient.any() and not gradient[MISSING_MASK].any()


def test_impute_and_decode_fns_match_methods_with_constant_and_unobserved_columns():
    training_rows = np.column_stack([1000 * X[:, :4], np.full(40, 1e6), np.full(40, np.nan)])
    model = build_model(training_rows)
    readout = {"usual": np.zeros(6, np.float32)}
    model = dataclasses.replace(model, params=model.params | {"readout": readout})
    x, impute = np.where(MISSING_MASK, np.nan, 1000 * X), model.get_impute_fn()
    with pytest.warns(UserWarning, match="Missing values remain"):
        np.testing.assert_allclose(impute(x), model.impute(x), atol=0.01)
    assert np.isfinite(compute_gradient(impute, x)).all()
    code = X[:, :3].astype(np.float32)
    np.testing.assert_allclose(model.get_decode_fn()(code), model.decode(code), atol=0.01)


def test_large_offset_requires_float64_and_then_matches_predict():
    x = X + np.array([1.7e9, 0, 0, 0, 0, 0])
    model = add_head(build_model(x), x[:, 0], "numbers")
    predict, expected_labels = model.get_predict_fn(), model.predict(x)
    with pytest.raises(DaeError, match=r"Column '0' .* jax.enable_x64"):
        predict(x)
    with jax.enable_x64():
        labels = np.asarray(jax.vmap(predict)(x))
    np.testing.assert_allclose(labels, expected_labels, rtol=0, atol=1e-5)


def test_table_array_has_documented_columns(table_model, frame):
    columns, array = table_model.describe_columns(), table_model.convert_to_array(frame)
    assert [column["name"] for column in columns] == ["size", "visits", "price", "town", "day"]
    np.testing.assert_array_equal(array[:, 0], frame["size"])
    np.testing.assert_array_equal(array[:, 3], frame["town"].map(columns[3]["categories"]))
    dates = pd.to_datetime(frame["day"], dayfirst=True)
    seconds = (dates - pd.Timestamp(0)).dt.total_seconds()
    np.testing.assert_array_equal(array[:, 4] + columns[4]["origin"], seconds)
    assert np.nanmax(abs(array[:, 4])) < 1e8
    array[0] = np.nan
    restored_frame = table_model.convert_to_frame(array)
    assert restored_frame.iloc[0].isna().all()
    assert restored_frame["town"][1:].fillna("").tolist() == frame["town"][1:].fillna("").tolist()


def test_table_functions_match_methods(table_model, frame):
    assert {"tuned", "others"} <= table_model.params.keys()
    frame = frame.assign(day=frame["day"].where(frame.index > 2, "3.2.2031"))
    array, predict = table_model.convert_to_array(frame), table_model.get_predict_fn()
    np.testing.assert_allclose(
        table_model.get_encode_fn()(array), table_model.encode(frame), atol=1e-4
    )
    np.testing.assert_allclose(predict(array), table_model.predict_proba(frame), atol=1e-5)
    imputed_array, missing_mask = np.asarray(table_model.get_impute_fn()(array)), np.isnan(array)
    np.testing.assert_array_equal(imputed_array[~missing_mask], np.float32(array[~missing_mask]))
    rounded_array = table_model.convert_to_array(table_model.convert_to_frame(imputed_array))
    expected_array = table_model.convert_to_array(table_model.impute(frame))
    assert missing_mask.any()
    np.testing.assert_allclose(rounded_array[missing_mask], expected_array[missing_mask], 1e-3)


def test_kernel_head_matches_predict_proba(table_model, frame):
    layer, rng = table_model.layers[0], np.random.default_rng(0)
    shapes = {"frequencies": (layer.hidden + layer.features.size, 4), "kernel": (8, 2), "bias": 2}
    head = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    model = dataclasses.replace(
        table_model, params={"layers": table_model.params["layers"], "head": head}
    )
    probabilities = jax.vmap(model.get_predict_fn())(model.convert_to_array(frame))
    np.testing.assert_allclose(probabilities, model.predict_proba(frame), atol=1e-4)


def test_inapplicable_functions_and_inputs_raise_dae_error(table_model, frame):
    denoiser, detector = (load_model(FORMAT_DIRECTORY / name) for name in ("denoiser", "detector"))
    for call, message in [
        (table_model.get_decode_fn, "Fine-tuning"),
        (table_model.get_reconstruct_fn, "use the impute function"),
        (denoiser.get_encode_fn, "can only denoise"),
        (detector.get_impute_fn, "detector"),
        (build_model(X).get_predict_fn, "without labels"),
        (lambda: table_model.get_encode_fn()(frame), "convert_to_array"),
        (lambda: table_model.get_encode_fn()(X), r"last axes must be \(5,\)"),
        (lambda: table_model.convert_to_frame(X), r"\[rows, 5\]"),
    ]:
        with pytest.raises(DaeError, match=message):
            call()
