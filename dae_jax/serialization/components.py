"""Converts layers to JSON trees and back. The trees describe layers, and never contain code.

An architecture or a likelihood is stored as its registry name and its constructor arguments. These
names are part of the file format, so tests/serialization/test_schema.py checks that they do not
change for the built-in components.
"""

import dataclasses
from typing import Any

import flax.linen as nn

from dae_jax.backend import hardware
from dae_jax.errors import DaeError
from dae_jax.model import registry
from dae_jax.model.features import FeatureSpec
from dae_jax.model.likelihoods import CustomLoss, Likelihood
from dae_jax.model.networks import Layer
from dae_jax.model.own_modules import CustomModule, OwnModules, get_module_name
from dae_jax.serialization.codecs import convert_lists_to_tuples, make_record_codec

_FEATURES = make_record_codec(
    FeatureSpec,
    numeric="numeric",
    categories="categories",
    gaps="gaps",
    shape="shape",
    cycles="cycles",
)


def serialize_layer(layer: Layer) -> dict[str, Any]:
    """Returns `layer` as a JSON tree, without its precision, which depends on the device."""
    likelihood = layer.likelihood
    if isinstance(likelihood, CustomLoss):
        likelihood = likelihood.base_likelihood
    return {
        "features": _FEATURES.encode(layer.features),
        "architecture": _serialize_component(layer.architecture, "architecture"),
        "likelihood": _serialize_component(likelihood, "loss"),
        "activation": layer.activation,
        "batch_norm": layer.batch_norm,
    }


def deserialize_layer(
    stored_layer: dict[str, Any],
    precision: str,
    encoder: CustomModule | None,
    decoder: CustomModule | None,
    likelihood: Likelihood | None,
) -> Layer:
    """Builds a layer from its JSON tree.

    Args:
        stored_layer: The result of `serialize_layer`.
        precision: The matmul precision: auto, float32 or bfloat16.
        encoder: The custom encoder, if the layer has one.
        decoder: The custom decoder, if the layer has one.
        likelihood: The custom likelihood, if the layer has one.

    Returns:
        The layer.

    Raises:
        DaeError: If a stored name is not registered, or a required custom component is None.
    """
    fields = convert_lists_to_tuples(stored_layer["architecture"])
    name = fields.pop("name")
    is_custom = name == registry.OWN_MODULES_NAME
    architecture_class = OwnModules if is_custom else _lookup_stored_type("architecture", name)
    for role, module in (("encoder", encoder), ("decoder", decoder)):
        if class_name := fields.get(f"own_{role}"):
            fields[f"own_{role}"] = _require_component(module, role, class_name)
    features, architecture = (
        _FEATURES.decode(stored_layer["features"]),
        architecture_class(**fields),
    )
    fields = convert_lists_to_tuples(stored_layer["likelihood"])
    if (name := fields.pop("name")).startswith("<"):
        likelihood = _require_component(likelihood, "likelihood", name.strip("<>"))
    else:
        likelihood = _lookup_stored_type("loss", name)(**fields)
    matmul_precision = hardware.select_matmul_precision(
        precision, architecture.estimate_max_kernel_size(features)
    )
    return Layer(
        features,
        architecture,
        likelihood,
        stored_layer["activation"],
        stored_layer["batch_norm"],
        matmul_precision,
    )


def _serialize_component(component: Any, kind: str) -> dict[str, Any]:
    """Returns a dictionary of the name of `component`, a `kind`, and its dataclass fields.

    For an unregistered component, the dictionary contains only its class name, in angle brackets.
    """
    is_custom = type(component) is OwnModules
    name = (
        registry.OWN_MODULES_NAME if is_custom else registry.find_type_name(kind, type(component))
    )
    if name is None:
        return {"name": f"<{type(component).__qualname__}>"}
    fields = {field.name: getattr(component, field.name) for field in dataclasses.fields(component)}
    module_names = {
        key: get_module_name(value) for key, value in fields.items() if isinstance(value, nn.Module)
    }
    return {"name": name} | fields | module_names


def _lookup_stored_type(kind: str, name: str) -> Any:
    if name not in (components := registry.REGISTRIES[kind]):
        raise DaeError(
            f"This model's {kind} {name!r} is not one of {', '.join(components)}, and code is "
            f"never stored: call dae_jax.register({kind!r}, {name!r}, …) before loading it, or "
            "pass the file that does to dae as --import=FILE.py."
        )
    return components[name]


def _require_component(component: Any, role: str, class_name: str) -> Any:
    if component is None:
        raise DaeError(
            f"This model has its own {role}, {class_name}, and code is never stored: load it from "
            f"Python with load_model(directory, {role}s={{0: your_{role}}})."
        )
    return component
