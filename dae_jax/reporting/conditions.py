"""Groups the result rows of one or more sweeps into conditions: runs that differ only in seed."""

import contextlib
import dataclasses
import json
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dae_jax.config import Config
from dae_jax.errors import DaeError, summarize_error
from dae_jax.io.files import PathLike, parse_local_path

EVALUATION_SETTINGS = ["eval_corruption", "eval_noise"]
# These keys of config.json do not affect the training of a run with a given seed.
_IGNORED_KEYS = {"seed", "seeds", "given", "format_version", "keep_models"}
# Before sweep.json existed, only these settings could be swept.
_LEGACY_SWEPT_SETTINGS = (
    "lam", "noise", "learning_rate", "sigma", "finetune_learning_rate", "dropout", "weight_decay",
    "finetune_noise",
)  # fmt: skip


@dataclasses.dataclass(frozen=True, eq=False)
class RunTable:
    """The results of one sweep.

    Attributes:
        frame: The rows of results.csv.
        swept_settings: The names of the swept settings, other than `seed`.
        settings: The resolved settings, as in config.json. Columns of `frame` take precedence.
        data_id: A checksum of the data.
        name: A label, such as the path of the work directory.
    """

    frame: pd.DataFrame
    swept_settings: Sequence[str]
    settings: Mapping[str, Any]
    data_id: str
    name: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class MergedRuns:
    """The runs of several sweeps. The frames have one row per run, including repeated runs.

    Attributes:
        runs: The columns `seed`, `status`, `condition` (an index from 0) and `table` (a name).
        settings: The value of every setting as text, which is empty if it does not apply.
        metrics: The numeric results. They are NaN for a failed run.
        label_names: The columns of `settings` that identify a condition.
    """

    runs: pd.DataFrame
    settings: pd.DataFrame
    metrics: pd.DataFrame
    label_names: list[str]


def read_run_table(directory: PathLike) -> RunTable:
    """Reads the results of a work directory.

    Args:
        directory: The work directory of a finished sweep.

    Returns:
        The results, named after `directory`.

    Raises:
        DaeError: If a file is missing or damaged.
    """
    path = parse_local_path(directory)
    for name in ("config.json", "results.csv"):
        if not (path / name).is_file():
            raise DaeError(f"{path} has no {name}: pass the workdir of a finished dae train.")
    try:
        # By default, pandas would read a setting of "None" as a missing value.
        frame = pd.read_csv(path / "results.csv", keep_default_na=False, na_values=[""])
        frame = frame.astype({"seed": int, "status": str})
        settings = dict(json.loads((path / "config.json").read_text(encoding="utf-8")))
        if (path / "sweep.json").exists():
            sweep = json.loads((path / "sweep.json").read_text(encoding="utf-8"))
            return RunTable(frame, sweep["swept_settings"], settings, sweep["data_id"], str(path))
        names = [x for x in _LEGACY_SWEPT_SETTINGS if x in frame and frame[x].nunique() > 1]
        return RunTable(frame, names, settings, settings["data_fingerprint"], str(path))
    except (ValueError, KeyError, TypeError) as error:
        raise DaeError(
            f"The results in {path} are damaged ({type(error).__name__}: "
            f"{summarize_error(error)}): repeat its dae train command."
        ) from error


def format_setting(value: Any) -> str:
    """Returns the same text for a value from results.csv, config.json, Python or a flag.

    Examples:
        >>> [format_setting(value) for value in (10.0, "1e1", [256, 128], None, "none", "true")]
        ['10', '10', '256/128', '', 'none', 'True']
    """
    if isinstance(value, list | tuple):
        return "/".join(map(format_setting, value))
    if pd.isna(value):
        return ""
    if str(value).lower() in ("true", "false"):
        return str(value).capitalize()
    if isinstance(value, str | numbers.Real):
        with contextlib.suppress(ValueError):
            return f"{float(value):.10g}"
    return str(getattr(value, "__name__", value))


def format_condition(settings: Mapping[str, str]) -> str:
    """Returns comma-separated name=value pairs for the `settings` that apply."""
    return ", ".join(f"{name}={value}" for name, value in settings.items() if value)


def merge_tables(tables: Sequence[RunTable]) -> MergedRuns:
    """Concatenates `tables`, and assigns each run to a condition.

    Args:
        tables: The results of one or more sweeps.

    Returns:
        The runs, with conditions numbered in order of first appearance.

    Raises:
        DaeError: If there are no runs, or the tables differ in `data_id`.
    """
    if not tables or any(table.frame.empty for table in tables):
        raise DaeError("There are no runs to compare: pass the results of finished sweeps.")
    names = [table.name for table in tables]
    names = [
        name if name and names.count(name) == 1 else f"{name or 'result'} {index}"
        for index, name in enumerate(names, 1)
    ]
    for name, table in zip(names, tables, strict=True):
        # A directory without sweep.json has only the fingerprint, which includes the scaling.
        if not _get_data_ids(table) & _get_data_ids(tables[0]):
            raise DaeError(
                f"{names[0]} and {name} were trained on different data (checksums "
                f"{tables[0].data_id} and {table.data_id}), so their runs cannot be paired: "
                "train both with the same data, labels and splits."
            )
    tables = [_rename_sigma_column(table) for table in tables]
    runs, settings, metrics = (
        pd.concat(frames, ignore_index=True)
        for frames in zip(*map(_split_columns, tables, names), strict=True)
    )
    settings = settings.fillna("")
    label_names = _select_labels(tables, settings, runs.table)
    runs["condition"] = _number_groups(settings[label_names])
    if _has_conflicts(runs, metrics):
        repeat_indices = runs.groupby(["table", "condition", "seed"]).cumcount()
        settings["source"] = runs.table + [f" #{i + 1}" * (i > 0) for i in repeat_indices]
        label_names.append("source")
        runs["condition"] = _number_groups(settings[label_names])
    return MergedRuns(runs, settings, metrics, label_names)


def _get_data_ids(table: RunTable) -> set[str]:
    return {table.data_id, table.settings.get("data_fingerprint", table.data_id)}


def _rename_sigma_column(table: RunTable) -> RunTable:
    """Renames the column `noise` to `sigma` for a restoration sweep, which stores σ there."""
    if not table.settings.get("sigma") or "sigma" in table.frame:
        return table
    names = ["sigma" if name == "noise" else name for name in table.swept_settings]
    frame = table.frame.rename(columns={"noise": "sigma"})
    return dataclasses.replace(table, frame=frame, swept_settings=names)


def _split_columns(table: RunTable, name: str) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Returns the frames `runs`, `settings` and `metrics` of `MergedRuns` for one table."""
    frame, stored = table.frame.reset_index(drop=True), dict(table.settings)
    # Layer overrides and code checksums are too long for labels, but must match for pooling.
    overrides = [
        {key: value for key, value in layer.items() if value != stored.get(key)}
        for layer in stored.pop("upper_layers", [])
    ]
    checksums = {key: stored.pop(key) for key in list(stored) if key.endswith("_fingerprint")}
    runs = frame[["seed", "status"]].assign(
        table=name,
        overrides=json.dumps(overrides, sort_keys=True) if overrides else None,
        code=f"{checksums.get('code_fingerprint')} {checksums.get('init_fingerprint')}",
    )
    setting_names = {*vars(Config()), *stored, *table.swept_settings, *EVALUATION_SETTINGS}
    # config.json writes the name of a custom function in angle brackets.
    values: dict[str, Any] = {
        key: format_setting(value).removeprefix("<").removesuffix(">")
        for key, value in stored.items()
    }
    values |= {key: frame[key].map(format_setting) for key in frame if key in setting_names}
    settings = pd.DataFrame(values, frame.index).drop(columns=[*_IGNORED_KEYS], errors="ignore")
    metrics = frame.drop(columns=[*setting_names, "status"], errors="ignore")
    metrics = metrics.apply(pd.to_numeric, errors="coerce").astype(float)
    metrics.loc[frame.status != "ok"] = np.nan
    return runs, settings, metrics.replace([np.inf, -np.inf], np.nan).dropna(axis=1, how="all")


def _number_groups(frame: pd.DataFrame) -> np.ndarray:
    """Returns for each row the index of its combination of values, in order of appearance."""
    if frame.columns.empty:
        return np.zeros(len(frame), int)
    return frame.groupby(list(frame), sort=False).ngroup().to_numpy()


def _select_labels(
    tables: Sequence[RunTable], settings: pd.DataFrame, table_names: pd.Series
) -> list[str]:
    """Returns the names of the settings that label the conditions.

    They are the swept settings, the user-specified settings that differ between `tables`, and any
    other setting that is needed to distinguish two conditions. A default that follows one of these
    settings is therefore not a label.
    """
    swept_names = [name for table in tables for name in table.swept_settings]
    specified_names = {name for table in tables for name in table.settings.get("given", settings)}
    varying_names = list_varying_settings(settings)
    labels = [name for name in dict.fromkeys(swept_names) if name in settings]
    labels += [
        name
        for name in varying_names
        if name in specified_names - set(labels)
        and len({frozenset(values) for _, values in settings[name].groupby(table_names)}) > 1
    ]
    for name in (name for name in varying_names if name not in labels):
        if settings[name].groupby(_number_groups(settings[labels])).nunique().max() > 1:
            labels.append(name)
    return labels


def list_varying_settings(settings: pd.DataFrame) -> list[str]:
    """Returns the names of the training settings that have several values in `settings`."""
    names = settings.columns[(settings != settings.iloc[0]).any()]
    return [name for name in names if name not in EVALUATION_SETTINGS]


def _has_conflicts(runs: pd.DataFrame, metrics: pd.DataFrame) -> bool:
    """Returns whether runs of one condition differ in their code, or in the results of a seed."""
    keys = [runs.condition, runs.seed]
    minima, maxima = metrics.groupby(keys).min(), metrics.groupby(keys).max()
    return bool(
        runs.groupby("condition")[["overrides", "code"]].nunique().to_numpy().max() > 1
        or runs.status.groupby(keys).nunique().max() > 1
        # The tolerance allows for float32 rounding, which depends on the size of a sweep.
        or not np.allclose(minima, maxima, rtol=1e-5, atol=0, equal_nan=True)
    )


def find_baselines(conditions: pd.DataFrame, baseline: Mapping[str, Any] | None) -> np.ndarray:
    """Finds the condition with which to compare each condition.

    Args:
        conditions: The labels of the conditions, one row each.
        baseline: The settings of the baselines, or None for the first condition.

    Returns:
        For each condition, the index of the condition that has the settings in `baseline` and
        otherwise equal labels, or -1 if there is not exactly one. Without an exact match, a setting
        that does not apply to one of the two conditions is ignored.

    Raises:
        DaeError: If `baseline` names an unknown setting or value, or no condition has a baseline.
    """
    if not baseline:
        return np.zeros(len(conditions), int)
    values = {name: format_setting(value) for name, value in baseline.items()}
    prefix = f"Invalid baseline {format_condition(values)}:"
    for name, value in values.items():
        if name not in conditions:
            names = ", ".join(conditions) or "no setting"
            raise DaeError(f"{prefix} the conditions are labelled by {names}, not by {name}.")
        if value not in set(conditions[name]):
            choices = ", ".join(filter(None, conditions[name].unique()[:20]))
            raise DaeError(f"{prefix} no run has {name}={value}; use one of {choices}.")
    candidates = np.flatnonzero((conditions[list(values)] == pd.Series(values)).all(axis=1))
    other_labels = conditions.drop(columns=list(values))
    labels, indices = other_labels.to_numpy(str), np.full(len(conditions), -1)
    candidate_labels = labels[candidates]
    for index, row in enumerate(labels):
        is_equal = candidate_labels == row
        is_compatible = is_equal | (candidate_labels == "") | (row == "")
        matches = candidates[(is_equal if is_equal.all(1).any() else is_compatible).all(1)]
        indices[index] = matches[0] if len(matches) == 1 else -1
    if (np.delete(indices, candidates) < 0).all() and len(candidates) < len(conditions):
        raise DaeError(
            f"{prefix} no two conditions differ only in {', '.join(values)}. Specify the value of "
            f"each of {', '.join(conditions)} in one condition."
        )
    return indices
