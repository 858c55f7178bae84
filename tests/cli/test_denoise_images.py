"""Tests `dae denoise` on image files, and the rejection of outputs noisier than the input."""

import dataclasses
import re

import numpy as np
import pytest
import scipy.ndimage
import skimage.data
import tifffile
from absl import flags
from PIL import Image

from dae_jax import Config, DaeError, Model, train
from dae_jax.cli import denoise, options
from dae_jax.cli.main import main
from dae_jax.errors import DivergedError
from dae_jax.estimators import DenoisingAutoencoder
from dae_jax.model import Products
from dae_jax.model.convolutional import Convolutional
from dae_jax.signals.normalization import IntensityNormalizer
from dae_jax.signals.preprocessor import SignalPreprocessor
from dae_jax.tasks.restoration import evaluation, inference, tiling
from dae_jax.training.state import RunResult, SweepState
from dae_jax.training.sweep import Sweep

CLEAN_IMAGE = skimage.data.camera()[::2, ::2].astype(float)
NOISE = np.random.default_rng(0).normal(0, 20, CLEAN_IMAGE.shape)
PIXELS = np.arange(8 * 9 * 3, dtype=np.uint8).reshape(8, 9, 3)


@pytest.fixture
def training_calls(monkeypatch):
    """Mocks training with a denoiser that halves its input, and returns the recorded calls."""
    calls = []
    monkeypatch.setattr(denoise, "_train_denoiser", lambda values: calls.append(values) or "model")
    monkeypatch.setattr(denoise, "denoise_stack", lambda _, values, *__: values // 2)
    return calls


@pytest.fixture
def input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data/sub").mkdir(parents=True)
    return tmp_path / "data"


def test_existing_images_are_replaced_only_with_overwrite(input_directory, training_calls, capsys):
    for name in ("a.png", "sub/b.png"):
        Image.fromarray(PIXELS).save(input_directory / name)
    (existing_path := input_directory.parent / "out/sub/b.png").parent.mkdir(parents=True)
    existing_path.write_text("another image")
    command = ["denoise", "--data=data", "--output=out"]
    assert main(command) == 1
    assert re.search("already contains sub/b.png.*--overwrite", capsys.readouterr().err)
    assert existing_path.read_text() == "another image" and not training_calls
    assert not (input_directory.parent / "out/a.png").exists()
    assert main([*command, "--overwrite"]) == 0
    np.testing.assert_array_equal(Image.open(existing_path), PIXELS // 2)


def test_each_file_is_denoised_or_reported(input_directory, training_calls, capsys):
    formats = {"a.jpg": "PNG", "b.bmp": "BMP", "c.webp": "WEBP", "sub/d.png": "TIFF"}
    for name, image_format in (formats | {"e.gif": "GIF", ".f.png": "PNG"}).items():
        Image.fromarray(PIXELS).save(input_directory / name, image_format, lossless=True)
    corrupt_names = [f"corrupt{index}.png" for index in range(12)]
    for index, name in enumerate(corrupt_names):
        (input_directory / name).write_bytes((input_directory / "a.jpg").read_bytes()[: 5 * index])
    assert main(["denoise", "--data=data", "--output=out"]) == 1
    messages = capsys.readouterr().err
    assert all(name in messages for name in ("e.gif", ".f.png", "Wrote 4 of 16", *corrupt_names))
    for name, image_format in formats.items():
        with Image.open(input_directory.parent / "out" / name) as image:
            assert image.format == image_format
            np.testing.assert_array_equal(image, PIXELS // 2)


def test_output_extension_may_match_detected_format(input_directory, training_calls, capsys):
    Image.fromarray(PIXELS).save(input_directory / "a.jpg", "PNG")
    assert main(["denoise", "--data=data/a.jpg", "--output=b.png"]) == 0
    assert main(["denoise", "--data=data/a.jpg", "--output=b.tif"]) == 1
    assert "a.jpg is PNG" in capsys.readouterr().err


def test_12_bit_input_is_rescaled_to_8_bit_model_range(monkeypatch):
    inputs = []
    monkeypatch.setattr(tiling, "_denoise_rows", lambda _, __, rows: inputs.append(rows) or rows)
    layer = Convolutional(0, 4).build_layer((16, 16, 1), Products())
    preprocessor = SignalPreprocessor(
        IntensityNormalizer(*np.array([[0.0], [255], [0], [0]])), 255.0, True
    )
    model = Model(preprocessor, (layer,), {"layers": [{}]})
    saturated_image = np.full((1, 16, 16, 1), 4095, np.uint16)
    np.testing.assert_array_equal(
        inference.denoise_stack(model, saturated_image, "a.tif", 4095), saturated_image
    )
    np.testing.assert_allclose(inputs[0][0], 1)


def mock_training(monkeypatch, function):
    """Mocks training so that the model applies `function` to each stack of frames."""

    def run_sweep(sweep):
        settings, params = sweep.spec.get_run_settings(0, 0), {"layers": [{}]}
        return SweepState(
            [RunResult(0, settings | sweep.evaluator.evaluate_run(settings, params)[0], {})],
            {0: params},
        )

    monkeypatch.setattr("dae_jax.signals.noise_estimation._PATCH_COUNT", 6000)
    monkeypatch.setattr(Sweep, "run", run_sweep)
    monkeypatch.setattr(tiling, "denoise_frames", lambda _, stack, **__: function(stack))


def add_stripes(stack):
    return stack + 30.0 * (np.arange(stack.shape[-2])[:, None] % 2)


@pytest.fixture
def tiff_files(input_directory):
    tifffile.imwrite(input_directory / "noisy.tif", (CLEAN_IMAGE + NOISE).astype("f4"))
    tifffile.imwrite(input_directory / "clean.tif", CLEAN_IMAGE.astype("f4"))


@pytest.mark.parametrize(
    "command",
    [
        "denoise --data=data/noisy.tif --output=out",
        "train --data=data/noisy.tif --noisy",
        "train --data=data/noisy.tif --targets=data/clean.tif",
        "train --data=data/clean.tif --sigma=20",
    ],
)
def test_output_with_higher_error_than_input_is_not_written(
    input_directory, tiff_files, monkeypatch, capsys, command
):
    mock_training(monkeypatch, add_stripes)
    training_flags = ["--workdir=out", "--notensorboard"] * command.startswith("train")
    assert main([*command.split(), *training_flags]) == 1
    errors = re.search(r"worse.* (\S+) for the output and (\S+) for", capsys.readouterr().err)
    assert list(map(float, errors.groups())) == pytest.approx([np.hypot(20, 30 / 2**0.5), 20], 0.07)
    assert {path.name for path in input_directory.parent.glob("out/[!.]*")} <= {"config.json"}


def test_train_rejects_higher_error_and_accepts_equal_error(monkeypatch):
    noisy_images, settings = (CLEAN_IMAGE + NOISE)[None], {"noisy": True, "sigma": 20}
    mock_training(monkeypatch, add_stripes)
    with pytest.raises(DaeError, match="worse"):
        train(noisy_images, Config(**settings))
    with pytest.raises(DaeError, match="worse"):
        DenoisingAutoencoder(**settings).fit(noisy_images)
    mock_training(monkeypatch, lambda stack: stack)
    (row,) = train(noisy_images, Config(**settings)).rows
    assert row["estimated_rmse"] == row["noisy_estimated_rmse"] == pytest.approx(20)


def test_error_outside_held_out_region_is_detected(monkeypatch):
    image = np.where(np.arange(256)[:, None] < 200, 1000.0, 0) + NOISE
    mock_training(monkeypatch, lambda stack: 0.9 * stack)
    with pytest.raises(DaeError, match="worse"):
        train(image[None], Config(noisy=True, sigma=20))


def test_stein_estimate_matches_true_errors(monkeypatch):
    def blur_stack(stack):
        return scipy.ndimage.gaussian_filter(stack, (0, 1, 1, 0))

    clean_images, noisy_images = (
        CLEAN_IMAGE[None, ..., None],
        (CLEAN_IMAGE + NOISE)[None, ..., None],
    )
    normalizer = dataclasses.replace(IntensityNormalizer.fit(noisy_images), noise=np.array([20.0]))
    monkeypatch.setattr(tiling, "denoise_frames", lambda _, stack: blur_stack(stack))
    errors = evaluation.estimate_errors(Model(SignalPreprocessor(normalizer), (), {}), noisy_images)
    assert errors == pytest.approx(
        [20, np.sqrt(np.square(blur_stack(noisy_images) - clean_images).mean())], rel=0.05
    )


def raise_diverged_error(_):
    raise DivergedError("Every run diverged. Lower the learning rate.")


@pytest.mark.parametrize(
    "pixels, expected_message",
    [
        (CLEAN_IMAGE + 2 * scipy.ndimage.gaussian_filter(NOISE, 0.7), "not independent"),
        ((CLEAN_IMAGE + NOISE)[:20, :20], "2,000 pixels"),
        (NOISE, "unrelated"),
        (np.where(np.arange(256) < 128, 0, 1e4) + NOISE, "diverged. The noise is only 0.4%"),
    ],
)
def test_divergence_error_suggests_only_defined_flags_except_sigma(
    input_directory, monkeypatch, capsys, pixels, expected_message
):
    mock_training(monkeypatch, raise_diverged_error)
    tifffile.imwrite(input_directory / "a.tif", pixels.astype("f4"))
    assert main(["denoise", "--data=data/a.tif", "--output=out"]) == 1
    message, flag_values = capsys.readouterr().err, flags.FlagValues()
    options.define_inference_flags(flag_values, "denoise")
    assert (
        "data/a.tif" in message and expected_message in message and "learning rate" not in message
    )
    assert set(re.findall(r"--(\w+)", message)) <= set(flag_values) - {"sigma"}
