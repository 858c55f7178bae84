import math

import numpy as np

from dae_jax import Config, Dataset, Split, train
from dae_jax.model import Bernoulli, Gaussian
from dae_jax.training import stages


def test_precomputed_codes_match_recomputed_codes(digits, monkeypatch):
    config = Config(hidden=[16, 8], epochs=2, batch_norm=True)
    precomputed_result = train(digits.train.x, config)
    monkeypatch.setattr(stages, "get_max_resident_bytes", lambda: 0)
    recomputed_result = train(digits.train.x, config)
    np.testing.assert_allclose(
        *(result.model.encode(digits.test.x) for result in (precomputed_result, recomputed_result)),
        atol=1e-3,
    )
    np.testing.assert_allclose(
        *(
            result.curves[0]["layer 2"]["valid_loss"]
            for result in (precomputed_result, recomputed_result)
        ),
        rtol=1e-4,
    )


def test_layer_likelihood_matches_previous_layer_activation(digits):
    per_layer = [{"activation": "relu"}, {"noise": 0.1, "lam": 10}, {"method": "rbm"}]
    result = train(digits.train.x, Config(hidden=[16, 12, 8], epochs=3, per_layer=per_layer))
    assert [layer.likelihood for layer in result.model.layers] == [
        Bernoulli(),
        Gaussian(),
        Bernoulli(),
    ]
    for curve in result.curves[0].values():
        assert 0 < curve["train_loss"][-1] < curve["train_loss"][0]
    assert result.model.encode(digits.test.x, all_layers=True).shape == (357, 36)


def test_unlabelled_rows_reduce_test_error(digits):
    x, y = digits.train.x, digits.train.y
    settings = {
        "architecture": "dense",
        "hidden": 64,
        "epochs": 30,
        "finetune_epochs": 40,
        "valid_size": 0,
    }
    semi_supervised_result = train(
        Dataset(Split(x[:100], y[:100]), digits.test, unlabelled=x[100:]), Config(**settings)
    )
    nan_label_result = train(
        Dataset(Split(x, np.where(np.arange(len(y)) < 100, y, np.nan))), Config(**settings)
    )
    np.testing.assert_array_equal(
        semi_supervised_result.model.predict(x), nan_label_result.model.predict(x)
    )
    supervised_result = train(Dataset(Split(x[:100], y[:100]), digits.test), Config(**settings))
    assert semi_supervised_result.rows[0]["test_error"] < supervised_result.rows[0]["test_error"]


def test_consistency_reduces_code_shift_and_cross_entropy_deactivates_units(digits):
    def train_result_row(**settings):
        return train(digits.train.x, Config(hidden=64, epochs=40, **settings)).rows[0]

    baseline_row, kl_row = train_result_row(lam=math.inf), train_result_row(lam=1)
    cross_entropy_row = train_result_row(lam=1, distance="cross_entropy")
    assert kl_row["code_shift"] < 0.8 * baseline_row["code_shift"]
    assert cross_entropy_row["live_units"] < 32 < kl_row["live_units"]
