"""Upgrades stored models and work directories of format versions 1 to 4."""

from dae_jax.serialization.migrations.models import add_missing_marginals, upgrade_model
from dae_jax.serialization.migrations.runs import (
    build_resume_context,
    get_identity_serializer,
    upgrade_checkpoint,
    upgrade_run_config,
)

__all__ = [
    "add_missing_marginals", "build_resume_context", "get_identity_serializer",
    "upgrade_checkpoint", "upgrade_model", "upgrade_run_config",
]  # fmt: skip
