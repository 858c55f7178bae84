"""Builds the training stages of a sweep: the pretraining of each layer, then fine-tuning."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from dae_jax.backend.mapping import Layers, map_rows
from dae_jax.backend.prng import call_with_key
from dae_jax.io.rows import Rows, pad_rows
from dae_jax.model.architectures import Params
from dae_jax.model.classifier import Classifier
from dae_jax.model.networks import encode_stack
from dae_jax.model.objectives import Hyper, Objective
from dae_jax.training import step
from dae_jax.training.batches import BatchSource, Sources, get_max_resident_bytes
from dae_jax.training.loop import EarlyStopping, Stage
from dae_jax.training.specs import JointSpec, Member, RunSpec
from dae_jax.training.stage_losses import Finetuning, JointTraining, Pretraining

_STATISTICS_ROW_COUNT = 8192
# Running averages lag the weights by hundreds of steps, so they need at least this many updates.
_MIN_RUNNING_AVERAGE_STEPS = 1000
# The early-stopping threshold, in evaluations. A stage has about 25 evaluations.
_PRETRAINING_PATIENCE = 10


class StageSetup(NamedTuple):
    """A training stage, the hyperparameters of the networks that it trains, and its data."""

    stage: Stage
    hyper: Hyper
    sources: Sources


def build_pretraining_stage(
    spec: RunSpec, members: Sequence[Member], frozen_params: list[Params], sources: Sources
) -> StageSetup:
    """Returns the stage that trains the next layer of `spec` for `members` on `sources`.

    `frozen_params` holds the parameters of the preceding layers, which are not updated.
    """
    depth, layer = len(frozen_params), spec.layers[len(frozen_params)]
    members = [layer.apply_overrides(member) for member in members]
    loss: Any = Pretraining(layer.objective.specialize_for_lam(members[0].lam), spec.stack[:depth])
    code_bytes = 4 * len(sources.train) * spec.stack[depth].features.width
    if spec.joint:
        loss = _build_joint_loss(loss.objective, spec.joint, sources.train)
    elif frozen_params and len(members) == 1 and code_bytes <= get_max_resident_bytes() // 4:
        sources = _precompute_codes(loss.below, frozen_params, sources)
        loss, frozen_params = Pretraining(loss.objective), []
    stopping_rule = EarlyStopping(
        "loss", _get_loss_tolerance, _PRETRAINING_PATIENCE, every_epoch=False
    )
    stage = Stage(
        name=f"layer {depth + 1}",
        index=depth,
        loss=loss,
        optimizer=layer.optimizer,
        epochs=layer.epochs,
        batch_size=min(len(sources.train), spec.batch_size),
        early_stopping=stopping_rule if layer.keep_best else None,
        initial_params=_stack_initial_params(
            spec, members, lambda params: params["layers"][depth] | _get_head(params, spec.joint)
        ),
    )
    return StageSetup(
        stage, _stack_hyper([member._asdict() for member in members], frozen_params), sources
    )


def build_finetuning_stage(
    spec: RunSpec, members: Sequence[Member], params: list[Params], index: int, sources: Sources
) -> StageSetup:
    """Returns the stage that fine-tunes `members` on the labelled data `sources`.

    `params` holds the pretrained parameters of each layer, and the stage uses the settings
    `spec.finetune_settings[index]`.
    """
    assert spec.finetuning is not None
    finetuning, settings = spec.finetuning, spec.finetune_settings[index]
    objective = finetuning.corruption_objective if settings.finetune_noise else None
    tolerance = (
        finetuning.head.compute_error_margin
        if finetuning.select_on == "error"
        else _get_loss_tolerance
    )
    classifier = Classifier(spec.stack, finetuning.head)
    stage = Stage(
        name="fine-tuning",
        index=len(spec.layers),
        loss=Finetuning(classifier, objective, finetuning.self_training),
        optimizer=finetuning.optimizer,
        epochs=finetuning.epochs,
        batch_size=min(len(sources.train), spec.batch_size),
        early_stopping=EarlyStopping(finetuning.select_on, tolerance, finetuning.patience),
        initial_params=_stack_initial_params(
            spec,
            members,
            lambda params: (
                {"layers": params["tuned"]} | _get_head(params, True) if "tuned" in params else {}
            ),
        ),
    )
    shared_values = {
        "learning_rate": settings.finetune_learning_rate,
        "dropout": settings.dropout,
        "weight_decay": settings.weight_decay,
        "noise": settings.finetune_noise,
    }
    hyper = _stack_hyper([shared_values | {"seed": member.seed} for member in members], params)
    return StageSetup(stage, hyper, sources)


def update_running_averages(setup: StageSetup, params: Params) -> Params:
    """Returns `params` with additional updates of the Flax modules' running averages.

    The updates use the training data of `setup`, and are applied only if its stage has fewer than
    `_MIN_RUNNING_AVERAGE_STEPS` steps.
    """
    stage, source = setup.stage, setup.sources.train
    trained_steps = stage.epochs * math.ceil(len(source) / stage.batch_size)
    step_count = _MIN_RUNNING_AVERAGE_STEPS - trained_steps
    if step_count <= 0 or not params.keys() & {"encoder_state", "decoder_state"}:
        return params
    index = pad_rows(source.sample_indices(16 * stage.batch_size), 16 * stage.batch_size)
    data = {
        name: array.reshape(16, -1, *array.shape[1:])
        for name, array in source.gather_batch(index).items()
    }
    params = step.update_module_state(stage.loss, params, setup.hyper, data, step_count)
    return jax.device_get(params)


def update_code_statistics(setup: StageSetup, params: Params) -> Params:
    """Returns `params` with the code's batch-normalisation mean and variance recomputed.

    The statistics are computed on at most `_STATISTICS_ROW_COUNT` training rows of `setup`. If
    `params` has no `statistics` entry, it is returned unchanged.
    """
    if "statistics" not in params:
        return params
    loss: Any = setup.stage.loss
    source = setup.sources.train
    batch = source.gather_batch(source.sample_indices(_STATISTICS_ROW_COUNT))

    def compute_member_statistics(member: tuple[Params, Hyper]) -> Params:
        return call_with_key(
            lambda key: loss.compute_statistics(*member, key, batch), member[1]["seed"]
        )

    statistics = jax.lax.map(compute_member_statistics, (params, setup.hyper))
    return params | {"statistics": jax.device_get(statistics)}


def _stack_initial_params(
    spec: RunSpec, networks: Sequence[Member], select: Callable[[Params], Params]
) -> Params | None:
    """Returns the entries of `spec.initial_params` that `select` returns, for all `networks`."""
    if not spec.initial_params:
        return None
    trees = [
        select(spec.initial_params[index % spec.ensemble_size % len(spec.initial_params)])
        for index in range(len(networks))
    ]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)


def _get_head(params: Params, is_trained: Any) -> Params:
    return {"head": params["head"]} if is_trained and "head" in params else {}


def _build_joint_loss(objective: Objective, joint: JointSpec, source: BatchSource) -> JointTraining:
    assert source.labelled is not None
    labelled_rows = source.rows.index[source.labelled]
    distinct_fraction = len(np.unique(labelled_rows)) / len(labelled_rows)
    return JointTraining(objective, *joint, (float(source.labelled.mean()), distinct_fraction))


def _get_loss_tolerance(min_loss: np.ndarray, row_count: int) -> np.ndarray:
    return 0.005 * np.abs(min_loss)


def _precompute_codes(layers: Layers, frozen_params: list[Params], sources: Sources) -> Sources:
    """Returns `sources` with each row replaced by its code from the last of `layers`.

    `frozen_params` holds the parameters of each layer, with a leading member axis of size 1.
    """
    params = jax.tree.map(lambda array: array[0], frozen_params)

    def encode_source(source: BatchSource) -> BatchSource:
        return BatchSource(
            Rows.from_array(map_rows(_encode_top_layer, layers, params, source.rows))
        )

    train_source, valid_source = sources
    return Sources(
        encode_source(train_source), encode_source(valid_source) if valid_source else None
    )


def _encode_top_layer(layers: Layers, params: list[Params], x: jax.Array) -> jax.Array:
    return encode_stack(layers, params, x)[-1]


def _stack_hyper(members: list[dict[str, Any]], pretrained_params: list[Params]) -> Hyper:
    """Returns a dict with one array per hyperparameter, holding its value in each of `members`.

    The key `below` holds `pretrained_params`.
    """
    dtypes = {name: np.int32 if name == "seed" else np.float32 for name in members[0]}
    hyper = {
        name: np.array([member[name] for member in members], dtype)
        for name, dtype in dtypes.items()
    }
    return hyper | {"below": pretrained_params}
