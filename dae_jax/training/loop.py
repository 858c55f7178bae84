"""The training loop, which minimises a `StageLoss` for several networks (members) at once."""

import dataclasses
import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dae_jax.backend import hardware
from dae_jax.backend.compilation import CachedJit
from dae_jax.backend.hardware import DeviceLayout
from dae_jax.errors import DaeError
from dae_jax.io.rows import pad_rows
from dae_jax.model.architectures import Params
from dae_jax.model.objectives import Hyper
from dae_jax.training import step
from dae_jax.training.batches import BatchOrder, Sources
from dae_jax.training.optimizers import Optimizer
from dae_jax.training.state import LoopSnapshot, StageResult

# A block is the sequence of steps in one compiled call. These limits, in weights × rows, give a
# duration of about one second. On a CPU, each call also incurs the page faults of a newly
# allocated workspace.
_CPU_BLOCK_WORK, _ACCELERATOR_BLOCK_WORK = 5e10, 4e12
_MAX_BLOCK_STEPS = 256
_CURVE_POINT_COUNT = 25
_MAX_EVAL_BATCH_ROWS, _MAX_EVAL_BATCH_VALUES = 256, 2**18
# Bounded activations keep a diverged member's loss finite, so this ratio of the final to the
# initial loss also indicates divergence.
_MAX_LOSS_RATIO = 2.0


@dataclasses.dataclass(frozen=True)
class EarlyStopping:
    """The rule that selects a stage's best epoch on the validation data.

    Attributes:
        metric: The name of a validation metric for which lower is better.
        tolerance: A function from the minimum of `metric` and the validation row count to a margin.
            The last epoch within that margin of the minimum is selected, because later epochs use a
            smaller learning rate and a minimum over few rows is mostly sampling noise.
        patience: The number of evaluations without improvement after which a member stops, or 0
            to never stop.
        every_epoch: Whether to evaluate after every epoch, instead of about `_CURVE_POINT_COUNT`
            times per stage.
    """

    metric: str
    tolerance: Callable[[np.ndarray, int], np.ndarray]
    patience: int = 0
    every_epoch: bool = True


@dataclasses.dataclass(frozen=True)
class Stage:
    """The settings of one training stage, such as the pretraining of one layer.

    `index` is the stage's position in the run, which is folded into every PRNG key.
    `initial_params` has one row for each member, and replaces those entries of the random weights.
    """

    name: str
    index: int
    loss: step.StageLoss
    optimizer: Optimizer
    epochs: int
    batch_size: int
    early_stopping: EarlyStopping | None = None
    initial_params: Params | None = None


# Receives a block's step count, and a function that copies the loop's state to the host.
BlockCallback = Callable[[int, Callable[[], LoopSnapshot]], None]
# Receives a new point of the learning curves: each metric's value for every member.
PointCallback = Callable[[dict[str, np.ndarray]], None]


def train_stage(
    stage: Stage,
    hyper: Hyper,
    sources: Sources,
    layout: DeviceLayout,
    snapshot: LoopSnapshot | None = None,
    on_block: BlockCallback = lambda step_count, take_snapshot: None,
    on_point: PointCallback = lambda point: None,
) -> StageResult:
    """Trains several networks (members) together for the epochs of `stage`.

    Args:
        stage: The loss, optimiser and duration.
        hyper: Host arrays with one value per member, including `seed` and `learning_rate`.
        sources: The training and validation data.
        layout: The assignment of members to devices.
        snapshot: The state to resume from, if any.
        on_block: Called after each block of steps.
        on_point: Called after each evaluation.

    Returns:
        Each member's final parameters, learning curves and divergence flag.

    Raises:
        DaeError: If the array shapes in `snapshot` do not match the stage.
    """
    loop = _Loop(stage, hyper, sources, layout)
    if snapshot is not None:
        loop.restore_snapshot(snapshot)
    block_steps = loop.compute_block_steps()
    span, data, index = next_block = loop.load_block(block_steps)
    with ThreadPoolExecutor(1) as executor:
        # Compilation is single-threaded, so the step compiles alongside the first evaluation.
        if loop.step < loop.total_steps:
            compile_steps = functools.partial(step.run_steps.compile, loop.program, data, span)
            executor.submit(layout.call_in_threads, compile_steps, loop.state, loop.hyper, index)
        if snapshot is None:
            on_point(loop.record_point())
    while loop.step < loop.total_steps and not loop.get_stopped_mask().all():
        span, data, index = next_block
        run_block = functools.partial(step.run_steps, loop.program, data, span)
        loop.state = layout.call_in_threads(run_block, loop.state, loop.hyper, index)
        loop.step = int(span.stop)
        # Dispatch is asynchronous, so the next block is read while the device computes.
        next_block = loop.load_block(block_steps) if loop.step < loop.total_steps else next_block
        jax.block_until_ready(loop.state)
        if loop.step % loop.steps_per_point == 0 or loop.step == loop.total_steps:
            on_point(loop.record_point())
        on_block(int(span.stop - span.start), loop.take_snapshot)
    return loop.build_result()


class _Loop:
    """The mutable state of one call of `train_stage`."""

    def __init__(self, stage: Stage, hyper: Hyper, sources: Sources, layout: DeviceLayout) -> None:
        train_source, valid_source = sources
        self.stage, self.train, self.layout = stage, train_source, layout
        self.member_count = len(hyper["seed"])
        self.program = step.Program(stage.loss, stage.optimizer, layout)
        self.seeds = pad_rows(hyper["seed"], layout.pad_member_count(self.member_count))
        stage_indices = np.full(self.member_count, stage.index, np.int32)
        self.hyper = self._put_on_devices({**hyper, "stage": stage_indices})
        self.order = BatchOrder(
            len(train_source), stage.batch_size, stage.index, train_source.rows.block_row_count
        )
        self.total_steps = stage.epochs * self.order.steps_per_epoch
        self.early_stopping = stage.early_stopping if valid_source else None
        every_epoch = self.early_stopping and self.early_stopping.every_epoch
        epochs_per_point = 1 if every_epoch else max(1, stage.epochs // _CURVE_POINT_COUNT)
        self.steps_per_point = epochs_per_point * self.order.steps_per_epoch
        max_rows = _MAX_EVAL_BATCH_VALUES // train_source.rows.width
        self.eval_batch_size = int(np.clip(max_rows, 32, _MAX_EVAL_BATCH_ROWS))
        self.eval_samples = {
            "train": (train_source, train_source.sample_indices(self.eval_batch_size))
        }
        if valid_source is not None:
            row_count = len(valid_source) if self.early_stopping else 2 * self.eval_batch_size
            self.eval_samples["valid"] = valid_source, valid_source.sample_indices(row_count)
        self._resident_batches: dict[str, list[step.Batch]] = {}
        self.state: step.State = step.init_state(self.program, self.hyper)
        if stage.initial_params:
            initial_params = self._put_on_devices(stage.initial_params)
            self.state = self.state._replace(params=self.state.params | initial_params)
        self.step = 0
        self.curves: dict[str, np.ndarray] = {}
        self.best_params: Params = {}

    def _put_on_devices(self, tree: Any) -> Any:
        padded_tree = jax.tree.map(lambda array: pad_rows(array, len(self.seeds)), tree)
        return self.layout.put_on_devices(padded_tree, "members")

    def _copy_to_host(self, tree: Any) -> Any:
        return jax.tree.map(lambda array: array[: self.member_count], hardware.copy_to_host(tree))

    def compute_block_steps(self) -> int:
        """Returns the number of training steps per compiled call, at most `_MAX_BLOCK_STEPS`.

        The count is also limited so that a call takes about a second and its batches fit in memory.
        """
        weight_count = sum(leaf.size for leaf in jax.tree.leaves(self.state.params))
        block_work = _CPU_BLOCK_WORK if hardware.is_cpu_backend() else _ACCELERATOR_BLOCK_WORK
        work_limit = math.ceil(block_work / (weight_count * self.stage.batch_size))
        memory_limit = self.train.get_max_block_steps(len(self.seeds) * self.stage.batch_size)
        return min(work_limit, memory_limit, _MAX_BLOCK_STEPS)

    def load_block(self, block_steps: int) -> tuple[step.Span, Any, Any]:
        """Returns the step range, the device data and the row indices of the next block of steps.

        The block has at most `block_steps` steps, and ends no later than the next evaluation.
        """
        next_point_step = (self.step // self.steps_per_point + 1) * self.steps_per_point
        stop = min(self.step + block_steps, next_point_step, self.total_steps)
        span = step.Span(*np.array([self.step, stop, self.total_steps, len(self.train)], np.int32))
        index = self.order.get_batch_indices(self.seeds, self.step, stop, block_steps)
        return span, *self.train.load_block(index, max(1, stop - self.step), self.layout)

    def record_point(self) -> dict[str, np.ndarray]:
        """Returns the current epoch and each member's metrics, and appends them to `curves`.

        With early stopping, this method also updates `best_params`, and the values of a stopped
        member are NaN.
        """
        point = {"epoch": np.full(self.member_count, self.step // self.order.steps_per_epoch)}
        for split in self.eval_samples:
            for name, values in self._evaluate_split(split).items():
                point[f"{split}_{name}"] = values.mean(1, dtype=np.float64)
        if stopping_rule := self.early_stopping:
            self._update_best_params(stopping_rule, point[f"valid_{stopping_rule.metric}"])
        if self.curves:
            # A stopped member's curves must not depend on how long the rest of its chunk trains.
            is_stopped = self.get_stopped_mask()
            point = {name: np.where(is_stopped, np.nan, values) for name, values in point.items()}
        point_count = self.curves["epoch"].shape[1] if self.curves else 0
        nan_curve = np.full((self.member_count, point_count), np.nan)
        for name, values in point.items():
            self.curves[name] = np.column_stack([self.curves.get(name, nan_curve), values])
        return point

    def _evaluate_split(self, split: str) -> dict[str, np.ndarray]:
        (source, index), batch_size = self.eval_samples[split], self.eval_batch_size
        batch_indices = pad_rows(index, len(index) + -len(index) % batch_size).reshape(
            -1, batch_size
        )
        new_batches = map(self.layout.put_on_devices, map(source.gather_batch, batch_indices))
        batches: Any = self._resident_batches.get(split) or new_batches
        if not source.is_streamed:
            batches = self._resident_batches[split] = list(batches)
        params = self.state.params
        metrics = [
            step.compute_metrics(self.program, params, self.hyper, batch) for batch in batches
        ]
        return jax.tree.map(
            lambda *arrays: np.hstack(arrays)[:, : len(index)], *self._copy_to_host(metrics)
        )

    def _update_best_params(self, stopping_rule: EarlyStopping, error: np.ndarray) -> None:
        params, is_best = self.state.params, np.ones(self.member_count, bool)
        # Epoch 0 is excluded: an untrained head predicts one class, which can score best on
        # imbalanced labels.
        if self.curves and self.curves["epoch"].shape[1] > 1:
            min_error = np.nanmin(self.curves[f"valid_{stopping_rule.metric}"][:, 1:], axis=1)
            tolerance = stopping_rule.tolerance(min_error, len(self.eval_samples["valid"][1]))
            is_best = (error <= min_error + tolerance) & ~self.get_stopped_mask()
        if is_best.any():
            mask = self._put_on_devices(is_best)
            self.best_params = _select_params(mask, params, self.best_params or params)

    def get_stopped_mask(self) -> np.ndarray:
        """Returns a mask of the members that have not improved for `patience` evaluations."""
        stopping_rule = self.early_stopping
        if not (stopping_rule and stopping_rule.patience and self.curves["epoch"].shape[1] > 1):
            return np.zeros(self.member_count, bool)
        errors = self.curves[f"valid_{stopping_rule.metric}"][:, 1:]
        return errors.shape[1] - 1 - np.nanargmin(errors, axis=1) >= stopping_rule.patience

    def take_snapshot(self) -> LoopSnapshot:
        """Returns a host copy of the state that is required to resume the stage."""
        leaves = self._copy_to_host(jax.tree.leaves(self.state))
        return LoopSnapshot(self.step, leaves, self.curves, self._copy_to_host(self.best_params))

    def restore_snapshot(self, snapshot: LoopSnapshot) -> None:
        """Restores the state from `snapshot`, or raises `DaeError` if the array shapes differ."""
        leaves, treedef = jax.tree.flatten(self.state)
        if [leaf.shape[1:] for leaf in leaves] != [leaf.shape[1:] for leaf in snapshot.leaves]:
            raise DaeError(
                "The checkpoint has a different network or optimizer shape: use another workdir."
            )
        self.state = jax.tree.unflatten(treedef, self._put_on_devices(snapshot.leaves))
        self.step, self.curves = snapshot.step, dict(snapshot.curves)
        self.best_params = self._put_on_devices(snapshot.best_params)

    def build_result(self) -> StageResult:
        """Returns the selected parameters, the learning curves and the divergence mask."""
        params = self._copy_to_host(self.best_params if self.early_stopping else self.state.params)
        losses, final_point = self.curves["train_loss"], np.nanargmax(self.curves["epoch"], axis=1)
        final_loss = losses[np.arange(self.member_count), final_point]
        is_stable = final_loss <= _MAX_LOSS_RATIO * np.abs(losses[:, 0]) + 1
        for leaf in jax.tree.leaves(params):
            is_stable &= np.isfinite(leaf).reshape(self.member_count, -1).all(1)
        return StageResult(self.stage.name, params, self.curves, ~is_stable)


@CachedJit
def _select_params(mask: jax.Array, new_params: Params, old_params: Params) -> Params:
    return jax.tree.map(functools.partial(jax.vmap(jnp.where), mask), new_params, old_params)
