"""Trains each entry of `dae_jax.model.registry` through its `Config` name."""

import dataclasses

import numpy as np
import pytest

from dae_jax import Config, load_model, save_model, train
from dae_jax.model.registry import ARCHITECTURES, LIKELIHOODS, OBJECTIVES

DEEP_NETWORKS = ("residual", "tabular", "ladder")


# Spatial components need tiles, so tests/tasks/restoration tests them. The ladder architecture is
# tested through the ladder method, which selects it.
@pytest.mark.parametrize(
    ("setting", "name"),
    [
        *(
            ("architecture", name)
            for name, cls in ARCHITECTURES.items()
            if not (cls.is_spatial or cls.has_skip_connections)
        ),
        *(("loss", name) for name in LIKELIHOODS),
        *(("method", name) for name, cls in OBJECTIVES.items() if not cls.is_spatial),
    ],
)
def test_component_trains_by_name_and_round_trips(setting, name, digits, tmp_path):
    size_settings = {"width": 16, "depth": 1} if name in DEEP_NETWORKS else {}
    result = train(digits.train.x, Config(hidden=16, epochs=8, **size_settings, **{setting: name}))
    curve = result.curves[0]["layer 1"]["valid_loss"]
    assert curve[-1] < curve[0]
    save_model(result.model, tmp_path)
    loaded_model, x = load_model(tmp_path), digits.test.x
    assert dataclasses.astuple(loaded_model.layers[0]) == dataclasses.astuple(
        result.model.layers[0]
    )
    np.testing.assert_array_equal(loaded_model.denoise(x), result.model.denoise(x))
