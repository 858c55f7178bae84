"""Tests that `Model` preprocesses inputs as in training, and rejects invalid inputs and calls."""

import pathlib

import numpy as np
import pandas as pd
import pytest
import skimage.data
import skimage.util

from dae_jax import Config, DaeError, DivergedError, load_dataset, load_model, save_model, train
from dae_jax.cli import common
from dae_jax.cli.main import main

FORMAT_DIRECTORY = pathlib.Path(__file__).parent / "formats" / "4"
NETWORK_METHODS = ["encode", "decode", "impute", "sample", "predict", "predict_proba"]


def compute_psnr(actual, expected, peak):
    return -10 * np.log10(np.mean(((actual - expected.astype(float)) / peak) ** 2))


def add_noise(x, std):
    return x + np.random.default_rng(0).normal(0, std, x.shape)


@pytest.fixture(scope="module")
def masking_model(digits):
    return train(digits, Config(hidden=64, epochs=40)).model


@pytest.fixture(scope="module")
def gaussian_model(digits):
    return train(
        digits.train.x, Config(corruption="gaussian", noise=0.4, hidden=64, epochs=60)
    ).model


@pytest.fixture(scope="module")
def table_model(table):
    return train(table.assign(dose=0.002), Config(architecture="dense", hidden=32, epochs=10)).model


def test_gaussian_noise_is_not_clipped_before_encoding(gaussian_model, digits):
    x, (layer,) = add_noise(digits.test.x, 6.4), gaussian_model.params["layers"]
    logits = x.reshape(-1, 64) / 16 @ layer["encoder"]["kernel"] + layer["encoder"]["bias"]
    np.testing.assert_allclose(gaussian_model.encode(x), 1 / (1 + np.exp(-logits)), atol=0.03)


def test_denoise_handles_clipped_and_unclipped_noise(gaussian_model, digits):
    x = digits.test.x
    for noisy_images in (add_noise(x, 6.4), add_noise(x, 6.4).clip(0, 16)):
        assert (
            compute_psnr(gaussian_model.denoise(noisy_images), x, 16)
            > 15
            > compute_psnr(x.mean(0), x, 16) + 2
        )


@pytest.mark.optimized
def test_mnist_denoising_exceeds_19_5_db(real_data):
    x = load_dataset("mnist", data_dir=real_data).train.x
    model = train(x[:9000], Config(corruption="gaussian", noise=0.4)).model
    noisy_images = add_noise(x[-1000:], 102)
    for inputs in (noisy_images, noisy_images.clip(0, 255).astype(np.uint8)):
        assert compute_psnr(model.denoise(inputs), x[-1000:], 255) > 19.5


def test_impute_works_without_missing_values_in_training(gaussian_model, digits):
    x = digits.test.x.astype(float)
    missing_mask = np.random.default_rng(0).random(x.shape) < 0.3
    imputed_images = gaussian_model.impute(np.where(missing_mask, np.nan, x))
    assert (
        np.square(imputed_images - x)[missing_mask].mean()
        < 0.6 * np.square(x.mean(0) - x)[missing_mask].mean()
    )


@pytest.mark.parametrize("corruption", [None, "salt_pepper"])
def test_denoise_preserves_brightness_of_clean_images(corruption):
    patches = skimage.util.view_as_windows(skimage.data.camera(), 8, 12).reshape(-1, 8, 8)
    model = train(patches[::2], Config(corruption=corruption, hidden=64, epochs=100)).model
    denoised_patches, expected_patches = model.denoise(patches[1::2]), patches[1::2]
    assert (
        abs(denoised_patches.mean() - expected_patches.mean()) < 4
        and compute_psnr(denoised_patches, expected_patches, 255) > 23
    )
    masked_patches = expected_patches * (
        np.random.default_rng(0).random(expected_patches.shape) > 0.3
    )
    assert corruption or compute_psnr(model.denoise(masked_patches), expected_patches, 255) > 21


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda x: x / 16, "far smaller"),
        (lambda x: x * 257.0, "far larger"),
        (lambda x: add_noise(x, 6.4), "--corruption=gaussian"),
        (lambda x: add_noise(x, 6.4).clip(0, 16), "--corruption=gaussian"),
    ],
)
def test_shifted_images_are_rejected_except_by_score(masking_model, digits, transform, message):
    x = transform(digits.test.x)
    for method in (
        masking_model.predict,
        masking_model.encode,
        masking_model.denoise,
        masking_model.impute,
    ):
        with pytest.raises(DaeError, match=message):
            method(x)
    assert np.isfinite(masking_model.score(x)).all() and len(
        masking_model.unchecked().predict(x)
    ) == len(x)


def test_shift_check_accepts_single_class_and_partial_images(masking_model, digits):
    x = digits.test.x.astype(float)
    for label in range(10):
        assert (masking_model.predict(x[digits.test.y == label]) == label).mean() > 0.8
    x[:, :, 1:7] = np.nan
    assert np.isfinite(masking_model.impute(x)).all()


@pytest.mark.parametrize("factor", [1e-3, 0.2, 1e3])
def test_shift_error_names_rescaled_column(table_model, table, factor):
    with pytest.raises(DaeError, match=r"column 'mass' is far .* model.unchecked"):
        table_model.impute(table.assign(dose=0.002, mass=table.mass * factor))


def test_shift_check_rejects_single_rescaled_image(masking_model, digits):
    with pytest.raises(DaeError, match="far smaller"):
        masking_model.predict(digits.test.x[:1] / 255)


def test_shift_check_rejects_scale_and_sign_changes_but_accepts_subgroups():
    rng = np.random.default_rng(0)
    x = np.column_stack(
        [rng.integers(0, 4, 900) * 70.0, rng.normal(-120, 2, 900), rng.integers(9, 17, 900)]
    )
    x[:8, 2] = 1
    model = train(x, Config(architecture="dense", hidden=8, epochs=1)).model
    for factors in ([1e-3, 1, 1], [1, -1, 1]):
        with pytest.raises(DaeError, match="far smaller"):
            model.encode(x * factors)
    assert len(model.encode(x[:8])) == 8


def test_outlier_outputs_are_independent_of_batch(masking_model, digits):
    x = digits.test.x.astype(float)
    x[0] *= 50
    for method in (
        masking_model.score,
        masking_model.encode,
        masking_model.denoise,
        masking_model.predict_proba,
    ):
        np.testing.assert_array_equal(method(x[:1])[0], method(x)[0])


def test_cli_checks_shift_over_all_chunks(masking_model, digits, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(common, "_VALUES_PER_CHUNK", 5000)
    save_model(masking_model, tmp_path / "model")
    paths = {"model": "model", "data": "x.npy", "output": "o.npy"}
    arguments = ["predict", *(f"--{flag}={tmp_path / name}" for flag, name in paths.items())]
    np.save(tmp_path / "x.npy", digits.test.x / 16)
    assert main(arguments) == 1 and not (tmp_path / "o.npy").exists()
    assert (
        "--nocheck_inputs" in capsys.readouterr().err
        and main([*arguments, "--nocheck_inputs"]) == 0
    )
    np.save(tmp_path / "x.npy", np.concatenate([digits.test.x[:50] / 16, digits.test.x]))
    assert main(arguments) == 0


@pytest.mark.parametrize("dose", [0.02, 0.0021, -5e6])
def test_change_in_constant_column_increases_score(table_model, table, dose):
    original_table, modified_table = (table.assign(dose=value) for value in (0.002, dose))
    np.testing.assert_allclose(
        table_model.score(modified_table) - table_model.score(original_table), 100
    )
    np.testing.assert_array_equal(
        table_model.encode(modified_table), table_model.encode(original_table)
    )


@pytest.mark.parametrize(("row_count", "column_count"), [(200, 100), (60, 300)])
@pytest.mark.slow
@pytest.mark.optimized
def test_outliers_in_wide_table_score_highest(row_count, column_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 5)) @ rng.normal(size=(5, column_count)) + rng.normal(
        size=(row_count, column_count)
    )
    x[:3] = rng.normal(0, 1.6, (3, column_count))
    x[0] *= 1.7
    x[rng.random(x.shape) < 0.02] = np.nan
    assert set(np.argsort(train(pd.DataFrame(x)).model.score(x))[-3:]) == {0, 1, 2}


def test_defaults_keep_units_active_on_bright_noisy_images():
    x = add_noise(load_dataset("rect-generated").train.x, 0.4)
    assert train(x, Config(hidden=64, epochs=60)).rows[0]["live_units"] > 32


def test_defaults_keep_units_active_in_short_run_of_wide_layer():
    x = load_dataset("rect-generated").train.x[:512]
    assert train(x, Config(hidden=2048, epochs=1)).rows[0]["live_units"] > 2000


def test_collapsed_run_is_marked_and_never_selected(digits):
    settings = {"hidden": 64, "epochs": 30, "distance": "cross_entropy"}
    result = train(digits.train.x, Config(lam=[0.01, 100], **settings), keep_models=True)
    assert [row["status"] for row in result.rows] == ["collapsed", "ok"]
    assert result.models[0] is None and result.rows[0]["live_units"] < 3
    with pytest.raises(DivergedError, match="Every run collapsed"):
        train(digits.train.x, Config(lam=0.01, **settings))


@pytest.mark.parametrize(
    ("model_name", "method_names", "message"),
    [
        (
            "denoiser",
            [*NETWORK_METHODS, "score", "p_values", "explain", "score_map"],
            "denoise",
        ),
        ("detector", [*NETWORK_METHODS, "denoise"], "detector|labels"),
    ],
)
def test_inapplicable_methods_raise_dae_error(model_name, method_names, message):
    model = load_model(FORMAT_DIRECTORY / model_name)
    x = pd.read_csv(FORMAT_DIRECTORY / "table.csv")
    for name in method_names:
        arguments = {"decode": (np.zeros((1, 4)),), "sample": (x, 2)}.get(name, (x,))
        with pytest.raises(DaeError, match=message):
            getattr(model, name)(*arguments)
