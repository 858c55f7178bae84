import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

from dae_jax import Config, DaeError, Dataset, DivergedError, Split, load_model, save_model, train
from dae_jax.jobs.job import Job
from dae_jax.jobs.plan import Plan
from dae_jax.model import corruptions, losses
from dae_jax.pipeline import run_plan
from dae_jax.training import batches, chunks
from dae_jax.training.specs import Member
from dae_jax.training.state import SweepState
from dae_jax.training.sweep import Sweep

SMALL_MODEL = {"hidden": 16, "epochs": 3}


def get_kernel(model, layer=0):
    return model.params["layers"][layer]["encoder"]["kernel"]


def test_default_model_beats_raw_input_baseline_with_active_units(digits):
    result, job = run_plan(Plan(digits, Config()))
    row = result.rows[0]
    assert row["test_error"] < min(3, job.task.evaluator.evaluate_baseline()["test_error"])
    assert row["live_units"] > 0.8 * 256


@pytest.mark.parametrize(("epochs", "expected_rate"), [(100, 0.05), (1000, 0.011)])
def test_default_learning_rate_decreases_with_epochs(digits, epochs, expected_rate):
    assert Job(digits, Config(epochs=epochs)).spec.members[0].learning_rate == expected_rate


def test_sweep_member_matches_single_run_and_members_differ(digits):
    sweep_config = Config(
        **SMALL_MODEL, seeds=2, lam=[math.inf, 5], noise=[0.2, 0.4], learning_rate=[0.01, 0.03]
    )
    result = train(digits.train.x, sweep_config, keep_models=True)
    assert len({get_kernel(model).tobytes() for model in result.models}) == 16
    for row, model in list(zip(result.rows, result.models, strict=True))[::5]:
        single_config = Config(
            **SMALL_MODEL, **{name: row[name] for name in ("seed", "lam", "noise", "learning_rate")}
        )
        np.testing.assert_allclose(
            get_kernel(train(digits.train.x, single_config).model), get_kernel(model), atol=2e-4
        )


@pytest.mark.parametrize(
    "config_values", [{}, {"lam": math.inf, "noise": 0.1, "learning_rate": 0.1}]
)
def test_explicit_members_override_config_values(digits, config_values):
    member = Member(seed=1, lam=5, noise=0.4, learning_rate=0.03)
    actual = train(digits.train.x, Config(**SMALL_MODEL, **config_values), members=[member])
    expected = train(digits.train.x, Config(**SMALL_MODEL, **member._asdict()))
    np.testing.assert_array_equal(get_kernel(actual.model), get_kernel(expected.model))
    assert actual.rows == expected.rows


def test_sweep_run_leaves_initial_state_unchanged(digits, monkeypatch):
    initial_states, original_run = [], Sweep.run

    def record_initial_state(sweep):
        initial_states.append(sweep.state)
        return original_run(sweep)

    monkeypatch.setattr(Sweep, "run", record_initial_state)
    assert len(train(digits.train.x, Config(**SMALL_MODEL)).rows) == 1
    assert initial_states == [SweepState()]


def test_new_hyperparameters_and_chunks_do_not_retrace(digits, monkeypatch):
    traces = []

    def count_traces(outputs, targets):
        traces.append(1)
        return losses.squared(outputs, targets)

    monkeypatch.setattr(chunks, "compute_chunk_size", lambda *_: 2)
    train(digits.train.x, Config(**SMALL_MODEL, loss=count_traces, lam=3, seeds=2))
    trace_count = len(traces)
    larger_sweep = Config(
        hidden=16, epochs=2, loss=count_traces, lam=[1, 7, 9], noise=0.1, learning_rate=0.02
    )
    assert len(train(digits.train.x[:-20], larger_sweep).rows) == 3
    assert len(traces) == trace_count > 0


@pytest.mark.parametrize(
    "settings", [{"method": "contractive"}, {"method": "rbm"}, {"corruption": "none"}, {"noise": 0}]
)
def test_model_trained_without_noise_is_evaluated_with_masking(digits, settings):
    result = train(digits, Config(hidden=16, epochs=8, eval_noise=0.3, **settings))
    x, y = np.tile(digits.test.x, (8, 1, 1)), np.tile(digits.test.y, 8)
    masked_images = x * (np.random.default_rng(0).random(x.shape) >= 0.3)
    expected_error = 100 * np.mean(result.model.predict(masked_images) != y)
    (row,) = result.rows
    # The standard error on 357 test rows is at most 2.6.
    assert row["corrupted_test_error"] == pytest.approx(expected_error, abs=6)
    assert row["corrupted_test_error"] > row["test_error"] + 6 and row["code_shift"] > 0.1


def test_diverged_member_is_flagged_and_does_not_affect_others(digits):
    result = train(digits.train.x, Config(**SMALL_MODEL, learning_rate=[1e30, 0.01, 300]))
    assert [row["status"] for row in result.rows] == ["diverged", "ok", "diverged"]
    single_run = train(digits.train.x, Config(**SMALL_MODEL, learning_rate=0.01))
    np.testing.assert_allclose(get_kernel(result.model), get_kernel(single_run.model), atol=1e-4)
    with pytest.raises(DivergedError, match="Lower the learning rate"):
        train(digits.train.x, Config(**SMALL_MODEL, learning_rate=1e30))


def test_diverged_finetuning_run_is_flagged(digits):
    config = Config(
        **SMALL_MODEL, activation="relu", finetune_epochs=2, finetune_learning_rate=[1e30, 0.01]
    )
    assert [row["status"] for row in train(digits, config).rows] == ["diverged", "ok"]


def test_model_selection_ignores_test_labels(digits):
    config = Config(**SMALL_MODEL, learning_rate=[1e-4, 0.05])
    permuted_dataset = dataclasses.replace(digits, test=Split(digits.test.x, digits.test.y[::-1]))
    original_result, permuted_result = train(digits, config), train(permuted_dataset, config)
    assert (
        original_result.best
        == permuted_result.best
        == np.argmin([row["valid_error"] for row in original_result.rows])
    )
    np.testing.assert_array_equal(
        original_result.model.params["head"]["kernel"],
        permuted_result.model.params["head"]["kernel"],
    )


def test_bfloat16_matches_float32_loss_and_error(digits):
    bfloat16_row, float32_row = (
        train(digits, Config(hidden=64, epochs=30, precision=precision)).rows[0]
        for precision in ("bfloat16", "float32")
    )
    assert (
        bfloat16_row["valid_loss"]
        != float32_row["valid_loss"]
        == pytest.approx(bfloat16_row["valid_loss"], rel=2e-3)
    )
    assert bfloat16_row["test_error"] == pytest.approx(float32_row["test_error"], abs=0.6)


def test_noise_differs_per_step_and_is_disabled_at_inference(digits):
    random_values = []

    def record_noise(key, x, level):
        jax.debug.callback(
            lambda value: random_values.append(float(value)), jax.random.uniform(key)
        )
        return corruptions.mask(key, x, level)

    x = digits.train.x[:64]
    model = train(x, Config(hidden=16, epochs=30, corruption=record_noise, valid_size=0)).model
    assert len(set(random_values)) >= 30
    expected = jax.nn.sigmoid(
        x.reshape(64, -1) / 16 @ get_kernel(model) + model.params["layers"][0]["encoder"]["bias"]
    )
    np.testing.assert_allclose(model.encode(x), expected, atol=1e-5)


class Convolution(nn.Module):
    @nn.compact
    def __call__(self, x):
        feature_maps = nn.relu(nn.Conv(4, (3, 3))(x.reshape(-1, 8, 8, 1)))
        return nn.Dense(16)(feature_maps.reshape(len(x), -1))


def test_custom_components_train_and_reload(digits, tmp_path):
    config = Config(
        **SMALL_MODEL,
        lam=1,
        encoder=Convolution(),
        corruption=lambda key, x, level: x * jax.random.uniform(key, x.shape, minval=1 - level),
        loss=lambda outputs, targets: jnp.abs(outputs - targets),
        distance=lambda noisy, clean: jnp.abs(noisy.values - clean.values).sum(-1),
        optimizer=optax.chain(optax.clip_by_global_norm(1), optax.lion(0.003)),
    )
    result = train(digits.train.x, config)
    curve = result.curves[0]["layer 1"]["train_loss"]
    assert curve[-1] < 0.6 * curve[0]
    save_model(result.model, tmp_path)
    with pytest.raises(DaeError, match="own encoder, Convolution"):
        load_model(tmp_path)
    reloaded_model = load_model(tmp_path, encoders={0: Convolution()})
    np.testing.assert_array_equal(
        reloaded_model.encode(digits.test.x), result.model.encode(digits.test.x)
    )


def test_finetuning_settings_share_one_pretrained_stack(digits):
    class_names = np.array(["b", "a", "10", "z", "é", "x y", "-1", "q", "r", "s"])
    data = Dataset(
        Split(digits.train.x, class_names[digits.train.y]),
        Split(digits.test.x, class_names[digits.test.y]),
    )
    finetune_grid = {"dropout": [0, 0.3], "weight_decay": [0, 1], "finetune_noise": [0, 0.1]}
    config = Config(
        hidden=[48, 32], epochs=20, finetune_epochs=15, finetune_learning_rate=0.02, **finetune_grid
    )
    result = train(data, config, keep_models=True)
    assert len({get_kernel(model, 1).tobytes() for model in result.models}) == 1
    norms = [
        np.linalg.norm(model.params["tuned"][0]["encoder"]["kernel"]) for model in result.models
    ]
    assert len(set(norms)) == 8 and norms[2] < 0.5 * norms[0]
    error = 100 * np.mean(result.model.predict(digits.test.x) != data.test.y)
    assert error == pytest.approx(result.rows[result.best]["test_error"]) and error < 6


def test_sparse_and_streamed_rows_match_resident_rows(digits, monkeypatch):
    x = digits.train.x.reshape(-1, 64) / np.float32(16)
    config = Config(**SMALL_MODEL, seeds=2, scaling="none")
    resident_result = train(x, config)
    assert train(scipy.sparse.coo_matrix(x), config).rows == resident_result.rows
    monkeypatch.setattr(batches, "get_max_resident_bytes", lambda: 0)
    monkeypatch.setattr(batches, "_STREAMED_BLOCK_BYTES", 100_000)
    np.testing.assert_allclose(
        get_kernel(train(x, config).model), get_kernel(resident_result.model), atol=1e-6
    )


def test_batch_normalized_code_is_independent_of_batch(digits):
    model = train(digits.train.x, Config(**SMALL_MODEL, batch_norm=True, lam=1, noise=0.05)).model
    code = model.encode(digits.train.x)
    np.testing.assert_allclose(model.encode(digits.train.x[5:6]), code[5:6], atol=1e-6)
    np.testing.assert_allclose([code.mean(), code.std()], [0, 1], atol=0.15)


def test_ensemble_averages_logits_of_its_networks(digits):
    settings = {"hidden": 16, "epochs": 2, "finetune_epochs": 2, "calibrate": False}
    result = train(digits, Config(ensemble=2, seeds=2, **settings), keep_models=True)
    networks = [train(digits, Config(seed=seed, **settings)).model for seed in (1, 1_000_004)]
    x, ensemble = digits.test.x, result.models[1]
    logits = np.mean([np.log(model.predict_proba(x)) for model in networks], 0)
    assert len(result.rows) == 2
    np.testing.assert_allclose(ensemble.predict_proba(x), jax.nn.softmax(logits), atol=1e-4)
    np.testing.assert_allclose(ensemble.encode(x), networks[0].encode(x), atol=1e-4)
