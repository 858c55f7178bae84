"""Tests that the stored field names and parameter paths of built-in components do not change.

A change to an expected value here breaks stored models, and requires a migration.
"""

import flax.linen as nn
import jax
import numpy as np
import pytest

from dae_jax.model import (
    Dense,
    FeatureSpec,
    Gaussian,
    Ladder,
    Layer,
    OwnModules,
    Products,
    Residual,
    Tabular,
)
from dae_jax.model.convolutional import Convolutional
from dae_jax.model.registry import ARCHITECTURES, LIKELIHOODS
from dae_jax.serialization.components import serialize_layer

SAMPLE = np.random.default_rng(0).uniform(0.1, 0.9, (8, 4))
FEATURES = FeatureSpec(4, (2, 3), gaps=True)
ARCHITECTURE_FIELDS = {
    "dense": ["hidden", "tied"],
    "residual": ["hidden", "width", "depth", "block_dropout"],
    "tabular": ["hidden", "width", "depth", "block_dropout", "knots"],
    "ladder": ["hidden", "width", "depth", "layer_noise"],
    "conv": ["hidden", "width", "depth"],
    "own": ["hidden", "own_encoder", "own_decoder", "input_shape", "code_shape"],
}
LIKELIHOOD_FIELDS = {
    "cross_entropy": [],
    "squared": [],
    "truncated_exponential": [],
    "binned": ["knots", "donors"],
}


def list_residual_shapes(prefix, input_count, output_count):
    return {
        f"{prefix}/kernel": (input_count, 8),
        f"{prefix}/bias": (8,),
        f"{prefix}/blocks/up0_kernel": (8, 16),
        f"{prefix}/blocks/up0_bias": (16,),
        f"{prefix}/blocks/down0_kernel": (16, 8),
        f"{prefix}/blocks/down0_bias": (8,),
        f"{prefix}/blocks/kernel": (8, output_count),
        f"{prefix}/blocks/bias": (output_count,),
    }


PARAMETER_SHAPES = {
    "dense": {
        "encoder/kernel": (9, 3),
        "encoder/bias": (3,),
        "encoder/blank_kernel": (6, 3),
        "decoder/kernel": (9, 3),
        "decoder/bias": (9,),
    },
    "residual": {
        **list_residual_shapes("encoder", 9, 3),
        "encoder/blank_kernel": (6, 8),
        **list_residual_shapes("decoder", 3, 9),
    },
    "tabular": {
        **list_residual_shapes("encoder/rest", 21, 3),
        "encoder/rest/blank_kernel": (6, 8),
        **list_residual_shapes("decoder", 3, 9),
    },
    "ladder": {
        "encoder/kernel": (9, 3),
        "encoder/bias0": (3,),
        "encoder/blank_kernel": (6, 3),
        "encoder_state/batch_stats/norm0/mean": (3,),
        "encoder_state/batch_stats/norm0/var": (3,),
        "decoder/kernel0": (3, 9),
        **{f"decoder/{name}{suffix}": (9,) for name in ("mean0", "trust0") for suffix in "abcde"},
        **{f"decoder/{name}{suffix}": (3,) for name in ("mean1", "trust1") for suffix in "abcde"},
        "decoder_state/batch_stats/norm0/mean": (9,),
        "decoder_state/batch_stats/norm0/var": (9,),
        "decoder_state/batch_stats/norm1/mean": (3,),
        "decoder_state/batch_stats/norm1/var": (3,),
    },
    "conv": {
        "encoder/first": (2, 45),
        "encoder/fine0_in": (2, 18),
        "encoder/fine0_out": (2, 18),
        "encoder/down": (4, 8),
        **{f"encoder/coarse{i}_{suffix}": (4, 36) for i in range(3) for suffix in ("in", "out")},
        "decoder/up": (8, 4),
        "decoder/fine0_in": (2, 18),
        "decoder/fine0_out": (2, 18),
        "decoder/last": (4, 18),
    },
    "own": {
        "encoder/custom/kernel": (9, 3),
        "encoder/custom/bias": (3,),
        "encoder/blank_kernel": (6, 3),
        "decoder/custom/kernel": (3, 9),
        "decoder/custom/bias": (9,),
    },
}


def build_layer(name: str) -> Layer:
    if name == "conv":
        return Convolutional(0, width=2).build_layer((4, 4, 1), Products())
    if name == "own":
        return Layer(
            FEATURES, OwnModules.infer_shapes(nn.Dense(3), nn.Dense(9), FEATURES), Gaussian()
        )
    architectures = {
        "dense": Dense(3, tied=False),
        "residual": Residual(3, width=8, depth=1),
        "tabular": Tabular(3, width=8, depth=1).fit(SAMPLE),
        "ladder": Ladder(3, width=8, depth=1),
    }
    return Layer(FEATURES, architectures[name], Gaussian())


@pytest.mark.parametrize("name", ARCHITECTURE_FIELDS)
def test_architecture_keeps_stored_fields_and_parameter_shapes(name):
    layer = build_layer(name)
    stored_fields = serialize_layer(layer)["architecture"]
    assert name in {*ARCHITECTURES, "own"}
    assert stored_fields.pop("name") == name and list(stored_fields) == ARCHITECTURE_FIELDS[name]
    leaves = jax.tree.leaves_with_path(jax.eval_shape(layer.init, jax.random.key(0)))
    shapes = {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf.shape for path, leaf in leaves
    }
    assert shapes == PARAMETER_SHAPES[name]


@pytest.mark.parametrize("name", LIKELIHOOD_FIELDS)
def test_likelihood_keeps_stored_fields(name):
    layer = Layer(FEATURES, Dense(3, tied=False), LIKELIHOODS[name].fit(SAMPLE))
    stored_fields = serialize_layer(layer)["likelihood"]
    assert stored_fields.pop("name") == name and list(stored_fields) == LIKELIHOOD_FIELDS[name]
