"""The compiled functions of the training loop, vectorised over the members of a sweep.

A member is one network with its own seed and hyperparameters.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from dae_jax.backend.hardware import DeviceLayout
from dae_jax.backend.prng import call_with_key
from dae_jax.backend.specs import spec_jit
from dae_jax.backend.substitution import substitute_products
from dae_jax.model.architectures import Params
from dae_jax.model.objectives import Hyper, Loss
from dae_jax.training.optimizers import Optimizer, get_weight_decay_mask

Batch = Mapping[str, Array]

_WARMUP_FRACTION = 0.05
# Identifiers of the independent random streams, folded into a key after the seed and the stage.
_INIT_STREAM, _TRAIN_STREAM, _EVAL_STREAM, _STATE_STREAM = range(4)


class StageLoss(Protocol):
    """A loss that the loop minimises. It must be hashable: equal losses share compiled code."""

    def init(self, hyper: Hyper, key: Array) -> Params:
        """Initialises the parameters of one member from `hyper` and `key`.

        Args:
            hyper: One member's hyperparameters.
            key: The PRNG key.

        Returns:
            The member's parameters.
        """

    def loss(self, params: Params, hyper: Hyper, key: Array, batch: Batch) -> Loss:
        """Computes the training loss of `params` on `batch`.

        Args:
            params: One member's parameters.
            hyper: One member's hyperparameters.
            key: The PRNG key.
            batch: The inputs `x`, and for fine-tuning the labels `y` and their mask `labelled`.

        Returns:
            The loss and metrics of each row of `batch`, and any updated module state.
        """

    def measure(self, params: Params, hyper: Hyper, key: Array, batch: Batch) -> Batch:
        """Computes the learning-curve metrics of `params` on `batch`.

        Args:
            params: One member's parameters.
            hyper: One member's hyperparameters.
            key: The PRNG key.
            batch: The inputs `x`, and for fine-tuning the labels `y` and their mask `labelled`.

        Returns:
            The metrics of each row of `batch` by name, including `loss`.
        """


@dataclasses.dataclass(frozen=True)
class Program:
    """The static arguments of the compiled step, which with array shapes determine its code.

    Attributes:
        task: The loss to minimise, such as `Pretraining(objective)`.
        optimizer: A function of the scheduled learning rate, such as `optax.adam`, or an Optax
            transformation that has its own learning rate.
        layout: The assignment of members to devices. By default JAX chooses it.
    """

    task: StageLoss
    optimizer: Optimizer
    layout: DeviceLayout | None = None


class State(NamedTuple):
    """Parameters and optimiser state. The first axis of every array indexes the members.

    Attributes:
        params: The parameters of every member.
        optimizer: The optimiser state of every member.
    """

    params: Params
    optimizer: optax.OptState


class Span(NamedTuple):
    """The steps `range(start, stop)` of a stage with `total_steps` steps and `row_count` rows."""

    start: Any
    stop: Any
    total_steps: Any
    row_count: Any


def init_state(program: Program, hyper: Hyper) -> State:
    """Returns every member's initial parameters and optimiser state.

    Args:
        program: The loss and the optimiser.
        hyper: Arrays with one value per member: `seed`, `learning_rate`, the hyperparameters of
            the loss, such as `noise` and `lam`, and optionally `weight_decay`. A scalar is
            broadcast to all members.

    Returns:
        The state, in which members with equal seeds have equal weights.
    """
    return _init_members(program, _broadcast_hyper(hyper))


def train_step(
    program: Program, state: State, hyper: Hyper, batch: Batch, step: ArrayLike, total: ArrayLike
) -> tuple[State, dict[str, Array]]:
    """Applies one compiled optimiser step, the same step that `train` uses, to every member.

    Args:
        program: The loss and the optimiser.
        state: The result of `init_state` or of the previous step.
        hyper: The hyperparameter arrays that `init_state` takes. New values do not recompile.
        batch: The inputs `x`, and for fine-tuning the labels `y` and their mask `labelled`. All
            members share the batch.
        step: The zero-based step index. With a member's seed, it determines the noise.
        total: The total number of steps, over which the learning rate warms up and decays.

    Returns:
        The new state, and each member's mean `loss` and other metrics before the update.
    """
    return _update_members(program, state, _broadcast_hyper(hyper), batch, step, total)


def _compute_schedule(step: ArrayLike, total_steps: ArrayLike) -> Array:
    """Returns the fraction of the peak learning rate at `step` of `total_steps`.

    The schedule is a linear warm-up, followed by a cosine decay to 0.
    """
    # Optax's schedules need a static length, which would recompile for each number of epochs.
    warmup = jnp.minimum(1.0, (step + 1) / (_WARMUP_FRACTION * total_steps))
    return (warmup * 0.5 * (1 + jnp.cos(jnp.pi * step / total_steps))).astype(jnp.float32)


def _build_optimizer(
    optimizer: Optimizer, learning_rate: ArrayLike, hyper: Hyper
) -> optax.GradientTransformation:
    """Returns `optimizer` at `learning_rate`, with any `hyper["weight_decay"]` on matrices."""
    transformation = optimizer(learning_rate) if callable(optimizer) else optimizer
    if (weight_decay := hyper.get("weight_decay")) is None:
        return transformation
    decay = optax.add_decayed_weights(-1 * learning_rate * weight_decay, get_weight_decay_mask)
    return optax.chain(transformation, decay)


def _map_members(program: Program, function: Callable[..., Any], *trees: Any) -> Any:
    """Returns `jax.vmap(function)(*trees)`, sharded by member according to `program.layout`."""
    results = jax.vmap(function)(*trees)
    return program.layout.constrain_sharding(results, "members") if program.layout else results


def _broadcast_hyper(hyper: Hyper) -> Hyper:
    member_count = len(hyper["seed"])
    return {
        name: np.full(member_count, value) if np.isscalar(value) else value
        for name, value in hyper.items()
    }


def _call_with_stage_key[T](function: Callable[[Array], T], hyper: Hyper, *path: ArrayLike) -> T:
    return call_with_key(function, hyper["seed"], hyper.get("stage", 0), *path)


def _merge_state(params: Any, state: Any) -> Any:
    """Returns `params` with its leaves replaced by those of the partial tree `state`."""
    if isinstance(state, Mapping):
        return params | {name: _merge_state(params[name], child) for name, child in state.items()}
    return list(map(_merge_state, params, state)) if isinstance(state, list) else state


def _update_member(
    program: Program, state: State, hyper: Hyper, batch: Batch, step: Array, span: Span
) -> tuple[State, dict[str, Array]]:
    stage_loss, batch_size = substitute_products(program.task), len(batch["x"])
    hyper = {**hyper, "progress": step / span.total_steps}
    steps_per_epoch = (span.row_count + batch_size - 1) // batch_size
    first_row_index = step % steps_per_epoch * batch_size
    row_mask = first_row_index + jnp.arange(batch_size) < span.row_count

    def average_rows(values: Array) -> Array:
        # Dividing by the full batch size gives the rows of a partial batch no extra weight.
        return jnp.where(row_mask, values, 0.0).sum() / jnp.minimum(batch_size, span.row_count)

    def compute_loss(params: Params) -> tuple[Array, Any]:
        loss = _call_with_stage_key(
            lambda key: stage_loss.loss(params, hyper, key, batch), hyper, _TRAIN_STREAM, step
        )
        metrics = {
            name: average_rows(values)
            for name, values in {"loss": loss.rows, **loss.metrics}.items()
        }
        return average_rows(loss.rows), (metrics, dict(loss.state))

    gradients, (metrics, module_state) = jax.grad(compute_loss, has_aux=True)(state.params)
    learning_rate = hyper["learning_rate"] * _compute_schedule(step, span.total_steps)
    optimizer = _build_optimizer(program.optimizer, learning_rate, hyper)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
    params = _merge_state(optax.apply_updates(state.params, updates), module_state)
    return State(params, optimizer_state), metrics


@spec_jit
def _init_members(program: Program, hyper: Hyper) -> State:
    def init_member(hyper: Hyper) -> State:
        params = _call_with_stage_key(
            lambda key: program.task.init(hyper, key), hyper, _INIT_STREAM
        )
        return State(params, _build_optimizer(program.optimizer, 1.0, hyper).init(params))

    return _map_members(program, init_member, hyper)


@spec_jit
def _update_members(
    program: Program, state: State, hyper: Hyper, batch: Batch, step: Array, total_steps: Array
) -> Any:
    span = Span(step, step + 1, total_steps, len(batch["x"]))
    update_member = functools.partial(_update_member, program, batch=batch, step=step, span=span)
    return _map_members(program, update_member, state, hyper)


@functools.partial(spec_jit, donate_argnums=3)
def run_steps(
    program: Program, data: Batch, span: Span, state: State, hyper: Hyper, index: Array
) -> State:
    """Returns `state` after the training steps of `span`, for `program` and `hyper`.

    `index` holds the [members, steps, batch] row indices into `data`, from `span.start` onwards.
    """

    def run_step(step: Array, state: State) -> State:
        rows, layout = index[:, step - span.start], program.layout
        rows = layout.constrain_sharding(rows, "members", "rows") if layout else rows
        batch = {name: array.at[rows].get(mode="promise_in_bounds") for name, array in data.items()}
        update_member = functools.partial(_update_member, program, step=step, span=span)
        # The metrics are discarded, so XLA eliminates their computation.
        return _map_members(program, update_member, state, hyper, batch)[0]

    return jax.lax.fori_loop(span.start, span.stop, run_step, state)


@spec_jit
def update_module_state(
    stage_loss: StageLoss, params: Params, hyper: Hyper, batches: Batch, step_count: int
) -> Params:
    """Returns `params` with the Flax module state updated for `step_count` steps on `batches`."""
    stage_loss = substitute_products(stage_loss)

    def update_member(params: Params, hyper: Hyper) -> Params:
        def run_step(step: Array, params: Params) -> Params:
            batch = {name: array[step % len(array)] for name, array in batches.items()}
            loss = _call_with_stage_key(
                lambda key: stage_loss.loss(params, hyper, key, batch), hyper, _STATE_STREAM, step
            )
            return _merge_state(params, loss.state)

        return jax.lax.fori_loop(0, step_count, run_step, params)

    return jax.vmap(update_member)(params, hyper)


@spec_jit
def compute_metrics(program: Program, params: Params, hyper: Hyper, batch: Batch) -> Batch:
    """Returns the [members, rows] metrics of `program.task` for `params` on `batch`.

    The PRNG key depends only on the seed and stage in `hyper`, so every call uses the same noise.
    """
    stage_loss = substitute_products(program.task)

    def measure_member(params: Params, hyper: Hyper) -> Batch:
        return _call_with_stage_key(
            lambda key: stage_loss.measure(params, hyper, key, batch), hyper, _EVAL_STREAM
        )

    return _map_members(program, measure_member, params, hyper)
