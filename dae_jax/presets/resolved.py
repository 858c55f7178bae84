"""The result of resolving a `Config`: the training specification, and the settings to record."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dae_jax.config import Config
from dae_jax.errors import DaeError
from dae_jax.presets.settings import FIRST_LAYER_SETTINGS, LAYER_SETTINGS, PRETRAINING_SETTINGS
from dae_jax.training.specs import FinetuneSettings, Member, RunSpec

MAX_RUN_COUNT = 100_000


@dataclasses.dataclass(frozen=True)
class ResolvedConfig:
    """A training specification, and the settings from which it was built.

    Attributes:
        spec: The training specification.
        layer_configs: The complete settings of each layer. An inapplicable setting is None.
    """

    spec: RunSpec
    layer_configs: tuple[Config, ...]

    @property
    def config(self) -> Config:
        """The settings of the run and of its first layer."""
        return self.layer_configs[0]

    def to_json(self) -> dict[str, Any]:
        """Returns the settings of the run and of its first layer, as a JSON-serialisable dict.

        The key "upper_layers" contains one dict of settings for each later layer.
        """
        first_settings, *upper_settings = (config.to_dict() for config in self.layer_configs)
        upper_layers = [{name: layer[name] for name in LAYER_SETTINGS} for layer in upper_settings]
        return first_settings | {"per_layer": [], "upper_layers": upper_layers}

    def get_run_config(self, row: Mapping[str, Any]) -> Config:
        """Returns a `Config` that reproduces the run whose swept values are in `row`."""
        member = Member(*(row[name] for name in Member._fields))
        first_config, *upper_configs = (
            _clear_unused_settings(
                dataclasses.replace(config, **layer.apply_overrides(member)._asdict()),
                has_finetune_noise=bool(row.get("finetune_noise")),
            )
            for config, layer in zip(self.layer_configs, self.spec.layers, strict=True)
        )
        inherited_settings = vars(first_config) | dict.fromkeys(FIRST_LAYER_SETTINGS)
        overrides = [
            {
                name: value
                for name, value in vars(config).items()
                if name in LAYER_SETTINGS and value != inherited_settings[name]
            }
            for config in upper_configs
        ]
        finetune_settings = {name: row[name] for name in FinetuneSettings._fields if name in row}
        per_layer = [{}, *overrides] if upper_configs else ()
        return dataclasses.replace(first_config, **finetune_settings, seeds=1, per_layer=per_layer)


def _clear_unused_settings(config: Config, has_finetune_noise: bool) -> Config:
    """Returns the `config` of a single run with its ineffective settings set to None.

    For example, `distance` has no effect in the run of a sweep whose `lam` is infinite. If `epochs`
    is 0, `corruption` is kept only if `has_finetune_noise` is true.
    """
    names: list[str] = []
    if config.epochs == 0:
        names = [*PRETRAINING_SETTINGS, *([] if has_finetune_noise else ["corruption"])]
    elif config.distance is not None and config.lam == (math.inf,):
        names = ["distance", "stop_gradient"]
    elif config.distance is not None and config.noise == (0,) and not config.blank:
        names = ["lam", "distance", "stop_gradient"]
    changes: dict[str, Any] = dict.fromkeys(names)
    return dataclasses.replace(config, **changes)


def build_member_grid(
    config: Config, swept_values: Iterable[Sequence[float]], runs_per_member: int = 1
) -> tuple[Member, ...]:
    """Returns a member for each seed of `config` and each combination of `swept_values`.

    Args:
        config: The user's training configuration, of which `seed` and `seeds` are used.
        swept_values: Three sequences: the values of `lam`, of `noise` and of `learning_rate`.
        runs_per_member: The number of fine-tuning configurations that each member is run with.

    Raises:
        DaeError: If there would be more than `MAX_RUN_COUNT` runs.
    """
    axes = [tuple(dict.fromkeys(map(float, values))) for values in swept_values]
    run_count = config.seeds * runs_per_member * math.prod(map(len, axes))
    if run_count > MAX_RUN_COUNT or config.seed + config.seeds > 2**31:
        raise DaeError(
            f"The sweep has {run_count:,} runs; the limit is {MAX_RUN_COUNT:,}, with seeds below "
            "2³¹: use fewer seeds or values."
        )
    seeds = range(config.seed, config.seed + config.seeds)
    return tuple(itertools.starmap(Member, itertools.product(seeds, *axes)))
