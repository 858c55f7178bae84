"""Random Fourier features of a Gaussian kernel, for a prediction head trained on few labels.

The kernel is applied to a layer's code and its inputs. Unlike an exact kernel method, random
features store no training row in the model (Rahimi and Recht, 2007).
"""

import jax.numpy as jnp
from jax import Array

from dae_jax.model.binned import Binned, encode_piecewise_linear
from dae_jax.model.networks import Layer

MAX_LABEL_COUNT = 1000


def build_kernel_inputs(layer: Layer, code: Array, x: Array) -> Array:
    """Returns the kernel's input matrix for the rows `x` and their encoding `code`.

    Its columns are `code`, the approximate quantile ranks of the numeric values of `x` among the
    knots of `layer.likelihood`, and the one-hot encoded categories of `x`.
    """
    assert isinstance(layer.likelihood, Binned)
    features, numeric_count = layer.features.expand_values(x), layer.features.numeric
    ranks = encode_piecewise_linear(layer.likelihood.knots, features[:, :numeric_count]).mean(-1)
    return jnp.hstack([code, ranks, features[:, numeric_count:]])


def compute_fourier_features(inputs: Array, frequencies: Array) -> Array:
    """Returns the random Fourier features of `inputs` for the projection matrix `frequencies`.

    If the columns of `frequencies` are sampled from a kernel's spectral density, the inner product
    of two result rows estimates that kernel.
    """
    angles = jnp.matmul(inputs, frequencies, precision="highest")
    return jnp.hstack([jnp.cos(angles), jnp.sin(angles)]) / frequencies.shape[1] ** 0.5
