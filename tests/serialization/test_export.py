"""Tests `dae export` and `export_model`."""

import json
import pathlib

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest

from dae_jax import DaeError, Model, export_model, load_model
from dae_jax.cli.main import main
from dae_jax.io.rows import Rows
from dae_jax.io.storage import DESCRIPTION_FILE
from dae_jax.model import FeatureSpec, Layer, OwnModules
from dae_jax.preprocessing.scaling import fit_preprocessor

FORMAT_DIRECTORY = pathlib.Path(__file__).parents[1] / "formats" / "5"
MODEL_FLAG = f"--model={FORMAT_DIRECTORY / 'model'}"
CONSUMER = """
import pathlib, sys
import jax, numpy as np
directory = pathlib.Path(sys.argv[1])
exported = jax.export.deserialize(bytearray((directory / "predict.jax").read_bytes()))
assert exported.platforms == ("cpu", "cuda", "tpu")
x = np.load(directory / "x.npy").astype(np.float32)
np.save(directory / "probabilities.npy", np.vstack([exported.call(x[:1]), exported.call(x[1:])]))
assert not any(name.startswith(("dae_jax", "flax")) for name in sys.modules)
"""


def test_exported_file_runs_without_the_package(tmp_path, python, succeeds):
    model = load_model(FORMAT_DIRECTORY / "model")
    frame = pd.read_csv(FORMAT_DIRECTORY / "table.csv")
    np.save(tmp_path / "x.npy", model.convert_to_array(frame))
    assert (
        main(["export", MODEL_FLAG, f"--output={tmp_path}/predict.jax", "--function=predict"]) == 0
    )
    succeeds(python("-c", CONSUMER, tmp_path))
    probabilities = np.load(tmp_path / "probabilities.npy")
    np.testing.assert_allclose(probabilities, model.predict_proba(frame), atol=1e-5)
    description = json.loads((tmp_path / "predict.jax.json").read_text(encoding="utf-8"))
    assert description["classes"] == ["ant", "bee"]
    assert description["columns"] == model.describe_columns()


@pytest.mark.parametrize("name", ["config", "config.json", "model/description"])
def test_export_does_not_replace_other_files(name, tmp_path):
    (tmp_path / "model").mkdir()
    paths = tmp_path / "config.json", tmp_path / "model" / DESCRIPTION_FILE
    for path in paths:
        path.write_text("{}")
    with pytest.raises(DaeError, match="choose another output"):
        export_model(load_model(MODEL_FLAG.removeprefix("--model=")), tmp_path / name)
    assert [path.read_text() for path in paths] == ["{}", "{}"]


def test_custom_module_with_large_offset_exports_in_float64_with_gradient(tmp_path):
    x = 1.7e9 + np.random.default_rng(0).normal(size=(40, 2))
    preprocessor = fit_preprocessor(Rows.from_array(x), (), "columns", False)
    encoder = nn.Sequential((lambda rows: rows.reshape(len(rows), -1) / 3,))
    layer = Layer(FeatureSpec(2), OwnModules(2, encoder), activation="linear")
    model = Model(preprocessor, (layer,), {"layers": [{"encoder": {}}]})
    export_model(model, tmp_path / "encode.jax")
    export_model(model, tmp_path / "encode.jax")  # An earlier export is replaced.
    exported = jax.export.deserialize(bytearray((tmp_path / "encode.jax").read_bytes()))
    with jax.enable_x64():
        code, gradient = exported.call(x), jax.grad(lambda x: exported.call(x).sum())(x)
    np.testing.assert_allclose(code, (x - x.mean(0)) / x.std(0) / 3, atol=1e-5)
    np.testing.assert_allclose(gradient, np.ones_like(x) / x.std(0) / 3, 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--output=f.jax"], "requires --model"),
        ([MODEL_FLAG], "requires --output"),
        ([MODEL_FLAG, "--output=f.jax", "--function=score"], "use one of encode, decode"),
        ([MODEL_FLAG, "--output=f.jax", "--function=decode"], "Fine-tuning"),
        (["--model=model", "--output=model/f.jax"], "inside the model directory"),
    ],
)
def test_invalid_flags_write_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / DESCRIPTION_FILE).touch()
    assert main(["export", *arguments]) == 1 and message in capsys.readouterr().err
    assert not list(tmp_path.rglob("f.jax*"))
