"""Expands a sweep over any settings into groups of runs that share a compiled step."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dae_jax.config import Config
from dae_jax.errors import DaeError, lookup_option

# The values of each swept setting. A mapping gives each value a label.
SweepValues = Mapping[str, Iterable[Any] | Mapping[str, Any]]

MAX_GROUP_COUNT = 1000
_FIELDS = {field.name: field for field in dataclasses.fields(Config)}
_DATA_SETTINGS = (
    "task", "noisy", "layout", "label_kind", "valid_size", "ignore", "categorical", "force_impute",
    "missing", "decimal", "dayfirst",
)  # fmt: skip
# Why a setting cannot be swept, and what to do instead.
_UNSWEEPABLE_REASONS = (
    dict.fromkeys(("seed", "seeds"), "runs are paired by seed: set seed and seeds")
    | dict.fromkeys(
        ("eval_corruption", "eval_noise"), "every run is tested at all its values: set it to a list"
    )
    | dict.fromkeys(_DATA_SETTINGS, "it changes the data or the task: train separately")
)


class Group(NamedTuple):
    """Runs that differ only in their seeds and in the settings that a compiled step vectorises.

    Attributes:
        labels: The value in results.csv of each swept setting that is not vectorised.
        config: The settings of the runs.
    """

    labels: dict[str, Any]
    config: Config


def expand_sweep(config: Config, sweep: SweepValues) -> list[Group]:
    """Returns a group for each combination of the values in `sweep` that are not vectorised.

    Args:
        config: The settings that all runs share.
        sweep: The values of each swept setting.

    Raises:
        DaeError: If a setting is unknown, cannot be swept or is also set in `config`, or there are
            more than `MAX_GROUP_COUNT` combinations.
    """
    if not isinstance(sweep, Mapping):
        raise DaeError(f"sweep takes a dict of each setting's values, not {sweep!r}.")
    axes, changed_names = {}, config.list_changed_settings()
    for name, values in sweep.items():
        field = lookup_option("sweep setting", name, _FIELDS)
        if name in _UNSWEEPABLE_REASONS:
            raise DaeError(f"{name} cannot be swept, because {_UNSWEEPABLE_REASONS[name]}.")
        if name in changed_names:
            raise DaeError(f"{name} is both set and swept: list all its values in sweep.")
        labelled_values = _label_values(name, values)
        if field.metadata["sweeps"]:
            changes: dict[str, Any] = {name: list(labelled_values.values())}
            config = dataclasses.replace(config, **changes)
        else:
            axes[name] = labelled_values
    if (group_count := math.prod(map(len, axes.values()))) > MAX_GROUP_COUNT:
        raise DaeError(
            f"sweep has {group_count:,} combinations that compile separately; the limit is "
            f"{MAX_GROUP_COUNT:,}: use fewer values."
        )
    groups = []
    for combination in itertools.product(*axes.values()):
        labels = dict(zip(axes, combination, strict=True))
        options = {name: axes[name][label] for name, label in labels.items()}
        groups.append(Group(labels, dataclasses.replace(config, **options)))
    return groups


def _label_values(name: str, values: Any) -> dict[Any, Any]:
    """Returns the swept `values` of the setting `name`, keyed by their labels."""
    if isinstance(values, str) or not isinstance(values, Iterable) or not (items := list(values)):
        raise DaeError(f"sweep needs a list of values for {name}, not {values!r}.")
    if isinstance(values, Mapping):
        return dict(values)
    labels = [format_label(value) for value in items]
    if duplicates := [label for label in labels if labels.count(label) > 1]:
        raise DaeError(
            f"sweep has two values of {name} named {duplicates[0]}: remove one, or pass a dict "
            "that gives each value a name."
        )
    return dict(zip(labels, items, strict=True))


def format_label(value: Any) -> Any:
    """Returns the number, boolean or text that represents a setting's `value` in results.csv."""
    if type(value) in (list, tuple):
        labels = [format_label(item) for item in value]
        return labels[0] if len(labels) == 1 else "/".join(map(str, labels))
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return " ".join(f"{name}={format_label(item)}" for name, item in value.items())
    if hasattr(value, "tolist"):
        return format_label(value.tolist())
    return getattr(value, "__name__", type(value).__name__)


def format_settings(row: Mapping[str, Any], names: Iterable[str], separator: str = ", ") -> str:
    """Returns name=value pairs for those keys `names` of the result `row` that have a value."""
    return separator.join(
        f"{name}={format_value(row[name])}" for name in names if row.get(name) is not None
    )


def format_directory_name(row: Mapping[str, Any], names: Iterable[str]) -> str:
    """Returns a portable directory name for the settings `names` of the result `row`."""
    return re.sub(r"[^\w=,.+-]", "_", format_settings(row, names, ","))


def format_value(value: Any) -> str:
    """Returns the text of a setting's `value` in a result row, which is empty for None."""
    return f"{value:.10g}" if isinstance(value, float) else "" if value is None else str(value)
