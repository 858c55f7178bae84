"""The fully resolved specification of a hyperparameter sweep: its layers, runs and fine-tuning."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from dae_jax.model.architectures import Params
from dae_jax.model.heads import Head
from dae_jax.model.networks import Layer
from dae_jax.model.objectives import Objective
from dae_jax.training.optimizers import Optimizer

_ENSEMBLE_SEED_STRIDE = 1_000_003


class Member(NamedTuple):
    """The hyperparameters of one pretraining run.

    The fields are passed to the compiled step as arrays, so that runs share one compilation.

    Attributes:
        seed: The seed of the initial weights, the batch order and the noise.
        lam: The divisor of the consistency loss. Infinity disables that loss.
        noise: The corruption level.
        learning_rate: The peak learning rate.
    """

    seed: int
    lam: float
    noise: float
    learning_rate: float


class FinetuneSettings(NamedTuple):
    """The hyperparameters of one fine-tuning run, applied to every pretrained member."""

    finetune_learning_rate: float
    dropout: float
    weight_decay: float
    finetune_noise: float


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """The pretraining stage of one layer.

    Attributes:
        objective: The layer and its loss.
        optimizer: An Optax transformation, or a function of the learning rate that returns one.
        epochs: The number of epochs.
        overrides: Values that replace the fields of every `Member` in this layer.
        keep_best: Whether to select the epoch with the lowest validation loss.
    """

    objective: Objective
    optimizer: Optimizer
    epochs: int
    overrides: Mapping[str, float]
    keep_best: bool = False

    def apply_overrides(self, member: Member) -> Member:
        """Returns `member` with this layer's `overrides` applied."""
        return member._replace(**self.overrides)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class FinetuneSpec:
    """The supervised fine-tuning stages.

    Attributes:
        head: The output layer and its loss.
        corruption_objective: The objective whose corruption is applied at `finetune_noise`.
        optimizer: An Optax transformation, or a function of the learning rate that returns one.
        epochs: The maximum number of epochs.
        patience: The number of epochs without improvement before stopping, or 0 to never stop.
        self_training: Whether unlabelled rows train on confident pseudo-labels.
        settings: The hyperparameters of each fine-tuning run.
        select_on: The validation metric that selects the epoch, "error" or "loss".
    """

    head: Head
    corruption_objective: Objective
    optimizer: Optimizer
    epochs: int
    patience: int
    self_training: bool
    settings: tuple[FinetuneSettings, ...]
    select_on: str = "error"


class JointSpec(NamedTuple):
    """The settings of a supervised head that trains jointly with a model's only layer.

    Attributes:
        head: The output layer and its loss.
        self_training: Whether unlabelled rows train on confident pseudo-labels.
        head_weight: The weight of the head's losses relative to the layer's objective.
    """

    head: Head
    self_training: bool
    head_weight: float


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """The specification of a hyperparameter sweep.

    Each of `members` pretrains every layer, and is then fine-tuned once for each entry of
    `finetuning.settings`.

    Attributes:
        layers: The pretraining stages, from the input layer up.
        members: The hyperparameters of each pretraining run.
        batch_size: The number of rows per step.
        finetuning: The fine-tuning stages, if any.
        ensemble_size: The number of networks per member, which differ only in their seeds.
        joint: The head that trains together with the layer, if any.
        initial_params: The parameters from which the networks of an ensemble start, in round-robin
            order, with the keys of `Model.params`. If it is empty, they start from random weights.
    """

    layers: tuple[LayerSpec, ...]
    members: tuple[Member, ...]
    batch_size: int
    finetuning: FinetuneSpec | None
    ensemble_size: int = 1
    joint: JointSpec | None = None
    initial_params: tuple[Params, ...] = ()

    def expand_ensemble(self, member: Member) -> list[Member]:
        """Returns `ensemble_size` copies of `member` with distinct seeds, `member.seed` first."""
        seeds = (member.seed + _ENSEMBLE_SEED_STRIDE * index for index in range(self.ensemble_size))
        return [member._replace(seed=seed % 2**31) for seed in seeds]

    @property
    def stack(self) -> tuple[Layer, ...]:
        """The network of each pretraining stage, from the input layer up."""
        return tuple(layer.objective.layer for layer in self.layers)

    @property
    def finetune_settings(self) -> tuple[FinetuneSettings, ...]:
        """The hyperparameters of each fine-tuning run; empty without fine-tuning."""
        return self.finetuning.settings if self.finetuning else ()

    @property
    def runs_per_member(self) -> int:
        """The number of runs per member: one for each fine-tuning setting, and at least 1."""
        return max(1, len(self.finetune_settings))

    @property
    def run_count(self) -> int:
        """The number of runs."""
        return len(self.members) * self.runs_per_member

    def list_swept_settings(self) -> list[str]:
        """Returns the names of the hyperparameters, other than `seed`, that have several values."""
        grids = (Member, self.members), (FinetuneSettings, self.finetune_settings)
        return [
            name
            for row_type, rows in grids
            for name in row_type._fields
            if name != "seed" and len({getattr(row, name) for row in rows}) > 1
        ]

    def get_run_settings(self, member_index: int, finetune_index: int = 0) -> dict[str, float]:
        """Returns the hyperparameters of one run, by name.

        They are the fields of `members[member_index]` and, if there is fine-tuning, the fields of
        `finetune_settings[finetune_index]`.
        """
        finetune_values = (
            self.finetune_settings[finetune_index]._asdict() if self.finetuning else {}
        )
        return self.members[member_index]._asdict() | finetune_values
