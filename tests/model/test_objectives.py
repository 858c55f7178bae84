import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, log_softmax

from dae_jax.backend.matmul import compute_matmul
from dae_jax.backend.prng import derive_key
from dae_jax.backend.substitution import substitute_products
from dae_jax.model import (
    Categorical,
    Contractive,
    Denoising,
    Dense,
    FeatureSpec,
    Gaussian,
    Layer,
    Products,
    corruptions,
    distances,
    losses,
    registry,
    squared_jacobian_norm,
)

X = np.random.default_rng(0).random((9, 6), np.float32)
HYPER, KEY = {"noise": 0.3, "lam": 2.0}, derive_key(1)
ACTIVATIONS = {
    "sigmoid": expit,
    "relu": lambda logits: np.maximum(logits, 0),
    "linear": lambda logits: logits,
    "satlin": lambda logits: logits.clip(0, 1),
}


def compute_cross_entropy(targets, probabilities):
    return -(targets * np.log(probabilities) + (1 - targets) * np.log(1 - probabilities)).sum(1)


DISTANCES = {
    None: lambda noisy_code, clean_code: 0,
    "cross_entropy": lambda noisy_code, clean_code: compute_cross_entropy(clean_code, noisy_code),
    "kl": lambda noisy_code, clean_code: (
        compute_cross_entropy(clean_code, noisy_code)
        - compute_cross_entropy(clean_code, clean_code)
    ),
    "squared": lambda noisy_code, clean_code: ((noisy_code - clean_code) ** 2).sum(1),
    "normalized": lambda noisy_code, clean_code: (
        ((noisy_code - clean_code) ** 2).sum(1) / clean_code.var(0).sum()
    ),
}


def make_params(layer):
    rng = np.random.default_rng(1)
    shapes = jax.eval_shape(layer.init, KEY)
    return jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape).astype(np.float32), shapes)


def compute_equation_2(params, corrupted_rows, activation, loss, distance, clean_params=None):
    """Returns the mean denoising loss of `params` for the targets `X`, in float64 NumPy.

    The loss is the reconstruction loss of `corrupted_rows` plus the consistency loss divided by
    `HYPER["lam"]`. `activation`, `loss` and `distance` are component names. If `clean_params` is
    not None, it replaces `params` in the encoding of the clean rows.
    """

    def encode_rows(x, layer_params):
        return ACTIVATIONS[activation](
            x.astype(float) @ layer_params["encoder"]["kernel"] + layer_params["encoder"]["bias"]
        )

    kernel = params["decoder"].get("kernel", params["encoder"]["kernel"])
    outputs = encode_rows(corrupted_rows, params) @ kernel.T + params["decoder"]["bias"]
    error = (
        compute_cross_entropy(X, expit(outputs))
        if loss == "cross_entropy"
        else ((outputs - X) ** 2).sum(1)
    )
    consistency = DISTANCES[distance](
        encode_rows(corrupted_rows, params), encode_rows(X, clean_params or params)
    )
    return (error + consistency / HYPER["lam"]).mean()


def compute_finite_differences(function, params):
    params = jax.tree.map(lambda array: array.astype(float), params)
    gradients = jax.tree.map(np.zeros_like, params)
    for leaf, gradient in zip(jax.tree.leaves(params), jax.tree.leaves(gradients), strict=True):
        for index in np.ndindex(leaf.shape):
            for sign in (1, -1):
                leaf[index] += sign * 1e-6
                gradient[index] += sign * function(params) / 2e-6
                leaf[index] -= sign * 1e-6
    return gradients


def compute_value_and_gradient(objective, params, x=X):
    return jax.jit(jax.value_and_grad(lambda params: objective(params, HYPER, KEY, x).mean()))(
        params
    )


@pytest.mark.parametrize(
    ("activation", "tied", "loss", "distance", "stop_gradient"),
    [
        ("sigmoid", True, "cross_entropy", None, False),
        ("sigmoid", True, "cross_entropy", "cross_entropy", False),
        ("sigmoid", False, "cross_entropy", "kl", False),
        ("sigmoid", True, "cross_entropy", "cross_entropy", True),
        ("relu", False, "squared", "normalized", False),
        ("linear", True, "squared", "squared", False),
        ("satlin", False, "cross_entropy", "squared", False),
    ],
)
def test_loss_and_gradient_match_float64_numpy(activation, tied, loss, distance, stop_gradient):
    layer = Layer(FeatureSpec(6), Dense(5, tied), registry.LIKELIHOODS[loss](), activation)
    objective = Denoising(layer, corruptions.mask, registry.DISTANCES.get(distance), stop_gradient)
    params, corrupted_rows = make_params(layer), np.asarray(jax.jit(corruptions.mask)(KEY, X, 0.3))

    def compute_expected_loss(current_params):
        return compute_equation_2(
            current_params,
            corrupted_rows,
            activation,
            loss,
            distance,
            params if stop_gradient else None,
        )

    expected = compute_finite_differences(compute_expected_loss, params)
    for variant in (objective, substitute_products(objective)):
        value, gradient = compute_value_and_gradient(variant, params)
        assert value == pytest.approx(compute_expected_loss(params), rel=1e-5)
        jax.tree.map(
            lambda actual_leaf, expected_leaf: np.testing.assert_allclose(
                actual_leaf, expected_leaf, atol=3e-5
            ),
            gradient,
            expected,
        )


@pytest.fixture(params=["cpu", "gpu"])
def patched_backend(request, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: request.param)


@pytest.mark.usefixtures("patched_backend")
def test_bfloat16_products_agree_with_float32_to_bfloat16_accuracy():
    float32_layer = Layer(FeatureSpec(6), Dense(64))
    bfloat16_layer, params = (
        substitute_products(dataclasses.replace(float32_layer, products=Products(half=True))),
        make_params(float32_layer),
    )
    actual, expected = (
        compute_value_and_gradient(Denoising(layer, distance=distances.kl), params)
        for layer in (bfloat16_layer, float32_layer)
    )
    for actual_leaf, expected_leaf in zip(
        jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True
    ):
        assert (
            0 < np.linalg.norm(actual_leaf - expected_leaf) < 2**-6 * np.linalg.norm(expected_leaf)
        )


@pytest.mark.parametrize(("width", "transposed"), [(2, False), (2, True), (30, False), (30, True)])
@pytest.mark.usefixtures("patched_backend")
def test_custom_matmul_gradients_match_numpy(width, transposed):
    rng = np.random.default_rng(0)
    x, weights, cotangent = (
        rng.random(shape, np.float32) for shape in [(5, 20), (20, width), (5, width)]
    )
    _, apply_vjp = jax.vjp(
        lambda rows, kernel: compute_matmul(rows, kernel, "float32", transposed),
        x,
        weights.T if transposed else weights,
    )
    x_gradient, weight_gradient = apply_vjp(cotangent)
    np.testing.assert_allclose(x_gradient, cotangent @ weights.T, rtol=1e-5)
    np.testing.assert_allclose(
        weight_gradient.T if transposed else weight_gradient, x.T @ cotangent, rtol=1e-5
    )


def test_equation_1_has_no_clean_pass():
    layer = Layer(FeatureSpec(6), Dense(5))

    def find_encoder_batch_sizes(distance):
        trace = jax.make_jaxpr(Denoising(layer, distance=distance))(
            make_params(layer), HYPER, KEY, X
        )
        return set(re.findall(r"f32\[(\d+),5\] = (?:custom_vjp_call|dot_general)", str(trace)))

    assert (find_encoder_batch_sizes(None), find_encoder_batch_sizes(distances.kl)) == (
        {"9"},
        {"18"},
    )


def test_cross_entropy_is_finite_for_saturated_logits():
    logits, targets = jnp.array([-1e4, 1e4, -1e4, 1e4]), jnp.array([0.0, 1.0, 1.0, 0.0])
    np.testing.assert_allclose(losses.cross_entropy(logits, targets), [0, 0, 1e4, 1e4])
    gradient = jax.grad(lambda logits: losses.cross_entropy(logits, targets).sum())(logits)
    np.testing.assert_allclose(gradient, [0, 0, -1, 1])


def test_emphasis_weights_masked_values_that_were_already_zero():
    layer, x = Layer(FeatureSpec(6), Dense(5)), np.zeros((9, 6), np.float32)
    params = make_params(layer)
    changed_mask = jax.jit(corruptions.mask.corrupt)(KEY, x, 0.3).changed_mask
    elementwise_losses = np.logaddexp(0, jax.jit(layer.compute_outputs)(params, x))
    expected = (np.where(changed_mask, 3, 0.5) * elementwise_losses).sum(1)
    np.testing.assert_allclose(
        jax.jit(Denoising(layer, emphasis=(3, 0.5)))(params, HYPER, KEY, x), expected, 1e-5
    )


def test_log_prob_uses_softmax_for_categories_and_ignores_missing_values():
    features, nan = FeatureSpec(1, (2, 2, 3), gaps=True), np.nan
    layer = Layer(features, Dense(2), Gaussian())
    x = jnp.array([[0.5, 1, nan, 2], [nan, 0, 1, nan]])
    np.testing.assert_array_equal(
        jax.jit(features.expand_values)(x), [[0.5, 0, 1, 0, 0, 0, 0, 1], [0, 1, 0, 0, 1, 0, 0, 0]]
    )
    outputs = np.random.default_rng(0).normal(size=(2, 8)).astype(np.float32)
    expected_losses = [
        (outputs[0, 0] - 0.5) ** 2,
        -log_softmax(outputs[0, 1:3])[1],
        0,
        -log_softmax(outputs[0, 5:])[2],
    ]
    np.testing.assert_allclose(
        -np.asarray(jax.jit(layer.log_prob)(outputs, x))[0], expected_losses, rtol=1e-5
    )
    gradient = np.asarray(
        jax.jit(jax.grad(lambda outputs: layer.log_prob(outputs, x).sum()))(outputs)
    )
    np.testing.assert_array_equal(
        gradient == 0, [[0, 0, 0, 1, 1, 0, 0, 0], [1, 0, 0, 0, 0, 1, 1, 1]]
    )


def test_categorical_samples_match_probabilities():
    logits = np.tile(np.log([0.2, 0.5, 0.3], dtype="f4"), (40_000, 1, 1))
    samples = np.asarray(jax.jit(Categorical(3).sample)(jax.random.key(0), logits))
    frequencies = np.bincount(samples.ravel().astype(int)) / 40_000
    np.testing.assert_allclose(frequencies, [0.2, 0.5, 0.3], atol=0.01)
    probability = np.exp(jax.jit(Categorical(3).log_prob)(logits[0], np.ones(1)))
    np.testing.assert_allclose(probability, 0.5, 1e-6)


def test_masked_category_becomes_missing_value():
    objective = Denoising(Layer(FeatureSpec(0, (3,), gaps=True), Dense(2)))
    corrupted_rows = jax.jit(objective.corrupt)(KEY, np.full((200, 1), 2.0), 0.5).rows
    assert set(map(str, np.ravel(corrupted_rows))) == {"2.0", "nan"}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_contractive_penalty_is_the_jacobian_norm(activation):
    layer = Layer(FeatureSpec(6), Dense(5), activation=activation)
    params = make_params(layer)
    jacobians = jax.vmap(jax.jacrev(lambda row: layer.encode(params, row[None]).values))(X)
    expected = np.square(jacobians).sum((1, 2, 3))
    np.testing.assert_allclose(
        squared_jacobian_norm(layer, params, layer.encode(params, X)), expected, 1e-4
    )
    reconstruction_loss = Denoising(layer, corruptions.none)(params, HYPER, KEY, X)
    np.testing.assert_allclose(
        Contractive(layer)(params, HYPER, KEY, X), reconstruction_loss + expected / 2, 1e-4
    )


def test_squared_distance_over_variance_converges_to_contractive_penalty():
    layer, x = Layer(FeatureSpec(6), Dense(5)), np.repeat(X[:1], 100_000, axis=0)
    params = make_params(layer)

    @jax.jit
    def compute_relative_error(x, sigma):
        clean_code = layer.encode(params, x)
        penalty = squared_jacobian_norm(layer, params, clean_code)[0]
        noisy_code = layer.encode(params, corruptions.gaussian(KEY, x, sigma))
        return abs(distances.squared(noisy_code, clean_code).mean() / sigma**2 / penalty - 1)

    errors = [float(compute_relative_error(x, sigma)) for sigma in (0.01, 0.5, 2.0)]
    assert errors[0] < 0.01 < errors[1] < errors[2]
