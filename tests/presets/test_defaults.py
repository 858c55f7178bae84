import json

import numpy as np
import pandas as pd
import pytest

from dae_jax import Config, DaeError, Dataset, Split, train
from dae_jax.jobs.job import Job
from dae_jax.model import Dense, Ladder
from dae_jax.model.registry import ARCHITECTURES
from dae_jax.presets import autoencoder

PIXELS = np.random.default_rng(0).integers(256, size=(50, 6, 6), dtype=np.uint8)


@pytest.mark.parametrize(
    ("settings", "noise", "dropout"),
    [
        ({}, 0.1, 0.2),
        ({"components": 5}, 0.6, 0.0),
        ({"scaling": "columns", "architecture": "dense"}, 0.0, 0.2),
        ({"scaling": "columns"}, 0.2, 0.0),
        ({"corruption": "mask_exact"}, 0.1, 0.2),
        ({"epochs": 0}, 0.1, 0.2),
        # These settings have no corruption to apply during fine-tuning.
        ({"corruption": "none"}, 0.0, 0.2),
        ({"method": "rbm"}, 0.0, 0.2),
    ],
)
def test_finetuning_defaults_follow_preset(settings, noise, dropout):
    data = Dataset(Split(PIXELS, np.arange(50) % 2))
    (finetune_settings,) = Job(data, Config(finetune_epochs=1, **settings)).spec.finetune_settings
    assert (finetune_settings.finetune_noise, finetune_settings.dropout) == (noise, dropout)


LABELLED_DATA = Dataset(Split(PIXELS, np.arange(50) % 2))


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (PIXELS.astype(float), {}),
        (LABELLED_DATA, {"finetune_epochs": 3, "hidden": 8, "lam": 5}),
        (LABELLED_DATA, {"finetune_epochs": 3, "hidden": 8, "components": 4}),
        (LABELLED_DATA, {"corruption": "gaussian"}),
        (LABELLED_DATA, {"architecture": "residual", "finetune_epochs": 3}),
        (LABELLED_DATA, {"method": "rbm"}),
        (LABELLED_DATA, {"method": "contractive"}),
        (pd.DataFrame({"a": np.arange(50) % 7 / 2, "b": list("xy") * 25}), {}),
    ],
)
def test_explicit_default_does_not_change_run(data, settings):
    job = Job(data, Config(**settings))
    resolved_settings = vars(job.task.resolved.config) | {
        "per_layer": [{}],
        "scaling": job.task.data.preprocessor.scaling,
    }
    for name, value in resolved_settings.items():
        explicit_job = Job(data, Config(**settings | {name: value}))
        assert explicit_job.identity | {"scaling": "auto"} == job.identity, name
        assert explicit_job.spec.finetuning == job.spec.finetuning, name


@pytest.mark.slow
def test_stored_settings_reproduce_model(monkeypatch):
    # On a GPU, a run rounds differently alone than under a vmap of several runs.
    monkeypatch.setattr("dae_jax.training.chunks.compute_chunk_size", lambda *_: 1)
    model = train(
        LABELLED_DATA, Config(hidden=[8, 4], epochs=2, finetune_epochs=2, lam=[5, 50])
    ).model
    assert model.settings["per_layer"] == [
        {},
        {
            "loss": "cross_entropy",
            "output": "sigmoid",
            "blank": 0,
            "clipped": 0,
            "learning_rate": [0.01],
        },
    ]
    retrained_model = train(LABELLED_DATA, Config.from_dict(model.settings)).model
    np.testing.assert_array_equal(retrained_model.encode(PIXELS), model.encode(PIXELS))


def test_resumed_run_keeps_its_original_defaults(tmp_path, monkeypatch):
    original_result = train(PIXELS, Config(hidden=4, epochs=2), workdir=tmp_path)
    monkeypatch.setattr(autoencoder, "_IMAGE_DEFAULTS", autoencoder._TABLE_DEFAULTS)
    assert train(PIXELS, Config(hidden=4, epochs=2), workdir=tmp_path).rows == original_result.rows
    assert train(PIXELS, Config(hidden=4, epochs=2)).rows != original_result.rows
    with pytest.raises(DaeError, match="hidden was"):
        train(PIXELS, Config(epochs=2), workdir=tmp_path)


@pytest.mark.parametrize(("finetune_epochs", "clipped_fraction"), [(0, 0.5), (1, 0.0)])
def test_gaussian_noise_is_clipped_only_without_finetuning(finetune_epochs, clipped_fraction):
    config = Config(corruption="gaussian", finetune_epochs=finetune_epochs)
    assert Job(LABELLED_DATA, config).task.resolved.config.clipped == clipped_fraction


def test_clipped_is_not_recorded_where_it_has_no_effect():
    assert Job(PIXELS, Config(corruption="mask")).identity["clipped"] is None


rng = np.random.default_rng(0)
TABLE = pd.DataFrame(rng.normal(size=(60, 3)) * [1, 10, 100], columns=list("abc"))
LARGE_IMAGES = rng.random((60, 12, 12))
FEW_LABELS = Dataset(Split(LARGE_IMAGES, np.where(np.arange(60) < 20, np.arange(60) % 2, np.nan)))
PRESETS = {
    "images": (LARGE_IMAGES, {}),
    "imputed images": (LARGE_IMAGES, {"task": "impute"}),
    "labelled images": (LABELLED_DATA, {"task": "predict"}),
    "few labels": (FEW_LABELS, {"task": "predict"}),
    "table": (TABLE, {}),
    "dense table": (TABLE, {"architecture": "dense"}),
    "signal": (np.sin(np.arange(3000) / 15), {"task": "denoise"}),
}
OPTIONS = [
    {"corruption": "swap"}, {"corruption": "salt_pepper"}, {"corruption": "gaussian"},
    {"noise": 0.3}, {"noise": [0, 0.1]}, {"epochs": 30}, {"batch_size": 16}, {"hidden": 8},
    {"hidden": [8, 4]}, {"tied": False}, {"tied": True}, {"activation": "relu"}, {"blank": 0.1},
    {"loss": "squared"}, {"optimizer": "sgd"}, {"ensemble": 3}, {"learning_rate": 0.02},
    {"lam": 5}, {"batch_norm": True}, {"keep_best": True}, {"width": 8}, {"seed": 3},
]  # fmt: skip
# These settings are derived from other settings, so any option may change them. An option may also
# set or unset a setting that applies only with that option.
DERIVED_SETTINGS = {"learning_rate", "finetune_learning_rate", "distance", "eval_noise", "output"}


@pytest.mark.parametrize("preset", PRESETS)
def test_option_changes_only_its_own_setting_or_names_architecture(preset):
    data, settings = PRESETS[preset]
    expected_settings = Job(data, Config(**settings)).task.resolved.config.to_dict()
    for option in OPTIONS:
        try:
            actual_settings = Job(data, Config(**settings | option)).task.resolved.config.to_dict()
        except DaeError as error:
            assert "--architecture" in str(error), option
            continue
        changed_names = (
            {name for name in expected_settings if expected_settings[name] != actual_settings[name]}
            - option.keys()
            - DERIVED_SETTINGS
        )
        if preset == "imputed images" and (expected_settings["lam"], "lam" in changed_names) == (
            [1.0],
            True,
        ):
            # The preset sets lam=auto, whose value depends on the distance.
            assert actual_settings["distance"] == "normalized", option
            changed_names.remove("lam")
        assert {
            name
            for name in changed_names
            if None not in (expected_settings[name], actual_settings[name])
        } == set(), option


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (TABLE, {"hidden": [8, 4]}),
        (TABLE, {"tied": True}),
        (TABLE, {"method": "contractive"}),
        (TABLE, {"task": "impute", "corruption": "swap"}),
        (FEW_LABELS, {"finetune_epochs": 5}),
        (FEW_LABELS, {"task": "predict", "method": "denoising"}),
    ],
)
def test_dense_layer_option_requires_explicit_architecture(data, settings):
    with pytest.raises(DaeError, match="--architecture"):
        Job(data, Config(**settings))
    job = Job(data, Config(**settings, architecture="dense"))
    assert isinstance(job.spec.stack[0].architecture, Dense)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (LARGE_IMAGES, {"lam": [np.inf, 3], "noise": [0, 0.2]}),
        (TABLE, {"lam": [np.inf, 3]}),
        (FEW_LABELS, {"architecture": "dense", "epochs": 0, "finetune_epochs": 2}),
        (LABELLED_DATA, {"task": "predict", "per_layer": [{}, {"corruption": "none"}]}),
    ],
)
def test_each_run_config_resolves_to_the_same_layers(data, options):
    job = Job(data, Config(**options))
    for index in range(len(job.spec.members)):
        config = job.task.resolved.get_run_config(job.spec.get_run_settings(index, 0))
        run_spec = Job(data, Config.from_dict(config.to_dict())).spec
        assert len(run_spec.members) == 1 and run_spec.stack == job.spec.stack


@pytest.mark.parametrize(
    ("data", "options", "stored_settings"),
    [
        (LABELLED_DATA, {"task": "predict"}, {"finetune_epochs": 7}),
        (PIXELS, {}, {"clipped": 0.5}),
        (TABLE, {"architecture": "tabular", "corruption": "swap"}, {"emphasis": None}),
    ],
)
def test_resumed_run_keeps_stored_defaults(data, options, stored_settings, tmp_path):
    with Job(data, Config(**options)).lock_directory(tmp_path):
        config_path = tmp_path / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | stored_settings))
    job = Job(data, Config(**options), workdir=tmp_path)
    with job.lock_directory(tmp_path):
        assert stored_settings.items() <= job.identity.items()


def test_registered_ladder_variant_gets_the_ladder_preset_and_labels(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "variant", type("Variant", (Ladder,), {}))
    job = Job(LABELLED_DATA, Config(method="ladder", architecture="variant"))
    assert job.task.resolved.config.optimizer == "adamw"
    assert job.task.get_sources()[0].train.labelled is not None


def test_table_with_few_labels_rejects_training_no_stage():
    with pytest.raises(DaeError, match="would not be trained"):
        Job(Dataset(Split(TABLE, np.arange(60) % 2)), Config(task="predict", epochs=0))
