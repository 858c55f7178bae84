"""Prepares, trains and evaluates one group of runs, and resumes it from its directory."""

import contextlib
import functools
import pathlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dae_jax.backend import hardware
from dae_jax.config import Config
from dae_jax.datasets.loading import is_image_source
from dae_jax.errors import lookup_option
from dae_jax.io.files import PathLike, parse_local_path
from dae_jax.jobs import extension, initialization
from dae_jax.model.architectures import Params
from dae_jax.presets import components, restoration, selection
from dae_jax.serialization import migrations, run_identity
from dae_jax.tasks.base import Request, SweepContext, Task, TrainingTask
from dae_jax.tasks.imputation.task import ImputationTask
from dae_jax.tasks.prediction.task import PredictionTask
from dae_jax.tasks.representation.task import RepresentationTask
from dae_jax.tasks.restoration.task import RestorationTask
from dae_jax.trained_model import Model
from dae_jax.training import chunks, run_directory
from dae_jax.training.run_directory import CheckpointStore
from dae_jax.training.specs import Member
from dae_jax.training.state import ResultRow, SweepState
from dae_jax.training.sweep import MetricsCallback, ProgressCallback, Sweep


def select_task(data: Any, config: Config, targets: Any = None) -> type[TrainingTask[Any]]:
    """Returns the task class that `config` specifies, or that `data` and `targets` imply."""
    if targets is not None or restoration.is_requested(config) or is_image_source(data):
        return RestorationTask
    lookup_option("task", config.task, dict.fromkeys(("impute", "predict", "denoise")))
    architecture = components.get_requested_architecture(selection.get_layer_options(config, 0))
    if selection.has_finetuning(config) or components.is_ladder(architecture):
        return PredictionTask
    return ImputationTask if config.task == "impute" else RepresentationTask


def create_model(task: Task[Any], row: ResultRow, params: Params) -> Model:
    """Returns the finalised model of the run of `task` that has the settings in `row`."""
    return Model(**vars(task.finalize_model(task.build_model(row, params))))


class Job[T: TrainingTask[Any]]:
    """One group of runs. The constructor prepares the data and resolves the settings.

    `sweep_context` holds what the groups of a sweep share, and `evaluation_defaults` is their
    evaluation protocol. The other parameters have the same meaning as in `train`.

    Attributes:
        task: The task object, which holds the prepared data and the resolved settings.
        spec: The training specification.
    """

    def __init__(
        self,
        data: Any,
        config: Config,
        targets: Any = None,
        members: Sequence[Member] = (),
        keep_models: bool = False,
        workdir: PathLike | None = None,
        sweep_context: SweepContext | None = None,
        evaluation_defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self._stored_config = (
            run_directory.read_stored_config(parse_local_path(workdir)) if workdir else None
        )
        self.keep_models, sweep_context = keep_models, sweep_context or SweepContext()
        context = migrations.build_resume_context(self._stored_config)
        # A stored run that left a setting unset resumes with it unset.
        defaults = {
            name: value
            for name, value in (evaluation_defaults or {}).items()
            if not self._stored_config or self._stored_config.get(name) is not None
        }
        context = context.add_layer_defaults([defaults])
        request = Request(data, config, targets, members, context, sweep_context)
        if (init := sweep_context.init) is not None:
            request = initialization.apply_model_settings(request, init)
        task_type: Any = select_task(data, request.config, targets)
        self.task: T = task_type(request)
        self.spec = self.task.resolved.spec
        if init:
            self.spec = initialization.attach_initial_params(self.task, init)
        chunks.check_memory(self.spec, len(self.task.get_sources()[0].train), keep_models)

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """The resolved settings and the fingerprints that must match for a run to be resumed."""
        serializer = migrations.get_identity_serializer(self._stored_config)
        return run_identity.build_identity(self.task, self.keep_models, serializer)

    def check_directory(self, directory: pathlib.Path) -> None:
        """Raises `DaeError` if `directory` holds runs that are not among those of this job."""
        run_directory.check_identity(directory, self.identity, _extend_stored_config)

    def lock_directory(
        self, workdir: PathLike
    ) -> contextlib.AbstractContextManager[CheckpointStore]:
        """Returns a context manager that locks `workdir`, and yields its checkpoint store."""
        option_names = self.task.request.config.list_specified_settings()
        return run_directory.lock_run_directory(
            parse_local_path(workdir), self.identity, option_names, _extend_stored_config
        )

    def train_runs(
        self,
        checkpoints: CheckpointStore | None = None,
        progress: ProgressCallback | None = None,
        on_metrics: MetricsCallback | None = None,
    ) -> SweepState:
        """Returns the state with all runs, after training those that `checkpoints` lacks.

        `progress` and `on_metrics` are the callbacks that `train` documents.
        """
        state = self._load_state(checkpoints) if checkpoints else SweepState()
        sweep = Sweep(
            self.spec, *self.task.get_sources(), self, self.keep_models, state, checkpoints,
            progress, on_metrics,
        )  # fmt: skip
        with ThreadPoolExecutor(1) as executor:
            # Compiling the training step uses one core, so this work can run concurrently.
            self.task.submit_background_work(executor)
            return sweep.run()

    def evaluate_run(self, settings: ResultRow, params: Params) -> tuple[ResultRow, Params]:
        """Returns the metrics of one trained run, and the parameters to keep for that run.

        `settings` contains the run's hyperparameter values, and `params` its trained parameters.
        """
        return self.task.evaluate_model(self.task.build_model(settings, params))

    def get_rank(self, row: ResultRow) -> Any:
        """Returns the sort key of the run with the metrics in `row`; the lowest key is best."""
        return self.task.get_rank(row)

    def _load_state(self, checkpoints: CheckpointStore) -> SweepState:
        """Returns the stored progress, and records in the directory any runs that this job adds."""
        directory = checkpoints.directory.parent
        stored_config = run_directory.read_stored_config(directory) or self.identity
        state = checkpoints.load_latest(_parse_checkpoint) or SweepState()
        state = extension.reindex_runs(state, self.spec, self.keep_models, directory)
        if changes := extension.get_changes(stored_config, self.identity):
            # The chunk's indices refer to the previous runs, so its unfinished runs restart.
            state.chunk = None
            hardware.broadcast_decision(True)  # Every process has read the directory.
            checkpoints.save(state.to_tree)
            run_directory.write_config(directory, stored_config | changes)
        return state


def _extend_stored_config(
    stored_config: dict[str, Any], identity: dict[str, Any]
) -> dict[str, Any]:
    stored_config = migrations.upgrade_run_config(stored_config, identity)
    return stored_config | extension.get_changes(stored_config, identity)


def _parse_checkpoint(tree: dict[str, Any]) -> SweepState:
    return SweepState.from_tree(migrations.upgrade_checkpoint(tree))
