"""The losses that the loop minimises: pretraining, fine-tuning and joint training."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from dae_jax.model.architectures import Params
from dae_jax.model.classifier import Classifier
from dae_jax.model.heads import Head, apply_head
from dae_jax.model.networks import Layer, compute_moments, encode_stack
from dae_jax.model.objectives import Hyper, Loss, Objective
from dae_jax.training.step import Batch

# The fraction of a joint stage over which the pseudo-label weight ramps up from 0 to 1.
_RAMP_UP_FRACTION = 0.3
# Pseudo-labels have zero weight if the noisy and clean predictions agree on a smaller fraction of
# the unlabelled rows.
_MIN_AGREEMENT = 0.75


@dataclasses.dataclass(frozen=True)
class Pretraining:
    """The `StageLoss` that pretrains one layer on the inputs, as encoded by any frozen layers.

    Attributes:
        objective: The objective of the layer to train.
        below: The frozen layers, whose parameters are `hyper["below"]`. Their codes are recomputed
            for each batch, because storing them takes rows × width values per member.
    """

    objective: Objective
    below: tuple[Layer, ...] = ()

    def init(self, hyper: Hyper, key: Array) -> Params:
        """Returns the layer's initial parameters, drawn with `key`."""
        return self.objective.init(key)

    def loss(self, params: Params, hyper: Hyper, key: Array, batch: Batch) -> Loss:
        """Returns the objective's loss for each row of `batch`."""
        return self.objective.loss(params, hyper, key, self._encode_inputs(hyper, batch))

    def measure(self, params: Params, hyper: Hyper, key: Array, batch: Batch) -> Batch:
        """Returns the objective's per-row metrics for `batch` by name, including `loss`."""
        loss = self.loss(params, hyper, key, batch)
        return {"loss": loss.rows, **loss.metrics}

    def compute_statistics(self, params: Params, hyper: Hyper, key: Array, batch: Batch) -> Params:
        """Returns the batch-normalisation moments of the codes of the corrupted `batch`.

        The moments cover the same encoder inputs as a training pass with `hyper["noise"]`.
        """
        inputs = self.objective.build_encoder_inputs(
            key, self._encode_inputs(hyper, batch), hyper["noise"]
        )
        return compute_moments(self.objective.layer.encode_unnormalized(params, inputs).values)

    def _encode_inputs(self, hyper: Hyper, batch: Batch) -> Array:
        return encode_stack(self.below, hyper.get("below", []), batch["x"])[-1]


@dataclasses.dataclass(frozen=True)
class Finetuning:
    """The supervised `StageLoss` that trains all encoders and a head together.

    The encoders are initialised from the pretrained parameters in `hyper["below"]`.

    Attributes:
        classifier: The encoders and the head. Each code has dropout at the rate `hyper["dropout"]`.
        noising: The objective whose corruption is applied to the input, at `hyper["noise"]`.
        self_training: Whether unlabelled rows train on confident pseudo-labels, which are
            predicted from the clean input.
    """

    classifier: Classifier
    noising: Objective | None = None
    self_training: bool = False

    def init(self, hyper: Hyper, key: Array) -> Params:
        """Returns the encoder parameters from `hyper["below"]` and a zero-initialised head."""
        return self.classifier.init(hyper["below"])

    def loss(self, params: Params, hyper: Hyper, key: Array, batch: Batch) -> Loss:
        """Returns the head's weighted loss under `params` for each row of `batch`.

        `key` draws the input noise and the dropout masks. An unlabelled row has a loss of 0, unless
        `self_training` assigns it a confident pseudo-label.
        """
        noise_key, dropout_key = jax.random.split(key)
        x, y, has_target, head = batch["x"], batch["y"], batch["labelled"], self.classifier.head
        noisy_x, _, noise_level = (
            self.noising.corrupt(noise_key, x, hyper["noise"]) if self.noising else (x, None, 0.0)
        )
        outputs, state = self.classifier.compute_training_logits(
            params, noisy_x, dropout_key, hyper["dropout"], noise_level
        )
        weight: Any = batch.get("weight", 1.0)
        if self.self_training:
            clean_outputs = jax.lax.stop_gradient(self.classifier.compute_logits(params, x))
            pseudo_labels, is_confident = head.assign_pseudo_labels(clean_outputs)
            pseudo_weight = _compute_pseudo_label_weight(
                head.assign_pseudo_labels(outputs)[0], pseudo_labels, has_target
            )
            weight *= jnp.where(has_target, 1.0, pseudo_weight)
            y, has_target = jnp.where(has_target, y, pseudo_labels), has_target | is_confident
        return Loss(jnp.where(has_target, weight * head.compute_loss(outputs, y), 0.0), {}, state)

    def measure(self, params: Params, hyper: Hyper, key: Array, batch: Batch) -> Batch:
        """Returns the head's `loss` and `error` for each uncorrupted row of `batch`."""
        outputs = self.classifier.compute_logits(params, batch["x"])
        return _compute_head_metrics(self.classifier.head, outputs, batch)


@dataclasses.dataclass(frozen=True)
class JointTraining:
    """The `StageLoss` that jointly trains a layer and a supervised head on its noisy code.

    The head's parameters are `params["head"]`. Pseudo-labels are not rebalanced to the class
    frequencies of the labelled rows, because those rows are seldom an unbiased sample.

    Attributes:
        objective: The objective of the model's only layer. Its `is_joint` attribute must be true.
        head: The output layer and its loss.
        self_training: Whether unlabelled rows train on confident pseudo-labels, which are
            predicted from the clean code.
        head_weight: The weight of the head's losses relative to the objective's.
        label_fractions: The fraction of an epoch's rows that are labelled, and the fraction of
            the labelled rows that are distinct, which is below 1 if they are oversampled.
    """

    objective: Any
    head: Head
    self_training: bool
    head_weight: float
    label_fractions: tuple[float, float] = dataclasses.field(metadata={"traced": True})

    def init(self, hyper: Hyper, key: Array) -> Params:
        """Returns the initial parameters of the layer, drawn with `key`, and of the head."""
        head_params = Classifier((self.objective.layer,), self.head).init([])["head"]
        return self.objective.init(key) | {"head": head_params}

    def loss(self, params: Params, hyper: Hyper, key: Array, batch: Batch) -> Loss:
        """Returns the objective's loss plus the head's weighted loss for each row of `batch`."""
        loss, noisy_code, clean_code = self.objective.run_passes(params, hyper, key, batch["x"])
        outputs, is_labelled = apply_head(params["head"], noisy_code), batch["labelled"]
        labelled_fraction, distinct_fraction = self.label_fractions
        label_loss = batch.get("weight", 1.0) * self.head.compute_loss(outputs, batch["y"])
        label_loss /= labelled_fraction
        pseudo_loss = jnp.zeros_like(label_loss)
        if self.self_training:
            pseudo_labels, is_confident = self.head.assign_pseudo_labels(
                apply_head(params["head"], clean_code)
            )
            weight = jnp.minimum(1.0, hyper.get("progress", 1.0) / _RAMP_UP_FRACTION) ** 2
            weight *= _compute_pseudo_label_weight(
                self.head.assign_pseudo_labels(outputs)[0], pseudo_labels, is_labelled
            )
            weighted_loss = 2 * weight * self.head.compute_loss(outputs, pseudo_labels)
            pseudo_loss += jnp.where(is_confident, weighted_loss, 0.0)
        labelled_loss = distinct_fraction * loss.rows + self.head_weight * label_loss
        unlabelled_loss = loss.rows + self.head_weight * pseudo_loss
        return loss._replace(rows=jnp.where(is_labelled, labelled_loss, unlabelled_loss))

    def measure(self, params: Params, hyper: Hyper, key: Array, batch: Batch) -> Batch:
        """Returns the head's `loss` and `error` for each uncorrupted row of `batch`."""
        code = self.objective.layer.encode(params, batch["x"]).values
        return _compute_head_metrics(self.head, apply_head(params["head"], code), batch)


def _compute_pseudo_label_weight(
    noisy_labels: Array, clean_labels: Array, is_labelled: Array
) -> Array:
    """Returns a weight in [0, 1] that increases with the label agreement on unlabelled rows.

    The agreement is the fraction of rows, among those where `is_labelled` is false, for which
    `noisy_labels` equals `clean_labels`. The weight rises linearly from 0 at `_MIN_AGREEMENT` to 1
    at `_MIN_AGREEMENT` + 0.1.
    """
    # Pseudo-labels that noise changes are unreliable; training on them collapses to one class.
    agreement = (noisy_labels == clean_labels).mean(where=~is_labelled)
    return jnp.nan_to_num(10 * (agreement - _MIN_AGREEMENT)).clip(0, 1)


def _compute_head_metrics(head: Head, outputs: Array, batch: Batch) -> Batch:
    y, weight = batch["y"], batch.get("weight", 1.0)
    return {
        "loss": weight * head.compute_loss(outputs, y),
        "error": weight * head.compute_error(outputs, y),
    }
