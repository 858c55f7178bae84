"""A restricted Boltzmann machine. Its parameters are those of a tied sigmoid `Layer`."""

import dataclasses
from types import MappingProxyType

import jax
from jax import Array
from jax.typing import ArrayLike

from dae_jax.errors import DaeError
from dae_jax.model import losses
from dae_jax.model.architectures import Dense, Params
from dae_jax.model.distances import Code
from dae_jax.model.likelihoods import Bernoulli
from dae_jax.model.networks import Layer
from dae_jax.model.objectives import Hyper, Loss, Objective, validate_dense_layer


def compute_free_energy(layer: Layer, params: Params, visible: Array) -> Array:
    """Returns the free energy of each row of `visible` under the RBM `layer` with `params`.

    The free energy is −(`visible` · decoder bias) − Σ softplus(encoder logits). A row's probability
    is proportional to exp(−free energy).
    """
    hidden_terms = losses.softplus(layer.encode(params, visible).logits)
    return -visible @ params["decoder"]["bias"] - hidden_terms.sum(-1)


@dataclasses.dataclass(frozen=True)
class ContrastiveDivergence(Objective):
    """An objective whose gradient is the one-step contrastive divergence (CD-1) update of an RBM.

    Raises:
        DaeError: If `layer` is not a tied sigmoid `Dense` layer, or accepts missing values.
    """

    defaults = MappingProxyType(
        {"activation": "sigmoid", "tied": True, "visible": "bernoulli", "learning_rate": 0.003}
    )
    reads = ("visible", "output")

    def __post_init__(self) -> None:
        layer = self.layer
        validate_dense_layer(layer, "rbm")
        if layer.activation != "sigmoid" or layer.architecture != Dense(layer.hidden):
            raise DaeError("Method rbm needs tied sigmoid units: omit activation and tied.")

    def loss(self, params: Params, hyper: Hyper, key: Array, x: Array) -> Loss:
        """Returns the free energy of each row of `x` minus the free energy of a Gibbs sample.

        The sample results from one Gibbs step from `x` under `params`, drawn with `key`, and is
        treated as a constant. The metric `loss` is the squared reconstruction error. `hyper` is
        unused.
        """
        layer, (hidden_key, visible_key) = self.layer, jax.random.split(key)
        code = layer.encode(params, x)
        hidden_sample = Bernoulli().sample(hidden_key, code.logits[..., None])
        visible_outputs = layer.decode(params, hidden_sample)
        visible_sample = jax.lax.stop_gradient(layer.sample(visible_key, visible_outputs))
        data_energy = compute_free_energy(layer, params, x)
        energy_difference = data_energy - compute_free_energy(layer, params, visible_sample)
        # The free-energy difference does not measure progress, so curves show the squared error.
        return Loss(energy_difference, {"loss": self.compute_reconstruction_loss(params, code, x)})

    def compute_reconstruction_loss(
        self, params: Params, code: Code, x: Array, weights: ArrayLike = 1.0
    ) -> Array:
        """Returns each row's squared error between `x` and the means decoded from `code`.

        The decoder uses `params`, and each value's error is multiplied by `weights`.
        """
        return (weights * losses.squared(self.layer.reconstruct(params, code.values), x)).sum(-1)
