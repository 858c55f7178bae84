"""Tests that directories written by earlier releases still load.

Never regenerate these fixture directories, because they record the earlier file formats.
"""

import json
import pathlib
import shutil

import jax
import numpy as np
import pandas as pd
import pytest

from dae_jax import Config, DaeError, load_dataset, load_model, train

FORMAT_DIRECTORIES = sorted((pathlib.Path(__file__).parents[1] / "formats").iterdir())


@pytest.mark.parametrize("directory", FORMAT_DIRECTORIES, ids=lambda directory: directory.name)
def test_stored_model_reproduces_recorded_outputs(directory):
    model, table = load_model(directory / "model"), pd.read_csv(directory / "table.csv")
    expected = json.loads((directory / "expected.json").read_text())
    np.testing.assert_allclose(model.predict_proba(table), expected["probabilities"], atol=1e-5)
    np.testing.assert_allclose(model.score(table), expected["scores"], rtol=1e-4)
    imputed_table = model.impute(table)
    if "towns" in expected:
        assert imputed_table.town.tolist() == expected["towns"]
    else:
        np.testing.assert_allclose(imputed_table["size"], expected["sizes"], atol=1e-2)


@pytest.mark.parametrize("directory", FORMAT_DIRECTORIES, ids=lambda directory: directory.name)
def test_stored_checkpoint_resumes(directory, tmp_path):
    expected, progress_fractions = json.loads((directory / "expected.json").read_text()), []
    result = train(
        load_dataset(directory / "table.csv", label="kind"),
        Config(**expected["settings"]),
        workdir=shutil.copytree(directory / "unfinished", tmp_path / "run"),
        progress=lambda description, fraction: progress_fractions.append(fraction),
    )
    assert progress_fractions[0] > 0.5
    probabilities = result.model.predict_proba(pd.read_csv(directory / "table.csv"))
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-4)


@pytest.mark.parametrize("directory", FORMAT_DIRECTORIES[2:], ids=lambda directory: directory.name)
def test_stored_detector_and_denoiser_reproduce_recorded_outputs(directory):
    expected, table = np.load(directory / "others.npz"), pd.read_csv(directory / "table.csv")
    explanation = load_model(directory / "detector").explain(table)
    np.testing.assert_allclose(explanation.score, expected["scores"], rtol=1e-3)
    assert explanation.reason.tolist() == expected["reasons"].tolist()
    denoiser = load_model(directory / "denoiser")
    np.testing.assert_allclose(denoiser.denoise(expected["noisy"]), expected["denoised"], atol=1e-2)
    (layer,), (params,) = denoiser.layers, denoiser.params["layers"]
    code = jax.eval_shape(layer.encode, params, np.zeros(layer.features.width, "f4"))
    assert code.values.shape == (layer.hidden,)


@pytest.mark.parametrize("directory", FORMAT_DIRECTORIES, ids=lambda directory: directory.name)
def test_stored_model_rejects_sentinel_value(directory):
    table = pd.read_csv(directory / "table.csv")
    table.loc[:5, "size"] = -999
    with pytest.raises(DaeError, match="column 'size' is -999"):
        load_model(directory / "model").predict(table)


def test_format_1_settings_select_the_dense_layer():
    assert load_model(FORMAT_DIRECTORIES[0] / "model").settings["architecture"] == "dense"
