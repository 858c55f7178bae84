"""Plans a sweep: validates its groups, and assigns each a directory and an evaluation protocol."""

import contextlib
import dataclasses
import itertools
import json
import pathlib
import zlib
from collections.abc import Sequence
from typing import Any

from dae_jax.config import Config
from dae_jax.errors import DaeError, NoEffectError
from dae_jax.io.files import PathLike, parse_local_path
from dae_jax.jobs.grid import Group, SweepValues, expand_sweep, format_label, format_settings
from dae_jax.jobs.job import Job
from dae_jax.presets.resolved import MAX_RUN_COUNT
from dae_jax.tasks.base import SweepContext
from dae_jax.tasks.restoration.task import RestorationTask
from dae_jax.tasks.state import ModelState
from dae_jax.training.run_directory import read_stored_config
from dae_jax.training.specs import Member

_DEFAULT_CONFIG = Config()


class Plan:
    """The groups of a sweep. The parameters have the same meaning as in `train`.

    A plan holds only the latest job, so that memory does not grow with the number of groups.

    Attributes:
        groups: The groups, in the order in which they train.
        run_counts: The number of runs in each group, if there are several groups.
        directories: The directory of each group; empty without a work directory. One group is
            stored in the work directory itself, and the others in its subdirectory `groups`.
    """

    def __init__(
        self,
        data: Any,
        config: Config,
        targets: Any = None,
        sweep: SweepValues | None = None,
        members: Sequence[Member] = (),
        keep_models: bool = False,
        init: ModelState[Any] | None = None,
    ) -> None:
        self.groups = expand_sweep(config, sweep or {})
        self.directories: list[pathlib.Path] = []
        self.run_counts, self.keep_models = [1], keep_models
        self._inputs = data, targets, members
        self._context = SweepContext(init, has_other_groups=len(self.groups) > 1)
        self._evaluation_defaults: dict[str, Any] = {}
        self._protocols: list[dict[str, Any]] = []
        self._settings: list[dict[str, Any]] = []
        self._stored_directories: dict[int, pathlib.Path] = {}
        self._latest_job: tuple[Any, Job[Any]] | None = None
        if len(self.groups) > 1:
            self._select_protocol()

    @property
    def workdir(self) -> pathlib.Path:
        """The work directory, which contains the other `directories`."""
        return min(self.directories)

    def get_job(self, index: int) -> Job[Any]:
        """Returns the job of the group at `index`."""
        return self._build_job(self.groups[index].config, self._stored_directories.get(index))

    def compute_checksum(self) -> str:
        """Returns a checksum of the identities of all jobs."""
        identities = (json.dumps(self.get_job(i).identity) for i in range(len(self.groups)))
        return f"{zlib.crc32(''.join(identities).encode()):08x}"

    def assign_directories(self, workdir: PathLike) -> None:
        """Sets `directories`, matching each group that is stored in `workdir` to a requested one.

        Raises:
            DaeError: If `workdir` holds runs that are not requested, or unrelated files.
        """
        root = parse_local_path(workdir)
        paths = itertools.chain([root], (root / "groups" / str(i) for i in itertools.count(1)))
        stored_paths = [root, *sorted((root / "groups").glob("[0-9]*"))]
        for path in stored_paths:
            if stored_config := read_stored_config(path):
                if path == root:
                    self._restore_custom_protocol(stored_config)
                index = self._find_stored_group(path, stored_config)
                self._stored_directories[index] = path
                if path == root and self._protocols:
                    self._evaluation_defaults = self.get_job(index).task.evaluation_protocol
                    if not self._evaluation_defaults["eval_noise"]:
                        raise DaeError(
                            f"The runs in {root} were evaluated without noise: set eval_noise to "
                            "0, or use another workdir."
                        )
        unused_paths = (path for path in paths if path not in self._stored_directories.values())
        self.directories = [
            self._stored_directories.get(index) or next(unused_paths)
            for index in range(len(self.groups))
        ]

    def list_run_directories(self) -> list[pathlib.Path]:
        """Returns the directory of each run's group, in the order of the results."""
        counts = self.run_counts if len(self.groups) > 1 else [self.get_job(0).spec.run_count]
        pairs = zip(self.directories, counts, strict=True)
        return [directory for directory, count in pairs for _ in range(count)]

    def _build_job(self, config: Config, directory: pathlib.Path | None) -> Job[Any]:
        """Returns the job for `config`, which resumes the runs in `directory` unless it is None."""
        defaults = self._evaluation_defaults
        key = config, directory, defaults
        if not self._latest_job or self._latest_job[0] != key:
            data, targets, members = self._inputs
            arguments = targets, members, self.keep_models, directory, self._context, defaults
            self._latest_job = key, Job(data, config, *arguments)
        return self._latest_job[1]

    def _select_protocol(self) -> None:
        """Resolves the groups under the first of their own protocols that every group accepts."""
        for group in self.groups:
            with contextlib.suppress(DaeError):  # `_resolve_groups` reports the error.
                config = self._remove_unused_options(group)[0].config
                protocol = self._build_job(config, None).task.evaluation_protocol
                if protocol.get("eval_noise") and protocol not in self._protocols:
                    self._protocols.append(protocol)
        errors = []
        for protocol in self._protocols or [{}]:
            self._evaluation_defaults = protocol
            try:
                self._resolve_groups()
            except DaeError as error:
                errors.append(error)
            else:
                return
        raise errors[0]

    def _resolve_groups(self) -> None:
        """Validates every group, and removes those that repeat another.

        Raises:
            DaeError: If a group is invalid, an option has no effect on any group, or there are more
                than `MAX_RUN_COUNT` runs.
        """
        groups, run_counts, settings, errors_by_group, task_types = [], [], [], [], set()
        for requested_group in self.groups:
            group, errors = self._remove_unused_options(requested_group)
            job = self._build_job(group.config, None)
            _validate_labels(group, job)
            errors_by_group.append(errors)
            task_types.add(isinstance(job.task, RestorationTask))
            if group not in groups:
                groups.append(group)
                run_counts.append(job.spec.run_count)
                settings.append(job.task.resolved.to_json())
        for name, error in errors_by_group[0].items():
            if all(name in errors for errors in errors_by_group):
                raise error
        if len(task_types) > 1:
            raise DaeError("architecture conv only denoises, so it cannot be swept with others.")
        indices = [i for i, group in enumerate(groups) if not _is_redundant(group, groups)]
        if (run_count := sum(run_counts[i] for i in indices)) > MAX_RUN_COUNT:
            raise DaeError(
                f"The sweep has {run_count:,} runs; the limit is {MAX_RUN_COUNT:,}: use fewer "
                "seeds or values."
            )
        self.groups, self.run_counts = (
            [groups[i] for i in indices],
            [run_counts[i] for i in indices],
        )
        self._settings = [settings[i] for i in indices]

    def _remove_unused_options(self, group: Group) -> tuple[Group, dict[str, NoEffectError]]:
        """Returns `group` without the options that do not apply to it, and their errors by name."""
        errors: dict[str, NoEffectError] = {}
        while True:
            try:
                self._build_job(group.config, None)
            except DaeError as error:
                if not isinstance(error, NoEffectError) or error.setting in errors:
                    settings = format_settings(group.labels, group.labels)
                    raise DaeError(f"With {settings}: {error}") from error
                name, errors[error.setting] = error.setting, error.with_traceback(None)
                config = dataclasses.replace(group.config, **{name: getattr(_DEFAULT_CONFIG, name)})
                group = Group(group.labels | dict.fromkeys({name} & group.labels.keys()), config)
            else:
                return group, errors

    def _restore_custom_protocol(self, stored_config: dict[str, Any]) -> None:
        """Selects the protocol that `stored_config` records, where a function has only a name."""
        for protocol in self._protocols:
            if Config(**protocol).to_dict()["eval_corruption"] == stored_config.get(
                "eval_corruption"
            ):
                self._evaluation_defaults = protocol

    def _find_stored_group(self, directory: pathlib.Path, stored_config: dict[str, Any]) -> int:
        """Returns the index of the group that includes the runs in `directory`.

        Raises:
            DaeError: If there is no such group.
        """
        indices = [i for i in range(len(self.groups)) if i not in self._stored_directories]
        candidates = [
            index
            for index in indices
            if not self._settings
            or all(
                stored_config.get(name) in (None, self._settings[index][name])
                for name in self.groups[index].labels.keys() - {"per_layer"}
            )
        ]
        for index in candidates:
            try:
                job = self._build_job(self.groups[index].config, directory)
            except DaeError:
                continue  # The stored defaults belong to a different run.
            try:
                job.check_directory(directory)
            except DaeError:
                if index == candidates[-1]:
                    raise
            else:
                return index
        # The job with its own defaults names the first setting that differs.
        config = self.groups[(candidates or indices or [0])[0]].config
        self._evaluation_defaults = {}
        self._build_job(config, None).check_directory(directory)
        raise DaeError(f"{directory} holds a different run: use another workdir.")


def _validate_labels(group: Group, job: Job[Any]) -> None:
    """Raises `DaeError` if a swept value of `group` would not describe the runs of `job`."""
    for name, label in group.labels.items():
        value = format_label(getattr(job.task.resolved.config, name))
        if isinstance(label, int | float) and value not in (None, label):
            raise DaeError(f"{name}={label} selects the default here, {value}: sweep other values.")
    if "scaling" in group.labels and job.task.data.label_encoder is None:
        raise DaeError("scaling cannot be swept without labels: it sets the units of the errors.")


def _is_redundant(group: Group, groups: list[Group]) -> bool:
    """Returns whether `group` repeats one of `groups`, apart from a 0 that has no effect there."""
    zero_names = [name for name, label in group.labels.items() if label == 0]
    return any(
        other.labels == group.labels | {name: None} for name in zero_names for other in groups
    )
