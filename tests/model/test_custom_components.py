import dataclasses
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dae_jax
from dae_jax import Config, DaeError, load_model, save_model, train
from dae_jax.jobs.job import Job
from dae_jax.jobs.plan import Plan
from dae_jax.model import (
    Denoising,
    Dense,
    FeatureSpec,
    Layer,
    Likelihood,
    Loss,
    Objective,
    OwnModules,
    distances,
    registry,
)
from dae_jax.pipeline import run_plan
from dae_jax.training import Pretraining, Program


class ConvEncoder(nn.Module):
    channels: int = 4

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Conv(8, (3, 3))(x))
        return nn.Conv(self.channels, (3, 3), 2)(
            nn.Dropout(0.1, deterministic=not train)(nn.relu(x))
        )


CONV_DECODER = nn.Sequential(
    (nn.ConvTranspose(8, (3, 3), (2, 2)), nn.BatchNorm(), nn.relu, nn.Conv(1, (3, 3)))
)


@pytest.mark.slow
def test_custom_modules_with_dropout_and_batch_norm_train_load_and_resume(
    digits, tmp_path, train_with_interrupt
):
    config = Config(
        encoder=ConvEncoder(),
        decoder=CONV_DECODER,
        activation="linear",
        lam=1,
        epochs=25,
        finetune_epochs=10,
        per_layer=[{}],
    )
    result, x = train(digits, config), digits.test.x
    model = result.model
    assert model.encode(x).shape == (357, 64) and result.rows[0]["test_error"] < 8
    assert np.square(model.denoise(x) - x).mean() < 0.4 * x.var(0).mean()
    np.testing.assert_allclose(model.encode(x[:1]), model.encode(x)[:1], atol=1e-5)
    batch_statistics = [
        model.params[stack][0]["encoder_state"]["batch_stats"] for stack in ("layers", "tuned")
    ]
    pretrained_mean, finetuned_mean = (
        stats["custom"]["BatchNorm_0"]["mean"] for stats in batch_statistics
    )
    assert pretrained_mean.any() and (pretrained_mean != finetuned_mean).all()
    save_model(model, tmp_path / "model")
    with pytest.raises(DaeError, match="own decoder, Sequential"):
        load_model(tmp_path, encoders={0: ConvEncoder()})
    loaded_model = load_model(tmp_path, encoders={0: ConvEncoder()}, decoders={0: CONV_DECODER})
    np.testing.assert_array_equal(loaded_model.denoise(x), model.denoise(x))
    assert train_with_interrupt(digits, config).rows == result.rows


def test_running_statistics_match_final_weights_after_short_run(digits):
    x = digits.train.x.reshape(-1, 64) / np.float32(16)
    encoder = nn.Sequential((nn.Dense(8), nn.BatchNorm(use_bias=False, use_scale=False)))
    config = Config(encoder=encoder, activation="linear", corruption="none", epochs=2)
    code = train(x, config).model.encode(x)
    np.testing.assert_allclose([code.mean(0), code.std(0) - 1], 0, atol=0.15)


class PoolingEncoder(nn.Module):
    input_shape = (4, 16)

    def __call__(self, x):
        return x.mean(2)


@pytest.mark.parametrize(
    ("encoder", "row_shape", "input_shape"),
    [
        (nn.Dense(2), (8, 8), (64,)),
        (nn.Conv(2, (3, 3)), (8, 8), (8, 8, 1)),
        (nn.Conv(2, (3, 3)), (4, 4, 4), (4, 4, 4)),
        (nn.Conv(2, 3), (8, 8), (8, 8)),
        (nn.Conv(2, 3), (), (64, 1)),
        (PoolingEncoder(), (8, 8), (4, 16)),
    ],
)
def test_input_shape_follows_convolution_or_attribute(encoder, row_shape, input_shape):
    features = FeatureSpec(64, shape=row_shape)
    assert OwnModules.infer_shapes(encoder, None, features).input_shape == input_shape


def test_oversized_custom_encoder_raises_memory_error(digits):
    oversized_encoder = nn.Sequential((nn.Dense(300_000), nn.Dense(300_000), nn.Dense(8)))
    with pytest.raises(DaeError, match="GB of memory"):
        Job(digits, Config(encoder=oversized_encoder))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": nn.Dense(8), "hidden": 9}, "gives 8 units a row"),
        ({"decoder": nn.Dense(63)}, "must return 64 outputs"),
        ({"encoder": nn.Conv(2, (3, 3, 3, 3))}, "4-D convolution .* needs 6 axes"),
        ({"encoder": nn.Sequential((lambda x: x[:, 0, 0],))}, "an attribute input_shape"),
        ({"encoder": nn.Sequential((lambda x: x.sum(0),))}, "one code for each row"),
        (
            {"encoder": nn.Sequential((nn.Dense(8), nn.Dropout(0.1, deterministic=False)))},
            "leave it unset",
        ),
        ({"encoder": nn.Dense(8), "tied": True}, "tied has no effect with your own"),
        ({"encoder": nn.Dense(8), "architecture": "residual"}, "replace --architecture=residual"),
        ({"depth": 3}, "depth has no effect with --architecture=dense"),
        ({"architecture": "residual", "method": "rbm"}, "needs the dense"),
    ],
)
def test_incompatible_components_raise_descriptive_error(digits, settings, message):
    with pytest.raises(DaeError, match=message):
        Job(digits, Config(**settings))


@pytest.mark.parametrize(
    "make_settings",
    [
        lambda variant: {"encoder": nn.Sequential((nn.Dense(variant), nn.relu, nn.Dense(8)))},
        lambda variant: {"encoder": nn.Sequential((nn.Dropout(variant / 10), nn.Dense(8)))},
        lambda variant: {"decoder": nn.Sequential(((nn.relu, nn.tanh)[variant % 2], nn.Dense(64)))},
        lambda variant: {
            "encoder": lambda rngs: nnx.Sequential(
                nnx.Dropout(variant / 10), nnx.Linear(64, 8, rngs=rngs)
            )
        },
        lambda variant: {"corruption": lambda key, x, level: x + np.full(64, variant, np.float32)},
        lambda variant: {"loss": lambda outputs, x: jnp.abs(outputs - x) ** variant},
        lambda variant: {
            "lam": 1,
            "distance": lambda noisy_code, clean_code: (
                variant * distances.squared(noisy_code, clean_code)
            ),
        },
        lambda variant: {"optimizer": optax.sgd(optax.linear_schedule(0.1, 0, 1000 * variant))},
        lambda variant: {"optimizer": lambda rate: optax.adam(rate, b1=variant / 10)},
    ],
)
def test_changed_custom_code_changes_run_fingerprint(digits, make_settings, tmp_path):
    def lock_run_directory(variant):
        with Job(digits, Config(**make_settings(variant)), workdir=tmp_path).lock_directory(
            tmp_path
        ):
            pass

    lock_run_directory(2)
    lock_run_directory(2)
    with pytest.raises(DaeError, match="code_fingerprint was"):
        lock_run_directory(3)


def test_additive_corruption_is_rejected_for_categorical_columns(table):
    with pytest.raises(DaeError, match="cannot be added to categories"):
        Job(
            table,
            Config(corruption=lambda key, x, level: x + level * jax.random.normal(key, x.shape)),
        )
    assert Job(table, Config(corruption=lambda key, x, level: x[::-1])).spec.members


def test_registered_objective_and_likelihood_train_by_name(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Poisson(Likelihood):
        support = (0.0, np.inf)

        def log_prob(self, outputs, x):
            return x * outputs[..., 0] - self.mean(outputs)

        def mean(self, outputs):
            return jnp.exp(outputs[..., 0])

        def sample(self, key, outputs):
            return jax.random.poisson(key, self.mean(outputs))

    @dataclasses.dataclass(frozen=True)
    class ReconstructionOnly(Objective):
        defaults: ClassVar = {"loss": "poisson", "epochs": 150, "hidden": 9, "learning_rate": 0.02}

        def loss(self, params, hyper, key, x):
            return Loss(self.compute_reconstruction_loss(params, self.layer.encode(params, x), x))

    monkeypatch.setitem(registry.LIKELIHOODS, "poisson", Poisson)
    monkeypatch.setitem(registry.OBJECTIVES, "plain", ReconstructionOnly)
    counts = np.random.default_rng(0).poisson([1, 4], (200, 2))
    model = train(counts, Config(method="plain", scaling="none")).model
    assert model.layers[0].hidden == 9 and np.abs(model.denoise(counts) - counts).mean() < 0.4
    with pytest.raises(DaeError, match=r"poisson needs values in \[0, inf\]"):
        Job(counts, Config(method="plain", architecture="dense"))


def test_custom_corruption_supports_poisson_sampler(digits):
    def add_shot_noise(key, x, level):
        return jax.random.poisson(key, x / level) * level

    curve = train(digits.train.x, Config(hidden=8, epochs=3, corruption=add_shot_noise)).curves[0][
        "layer 1"
    ]
    assert curve["valid_loss"][-1] < 0.8 * curve["valid_loss"][0]


def test_train_step_matches_train(digits):
    x = digits.train.x[:1].reshape(1, 64).repeat(4, 0) / np.float32(16)
    layer = Layer(FeatureSpec(64), Dense(8))
    program = Program(Pretraining(Denoising(layer, distance=distances.kl)), optax.adam)
    hyper = {
        "seed": np.arange(2),
        "learning_rate": np.full(2, 0.01),
        "noise": 0.3,
        "lam": np.full(2, 5.0),
    }
    state = dae_jax.init_state(program, hyper)
    for step in range(20):
        state, metrics = dae_jax.train_step(program, state, hyper, {"x": x}, step, 20)
    np.testing.assert_allclose(
        metrics["loss"], metrics["reconstruction"] + metrics["consistency"] / 5, 1e-5
    )
    config = Config(
        hidden=8,
        lam=5,
        epochs=20,
        learning_rate=0.01,
        seed=1,
        valid_size=0,
        scaling="none",
        corruption="mask",
    )
    trained_params = train(x, config).model.params["layers"][0]
    np.testing.assert_allclose(
        state.params["encoder"]["kernel"][1], trained_params["encoder"]["kernel"], atol=1e-5
    )


def test_on_metrics_receives_curves_of_every_run(digits):
    points = []
    config = Config(hidden=16, epochs=2, finetune_epochs=1, seeds=2, lam=[np.inf, 5])
    result = train(digits, config, on_metrics=points.append)
    for row, curves in zip(result.rows, result.curves, strict=True):
        run_points = [
            point
            for point in points
            if (point.settings["seed"], point.settings["lam"]) == (row["seed"], row["lam"])
        ]
        assert [(point.stage, point.epoch) for point in run_points] == [
            (stage, epoch) for stage in curves for epoch in curves[stage]["epoch"]
        ]
        assert [point.values["valid_loss"] for point in run_points] == [
            loss for curve in curves.values() for loss in curve["valid_loss"]
        ]
        assert ("train_consistency" in run_points[0].values) == (row["lam"] == 5)


@pytest.mark.slow
def test_residual_architecture_classifies_digits_and_outperforms_mean_imputation(digits, table):
    result = train(
        digits, Config(architecture="residual", width=64, hidden=32, epochs=25, lam=[np.inf, 0.1])
    )
    baseline_row, consistency_row = result.rows
    assert (
        baseline_row["test_error"] < 6
        and consistency_row["code_shift"] < 0.7 * baseline_row["code_shift"]
    )
    result, job = run_plan(Plan(table, Config(architecture="residual", width=32, epochs=60)))
    assert (
        result.rows[0]["impute_rmse"] < 0.5 * job.task.evaluator.evaluate_baseline()["impute_rmse"]
    )
