"""Contract tests that run on every entry of `dae_jax.model.registry`."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dae_jax import DaeError
from dae_jax.backend.prng import derive_key
from dae_jax.model import (
    Context,
    Denoising,
    FeatureSpec,
    Gaussian,
    Layer,
    OwnModules,
    Products,
    distances,
)
from dae_jax.model.convolutional import Convolutional
from dae_jax.model.objectives import Objective
from dae_jax.model.registry import ARCHITECTURES, CORRUPTIONS, DISTANCES, LIKELIHOODS, OBJECTIVES
from dae_jax.serialization.components import deserialize_layer, serialize_layer

X = np.random.default_rng(0).uniform(0.1, 0.9, (400, 6)).astype(np.float32)
HYPER, KEY = {"noise": 0.3, "lam": 2.0}, jax.random.key(0)
KEYS = {
    "typed": KEY,
    "raw": jax.random.PRNGKey(0),
    "rbg": jax.random.key(0, impl="rbg"),
    "hash": derive_key(0),
}
TABLE_FEATURES, NUMERIC_FEATURES = FeatureSpec(4, (2, 3), gaps=True), FeatureSpec(6)
TABLE_ROWS = np.array([[0.1, np.nan, 0.3, -2, 1, 2], [0.5, 0.2, 0.3, 1, np.nan, 0]] * 3, np.float32)
CUSTOM_ENCODER = nn.Sequential((nn.Dense(5), nn.BatchNorm(), nn.tanh, nn.Dropout(0.2), nn.Dense(3)))
SIZE_SETTINGS = {
    "residual": {"width": 8, "depth": 1},
    "tabular": {"width": 8, "depth": 1},
    "ladder": {"width": 8, "depth": 2},
}
# Equal layers share one compilation across tests.
denoise_rows = jax.jit(Layer.denoise, static_argnums=0)


def build_layer(name, features=TABLE_FEATURES) -> Layer:
    if name == "own":
        return Layer(features, OwnModules.infer_shapes(CUSTOM_ENCODER, None, features), Gaussian())
    if name == "conv":
        return Convolutional(0, width=2, depth=0).build_layer((4, 4, 1), Products())
    architecture = ARCHITECTURES[name](3, **SIZE_SETTINGS.get(name, {}))
    return Layer(features, architecture.fit(X[:, : features.numeric]), Gaussian())


def make_rows(layer: Layer):
    if layer.features == TABLE_FEATURES:
        return TABLE_ROWS
    return np.resize(X, (6, layer.features.width))


def build_objective_case(name) -> tuple[Objective, np.ndarray]:
    """Returns the registered objective `name` for a small layer, and six input rows for it."""
    objective_class = OBJECTIVES[name]
    if objective_class.is_spatial:
        tile_shape = (5, 5, 2 if name == "from_pairs" else 1)
        objective = objective_class(build_layer("conv"), tile_shape, (1.0,), distances.squared)
        return objective, np.resize(X, (6, np.prod(tile_shape)))
    layer = build_layer(objective_class.defaults.get("architecture", "dense"), NUMERIC_FEATURES)
    return objective_class(layer), X[:6]


def make_params(component):
    """Returns random parameters for `component`, without compiling its `init`.

    No kernel is zero, so every term contributes to the output.
    """
    rng = np.random.default_rng(0)

    def draw_leaf(path, leaf):
        is_variance = "var" in jax.tree_util.keystr(path)
        return (is_variance + rng.uniform(-0.3, 0.3, leaf.shape)).astype(leaf.dtype)

    return jax.tree.map_with_path(draw_leaf, jax.eval_shape(component.init, KEY))


def cast_to_float64(tree):
    return jax.tree.map(lambda array: jax.device_put(np.asarray(array, np.float64)), tree)


def assert_differentiable(function, x):
    """Asserts that the derivatives of `function` at `x` match float64 finite differences.

    The checks cover the JVP, the gradient, the forward-mode Jacobian and the Hessian.
    """
    direction = np.random.default_rng(0).normal(size=x.shape)
    function = jax.jit(function)  # The derivatives share one trace.

    @jax.jit
    def compute_derivatives(x):
        tangent = jax.jvp(function, [x], [direction])[1]
        value_and_gradient = jax.value_and_grad(function)
        return *value_and_gradient(x), *jax.jacfwd(value_and_gradient)(x), tangent

    (_, gradient, jacobian, hessian, tangent), upper_results, lower_results = (
        jax.device_get(compute_derivatives(np.asarray(x) + step * direction))
        for step in (0, 1e-6, -1e-6)
    )
    assert gradient.dtype == jnp.float64
    np.testing.assert_allclose(jacobian, gradient, atol=1e-10)
    slope = (upper_results[0] - lower_results[0]) / 2e-6
    np.testing.assert_allclose([tangent, gradient @ direction], slope, atol=1e-6)
    np.testing.assert_allclose(
        hessian @ direction, (upper_results[1] - lower_results[1]) / 2e-6, atol=1e-5
    )


@pytest.mark.parametrize("name", [*ARCHITECTURES, "own"])
class TestArchitecture:
    def test_output_is_equal_for_single_row_batch_and_vmap(self, name):
        layer = build_layer(name)
        params, x = make_params(layer), make_rows(layer)
        outputs = np.asarray(denoise_rows(layer, params, x))
        assert outputs.shape == (6, layer.features.size) and np.isfinite(outputs).all()
        np.testing.assert_allclose(denoise_rows(layer, params, x[1]), outputs[1], atol=1e-5)
        vmap_outputs = jax.jit(jax.vmap(layer.denoise, (None, 0)))(params, x)
        np.testing.assert_allclose(vmap_outputs, outputs, atol=1e-5)

    def test_reconstruct_equals_denoise_unless_skips_are_required(self, name):
        layer = build_layer(name)
        params, x = make_params(layer), make_rows(layer)
        code = jax.jit(layer.encode)(params, x)
        assert bool(code.skips) == layer.architecture.has_skip_connections and not code.state
        if code.skips:
            with pytest.raises(DaeError, match=r"use denoise\(params, x\)"):
                layer.reconstruct(params, code.values)
        else:
            actual = jax.jit(layer.reconstruct)(params, code.values)
            np.testing.assert_allclose(actual, denoise_rows(layer, params, x), atol=1e-5)

    def test_training_pass_returns_encoder_state(self, name):
        layer = build_layer(name)
        params, context = make_params(layer), Context(train=True, key=KEY)
        code = jax.eval_shape(lambda x: layer.encode(params, x, context), make_rows(layer))
        expected = {key: params[key] for key in params.keys() & {"encoder_state"}}
        assert jax.tree.map(np.shape, code.state) == jax.tree.map(np.shape, expected)

    def test_derivatives_match_finite_differences(self, name):
        layer = build_layer(name, NUMERIC_FEATURES)
        with jax.enable_x64():
            params, x = cast_to_float64((make_params(layer), make_rows(layer)[0]))
            objective = Denoising(layer, distance=distances.squared)
            assert_differentiable(lambda x: objective(params, HYPER, KEY, x), x)

    def test_weight_count_matches_params_and_spec_round_trips(self, name):
        layer = build_layer(name)
        assert layer.sizes.weights == sum(leaf.size for leaf in jax.tree.leaves(make_params(layer)))
        stored_spec = json.loads(json.dumps(serialize_layer(layer)))
        assert deserialize_layer(stored_spec, "float32", CUSTOM_ENCODER, None, None) == layer


@pytest.mark.parametrize("name", CORRUPTIONS)
class TestCorruption:
    @pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
    def test_changed_mask_covers_changes_and_key_determines_result(self, name, key):
        corrupt = jax.jit(CORRUPTIONS[name].corrupt)
        rows, changed_mask, level = jax.device_get(corrupt(key, X, 0.3))
        assert (rows.shape, rows.dtype, level.shape) == (X.shape, X.dtype, (len(X), 1))
        np.testing.assert_array_equal(rows[~changed_mask], X[~changed_mask])
        np.testing.assert_array_equal(corrupt(key, X, 0.3).rows, rows)
        np.testing.assert_array_equal(corrupt(key, X, 0.0).rows, X)
        other_rows = corrupt(jax.random.fold_in(key, 1), X, 0.3).rows
        assert np.array_equal(other_rows, rows) == (name == "none")

    def test_accepts_float64_row_and_per_row_levels(self, name):
        with jax.enable_x64():
            row = jax.eval_shape(CORRUPTIONS[name].__call__, KEY, cast_to_float64(X[0]), 0.3)
            assert (row.shape, row.dtype) == ((6,), jnp.float64)
        levels = np.arange(len(X), dtype=np.float32)[:, None] % 2 / 2
        rows = np.asarray(jax.jit(CORRUPTIONS[name].__call__)(KEY, X, levels))
        np.testing.assert_array_equal(rows[::2], X[::2])


@pytest.mark.parametrize("name", LIKELIHOODS)
class TestLikelihood:
    def build_case(self, name):
        likelihood = LIKELIHOODS[name].fit(X)
        outputs = np.random.default_rng(1).normal(0, 0.5, (6, likelihood.outputs))
        return likelihood, outputs.astype(np.float32)

    def test_samples_match_mean_and_lie_in_support(self, name):
        likelihood, outputs = self.build_case(name)
        tiled_outputs = np.tile(outputs, (40_000, 1, 1))
        samples = np.asarray(jax.jit(likelihood.sample)(KEY, tiled_outputs), float)
        assert samples.shape == (40_000, 6)
        assert likelihood.support[0] <= samples.min() <= samples.max() <= likelihood.support[1]
        mean = np.asarray(jax.jit(likelihood.mean)(outputs))
        assert (np.abs(samples.mean(0) - mean) < 5 * samples.std(0) / 200).all()

    def test_score_has_zero_mean_over_samples(self, name):
        likelihood, outputs = self.build_case(name)
        if name == "binned":
            # Donors would move each sample from its knot to a nearby value.
            likelihood = type(likelihood)(likelihood.knots)
        tiled_outputs = np.tile(outputs, (40_000, 1, 1))
        samples = jax.jit(likelihood.sample)(KEY, tiled_outputs)
        compute_scores = jax.jit(jax.grad(lambda outputs, x: likelihood.log_prob(outputs, x).sum()))
        scores = np.asarray(compute_scores(tiled_outputs, samples), float)
        assert scores.any() and (np.abs(scores.mean(0)) <= 5 * scores.std(0) / 200 + 1e-6).all()

    def test_derivatives_match_finite_differences(self, name):
        likelihood, outputs = self.build_case(name)
        with jax.enable_x64():
            assert_differentiable(
                lambda x: likelihood.log_prob(
                    x.reshape(outputs.shape), cast_to_float64(X[0])
                ).sum(),
                cast_to_float64(outputs.ravel()),
            )


@pytest.mark.parametrize("name", OBJECTIVES)
class TestObjective:
    @pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
    def test_returns_one_value_per_row_for_row_or_batch(self, name, key):
        objective, rows = build_objective_case(name)
        params = jax.eval_shape(objective.init, key)

        def compute_row_values(params, x):
            loss = objective.loss(params, HYPER, key, x)
            return loss.rows, *loss.metrics.values()

        for x in (rows[0], rows):
            assert {array.shape for array in jax.eval_shape(compute_row_values, params, x)} == {
                x.shape[:-1]
            }

    def test_forward_mode_derivative_is_finite_and_nonzero(self, name):
        objective, x = build_objective_case(name)

        @jax.jit
        def compute_tangent(params):
            return jax.jvp(lambda params: objective(params, HYPER, KEY, x), [params], [params])[1]

        tangent = np.asarray(compute_tangent(make_params(objective)))
        assert np.isfinite(tangent).all() and tangent.any()

    def test_modules_receive_noise_level(self, name):
        objective, x = build_objective_case(name)
        levels = []

        def record_level(method, args, kwargs, call_context):
            if call_context.module.path == () and call_context.method_name == "__call__":
                levels.append(args[2].level)
            return method(*args, **kwargs)

        @jax.jit
        def collect_levels(params):
            with nn.intercept_methods(record_level):
                objective.loss(params, HYPER, KEY, x)
            return levels[:2]

        is_noisy = objective.is_spatial or "noise" in objective.reads
        for level in jax.device_get(collect_levels(make_params(objective))):
            # The rows after the first `len(x)` are clean. FromNoisy's added noise raises the level
            # by 2%.
            np.testing.assert_allclose(np.ravel(level)[: len(x)], 0.3 * is_noisy, rtol=0.02)
            assert not np.ravel(level)[len(x) :].any()


@pytest.fixture(scope="module")
def distance_codes():
    """Returns the codes of `X`, of `X` reversed, and of each of its first two rows."""
    layer = build_layer("dense", NUMERIC_FEATURES)
    return jax.jit(lambda key: [layer.encode(layer.init(key), x) for x in (X, X[::-1], *X[:2])])(
        KEY
    )


@pytest.mark.parametrize("name", DISTANCES)
def test_distance_is_minimal_for_equal_codes_and_bounded_for_one_row(name, distance_codes):
    distance = DISTANCES[name]

    @jax.jit
    def compute_distances(clean_code, noisy_code, single_row_codes):
        code_pairs = (clean_code, clean_code), (noisy_code, clean_code), single_row_codes
        return [distance(*codes) for codes in code_pairs]

    equal_distances, unequal_distances, single_row_distance = jax.device_get(
        compute_distances(*distance_codes[:2], distance_codes[2:])
    )
    assert (equal_distances < unequal_distances).all()
    assert 0 < single_row_distance < 10
