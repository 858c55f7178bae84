"""Defines the interface between the pipeline and a task."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple, Self

from dae_jax.config import Config
from dae_jax.model.architectures import Params
from dae_jax.preprocessing.preprocessor import Preprocessor
from dae_jax.preprocessing.scaling import fit_preprocessor
from dae_jax.presets.resolved import ResolvedConfig
from dae_jax.tables.columns import Column
from dae_jax.tables.schema import infer_columns
from dae_jax.tasks.state import ModelState
from dae_jax.training.batches import Sources
from dae_jax.training.specs import Member
from dae_jax.training.state import ResultRow


@dataclasses.dataclass(frozen=True)
class ResumeContext:
    """The preprocessing functions and default settings with which a resumed run was started.

    `ResumeContext()`, with no arguments, is the context of a new run.

    Attributes:
        layer_defaults: For each layer, the settings that were defaults when the run began.
        infer_columns: Infers the schema of a table.
        fit_preprocessor: Fits the preprocessor that scales the training rows.
        label_kind: The label type that the run must use, or None to infer it from the labels.
        stream: Whether tables are streamed from disk, or None to decide by their size.
    """

    layer_defaults: tuple[Mapping[str, Any], ...] = ()
    infer_columns: Callable[..., tuple[Column, ...]] = infer_columns
    fit_preprocessor: Callable[..., Preprocessor] = fit_preprocessor
    label_kind: str | None = None
    stream: bool | None = None

    def add_layer_defaults(self, defaults: Sequence[Mapping[str, Any]]) -> Self:
        """Returns a copy with each layer's `defaults` for the settings that have no default."""
        pairs: Any = itertools.zip_longest(defaults, self.layer_defaults, fillvalue={})
        return dataclasses.replace(self, layer_defaults=tuple({**new, **old} for new, old in pairs))


@dataclasses.dataclass(frozen=True)
class SweepContext:
    """The inputs that the groups of a sweep share.

    Attributes:
        init: The model from which every run starts, if any.
        has_other_groups: Whether the sweep has several groups, whose runs are compared.
        prepared_data: The latest group's prepared data, keyed by the settings that determine it.
    """

    init: ModelState[Any] | None = None
    has_other_groups: bool = False
    prepared_data: dict[Any, Any] = dataclasses.field(default_factory=dict)


class Request(NamedTuple):
    """The arguments of `train` that determine a run, and the context of the run to resume."""

    data: Any
    config: Config
    targets: Any = None
    members: Sequence[Member] = ()
    resume_context: ResumeContext = ResumeContext()
    sweep_context: SweepContext | None = None


class Task[D](abc.ABC):
    """The interface for preparing data, and for specifying, building and finalising models.

    Attributes:
        request: The user's data and options.
        data: The prepared data that `prepare_data` returned.
        resolved: The training specification and settings that `build_specs` returned.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.data = self.prepare_data()
        self.resolved = self.build_specs()

    @abc.abstractmethod
    def prepare_data(self) -> D:
        """Returns `request.data` after reading, splitting and preprocessing it."""

    @abc.abstractmethod
    def build_specs(self) -> ResolvedConfig:
        """Returns the training specification that `request.config` implies for `data`."""

    @abc.abstractmethod
    def build_model(self, row: ResultRow, params: Params) -> ModelState[Any]:
        """Returns a model with the trained `params` and the hyperparameter values in `row`."""

    def finalize_model(self, model: ModelState[Any]) -> ModelState[Any]:
        """Returns `model` with the components that are fitted only for models given to the user.

        An outlier detector is such a component. This base implementation adds none.
        """
        return model


class TrainingTask[D](Task[D]):
    """A task that trains networks."""

    @abc.abstractmethod
    def get_sources(self) -> tuple[Sources, Sources | None]:
        """Returns the batch sources for pretraining, and those for fine-tuning or None."""

    @abc.abstractmethod
    def evaluate_model(self, model: ModelState[Any]) -> tuple[ResultRow, Params]:
        """Returns the `status` and the metrics of `model`, and the parameters to retain."""

    @abc.abstractmethod
    def get_rank(self, row: ResultRow) -> Any:
        """Returns the sort key of the run with the metrics in `row`; the lowest key is best."""

    def get_group_rank(self, row: ResultRow) -> Any:
        """Returns a sort key of `row` that is comparable between runs with different losses."""
        return self.get_rank(row)

    @abc.abstractmethod
    def compute_data_id(self) -> str:
        """Returns a checksum of the unscaled data and its splits."""

    @property
    def evaluation_protocol(self) -> dict[str, Any]:
        """The settings under which another group is evaluated on the same corrupted inputs."""
        return {}

    def submit_background_work(self, executor: Executor) -> None:
        """Submits to `executor` work that can run while the training step compiles."""

    def validate_best_model(self, model: ModelState[Any], row: ResultRow) -> ResultRow:
        """Returns metrics to add to the results of every run, computed from the best `model`.

        `row` contains the results of the best run. An override raises `DaeError` if `model` is not
        usable. This base implementation returns no metrics.
        """
        return {}
