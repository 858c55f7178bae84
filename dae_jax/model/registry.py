"""Maps the names used in command-line flags and saved models to the model components.

A built-in component is an entry of the corresponding dictionary. `register` adds a custom one.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, overload

from dae_jax.errors import DaeError, lookup_option
from dae_jax.model import (
    architectures,
    binned,
    convolutional,
    corruptions,
    distances,
    ladder,
    likelihoods,
    objectives,
    rbm,
    residual,
    restoration,
)

# --architecture
ARCHITECTURES: dict[str, type[architectures.Architecture]] = {
    "dense": architectures.Dense,
    "residual": residual.Residual,
    "tabular": binned.Tabular,
    "ladder": ladder.Ladder,
    "conv": convolutional.Convolutional,
}
# --loss, each named for its negative log-likelihood
LIKELIHOODS: dict[str, type[likelihoods.Likelihood]] = {
    "cross_entropy": likelihoods.Bernoulli,
    "squared": likelihoods.Gaussian,
    "truncated_exponential": likelihoods.TruncatedExponential,
    "binned": binned.Binned,
}
# --method
OBJECTIVES: dict[str, type[objectives.Objective]] = {
    "denoising": objectives.Denoising,
    "contractive": objectives.Contractive,
    "rbm": rbm.ContrastiveDivergence,
    "ladder": ladder.LadderDenoising,
    "from_clean": restoration.FromClean,
    "from_pairs": restoration.FromPairs,
    "from_noisy": restoration.FromNoisy,
}
# --corruption
CORRUPTIONS: dict[str, corruptions.Corruption] = {
    "mask": corruptions.mask,
    "mask_exact": corruptions.mask_exact,
    "gaussian": corruptions.gaussian,
    "salt_pepper": corruptions.salt_pepper,
    "swap": corruptions.swap,
    "hide": corruptions.hide,
    "none": corruptions.none,
}
# --distance
DISTANCES: dict[str, distances.Distance] = {
    "kl": distances.kl,
    "cross_entropy": distances.cross_entropy,
    "squared": distances.squared,
    "normalized": distances.normalized,
}

# For each setting that names a component, its registry.
REGISTRIES: dict[str, dict[str, Any]] = {
    "architecture": ARCHITECTURES,
    "loss": LIKELIHOODS,
    "method": OBJECTIVES,
    "corruption": CORRUPTIONS,
    "distance": DISTANCES,
}
BUILTINS = {kind: dict(components) for kind, components in REGISTRIES.items()}
# The stored name of `OwnModules`, which no setting selects.
OWN_MODULES_NAME = "own"
_BASE_CLASSES: dict[str, type] = {
    "architecture": architectures.Architecture,
    "loss": likelihoods.Likelihood,
    "method": objectives.Objective,
}
# A model keeps its class after the name is registered again, as in a notebook, and must still save.
_NAMES_BY_REGISTERED_TYPE: dict[type, str] = {}


@overload
def register[T](kind: str, name: str) -> Callable[[T], T]: ...
@overload
def register[T](kind: str, name: str, component: T) -> T: ...
def register(kind: str, name: str, component: Any = None) -> Any:
    """Makes a custom component available by name, in `Config`, in flags and in saved models.

    Registering a custom name again replaces its component.

    Args:
        kind: The setting that takes the name: "architecture", "loss", "method", "corruption" or
            "distance".
        name: The name, which consists of letters, digits, underscores and hyphens.
        component: A subclass of `Architecture`, `Likelihood` or `Objective` for the first three
            kinds, and a function for the others. Omit it to use `register` as a decorator.

    Returns:
        `component`, or a decorator if it is omitted.

    Raises:
        DaeError: If `kind` is unknown, `name` is malformed or built-in, or `component` has the
            wrong type.
    """
    components = lookup_option("kind", str(kind), REGISTRIES)
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]*", name)):
        raise DaeError(f"name must consist of letters, digits, _ and -, not {name!r}.")
    if name in BUILTINS[kind] or (kind, name) == ("architecture", OWN_MODULES_NAME):
        raise DaeError(f"{name!r} is a built-in {kind}: register yours under another name.")
    if component is None:
        return functools.partial(register, kind, name)
    if base_class := _BASE_CLASSES.get(kind):
        if not (isinstance(component, type) and issubclass(component, base_class)):
            raise DaeError(
                f"The {kind} {name!r} must be a subclass of {base_class.__name__}, not "
                f"{component!r}."
            )
        _NAMES_BY_REGISTERED_TYPE[component] = name
    elif isinstance(component, type) or not callable(component):
        raise DaeError(f"The {kind} {name!r} must be a function, not {component!r}.")
    components[name] = corruptions.as_corruption(component) if kind == "corruption" else component
    return component


def find_type_name(kind: str, component_type: type) -> str | None:
    """Returns the name under which `component_type` was registered as `kind`, or None."""
    names = (name for name, value in REGISTRIES[kind].items() if value is component_type)
    return next(names, _NAMES_BY_REGISTERED_TYPE.get(component_type))


def is_builtin_type(component_type: type) -> bool:
    """Returns whether `component_type` is a built-in architecture, likelihood or objective."""
    return any(component_type in BUILTINS[kind].values() for kind in _BASE_CLASSES)
