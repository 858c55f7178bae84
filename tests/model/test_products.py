"""Tests `Products` and its CPU implementation against SciPy and NumPy reference results."""

import jax
import numpy as np
import pytest
import scipy.signal

from dae_jax.backend import convolution
from dae_jax.backend.substitution import substitute_products
from dae_jax.model import Products
from dae_jax.model.convolutional import Convolutional

KEY = jax.random.key(0)
IMPLEMENTATIONS = [Products, convolution.CpuProducts]


def compute_reference_convolution(x, kernel):
    window = (3, 3) if x.ndim == 4 else (9,)
    padded_inputs = np.pad(x, [(0, 0), *((size // 2, size // 2) for size in window), (0, 0)])
    filters = kernel.astype(float).reshape(len(kernel), 1, *window, -1)
    channels = [
        scipy.signal.correlate(padded_inputs, weights, "valid", "direct") for weights in filters
    ]
    outputs = np.concatenate(channels, -1)
    if x.ndim == 3 and x.shape[1] >= 3:
        # The boundary rule for signals: these two outputs omit the first and last input.
        outputs[:, 2] -= x[:, 0] @ filters[:, 0, 4 - 2].T
        outputs[:, -3] -= x[:, -1] @ filters[:, 0, 4 + 2].T
    return outputs


@pytest.mark.parametrize("products_class", IMPLEMENTATIONS)
@pytest.mark.parametrize("half", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(
    "shape",
    [(2, 4, 7, 2), (2, 5, 7, 2), (2, 35, 2), (2, 3, 2), (2, 2, 2)],
    ids=["image", "banded_image", "signal", "length_3", "length_2"],
)
def test_convolution_and_gradients_match_scipy(products_class, half, shape, monkeypatch):
    # With bands of two pixel rows, only the taller image is convolved in bands.
    monkeypatch.setattr(convolution, "_PIXELS_PER_BAND", 14)
    rng = np.random.default_rng(0)
    # Small integers are exact in bfloat16, so both precisions must match without a tolerance.
    x, x_tangent = rng.integers(-3, 4, (2, *shape)).astype(np.float32)
    kernel, kernel_tangent = rng.integers(-3, 4, (2, 3, 18)).astype(np.float32)
    cotangent = rng.integers(-1, 2, (*shape[:-1], 3)).astype(np.float32)

    @jax.jit
    def compute_outputs_and_gradients(x, kernel):
        outputs, apply_vjp = jax.vjp(products_class(half).convolve, x, kernel)
        return outputs, *apply_vjp(cotangent)

    outputs, x_gradient, kernel_gradient = jax.device_get(compute_outputs_and_gradients(x, kernel))
    assert outputs.dtype == np.float32
    np.testing.assert_array_equal(outputs, compute_reference_convolution(x, kernel))
    # The convolution is bilinear, so each directional derivative is another convolution.
    expected = np.vdot(cotangent, compute_reference_convolution(x_tangent, kernel))
    assert np.vdot(x_gradient, x_tangent) == expected
    expected = np.vdot(cotangent, compute_reference_convolution(x, kernel_tangent))
    assert np.vdot(kernel_gradient, kernel_tangent) == expected


@pytest.mark.parametrize("products_class", IMPLEMENTATIONS)
def test_noise_has_zero_mean_and_unit_std(products_class):
    noise = np.asarray(jax.jit(products_class().draw_noise)(KEY, np.zeros(100_000, np.float32)))
    assert abs(noise.mean()) < 0.01 and noise.std() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("backend", ["cpu", "gpu", "tpu"])
def test_cpu_implementations_are_substituted_only_on_cpu(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    stock_layer = Convolutional(0, width=2).build_layer((4, 4, 1), Products())
    params, x = jax.eval_shape(stock_layer.init, KEY), np.zeros(16, np.float32)
    layer = substitute_products(stock_layer)
    assert isinstance(layer.products, convolution.CpuProducts) == (backend == "cpu")
    assert "conv_general_dilated" in str(jax.make_jaxpr(stock_layer.denoise)(params, x))
    uses_stock_convolution = "conv_general_dilated" in str(jax.make_jaxpr(layer.denoise)(params, x))
    uses_stock_noise = "erf_inv" in str(jax.make_jaxpr(layer.products.draw_noise)(KEY, x))
    assert uses_stock_convolution == uses_stock_noise == (backend != "cpu")
