"""The models and objectives, as pure functions of parameters, keys and arrays.

This package uses only stock JAX. Its functions take one row or a batch, any PRNG key type, and
float32 or float64, and work under `jit`, `vmap`, `grad`, `jvp`, `jacfwd` and `hessian`.

Examples:
    >>> import jax, jax.numpy as jnp
    >>> layer = Layer(FeatureSpec(4), Dense(hidden=3))
    >>> params = layer.init(jax.random.key(0))
    >>> jax.jacfwd(lambda x: layer.encode(params, x).values)(jnp.ones(4)).shape
    (3, 4)
"""

from dae_jax.model import corruptions, distances, losses
from dae_jax.model.architectures import Architecture, Context, Dense
from dae_jax.model.binned import Binned, Tabular
from dae_jax.model.classifier import Classifier
from dae_jax.model.corruptions import Corrupted, Corruption, Replacement, as_corruption
from dae_jax.model.distances import Code
from dae_jax.model.features import FeatureSpec
from dae_jax.model.heads import ClassificationHead, Head, RegressionHead
from dae_jax.model.ladder import Ladder, LadderDenoising
from dae_jax.model.likelihoods import (
    Bernoulli,
    Categorical,
    Gaussian,
    Likelihood,
    TruncatedExponential,
)
from dae_jax.model.networks import Layer, encode_stack
from dae_jax.model.objectives import Contractive, Denoising, Loss, Objective, squared_jacobian_norm
from dae_jax.model.own_modules import OwnModules
from dae_jax.model.products import Products
from dae_jax.model.rbm import ContrastiveDivergence
from dae_jax.model.residual import Residual

__all__ = [
    "Architecture",
    "Bernoulli",
    "Binned",
    "Categorical",
    "ClassificationHead",
    "Classifier",
    "Code",
    "Context",
    "Contractive",
    "ContrastiveDivergence",
    "Corrupted",
    "Corruption",
    "Denoising",
    "Dense",
    "FeatureSpec",
    "Gaussian",
    "Head",
    "Ladder",
    "LadderDenoising",
    "Layer",
    "Likelihood",
    "Loss",
    "Objective",
    "OwnModules",
    "Products",
    "RegressionHead",
    "Replacement",
    "Residual",
    "Tabular",
    "TruncatedExponential",
    "as_corruption",
    "corruptions",
    "distances",
    "encode_stack",
    "losses",
    "squared_jacobian_norm",
]  # fmt: skip
