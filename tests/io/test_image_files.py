import imagecodecs
import numpy as np
import pandas as pd
import pytest
import skimage.data
import tifffile
from PIL import Image
from scipy.ndimage import gaussian_filter

from dae_jax import Config, DaeError
from dae_jax.io import image_files
from dae_jax.io.images import raster
from dae_jax.signals import collection, noise_estimation, tiles
from dae_jax.signals.normalization import IntensityNormalizer

CAMERA = skimage.data.camera().astype(float)


def make_pixels(shape, dtype):
    max_value = 60000 if dtype == "u2" else 250
    return (np.random.default_rng(0).random(shape) * max_value).astype(dtype)


@pytest.mark.parametrize(
    "name, shape, dtype",
    [
        ("a.png", (9, 7), "u1"), ("a.PNG", (9, 7), "u2"), ("a.png", (9, 7, 2), "u1"),
        ("a.png", (9, 7, 4), "u1"), ("a.png", (9, 7, 3), "u2"), ("a.png", (9, 7, 4), "u2"),
        ("a.tif", (9, 7), "f4"), ("a.tiff", (3, 9, 7), "u2"), ("a.tif", (2, 5, 9, 7), "i2"),
        ("a.tif", (9, 7, 4), "u1"), ("a.tif", (2, 9, 7, 3), "f4"),
    ],
)  # fmt: skip
def test_write_preserves_shape_dtype_and_alpha(tmp_path, name, shape, dtype):
    original_pixels, path, is_png = (
        make_pixels(shape, dtype),
        tmp_path / name,
        "png" in name.lower(),
    )
    if is_png:
        path.write_bytes(imagecodecs.png_encode(original_pixels))
    else:
        photometric = "rgb" if shape[-1] < 5 else "minisblack"
        tifffile.imwrite(
            path,
            original_pixels,
            photometric=photometric,
            compression="zlib" if "f" in dtype else "lzw",
        )
    source_image = image_files.read_image_file(path)
    ((values, _),) = source_image.stacks
    assert values.shape[1:] == (9, 7, 3 if shape[-1] in (3, 4) else 1)
    source_image.write_copy(path, [values // 2])
    expected_pixels = original_pixels // 2
    if shape[-1] in (2, 4):
        expected_pixels[..., -1] = original_pixels[..., -1]
    actual_pixels = imagecodecs.png_decode(path.read_bytes()) if is_png else tifffile.imread(path)
    np.testing.assert_array_equal(actual_pixels, expected_pixels, strict=True)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_write_preserves_exif_orientation(tmp_path, name):
    exif, path = Image.Exif(), tmp_path / name
    exif[274] = 6
    Image.fromarray(make_pixels((9, 7, 3), "u1")).save(path, exif=exif)
    source_image = image_files.read_image_file(path)
    source_image.write_copy(path, [source_image.stacks[0].values])
    with Image.open(path) as image:
        assert image.getexif()[274] == 6
    assert image_files.read_image_file(path).stacks[0].values.shape == (1, 9, 7, 3)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.bmp", "a.webp"])
def test_read_error_names_corrupt_or_oversized_file(tmp_path, name, monkeypatch):
    path = tmp_path / name
    Image.fromarray(make_pixels((90, 70), "u1")).save(path)
    with monkeypatch.context() as patch, pytest.raises(DaeError, match=f"{name} is over the limit"):
        patch.setattr(raster, "MAX_PIXELS", 6000)
        image_files.read_image_file(path)
    for length in (path.stat().st_size // 2, 0):
        path.write_bytes(path.read_bytes()[:length])
        with pytest.raises(DaeError, match=f"Cannot read .*{name}"):
            image_files.read_image_file(path)


def make_tiles(data, targets=None, **settings):
    inputs = collection.open_collection(data, Config(**settings))
    if targets is not None:
        targets = collection.match_targets(
            inputs, collection.open_collection(targets, Config(**settings))
        )
    return tiles.extract_tiles(inputs, targets, True)


def test_tiles_are_bounded_paired_and_disjoint_from_validation(monkeypatch):
    images = [
        np.arange(height * 90.0).reshape(height, 90) + 1e5 * height
        for height in (30, *range(100, 120))
    ]
    monkeypatch.setattr(tiles, "_MAX_VALUE_COUNT", 40 * 2 * 64**2)
    tile_set = make_tiles(images, [-image for image in images])
    assert 25 < len(tile_set.train) < 50 and (tile_set.train.sum(-1) == 0).all()
    assert len(tile_set.held_out) == 2 and not np.isin(tile_set.valid, tile_set.train).any()
    with pytest.raises(DaeError, match="target of item 1 has the shape"):
        make_tiles(images[:2], [images[0], images[0]])


def test_array_layout_and_signal_columns_are_inferred():
    layouts = {(500,): "signal", (500, 2): "signal", (40, 60, 3): "image", (9, 28, 28): "images"}
    assert {shape: collection.infer_layout(shape) for shape in layouts} == layouts
    with pytest.raises(DaeError, match="set layout"):
        collection.infer_layout((200, 300))
    times = np.arange(300) / 100
    table = pd.DataFrame(
        {"t": times, "n": range(300), "v": np.sin(9 * times), "unit": "mV", "gain": 2}
    )
    assert [column.name for column in collection.select_signal_columns(table, Config())] == ["v"]


def estimate_noise(image, layout="image"):
    tile_set = make_tiles(image, layout=layout)
    return noise_estimation.fit_noise_model(IntensityNormalizer.fit(tile_set.train), tile_set, None)


@pytest.mark.parametrize("sigma, is_quantised", [(8, False), (25, False), (25, True), (50, False)])
def test_gaussian_noise_std_is_estimated(sigma, is_quantised):
    noisy_image = CAMERA + np.random.default_rng(0).normal(0, sigma, CAMERA.shape)
    normalizer = estimate_noise(
        noisy_image.clip(0, 255).round().astype(np.uint8) if is_quantised else noisy_image
    )
    assert (
        normalizer.noise[0] == pytest.approx(sigma, rel=0.05)
        and not normalizer.variance_slope.any()
    )


def test_poisson_gaussian_variance_is_stabilised_with_unbiased_inverse():
    rng = np.random.default_rng(0)
    normalizer = estimate_noise(4.0 * rng.poisson(CAMERA / 4) + rng.normal(0, 5, CAMERA.shape))
    assert normalizer.variance_slope[0] * normalizer.noise[0] ** 2 == pytest.approx(4, rel=0.15)
    for intensity in (40, 220):
        normalized_values = normalizer.apply(
            4.0 * rng.poisson(intensity / 4, (50_000, 1)) + rng.normal(0, 5, (50_000, 1))
        )
        assert normalized_values.std() == pytest.approx(
            normalizer.noise[0] / normalizer.scale[0], rel=0.08
        )
        assert normalizer.invert(normalized_values.mean(0))[0] == pytest.approx(intensity, abs=0.3)


def test_noise_that_violates_model_assumptions_is_rejected():
    white_noise = np.random.default_rng(0).normal(0, 25, CAMERA.shape)
    cases = [
        (CAMERA + 2 * gaussian_filter(white_noise, 0.7), "image", "neighbours share"),
        ((CAMERA + white_noise)[..., None] * [1, 0.9, 0.8], "image", "channels share"),
        (white_noise.ravel(), "signal", "unrelated"),
        (
            np.stack([CAMERA + white_noise, CAMERA + white_noise / 5] * 2),
            "images",
            "times the noise",
        ),
    ]
    for data, layout, expected_message in cases:
        with pytest.raises(DaeError, match=expected_message):
            estimate_noise(data, layout)


def test_minority_image_format_does_not_change_data_range_or_channels():
    rgb_image = make_pixels((64, 64, 3), "u1")
    inputs = collection.open_collection(
        [rgb_image, rgb_image, make_pixels((64, 64), "u2")], Config()
    )
    tile_set = tiles.extract_tiles(inputs, None, False)
    assert (
        tile_set.data_range == 255
        and tile_set.train.shape == (3, 64, 64, 3)
        and tile_set.train.max() < 255
    )
