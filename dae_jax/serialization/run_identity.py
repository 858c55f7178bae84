"""Builds the identity of a run: the values that must match to resume a work directory."""

import json
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from dae_jax.preprocessing.labels import ClassLabelEncoder
from dae_jax.serialization import input_schema
from dae_jax.serialization.code_fingerprint import compute_code_fingerprint
from dae_jax.tasks.base import TrainingTask
from dae_jax.tasks.restoration.task import RestorationData

# The stored keys of a column that affect training. A new key would change every run's identity.
COLUMN_KEYS = (
    "name", "categories", "left_out", "decimal", "whole", "levels", "style", "gaps", "decimals",
    "time", "step", "rare",
)  # fmt: skip


class IdentitySerializer(NamedTuple):
    """The functions that convert a run's schema and sweep members to text for checksumming.

    Attributes:
        serialize_schema: Returns the text for a list of encoded columns and for the labels, which
            are an array of classes, an encoded `NumericLabelEncoder` or None.
        serialize_members: Returns the text for a list with the hyperparameters of each pretraining
            run, and for the `keep_models` flag.
    """

    serialize_schema: Callable[[list[dict[str, Any]], Any], str]
    serialize_members: Callable[[list[dict[str, Any]], bool], str]


def _serialize_json(*values: Any) -> str:
    return json.dumps(values, sort_keys=True, default=lambda value: np.asarray(value).tolist())


JSON_SERIALIZER = IdentitySerializer(_serialize_json, _serialize_json)


def build_identity(
    task: TrainingTask[Any], keep_models: bool, serializer: IdentitySerializer
) -> dict[str, Any]:
    """Returns the values that must be unchanged for a work directory to be resumed.

    They are the resolved settings of `task`, and checksums of its data, its initial weights, its
    sweep hyperparameters and its custom code. A restoration task has no checksum of its sweep.

    Args:
        task: The training task.
        keep_models: Whether every run's model is kept. This flag is part of the identity.
        serializer: The functions that produce the checksummed text in the run's format version.
    """
    settings, data = task.resolved.to_json(), task.data
    settings["keep_models"] = keep_models
    init = task.request.sweep_context and task.request.sweep_context.init
    settings["init_fingerprint"] = _compute_params_fingerprint(init.params) if init else None
    if isinstance(data, RestorationData):
        return settings | {
            "way": data.supervision,
            "data_fingerprint": task.compute_data_id(),
            "code_fingerprint": compute_code_fingerprint(task.resolved),
        }
    columns = [
        _select_keys(input_schema.COLUMN.encode(column)) for column in data.preprocessor.columns
    ]
    labels: Any = None
    if isinstance(data.label_encoder, ClassLabelEncoder):
        labels = data.label_encoder.classes
    elif data.label_encoder is not None:
        labels = input_schema.NUMERIC_LABEL_ENCODER.encode(data.label_encoder)
        labels["column"] = _select_keys(labels["column"])
    schema_text = serializer.serialize_schema(columns, labels)
    members = [
        {
            "seed": member.seed,
            "lam": member.lam,
            "noise": member.noise,
            "learning_rate": member.learning_rate,
        }
        for member in task.resolved.spec.members
    ]
    members_checksum = zlib.crc32(serializer.serialize_members(members, keep_models).encode())
    return settings | {
        "data_fingerprint": data.compute_fingerprint(schema_text),
        "members_fingerprint": f"{members_checksum:08x}",
        "code_fingerprint": compute_code_fingerprint(task.resolved),
    }


def _compute_params_fingerprint(params: Any) -> str:
    checksum = 0
    for array in jax.tree.leaves(params):
        checksum = zlib.crc32(np.asarray(array).tobytes(), checksum)
    return f"{checksum:08x}"


def _select_keys(column: dict[str, Any]) -> dict[str, Any]:
    return {key: column[key] for key in COLUMN_KEYS}
