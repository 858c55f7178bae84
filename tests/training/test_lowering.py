"""Lowers training steps for accelerators, which needs neither a device nor compilation."""

import functools

import jax
import numpy as np
import pytest

import dae_jax
from dae_jax.backend import hardware
from dae_jax.backend.compilation import CachedJit
from dae_jax.backend.substitution import substitute_products
from dae_jax.model.convolutional import Convolutional
from dae_jax.model.products import Products

PLATFORMS = "cuda", "tpu"
# This context is part of JAX's cache keys, so no trace for an accelerator is reused on the CPU.
BACKEND_CONTEXT = jax.make_user_context()


class StepTracedError(Exception):
    """Ends training before the first step. Its argument is the traced step."""


@pytest.fixture
def accelerator(monkeypatch):
    """Makes the library select its code for an accelerator with bfloat16."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    hardware.has_fast_bfloat16.cache_clear()
    with BACKEND_CONTEXT("gpu"):
        yield
    hardware.has_fast_bfloat16.cache_clear()


def trace_training_step(data, config, monkeypatch):
    """Returns the traced step of `train(data, config)`. The programs before it return zeros."""

    def trace_program(jitted, *arguments):
        traced = jitted.trace(*arguments)
        if jitted.__name__ == "run_steps":
            raise StepTracedError(traced)
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), traced.out_info)

    monkeypatch.setattr(
        CachedJit, "compile", lambda self, *_: functools.partial(trace_program, self._jitted)
    )
    with pytest.raises(StepTracedError) as error:
        dae_jax.train(data, config)
    return error.value.args[0]


def lower_to_text(traced, platform):
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("task", ["dense", "table", "ladder", "u-net"])
def test_training_step_lowers_for_accelerators(task, table, monkeypatch):
    images = np.random.default_rng(0).random((40, 16, 16), np.float32)
    labelled_images = dae_jax.Dataset(dae_jax.Split(images, np.arange(40) % 2))
    data, settings = {
        "dense": (images, {"hidden": 8, "lam": 100, "seeds": 2}),
        "table": (table.drop(columns="id"), {"task": "impute"}),
        "ladder": (labelled_images, {"method": "ladder", "depth": 1}),
        "u-net": (images, {"sigma": 0.1, "width": 4}),
    }[task]
    config = dae_jax.Config(precision="bfloat16", **settings)
    traced = trace_training_step(data, config, monkeypatch)
    for platform in PLATFORMS:
        text = lower_to_text(traced, platform)
        assert "stablehlo.dot_general" in text and "xbf16>" in text
        assert "callback" not in text and "xf64>" not in text
        assert ("stablehlo.convolution" in text) == (task == "u-net")


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("half", [False, True])
def test_lowered_u_net_has_convolutions_and_no_loop(half):
    # On a CPU, an image of this size is convolved in a loop over bands.
    layer = substitute_products(
        Convolutional(0, width=2).build_layer((256, 256, 1), Products(half))
    )
    params = jax.eval_shape(lambda: layer.init(jax.random.key(0)))
    compute_gradient = jax.grad(lambda params, x: layer.denoise(params, x).sum())
    traced = jax.jit(compute_gradient).trace(params, np.zeros(256**2, np.float32))
    for platform in PLATFORMS:
        text = lower_to_text(traced, platform)
        assert "stablehlo.convolution" in text and "stablehlo.while" not in text
        assert ("xbf16>" in text) == half
