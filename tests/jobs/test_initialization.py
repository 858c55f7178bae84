"""Tests training that starts from a model."""

import dataclasses
import pathlib

import jax
import numpy as np
import pytest

from dae_jax import (
    Config,
    DaeError,
    Dataset,
    Model,
    Split,
    fit_detector,
    load_model,
    save_model,
    train,
)
from dae_jax.cli.main import main
from dae_jax.jobs.plan import Plan

CONFIG = Config(hidden=16, epochs=2, noise=0.2)
FROZEN_FINETUNING = Config(finetune_epochs=1, finetune_learning_rate=1e-12, calibrate=False)


@pytest.fixture(scope="module")
def pretrained(digits):
    return train(digits, CONFIG)


@pytest.fixture(scope="module")
def finetuned(digits):
    return train(digits, dataclasses.replace(CONFIG, finetune_epochs=1)).model


def test_training_continues_from_weights_and_settings(digits, pretrained, tmp_path):
    result = train(digits, init=pretrained.model)
    first_losses, losses = (r.curves[0]["layer 1"]["train_loss"] for r in (pretrained, result))
    assert losses[0] == first_losses[-1] and losses[-1] < losses[0]
    assert result.model.settings == pretrained.model.settings

    save_model(pretrained.model, tmp_path / "model")
    assert main(["train", f"--init={tmp_path / 'model'}", f"--workdir={tmp_path / 'run'}"]) == 0
    saved_params = load_model(tmp_path / "run").params
    jax.tree.map(np.testing.assert_array_equal, saved_params, result.model.params)
    for init in (None, result.model):
        with pytest.raises(DaeError, match="init_fingerprint"):
            train(digits, CONFIG, init=init, workdir=tmp_path / "run")


def test_new_labels_get_new_head_on_unchanged_encoder_and_scaling(digits, pretrained):
    x, y = digits.train.x.clip(0, 12), np.where(digits.train.y % 2, "odd", "even")
    model = train(Dataset(Split(x, y)), Config(epochs=0), init=pretrained.model).model
    np.testing.assert_array_equal(model.encode(x), pretrained.model.encode(x))
    assert model.classes.tolist() == ["even", "odd"] and (model.predict(x) == y).mean() > 0.75


def test_finetuned_head_is_kept_only_for_the_same_classes(digits, finetuned):
    x = digits.test.x
    model = train(digits, FROZEN_FINETUNING, init=finetuned).model
    np.testing.assert_allclose(model.predict_proba(x), finetuned.predict_proba(x), atol=1e-6)
    relabelled = Dataset(Split(digits.train.x, digits.train.y + 10))
    model = train(relabelled, FROZEN_FINETUNING, init=finetuned).model
    np.testing.assert_allclose(model.encode(x), finetuned.encode(x), atol=1e-6)
    np.testing.assert_allclose(model.predict_proba(x), 0.1, atol=1e-6)


def test_regression_head_predicts_the_same_on_new_rows(digits):
    x, y = digits.train.x, digits.train.y
    model = train(
        digits, dataclasses.replace(CONFIG, finetune_epochs=1, label_kind="numbers")
    ).model
    new_data = Dataset(Split(x, y.clip(max=7)))
    new_model = train(new_data, FROZEN_FINETUNING, init=model).model
    np.testing.assert_allclose(new_model.predict(x), model.predict(x).clip(max=7), atol=1e-4)
    with pytest.raises(DaeError, match="init is fine-tuned"):
        train(digits, Config(epochs=1), init=model)


def test_table_model_keeps_its_knots_on_new_rows(table):
    job = Plan(table, Config()).get_job(0)
    params = {"layers": [jax.eval_shape(job.spec.layers[0].objective.init, jax.random.key(0))]}
    settings = job.task.resolved.config.to_dict()
    model = Model(job.task.data.preprocessor, job.spec.stack, params, settings=settings)
    new_rows = table[table.depth > -30]
    assert Plan(new_rows, Config()).get_job(0).spec.stack != model.layers
    assert Plan(new_rows, Config(), init=model).get_job(0).spec.stack == model.layers


def test_denoiser_keeps_its_supervision():
    model = load_model(pathlib.Path(__file__).parents[1] / "formats" / "5" / "denoiser")
    image = np.random.default_rng(0).normal(np.linspace(50, 200, 96), 10, (96, 96))
    assert model.settings["noisy"]
    assert Plan([image], Config(), init=model).get_job(0).task.data.supervision == "noisy"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden": 8}, r"layer 1 has shape \(16,\), but needs \(8,\)"),
        ({"hidden": [16, 8]}, "init has 1 layers, but hidden gives 2"),
        ({"tied": False}, "decoder/kernel"),
        ({"components": 5}, "init keeps its own components"),
    ],
)
def test_conflicting_setting_is_rejected(digits, pretrained, settings, message):
    with pytest.raises(DaeError, match=message):
        Plan(digits, Config(**settings), init=pretrained.model).get_job(0)


def test_unsuitable_data_or_model_is_rejected(digits, pretrained):
    x, model = digits.train.x, pretrained.model
    with pytest.raises(DaeError, match="32"):
        train(x[:, :4], init=model)
    with pytest.raises(DaeError, match="unchecked"):
        train(x * 1000.0, init=model)
    with pytest.raises(DaeError, match="set distance again"):
        train(x, init=dataclasses.replace(model, settings=model.settings | {"distance": "<f>"}))
    with pytest.raises(DaeError, match="init takes a model"):
        train(x, init="runs/model")
    with pytest.raises(DaeError, match="init is a detector"):
        train(x, init=fit_detector(x[:50, 3, 2:5]))
