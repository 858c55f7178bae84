"""Upgrades the checkpoints, configs and identities of runs of format versions 1 to 4."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

from dae_jax.config import Config, as_tuple, decode_settings
from dae_jax.serialization.migrations.models import is_v3_or_later
from dae_jax.serialization.migrations.tables import (
    fit_v1_preprocessor,
    infer_v1_columns,
    infer_v3_columns,
)
from dae_jax.serialization.run_identity import JSON_SERIALIZER, IdentitySerializer
from dae_jax.tables import schema
from dae_jax.tasks.base import ResumeContext

# The settings with data-dependent defaults. Formats 1 and 2 do not record which settings the user
# specified.
_V1_DEFAULTED_SETTINGS = (
    "hidden", "architecture", "activation", "tied", "corruption", "noise", "blank", "clipped",
    "loss", "distance", "learning_rate", "epochs", "batch_size", "finetune_learning_rate",
    "dropout", "finetune_noise", "finetune_epochs", "self_training", "ensemble", "select_on",
    "calibrate", "method",
)  # fmt: skip


def upgrade_checkpoint(tree: dict[str, Any]) -> dict[str, Any]:
    """Returns the sweep state of the stored checkpoint `tree`, in the current format."""
    state, cursor = tree["state"], None
    if is_v3_or_later(tree):
        return state
    if members := state["chunk"]:
        stages = zip(state["finished_stages"], state["pretrained"], strict=True)
        pretrained_stages = [stage | {"params": params} for stage, params in stages]
        finetuned_count = sum(run["member"] == members[0] for run in state["runs"])
        cursor = {
            "members": members,
            "size": len(state["loop"]["curves"]["epoch"]),
            "stage": len(pretrained_stages) + finetuned_count,
            "pretrained": pretrained_stages,
            "loop": state["loop"],
        }
    return {
        "runs": state["runs"],
        "kept": state["params"],
        "steps": state["steps"],
        "cursor": cursor,
    }


def upgrade_run_config(
    stored_config: dict[str, Any], current_config: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns `stored_config`, a run's config.json, with the keys that formats 1 and 2 lack added.

    Formats 1 and 2 have no code fingerprint, and a config without `init_fingerprint` has none for
    registered components or denoisers. It is copied from `current_config`, so for these runs only
    the weight shapes are compared.
    """
    if "init_fingerprint" not in stored_config and not stored_config.get("code_fingerprint"):
        stored_config = stored_config | {"code_fingerprint": current_config.get("code_fingerprint")}
    # Without this key, the flag is checked against the stored runs themselves.
    stored_config = {"keep_models": current_config.get("keep_models")} | stored_config
    if "given" in stored_config:
        return stored_config

    def upgrade_layer(settings: dict[str, Any]) -> dict[str, Any]:
        added_settings = dict.fromkeys(
            ("decoder", "width", "depth", "block_dropout", "layer_noise", "keep_best")
        )
        added_settings |= {"architecture": "dense"}
        return (
            settings
            | added_settings
            | {"clipped": 0.0 if settings["method"] == "denoising" else None}
        )

    return upgrade_layer(stored_config) | {
        "per_layer": [],
        "ensemble": 1,
        "select_on": "error",
        "calibrate": False,
        "upper_layers": list(map(upgrade_layer, stored_config["upper_layers"])),
    }


def build_resume_context(stored_config: dict[str, Any] | None) -> ResumeContext:
    """Returns the stored defaults and the preprocessing functions with which to resume a run.

    `stored_config` is the content of the run's config.json, or None for a new run.
    """
    if stored_config is None:
        return ResumeContext()
    # Version 4 added force_impute, and config.json lists every setting.
    infer_columns = schema.infer_columns if "force_impute" in stored_config else infer_v3_columns
    records_options, stored_config = "given" in stored_config, upgrade_run_config(stored_config, {})
    default_names = (
        set(Config().to_dict()) - set(stored_config["given"])
        if records_options
        else set(_V1_DEFAULTED_SETTINGS)
    )
    if stored_config.get("task") == "predict":
        # "given" always lists finetune_epochs, but for this task the value 0 selects the default.
        default_names.add("finetune_epochs")

    def select_defaults(layer_settings: dict[str, Any]) -> dict[str, Any]:
        # A setting with several sweep values is always user-specified.
        unswept_settings = {
            name: value
            for name, value in layer_settings.items()
            if name in ("hidden", "emphasis") or len(as_tuple(value)) == 1
        }
        return decode_settings(
            {name: value for name, value in unswept_settings.items() if name in default_names}
        )

    layer_defaults = tuple(map(select_defaults, [stored_config, *stored_config["upper_layers"]]))
    if records_options:
        return ResumeContext(layer_defaults, infer_columns)
    return ResumeContext(
        layer_defaults, infer_v1_columns, fit_v1_preprocessor, "classes", stream=False
    )


def get_identity_serializer(stored_config: dict[str, Any] | None) -> IdentitySerializer:
    """Returns the `IdentitySerializer` for the format version of a run.

    `stored_config` is the content of the run's config.json, or None for a new run.
    """
    if stored_config is None or "format_version" in stored_config:
        return JSON_SERIALIZER
    is_v3 = "given" in stored_config
    serialize_schema = _serialize_v3_schema if is_v3 else _serialize_v1_schema
    return IdentitySerializer(serialize_schema, _serialize_v1_members)


def _make_named_tuple(type_name: str, fields: Mapping[str, Any]) -> Any:
    """Returns `fields` as a named tuple of type `type_name`.

    Formats 1 to 4 computed their checksums from the `repr` of such tuples.
    """
    return _get_named_tuple_type(type_name, tuple(fields))(**fields)


_get_named_tuple_type: Any = functools.cache(collections.namedtuple)


def _serialize_v1_members(members: list[dict[str, Any]], keep_models: bool) -> str:
    return repr((tuple(_make_named_tuple("Member", member) for member in members), keep_models))


def _serialize_v1_schema(columns: list[dict[str, Any]], classes: Any) -> str:
    keys = ("name", "categories", "left_out", "decimal")
    records = (
        _make_named_tuple("Column", {key: column[key] for key in keys}) for column in columns
    )
    return repr((tuple(records), as_tuple(classes)))


def _serialize_v3_schema(columns: list[dict[str, Any]], labels: Any) -> str:
    def make_column(column: dict[str, Any]) -> Any:
        style = _make_named_tuple("Style", column["style"])
        return _make_named_tuple("Column", column | {"style": style})

    if isinstance(labels, dict):
        labels = labels | {"column": make_column(labels["column"])}
        labels = [_make_named_tuple("NumberCoding", labels)]
    return repr((tuple(map(make_column, columns)), as_tuple(labels)))
