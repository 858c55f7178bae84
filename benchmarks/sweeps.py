"""Defines three thirty-seed sweeps, and their timers in dae-jax and PyTorch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import dae_jax
from benchmarks import torch_peer
from benchmarks.comparison import DAE_JAX
from benchmarks.harness import load_mnist
from benchmarks.speed import REFERENCE_CONFIG
from benchmarks.timing import Timer, time_call, time_first_call
from dae_jax.data.toys import MIXTURE

CODE_ON_DISK, TORCH_LOOP = "dae-jax, code on disk", "torch loop"
_SIGMOID_CONFIG = dataclasses.replace(REFERENCE_CONFIG, seeds=30)
_RELU_CONFIG = dae_jax.Config(
    hidden=20, activation="relu", tied=False, corruption="gaussian", noise=0.5, lam=1,
    distance="squared", scaling="none", batch_size=100, epochs=150, valid_size=0, seeds=30,
)  # fmt: skip


class SweepCase(NamedTuple):
    """The training rows `x`, the dae-jax `config`, and the equivalent PyTorch `loss_fn`."""

    x: np.ndarray
    config: dae_jax.Config
    loss_fn: Any = torch_peer.compute_sigmoid_loss


def load_digit_rows() -> np.ndarray:
    """Returns 1,408 flattened 8 × 8 digits with pixels in [0, 1]."""
    return dae_jax.load_dataset("digits").train.x.reshape(-1, 64)[:1408] / np.float32(16)


def build_sweep_timers(sweep: SweepCase, modes: Sequence[str]) -> dict[str, Timer]:
    """Returns end-to-end timers for `sweep`, which each start without compiled code in memory.

    PyTorch trains under `torch.func.vmap` in each of `modes`, and the time of its sequential loop
    is extrapolated from two seeds.
    """
    x, config, loss_fn = sweep
    settings: Any = config.to_dict()
    step_count, seed_count = (
        settings["epochs"] * (len(x) // settings["batch_size"]),
        settings["seeds"],
    )

    def run_torch(mode: str, member_count: int | None, step_count: int = step_count) -> None:
        torch.compiler.reset()
        trainer_arguments = settings["hidden"][0], settings["batch_size"], mode, settings["lam"][0]
        data, tied = torch_peer.copy_to_device(x), config.tied is not False
        run_steps = torch_peer.build_autoencoder_trainer(
            data, *trainer_arguments, tied, loss_fn, member_count
        )
        run_steps(step_count)

    time_dae_jax = functools.partial(time_first_call, dae_jax.train, x, config)
    timers: dict[str, Timer] = {
        DAE_JAX: lambda: time_dae_jax(use_disk_cache=False),
        CODE_ON_DISK: lambda: time_dae_jax(use_disk_cache=True),
        TORCH_LOOP: lambda: (
            seed_count / 2 * sum(time_call(run_torch, "eager", None) for _ in range(2))
        ),
    }
    for mode in modes:
        # `torch.compile` is always timed with a warm disk cache.
        run_torch(mode, seed_count, 1)
        timers[f"torch vmap {mode}"] = functools.partial(time_call, run_torch, mode, seed_count)
    return timers


SWEEPS: dict[str, Callable[[], SweepCase]] = {
    "digits": lambda: SweepCase(
        load_digit_rows(),
        dataclasses.replace(_SIGMOID_CONFIG, hidden=128, batch_size=64, epochs=100),
    ),
    "mixture": lambda: SweepCase(MIXTURE.sample(2000), _RELU_CONFIG, torch_peer.compute_relu_loss),
    "mnist": lambda: SweepCase(load_mnist()[0], dataclasses.replace(_SIGMOID_CONFIG, epochs=20)),
}
