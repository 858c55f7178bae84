"""Extends the runs of a work directory with more seeds, or more values of a vectorised setting."""

import dataclasses
import pathlib
from collections.abc import Mapping
from typing import Any

from dae_jax.config import as_tuple
from dae_jax.errors import DaeError
from dae_jax.presets.settings import SWEPT_SETTINGS
from dae_jax.training.specs import FinetuneSettings, RunSpec
from dae_jax.training.state import SweepState


def get_changes(stored_config: Mapping[str, Any], identity: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries of `identity` that differ from `stored_config` only by adding runs."""
    names = {
        name
        for name in (*SWEPT_SETTINGS, *FinetuneSettings._fields)
        if _includes_values(name, stored_config, identity)
    }
    stored_seeds, seeds = (
        range(config["seed"], config["seed"] + config["seeds"])
        for config in (stored_config, identity)
    )
    if stored_seeds[0] in seeds and stored_seeds[-1] in seeds:
        names |= {"seed", "seeds"}
    if set(as_tuple(stored_config["lam"])) <= {"inf"}:
        # These settings have no effect on the stored runs, which lack the consistency term.
        names |= {name for name in ("distance", "stop_gradient") if stored_config[name] is None}
    changes = {name: identity[name] for name in names if stored_config.get(name) != identity[name]}
    # `reindex_runs` checks what this fingerprint covers, from the stored runs themselves.
    if stored_config.get("members_fingerprint") != identity.get("members_fingerprint"):
        changes["members_fingerprint"] = identity.get("members_fingerprint")
    if changes and len(stored_config["upper_layers"]) == len(identity["upper_layers"]):
        # An upper layer can gain values only if it shares the values of the first layer.
        changes["upper_layers"] = [
            stored_layer
            | {
                name: identity[name]
                for name in changes.keys() & stored_layer.keys()
                if stored_layer[name] == stored_config[name] and layer[name] == identity[name]
            }
            for stored_layer, layer in zip(
                stored_config["upper_layers"], identity["upper_layers"], strict=True
            )
        ]
    return changes


def _includes_values(
    name: str, stored_config: Mapping[str, Any], identity: Mapping[str, Any]
) -> bool:
    stored_values = set(as_tuple(stored_config.get(name)))
    return bool(stored_values) and stored_values <= set(as_tuple(identity[name]))


def reindex_runs(
    state: SweepState, spec: RunSpec, keep_models: bool, directory: pathlib.Path
) -> SweepState:
    """Returns `state` with each completed run at the index that its settings have in `spec`.

    Args:
        state: The progress that is stored in `directory`.
        spec: The requested runs.
        keep_models: Whether the request retains every run's parameters.
        directory: The run directory, for error messages.

    Raises:
        DaeError: If a stored run is not in `spec`, or was trained with another `keep_models`.
    """
    setting_names = list(spec.get_run_settings(0))
    indices_by_values: dict[tuple[float, ...], list[int]] = {}
    for index in reversed(range(spec.run_count)):
        settings = spec.get_run_settings(*divmod(index, spec.runs_per_member))
        indices_by_values.setdefault(tuple(settings.values()), []).append(index)
    runs, retained_params = [], {}
    for run in sorted(state.runs, key=lambda run: run.run_index):
        settings = {name: run.row[name] for name in setting_names}
        if not (indices := indices_by_values.get(tuple(settings.values()))):
            raise DaeError(
                f"{directory} holds a different run ({settings}): request it too, or use another "
                "workdir."
            )
        runs.append(run._replace(run_index=indices.pop()))
        if run.run_index in state.retained_params:
            retained_params[runs[-1].run_index] = state.retained_params[run.run_index]
    success_count = sum(run.row["status"] == "ok" for run in runs)
    if len(retained_params) != (success_count if keep_models else min(1, success_count)):
        raise DaeError(
            f"{directory} holds a different run (keep_models was {not keep_models}, and is now "
            f"{keep_models}): use another workdir."
        )
    return dataclasses.replace(state, runs=runs, retained_params=retained_params)
