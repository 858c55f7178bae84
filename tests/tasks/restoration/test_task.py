import copy
import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
import skimage.data
from PIL import Image
from skimage.metrics import structural_similarity

from dae_jax import Config, DaeError, load_model, save_model, train
from dae_jax.cli.main import main
from dae_jax.estimators import DenoisingAutoencoder
from dae_jax.model import Products, distances
from dae_jax.model.convolutional import Convolutional
from dae_jax.model.restoration import FromClean, FromNoisy
from dae_jax.tasks.restoration.evaluation import compute_ssim
from dae_jax.tasks.restoration.tiling import denoise_frames

CAMERA = skimage.data.camera()


def compute_rmse(actual, expected):
    return np.sqrt(np.square(np.asarray(actual, float) - expected).mean())


def add_noise(x, sigma, seed=0):
    return x + np.random.default_rng(seed).normal(0, sigma, np.shape(x))


def make_waves(length):
    time_steps = np.arange(length)
    return np.column_stack(
        [1e6 + 50 * np.sin(time_steps / 9 + np.sin(time_steps / 200)), np.cos(time_steps / 23)]
    )


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """Returns a directory with images in `clean/`, and a denoiser trained on them in `run/`."""
    root = tmp_path_factory.mktemp("images")
    (root / "clean").mkdir()
    for name in ("coins", "moon", "text", "clock", "page"):
        Image.fromarray(getattr(skimage.data, name)()).save(root / "clean" / f"{name}.png")
    flags = [
        f"--data={root}/clean",
        f"--workdir={root}/run",
        "--sigma=25",
        "--width=16",
        "--epochs=6",
    ]
    assert main(["train", *flags]) == 0
    return root


@pytest.fixture(scope="module")
def table_denoiser():
    """Returns a table of the integer signals `u` and `v`, and an estimator fitted on it."""
    waves = make_waves(3000)
    table = pd.DataFrame({"u": waves[:, 0], "v": 120 * waves[:, 1] + 120}).round()
    return table, DenoisingAutoencoder(sigma=9, width=4, epochs=40, optimizer="adam").fit(table)


@pytest.mark.slow
def test_recorrupted_noise_is_independent_and_consistency_uses_bottleneck():
    layer, key = Convolutional(0, 4).build_layer((16, 1), Products()), jax.random.key(0)
    rows = add_noise(np.zeros((4000, 16, 1)), 0.5).astype(np.float32)
    inputs, targets, *_ = jax.jit(FromNoisy(layer).make_example)(key, rows, 0.5)
    assert abs(np.corrcoef(inputs.ravel(), targets.ravel())[0, 1]) < 0.015
    objective, params = (
        FromClean(layer, (16, 1), (1.0,), distances.squared),
        jax.jit(layer.init)(key),
    )
    loss = jax.jit(objective.loss)(params, {"noise": 0.5, "lam": 2.0}, key, rows[:, :, 0])
    loss = jax.device_get(loss)
    # The untrained network is the identity, and linear up to its bottleneck of 8 units.
    assert loss.metrics["reconstruction"].mean() == pytest.approx(16 * 0.25, rel=0.03)
    jacobian_fn = jax.jit(jax.jacobian(lambda x: layer.encode(params, x).values[:8]))
    jacobian = np.asarray(jacobian_fn(rows[0, :, 0]))
    assert loss.metrics["consistency"].mean() == pytest.approx(
        float((jacobian**2).sum()) / 4, rel=0.05
    )
    np.testing.assert_allclose(
        loss.rows, loss.metrics["reconstruction"] + loss.metrics["consistency"] / 2
    )


# This test is the first to use `workspace`, which trains faster with compiler optimizations.
@pytest.mark.optimized
def test_cli_denoises_directory_preserving_names_and_dtypes(workspace, capsys):
    clean_image, input_directory = CAMERA[100:201, 200:350], workspace / "noisy"
    (input_directory / "sub").mkdir(parents=True)
    grey_image = add_noise(clean_image, 25).clip(0, 255)
    colour_image = np.dstack(
        [*(add_noise(clean_image, 25, seed).clip(0, 255) for seed in range(3)), clean_image]
    )
    files = {
        "a.png": grey_image.astype("u1"),
        "sub/b.PNG": (257 * grey_image).astype("u2"),
        "c.png": colour_image.astype("u1"),
    }
    for name, array in (files | {"d.tif": (grey_image / 255).astype("f4")}).items():
        Image.fromarray(array).save(input_directory / name)
    (input_directory / "broken.jpg").write_text("not an image")
    command = ["denoise", f"--model={workspace}/run", f"--data={input_directory}"]
    assert main([*command, f"--output={workspace}/out"]) == 1
    assert "broken.jpg" in capsys.readouterr().err
    for name, data_range in {"a.png": 255, "sub/b.PNG": 65535, "c.png": 255, "d.tif": 1}.items():
        input_image, output_image = (
            np.asarray(Image.open(root / name)) for root in (input_directory, workspace / "out")
        )
        assert (output_image.shape, output_image.dtype) == (input_image.shape, input_image.dtype)
        assert (
            compute_rmse(np.atleast_3d(output_image)[..., 0] * (255 / data_range), clean_image) < 13
        )
    assert (np.asarray(Image.open(workspace / "out/c.png"))[..., 3] == clean_image).all()
    for output in (input_directory, input_directory / "sub"):
        assert main([*command, f"--output={output}"]) == 1
        assert "is the input" in capsys.readouterr().err
    row = pd.read_csv(workspace / "run/results.csv").iloc[0]
    assert row.noisy_psnr == pytest.approx(20 * np.log10(255 / 25), abs=0.1)
    assert row.psnr > row.noisy_psnr + 5 and (workspace / "run/denoised.png").exists()


@pytest.mark.slow
@pytest.mark.optimized
def test_blind_model_adapts_to_noise_level_and_preserves_clean_input(tmp_path):
    save_model(train(make_waves(9000)[:, 1], Config(task="denoise", width=16)).model, tmp_path)
    model, clean_signal = load_model(tmp_path), make_waves(3000)[:, 1]
    for sigma in (0.05, 0.5):
        assert (
            compute_rmse(model.denoise(add_noise(clean_signal, sigma)), clean_signal) < 0.75 * sigma
        )
    with pytest.warns(UserWarning, match="almost no independent noise"):
        assert compute_rmse(model.denoise(clean_signal), clean_signal) < 1e-4


def test_reconstruct_returns_denoised_patch_not_residual(workspace):
    model = load_model(workspace / "run")
    (layer,), (params,) = model.layers, model.params["layers"]
    patch_size = layer.features.shape[0]
    clean_patch = model.units.apply(CAMERA[:patch_size, :patch_size, None].astype(float)).ravel()
    x = add_noise(clean_patch, 25 / model.units.scale[0]).astype(np.float32)
    reconstruct = jax.jit(
        lambda layer_params, x: layer.reconstruct(
            layer_params, layer.encode(layer_params, x).values
        )
    )
    assert compute_rmse(reconstruct(params, x), clean_patch) < 0.5 * compute_rmse(x, clean_patch)


@pytest.mark.optimized
def test_tiled_inference_matches_full_frame(workspace):
    model = load_model(workspace / "run")
    model = dataclasses.replace(
        model, layers=(dataclasses.replace(model.layers[0], products=Products()),)
    )
    stack = add_noise(CAMERA[None, :301, :250, None], 25)
    np.testing.assert_allclose(
        denoise_frames(model, stack, 170), denoise_frames(model, stack), atol=1e-2
    )
    with pytest.raises(DaeError, match="same units"):
        model.denoise(stack * 200)


@pytest.mark.optimized
def test_cli_denoises_table_without_model(tmp_path, capsys):
    clean_signal = make_waves(6000)
    table = pd.DataFrame(add_noise(clean_signal, [10, 0.3]).round(3), columns=["a", "b"])
    table.assign(t=np.arange(6000) / 8, note="x").to_csv(tmp_path / "t.csv", index=False, sep=";")
    flags = [f"--data={tmp_path}/t.csv", f"--output={tmp_path}/o.csv"]
    assert main(["denoise", *flags, "--epochs=90", "--width=16"]) == 0
    assert "Noise estimated in b: σ = 0." in capsys.readouterr().out
    output_table = pd.read_csv(tmp_path / "o.csv", sep=";")
    assert (output_table.t == np.arange(6000) / 8).all() and (output_table.note == "x").all()
    assert (
        compute_rmse(output_table.a, clean_signal[:, 0]) < 5
        and compute_rmse(output_table.b, clean_signal[:, 1]) < 0.15
    )


def test_denoiser_returns_tables_under_set_output(workspace):
    estimator = DenoisingAutoencoder.load(workspace / "run").set_output(transform="pandas")
    image = add_noise(CAMERA[100:201, 200:350], 25).clip(0, 255).astype(np.uint8)
    np.testing.assert_array_equal(estimator.transform(image).to_numpy(), estimator.denoise(image))
    with pytest.raises(DaeError, match="more than two axes"):
        estimator.transform(np.stack([image, image]))
    with pytest.raises(DaeError, match="no inverse_transform"):
        estimator.inverse_transform(image)


def test_denoiser_returns_columns_in_fitted_order(table_denoiser):
    table, estimator = table_denoiser[0], copy.copy(table_denoiser[1])
    expected = estimator.denoise(table)
    for container in ("default", "pandas", "polars"):
        result = estimator.set_output(transform=container).transform(table[["v", "u"]])
        assert list(result.columns) == list(estimator.get_feature_names_out()) == ["u", "v"]
        np.testing.assert_array_equal(result.to_numpy(), expected)


@pytest.mark.optimized
def test_denoiser_trains_on_noisy_pairs(tmp_path):
    clean_signals = make_waves(40 * 256)[:, 1].reshape(40, 256)
    estimator = DenoisingAutoencoder(width=16, epochs=100).fit(
        add_noise(clean_signals, 0.3), add_noise(clean_signals, 0.3, 1)
    )
    estimator.save(tmp_path / "model")
    loaded_estimator, test_inputs = (
        DenoisingAutoencoder.load(tmp_path / "model"),
        add_noise(clean_signals, 0.3, 2),
    )
    assert compute_rmse(loaded_estimator.transform(test_inputs), clean_signals) < 0.13
    np.testing.assert_array_equal(
        loaded_estimator.denoise(test_inputs), estimator.denoise(test_inputs)
    )
    long_signal = add_noise(make_waves(5000)[None, :, 1:], 0.3)
    np.testing.assert_allclose(
        denoise_frames(loaded_estimator.model_, long_signal, 1),
        denoise_frames(loaded_estimator.model_, long_signal),
        atol=0.02,
    )


@pytest.mark.slow
def test_sweep_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr("dae_jax.training.run_directory.CHECKPOINT_SECONDS", 0)
    x, config = make_waves(9000), Config(task="denoise", lam=[10, 1], width=4, epochs=10)

    def interrupt_run(description, fraction):
        if fraction > 0.4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(x, config, workdir=tmp_path, progress=interrupt_run)
    progress_fractions = []
    resumed_result = train(
        x,
        config,
        workdir=tmp_path,
        progress=lambda description, fraction: progress_fractions.append(fraction),
    )
    assert progress_fractions[0] > 0 and resumed_result.rows == train(x, config).rows


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"task": "denoise", "noise": 0.1}, "give sigma"),
        ({"sigma": 1, "architecture": "dense"}, "conv"),
        ({"noisy": True, "sigma": [1, 2]}, "one sigma"),
    ],
)
def test_inapplicable_settings_are_rejected(settings, message):
    with pytest.raises(DaeError, match=message):
        train(make_waves(100), Config(**settings))


def test_out_of_range_and_missing_values_are_rejected(workspace, tmp_path, capsys):
    model = load_model(workspace / "run")
    for invalid_image in (CAMERA / 127.5 - 1, CAMERA.astype(np.int16) * 4):
        with pytest.raises(DaeError, match="same units"):
            model.denoise(invalid_image)
    with pytest.raises(DaeError, match="missing"):
        model.denoise(np.ma.masked_equal(CAMERA, 255))
    (tmp_path / "t.csv").write_text("t,v\n1,0.5\n,\n3,0.1\n4,0.7\n")
    assert main(["denoise", f"--data={tmp_path}/t.csv", f"--output={tmp_path}/o.csv"]) == 1
    assert "Data row 2" in capsys.readouterr().err


def test_denoised_table_preserves_precision_and_dtypes(table_denoiser, tmp_path):
    clean_table, estimator = table_denoiser
    model, clean_signal = estimator.model_, clean_table.v.to_numpy()
    save_model(model, tmp_path / "model")
    noisy_table = add_noise(clean_table, 9).round(2).assign(t=np.arange(3000) / 4)
    noisy_table.to_csv(tmp_path / "t.csv", index=False)
    flags = [f"--model={tmp_path}/model", f"--data={tmp_path}/t.csv", f"--output={tmp_path}/o.npy"]
    assert main(["denoise", *flags]) == 0
    _, denoised_values, timestamps = np.load(tmp_path / "o.npy").T
    assert (
        (timestamps == noisy_table.t).all()
        and (denoised_values % 1 > 0).mean() > 0.9
        and compute_rmse(denoised_values, clean_signal) < 9
    )
    uint8_result = model.denoise(noisy_table.assign(v=noisy_table.v.clip(0, 255).astype(np.uint8)))
    assert uint8_result.v.dtype == np.uint8 and compute_rmse(uint8_result.v, clean_signal) < 9


@pytest.mark.parametrize("shape", [(40, 2), (20, 31, 1), (7, 12, 3)])
def test_ssim_matches_scikit_image(shape):
    clean_image, noise = np.random.default_rng(0).normal(100, 30, (2, *shape))
    expected_ssim = structural_similarity(
        clean_image + noise / 2, clean_image, data_range=255, channel_axis=-1
    )
    assert compute_ssim(clean_image + noise / 2, clean_image, 255) == pytest.approx(expected_ssim)
