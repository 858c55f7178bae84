"""Stacked and encoder-consistent denoising autoencoders in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from dae_jax.config import Config
from dae_jax.errors import DaeError, DivergedError, GapsWarning

if TYPE_CHECKING:
    from dae_jax.datasets.loading import load_dataset
    from dae_jax.io.dataset import Dataset, Split
    from dae_jax.model.registry import register
    from dae_jax.pipeline import Result, fit_detector, train
    from dae_jax.serialization.export import export_model
    from dae_jax.serialization.model_directory import load_model, save_model
    from dae_jax.tasks.imputation.pooling import pool
    from dae_jax.trained_model import Model
    from dae_jax.training.step import init_state, train_step
    from dae_jax.training.sweep import Metrics

# These names are imported on first use, so that the CLI starts without importing JAX.
_MODULE_BY_NAME = {
    "Dataset": "io.dataset",
    "Split": "io.dataset",
    "load_dataset": "datasets.loading",
    "pool": "tasks.imputation.pooling",
    "load_model": "serialization.model_directory",
    "save_model": "serialization.model_directory",
    "export_model": "serialization.export",
    "register": "model.registry",
    "Result": "pipeline",
    "train": "pipeline",
    "fit_detector": "pipeline",
    "Model": "trained_model",
    "Metrics": "training.sweep",
    "init_state": "training.step",
    "train_step": "training.step",
}
__all__ = [
    "Config", "DaeError", "Dataset", "DivergedError", "GapsWarning", "Metrics", "Model",
    "Result", "Split", "export_model", "fit_detector", "init_state", "load_dataset", "load_model",
    "pool", "register", "save_model", "train", "train_step",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'dae_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dae_jax.{_MODULE_BY_NAME[name]}"), name)
