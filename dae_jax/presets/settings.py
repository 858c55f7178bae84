"""Defines `Settings`, which combines a user's options with default values."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

from dae_jax.config import Config, as_tuple
from dae_jax.errors import NoEffectError
from dae_jax.training.specs import FinetuneSettings, Member

FIRST_LAYER_SETTINGS = ("encoder", "decoder", "loss", "output", "blank", "clipped", "visible")
LAYER_SETTINGS = (
    *FIRST_LAYER_SETTINGS, "architecture", "width", "depth", "block_dropout", "layer_noise",
    "activation", "tied", "batch_norm", "method", "corruption", "noise", "emphasis", "lam",
    "distance", "stop_gradient", "optimizer", "learning_rate", "epochs", "keep_best",
)  # fmt: skip
PRETRAINING_SETTINGS = (
    "noise", "blank", "clipped", "emphasis", "lam", "distance", "stop_gradient", "learning_rate"
)  # fmt: skip
FINETUNING_SETTINGS = (*FinetuneSettings._fields, "self_training", "patience")
SWEPT_SETTINGS = Member._fields[1:]


@dataclasses.dataclass(frozen=True)
class Settings:
    """An immutable mapping of setting names to values. Unset settings are absent, not None.

    Attributes:
        options: The values that the user specified.
        defaults: The default values, which apply to the settings that are not in `options`.
    """

    options: Mapping[str, Any]
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Returns the fields of `config` that are not None, as options."""
        return cls({name: value for name, value in vars(config).items() if value is not None})

    def __getitem__(self, name: str) -> Any:
        return self.options[name] if name in self.options else self.defaults[name]

    def get(self, name: str, fallback: Any = None) -> Any:
        """Returns the value of the setting `name`, or `fallback` if it is unset."""
        return self.options.get(name, self.defaults.get(name, fallback))

    def get_values(self, name: str) -> tuple[Any, ...]:
        """Returns the values of the setting `name` as a tuple, which is empty if it is unset."""
        return as_tuple(self.get(name))

    def add_defaults(self, **defaults: Any) -> Self:
        """Returns a copy with `defaults` for the unset settings. None values are skipped."""
        new_defaults = {name: value for name, value in defaults.items() if value is not None}
        return dataclasses.replace(self, defaults=new_defaults | dict(self.defaults))

    def replace_value(self, name: str, value: Any) -> Self:
        """Returns a copy in which the setting `name` has `value`.

        The value is stored in `options` if `name` is already there, and otherwise in `defaults`.
        """
        if name in self.options:
            return dataclasses.replace(self, options={**self.options, name: value})
        return dataclasses.replace(self, defaults={**self.defaults, name: value})

    def disable(self, names: Iterable[str], reason: str) -> Self:
        """Returns a copy without the defaults of settings that do not apply.

        Args:
            names: The settings that do not apply.
            reason: The condition that makes them inapplicable, for the error message.

        Raises:
            NoEffectError: If one of `names` is set to a value other than 0, False or infinity.
        """
        names = tuple(names)
        for name in names:
            if any(value not in (0, math.inf) for value in as_tuple(self.options.get(name))):
                raise NoEffectError(name, reason)
        defaults = {name: value for name, value in self.defaults.items() if name not in names}
        return dataclasses.replace(self, defaults=defaults)

    def to_config(self) -> Config:
        """Returns one `Config` that contains the defaults, overridden by the options."""
        return Config(**{**self.defaults, **self.options})
