"""The compiled training step, the training loop and sweeps, independent of model and data type.

Examples:
    >>> import numpy as np, optax
    >>> from dae_jax.model import Denoising, Dense, FeatureSpec, Layer
    >>> program = Program(Pretraining(Denoising(Layer(FeatureSpec(4), Dense(3)))), optax.adam)
    >>> hyper = {"seed": np.arange(2), "learning_rate": np.full(2, 0.01), "noise": np.full(2, 0.3)}
    >>> state = init_state(program, hyper)
    >>> batch = {"x": np.ones((8, 4), "float32")}
    >>> state, metrics = train_step(program, state, hyper, batch, 0, 100)
    >>> metrics["loss"].shape
    (2,)
"""

from dae_jax.training.stage_losses import Finetuning, Pretraining
from dae_jax.training.step import Program, StageLoss, State, init_state, train_step

__all__ = ["Finetuning", "Pretraining", "Program", "StageLoss", "State", "init_state", "train_step"]
