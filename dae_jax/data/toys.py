"""The two-dimensional distributions of Figs. 1 to 3 of "Revisiting Denoising Auto-Encoders"."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class GaussianMixture2D:
    """A mixture of two-dimensional Gaussian distributions.

    Attributes:
        weights: The probability of each component.
        means: The means, of shape [component_count, 2].
        covariances: The covariance matrices, of shape [component_count, 2, 2].
    """

    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray

    def sample(self, rows: int, seed: int = 0) -> np.ndarray:
        """Returns a float32 sample of shape [rows, 2], drawn with the random seed `seed`."""
        rng = np.random.default_rng(seed)
        components = rng.choice(len(self.weights), rows, p=self.weights)
        offsets = np.linalg.cholesky(self.covariances)[components] @ rng.normal(size=(rows, 2, 1))
        return (self.means[components] + offsets[..., 0]).astype(np.float32)

    def score(self, x: np.ndarray, noise: float) -> np.ndarray:
        """Computes the log-density gradient of the mixture plus isotropic Gaussian noise.

        Args:
            x: The points, of shape [point_count, 2].
            noise: The standard deviation of the noise.

        Returns:
            The gradient at each point, with the shape of `x`.
        """
        covariances = self.covariances + noise**2 * np.eye(2)
        offsets = self.means - x[:, None]
        gradients = np.einsum("kij,nkj->nki", np.linalg.inv(covariances), offsets)
        log_determinants = np.linalg.slogdet(covariances)[1]
        logits = np.log(self.weights) - (log_determinants + (gradients * offsets).sum(-1)) / 2
        posteriors = np.exp(logits - logits.max(1, keepdims=True))
        return np.einsum("nk,nki->ni", posteriors / posteriors.sum(1, keepdims=True), gradients)


_CORRELATED, _ANTICORRELATED = [[1, 0.95], [0.95, 1]], [[1, -0.95], [-0.95, 1]]
GAUSSIAN = GaussianMixture2D(np.ones(1), np.zeros((1, 2)), np.array([_CORRELATED]))
MIXTURE = GaussianMixture2D(
    np.array([0.5, 0.25, 0.25]),
    np.array([[2.0, -2], [-2, -2], [6, -2]]),
    np.array([_ANTICORRELATED, _CORRELATED, _CORRELATED]),
)
