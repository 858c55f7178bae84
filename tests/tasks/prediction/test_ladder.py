import jax
import numpy as np
import pandas as pd
import pytest
import scipy.special

from dae_jax import Config, DaeError, Dataset, Split, load_model, save_model, train
from dae_jax.estimators import DenoisingRegressor
from dae_jax.jobs.job import Job
from dae_jax.model import ClassificationHead, FeatureSpec, Gaussian, Ladder, LadderDenoising, Layer
from dae_jax.training.stage_losses import JointTraining

KEY = jax.random.key(0)


def limit_labels(digits, label_count):
    y = np.where(np.arange(len(digits.train)) < label_count, digits.train.y, np.nan)
    return Dataset(Split(digits.train.x, y), Split(digits.test.x, digits.test.y.astype(float)))


def test_loss_matches_float64_reference():
    layer = Layer(FeatureSpec(5), Ladder(3, 4, 2, layer_noise=0), Gaussian(), "relu")
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda a: rng.normal(size=a.shape), jax.eval_shape(layer.init, KEY))
    x, (encoder, decoder) = rng.normal(size=(20, 5)), (params["encoder"], params["decoder"])
    objective = LadderDenoising(layer, lambda key, x, level: x + level * x[::-1])
    actual_loss = jax.jit(objective)(params, {"noise": 0.3, "lam": 4.0}, KEY, x.astype("f4"))

    def normalize_batch(z):
        return (z - z.mean(0)) / np.sqrt(z.var(0) + 1e-5)

    def compute_activations(x):
        first_layer = normalize_batch(x @ encoder["kernel"])
        return [
            x,
            first_layer,
            normalize_batch((first_layer + encoder["bias0"]).clip(0) @ encoder["kernel1"]),
        ]

    def apply_combinator(name, u):
        a, b, c, d, e = (decoder[name + letter] for letter in "abcde")
        return a * scipy.special.expit(b * u + c) + d * u + e

    noisy_activations, clean_activations, expected_loss = (
        compute_activations(x + 0.3 * x[::-1]),
        compute_activations(x),
        0,
    )
    decoder_output = (noisy_activations[2] + encoder["bias1"]).clip(0)
    for i in (2, 1, 0):
        u = normalize_batch(decoder_output @ decoder[f"kernel{i}"] if i < 2 else decoder_output)
        mean, weight = apply_combinator(f"mean{i}", u), apply_combinator(f"trust{i}", u)
        decoder_output = (noisy_activations[i] - mean) * weight + mean
        expected_loss += np.square(decoder_output - clean_activations[i]).sum(1) / (4 if i else 1)
    np.testing.assert_allclose(actual_loss, expected_loss, rtol=2e-3)


@pytest.mark.optimized
def test_ladder_learns_from_sixty_labels_and_is_batch_invariant(digits, tmp_path):
    data = limit_labels(digits, 60)
    result = train(data, Config(method="ladder", width=128, hidden=64, epochs=80))
    # A logistic regression on these labels has an error rate of 20%.
    assert result.rows[0]["test_error"] < 13 and "valid_error" not in result.rows[0]
    save_model(result.model, tmp_path)
    model, x = load_model(tmp_path), digits.test.x
    np.testing.assert_allclose(
        model.predict_proba(x[:1]), result.model.predict_proba(x)[:1], 0, 1e-4
    )
    noisy_images = x + np.random.default_rng(0).normal(0, 0.3 * 16, x.shape)
    assert (
        np.square(model.denoise(noisy_images) - x).mean() < 0.4 * np.square(noisy_images - x).mean()
    )
    inputs = model.preprocessor.rows(noisy_images).take()
    denoised_images = 16 * np.asarray(
        jax.jit(model.layers[0].denoise)(model.params["layers"][0], inputs)
    )
    np.testing.assert_allclose(
        denoised_images.reshape(x.shape), model.denoise(noisy_images), atol=1e-3
    )
    with pytest.raises(DaeError, match="use denoise"):
        model.decode(model.encode(x))


@pytest.mark.parametrize(
    ("label_count", "settings", "method", "training_label_count"),
    [
        (100, {"task": "predict"}, "ladder", 100),
        (100, {"finetune_epochs": None, "seeds": 2}, "ladder", 80),
        (1400, {"task": "predict"}, "denoising", None),
        (100, {}, "denoising", None),
        (100, {"task": "predict", "epochs": 30, "hidden": 16}, "ladder", 100),
        (100, {"finetune_epochs": 5, "architecture": "dense"}, "denoising", None),
    ],
)
def test_ladder_is_default_when_most_labels_are_missing(
    digits, label_count, settings, method, training_label_count
):
    y = np.where(
        np.random.default_rng(0).permutation(1440) < label_count, digits.train.y[:1440], np.nan
    )
    job = Job(Dataset(Split(digits.train.x[:1440], y)), Config(**settings))
    labelled_count = job.task.data.train.labelled_mask.sum()
    assert job.task.resolved.config.method == method
    assert training_label_count is None or (
        labelled_count == 100 if training_label_count == 100 else 80 < labelled_count < 100
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden": [8, 4]}, "no layer of a stack"),
        ({"finetune_epochs": 3}, "finetune_epochs has no effect"),
        ({"architecture": "dense"}, "its own architecture"),
        ({"distance": "kl", "lam": 1}, "distance has no effect"),
    ],
)
def test_ladder_rejects_stack_settings(digits, settings, message):
    with pytest.raises(DaeError, match=message):
        Job(limit_labels(digits, 50), Config(method="ladder", **settings))


@pytest.mark.parametrize(
    ("settings", "lam"),
    [({}, 1), ({"distance": "cross_entropy"}, 30), ({"activation": "relu"}, 0.38)],
)
def test_auto_lambda_depends_on_distance(digits, settings, lam):
    members = Job(digits, Config(lam=[np.inf, "auto"], **settings)).spec.members
    assert [member.lam for member in members] == [np.inf, lam]


@pytest.mark.parametrize(
    ("image_size", "settings", "is_enabled"),
    [(12, {}, True), (8, {}, False), (12, {"noise": 0.2}, True)],
)
def test_consistency_term_is_default_for_imputing_large_images(image_size, settings, is_enabled):
    x = np.random.default_rng(0).random((50, image_size, image_size))
    assert np.isfinite(Job(x, Config(task="impute", **settings)).spec.members[0].lam) == is_enabled


def test_pseudo_labels_changed_by_noise_add_no_loss():
    layer = Layer(FeatureSpec(5), Ladder(8, 8, 1, layer_noise=0), Gaussian(), "relu")
    stages = [
        JointTraining(LadderDenoising(layer), ClassificationHead(3), self_training, 1.0, (0.5, 1.0))
        for self_training in (False, True)
    ]
    rng, params = np.random.default_rng(0), jax.jit(stages[0].init)({}, KEY)
    params["head"]["kernel"] = 9 * rng.standard_normal((8, 3), "f4")
    x, y = rng.standard_normal((200, 5), "f4"), np.zeros(200, "i4")
    batch = {"x": x, "y": y, "labelled": np.arange(200) < 9}

    @jax.jit
    def compute_added_loss(noise):
        base_loss, total_loss = (
            stage.loss(params, {"noise": noise, "lam": 1}, KEY, batch).rows for stage in stages
        )
        return (total_loss - base_loss).sum()

    assert compute_added_loss(0.05) > 0 and compute_added_loss(5.0) == 0


@pytest.mark.slow
@pytest.mark.optimized
def test_ladder_regresses_on_table_with_missing_values_and_categories():
    rng = np.random.default_rng(0)
    feature, category = rng.normal(size=600), rng.choice(["p", "q"], 600)
    table = pd.DataFrame(
        {"a": feature, "b": np.where(feature > 1.5, np.nan, feature**3), "kind": category}
    )
    y = 10 * feature + 20 * (category == "p")
    partial_labels = np.where(np.arange(600) < 80, y, np.nan)
    estimator = DenoisingRegressor(method="ladder", width=32, hidden=32, noise=0.1)
    assert estimator.fit(table, partial_labels).score(table, y) > 0.85


@pytest.mark.slow
@pytest.mark.optimized
def test_default_run_resumes_exactly(digits, tmp_path, monkeypatch):
    monkeypatch.setattr("dae_jax.training.run_directory.CHECKPOINT_SECONDS", 0)
    data, config = limit_labels(digits, 50), Config(task="predict")

    def interrupt_run(description, fraction):
        if fraction > 0.4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(data, config, workdir=tmp_path, progress=interrupt_run)
    assert train(data, config, workdir=tmp_path).rows == train(data, config).rows


@pytest.mark.slow
@pytest.mark.optimized
def test_balanced_labels_preserve_imbalanced_class_prior():
    x = np.random.default_rng(0).normal(0.3, 0.08, (1000, 4, 4))
    x[-40:, :2] += 0.2
    y = np.r_[np.zeros(15), np.full(970, np.nan), np.ones(15)]
    model = train(
        Dataset(Split(x.clip(0, 1), y)), Config(method="ladder", width=32, hidden=32)
    ).model
    assert np.mean(model.predict(x.clip(0, 1)) != (np.arange(1000) >= 960)) < 0.03
    assert model.p_values(x.clip(0, 1)).min() > 0
