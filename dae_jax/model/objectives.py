"""Training objectives. `objective(params, hyper, key, x)` returns the loss of each row."""

import abc
import dataclasses
import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from dae_jax.errors import DaeError
from dae_jax.model import corruptions, distances
from dae_jax.model.architectures import Dense, Params
from dae_jax.model.corruptions import Corrupted, Corruption, draw_bernoulli_mask
from dae_jax.model.distances import Code
from dae_jax.model.equation import Example, Hyper, Loss, compute_denoising_loss
from dae_jax.model.networks import ACTIVATIONS, Layer


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    """The base class of unsupervised training losses for one layer.

    A dataclass field that has the same name as a `Config` field receives the value of that `Config`
    field. Calling an objective with the arguments of `loss` returns only the loss of each row.

    Attributes:
        layer: The layer to train.
    """

    layer: Layer
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Settings that override the preset's defaults."""
    reads: ClassVar[tuple[str, ...]] = ("loss", "output")
    """The names of the settings that the objective reads, through its layer or from `hyper`."""
    is_joint: ClassVar[bool] = False
    """Whether a head is trained jointly through `run_passes`, instead of after pretraining."""
    is_spatial: ClassVar[bool] = False
    """Whether the objective applies only to tiles of images or signals."""

    def init(self, key: Array) -> Params:
        """Initialises the parameters with the PRNG key `key`.

        Args:
            key: The PRNG key.

        Returns:
            The layer's parameters, and any state of the objective.
        """
        return self.layer.init(key)

    @abc.abstractmethod
    def loss(self, params: Params, hyper: Hyper, key: Array, x: Array) -> Loss:
        """Computes the training loss of `params` on the rows `x`.

        Args:
            params: The parameters returned by `init`.
            hyper: The hyperparameters of one run, such as `noise` and `lam`.
            key: The PRNG key for the corruption and for dropout.
            x: The […, columns] clean rows.

        Returns:
            The loss and metrics of each row, and any new state.
        """

    def __call__(self, params: Params, hyper: Hyper, key: Array, x: Array) -> Array:
        """Returns the `rows` field of `loss(params, hyper, key, x)`, the loss of each row."""
        return self.loss(params, hyper, key, x).rows

    @property
    def noise_model(self) -> Corruption:
        """The corruption that the layer is trained on."""
        return corruptions.none

    def corrupt(self, key: Array, x: Array, noise: ArrayLike) -> Corrupted:
        """Applies the training corruption to the rows `x` at the noise level `noise`.

        Args:
            key: The PRNG key.
            x: The […, columns] clean rows.
            noise: The noise level.

        Returns:
            The rows that the encoder receives, with the mask of changed values and the noise level.
        """
        return self.noise_model.corrupt(key, x, noise)

    def build_encoder_inputs(self, key: Array, x: Array, noise: ArrayLike) -> Array:
        """Returns the rows that a training pass on `x` encodes, at the noise level `noise`."""
        return self.corrupt(key, x, noise).rows

    def specialize_for_lam(self, lam: float) -> Self:
        """Returns this objective without the terms whose weight, 1 / `lam`, is zero.

        The default implementation returns `self`.
        """
        return self

    def compute_reconstruction_loss(
        self, params: Params, code: Code, x: Array, weights: ArrayLike = 1.0
    ) -> Array:
        """Returns each row's negative log-likelihood of the targets `x`, given the decoded `code`.

        The decoder runs with `params` in inference mode. The loss of each value is multiplied by
        `weights` before the sum over its row.
        """
        outputs = self.layer.decode(params, code.values, skips=code.skips)
        return (weights * -self.layer.log_prob(outputs, x)).sum(-1)


@dataclasses.dataclass(frozen=True)
class Denoising(Objective):
    """The denoising objective, with an optional consistency loss between noisy and clean codes.

    The loss is the reconstruction loss of rows that are corrupted at the level `hyper["noise"]`. If
    `distance` is not None, the consistency loss divided by `hyper["lam"]` is added. These two cases
    are eq. (1) and eq. (2) of "Revisiting Denoising Auto-Encoders".

    Attributes:
        corruption: A `Corruption`, or a function (key, x, level) that returns corrupted rows.
        distance: The consistency loss, a function of the noisy and the clean `Code`, or None.
        stop_gradient: Whether the clean code is treated as a constant.
        emphasis: The pair of loss weights for corrupted and for intact values (Vincent et al.,
            2010). None gives both a weight of 1.
        blank: The fraction of values that are masked as missing after the corruption.
        clipped: The fraction of corrupted rows that are clipped to [0, 1], as in an image file.

    Raises:
        DaeError: If `blank` or `corruption` creates missing values and `layer` does not accept
            them.

    Examples:
        >>> from dae_jax.model import FeatureSpec
        >>> objective = Denoising(Layer(FeatureSpec(4), Dense(3)), corruptions.mask, distances.kl)
        >>> key, hyper = jax.random.key(0), {"noise": 0.3, "lam": 10}
        >>> objective(objective.layer.init(key), hyper, key, jnp.ones((5, 4))).shape
        (5,)
    """

    corruption: Corruption | corruptions.Function = corruptions.mask
    distance: distances.Distance | None = None
    stop_gradient: bool = False
    emphasis: tuple[float, ...] | None = None
    blank: float = 0.0
    clipped: float = 0.0
    reads = (*Objective.reads, "noise", "lam", "batch_norm")

    def __post_init__(self) -> None:
        if (self.blank or self.noise_model.creates_missing_values) and not self.layer.features.gaps:
            raise DaeError(
                "blank and corruption=hide create missing values: give the layer a FeatureSpec "
                "with gaps=True."
            )

    def loss(self, params: Params, hyper: Hyper, key: Array, x: Array) -> Loss:
        """Returns the denoising `Loss` of `params` for each clean row of `x`.

        The rows are corrupted with the PRNG key `key` at the noise level `hyper["noise"]`. If
        `distance` is not None, the loss includes the consistency loss divided by `hyper["lam"]`.
        """
        inputs, changed_mask, level = self.corrupt(key, x, hyper["noise"])
        alpha, beta = self.emphasis or (1.0, 1.0)
        weights = 1.0 if alpha == beta == 1 else jnp.where(changed_mask, alpha, beta)
        example = Example(inputs, targets=x, weights=weights, level=level, clean=x)
        return compute_denoising_loss(
            self.layer, params, hyper, key, example, self.distance, self.stop_gradient
        )

    @property
    def noise_model(self) -> Corruption:
        """The `corruption` field, converted to a `Corruption`."""
        return corruptions.as_corruption(self.corruption)

    def corrupt(self, key: Array, x: Array, noise: ArrayLike) -> Corrupted:
        """Returns the rows `x` corrupted at the level `noise`, with the PRNG key `key`.

        After `corruption` is applied, the fraction `clipped` of the rows is clipped to [0, 1], and
        then the fraction `blank` of the values is set to NaN. A corrupted category also becomes
        NaN, unless the corruption has `keeps_categories`.
        """
        rows, changed_mask, level = super().corrupt(key, x, noise)
        features = self.layer.features
        if self.clipped:
            is_clipped = draw_bernoulli_mask(jax.random.fold_in(key, 3), level, self.clipped)
            rows = jnp.where(is_clipped, rows.clip(0, 1), rows)
        if features.categories and not self.noise_model.keeps_categories:
            # A 0 or 1 written over a category index would denote another category.
            is_categorical = jnp.arange(features.width) >= features.numeric
            rows = jnp.where(changed_mask & is_categorical, jnp.nan, rows)
        if self.blank:
            missing_mask = draw_bernoulli_mask(jax.random.fold_in(key, 2), x, self.blank)
            rows, changed_mask = jnp.where(missing_mask, jnp.nan, rows), changed_mask | missing_mask
        return Corrupted(rows, changed_mask, level)

    def build_encoder_inputs(self, key: Array, x: Array, noise: ArrayLike) -> Array:
        """Returns `x` corrupted at the level `noise`, followed by `x` if `distance` is set."""
        rows = super().build_encoder_inputs(key, x, noise)
        return rows if self.distance is None else jnp.concatenate([rows, x])

    def specialize_for_lam(self, lam: float) -> Self:
        """Returns a copy without the consistency loss if `lam` is infinite, otherwise `self`."""
        if math.isinf(lam):
            return dataclasses.replace(self, distance=None, stop_gradient=False)
        return self


@dataclasses.dataclass(frozen=True)
class Contractive(Objective):
    """The contractive autoencoder's objective, which penalises the norm of the encoder's Jacobian.

    The penalty has the weight 1 / `hyper["lam"]`. See §2.4 of "Revisiting Denoising Auto-Encoders".

    Raises:
        DaeError: If `layer` is not `Dense`, or accepts missing values.
    """

    defaults = MappingProxyType({"lam": 10.0})
    reads = (*Objective.reads, "lam")

    def __post_init__(self) -> None:
        validate_dense_layer(self.layer, "contractive")

    def loss(self, params: Params, hyper: Hyper, key: Array, x: Array) -> Loss:
        """Returns the reconstruction loss plus the Jacobian penalty for each row of `x`.

        The penalty is `squared_jacobian_norm` at `params`, divided by `hyper["lam"]`. `key` is
        unused.
        """
        code = self.layer.encode(params, x)
        reconstruction_loss = self.compute_reconstruction_loss(params, code, x)
        penalty = squared_jacobian_norm(self.layer, params, code)
        return Loss(reconstruction_loss + penalty / hyper["lam"])


def squared_jacobian_norm(layer: Layer, params: Params, code: Code) -> Array:
    """Computes the squared Frobenius norm of the encoder's Jacobian in closed form.

    Each code unit contributes its squared activation derivative times the squared norm of its
    kernel column.

    Args:
        layer: A layer with the `Dense` architecture.
        params: The layer's parameters.
        code: The result of `layer.encode` for the rows.

    Returns:
        The squared Frobenius norm of the encoder's Jacobian at each row.
    """
    squared_norms = jnp.square(params["encoder"]["kernel"]).sum(0)
    return (compute_activation_derivatives(layer, code) ** 2 * squared_norms).sum(-1)


def compute_activation_derivatives(layer: Layer, code: Code) -> Array:
    """Returns the derivative of the activation function of `layer` at each of `code.logits`."""
    return jax.jvp(ACTIVATIONS[layer.activation], [code.logits], [jnp.ones_like(code.logits)])[1]


def validate_dense_layer(layer: Layer, method: str) -> None:
    """Checks that `layer` supports the objective named `method`, whose formulas assume `Dense`.

    Raises:
        DaeError: If `layer` has another architecture, or accepts missing values.
    """
    if not isinstance(layer.architecture, Dense):
        raise DaeError(
            f"Method {method} needs the dense architecture, not "
            f"{type(layer.architecture).__name__}: omit architecture, encoder and decoder."
        )
    if layer.features.gaps:
        raise DaeError(
            f"Method {method} does not support missing values or categorical columns: use method "
            "denoising."
        )
