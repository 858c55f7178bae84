"""Defines the training task for `task="impute"`."""

from dae_jax.errors import DaeError
from dae_jax.presets.resolved import ResolvedConfig
from dae_jax.tasks.representation.task import RepresentationTask


class ImputationTask(RepresentationTask):
    """Trains an imputer. Its preset masks values as missing, and it fits no detector."""

    def build_specs(self) -> ResolvedConfig:
        """Resolves `request.config`, and checks that its corruption masks values.

        Returns:
            The training specification and the resolved settings.

        Raises:
            DaeError: If the table model would never be trained on a masked value.
        """
        resolved = super().build_specs()
        masks_values = resolved.spec.layers[0].objective.noise_model.creates_missing_values
        if self.architecture == "tabular" and not (masks_values or resolved.config.blank):
            raise DaeError(
                "--architecture=tabular learns to impute from masked values, and this corruption "
                "masks none: add --blank=0.2, or use --architecture=dense."
            )
        return resolved
