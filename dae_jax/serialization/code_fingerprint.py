"""Computes a fingerprint of a run's custom functions and modules.

The fingerprint is a checksum of the traced JAX programs (jaxprs). Unlike a function's name, it
changes if a captured value, a called function or an array shape changes.
"""

import dataclasses
import functools
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dae_jax.config import Config, as_tuple
from dae_jax.model import registry
from dae_jax.model.architectures import make_training_context
from dae_jax.model.distances import Code
from dae_jax.model.networks import Layer
from dae_jax.model.objectives import Objective
from dae_jax.presets.resolved import ResolvedConfig
from dae_jax.training.specs import LayerSpec, Member

_EXAMPLE_ROW_COUNT = 4
_COMPONENT_SETTINGS = ("encoder", "decoder", "corruption", "distance", "loss", "optimizer")


def compute_code_fingerprint(resolved_config: ResolvedConfig) -> str | None:
    """Returns a CRC-32 of the custom components of `resolved_config`, or None if it has none."""
    configs, checksum = resolved_config.layer_configs, None
    for config, layer_spec in zip(configs, resolved_config.spec.layers, strict=True):
        for function, *arguments in _iterate_custom_components(
            config, layer_spec, config is configs[0]
        ):
            jaxpr = jax.make_jaxpr(function)(*arguments)
            text = re.sub(r"0x[0-9a-f]+| at \S+:\d+", "", str(jaxpr))
            checksum = zlib.crc32(text.encode(), checksum or 0)
            for constant in jaxpr.consts:
                is_key = jnp.issubdtype(constant.dtype, jax.dtypes.prng_key)
                values = np.asarray(jax.random.key_data(constant) if is_key else constant)
                checksum = zlib.crc32(values.tobytes(), checksum)
    return None if checksum is None else f"{checksum:08x}"


def _iterate_custom_components(
    config: Config, layer_spec: LayerSpec, is_first_layer: bool
) -> Iterator[tuple[Any, ...]]:
    """Yields `(function, *example_arguments)` for each custom or registered component."""
    custom_names = {
        name for name in _COMPONENT_SETTINGS if not isinstance(getattr(config, name), str | None)
    }
    registered_components = {
        kind: components[name]
        for kind, components in registry.REGISTRIES.items()
        if isinstance(name := getattr(config, kind), str) and name not in registry.BUILTINS[kind]
    }
    eval_corruptions = [
        registry.CORRUPTIONS[value] if isinstance(value, str) else value
        for value in as_tuple(config.eval_corruption)
        if not isinstance(value, str) or value not in registry.BUILTINS["corruption"]
    ]
    if not (custom_names := custom_names | registered_components.keys()) and not eval_corruptions:
        return
    components = vars(config) | registered_components
    layer, key = layer_spec.objective.layer, jax.random.key(0)
    layer = Layer(layer.features, layer.architecture, layer.likelihood, layer.activation)
    x, code, outputs = (
        jax.ShapeDtypeStruct((_EXAMPLE_ROW_COUNT, width), jnp.float32)
        for width in (
            layer.features.width,
            layer.hidden,
            layer.features.count_outputs(layer.likelihood),
        )
    )
    if custom_names & {"encoder", "decoder", "architecture"}:
        yield functools.partial(_encode_and_decode, layer), key, x
    if "corruption" in custom_names:
        yield components["corruption"], key, x, np.float32(0.5)
    if is_first_layer:
        yield from ((corruption, key, x, np.float32(0.5)) for corruption in eval_corruptions)
    if "distance" in custom_names:
        yield components["distance"], Code(code, code), Code(code, code)  # type: ignore[arg-type]
    if "loss" in custom_names:
        yield layer.log_prob, outputs, x
    if registered_components.keys() & {"architecture", "loss"}:
        yield lambda key, x: layer.denoise(layer.init(key), x), key, x
    if "method" in custom_names:
        objective = dataclasses.replace(layer_spec.objective, layer=layer)
        hyper = dict.fromkeys(Member._fields, np.float32(0.5)) | {"seed": np.int32(0)}
        yield functools.partial(_compute_loss, objective), hyper, key, x
    if "optimizer" in custom_names:
        yield (
            functools.partial(_compute_update, layer_spec.optimizer),
            np.float32(0.5),
            {"kernel": code},
        )


def _encode_and_decode(layer: Layer, key: jax.Array, x: jax.Array) -> jax.Array:
    params, context = layer.init(key), make_training_context(key)
    code = layer.encode(params, x, context)
    return layer.decode(params, code.values, context, code.skips)


def _compute_loss(objective: Objective, hyper: Any, key: jax.Array, x: jax.Array) -> Any:
    return objective.loss(objective.init(key), hyper, key, x)


def _compute_update(
    optimizer: Callable[..., Any] | Any, learning_rate: jax.Array, params: Any
) -> Any:
    transformation = optimizer(learning_rate) if callable(optimizer) else optimizer
    return transformation.update(params, transformation.init(params), params)
