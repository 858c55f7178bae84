"""Tests of sample interpretation: colour spaces, bit depths, palettes, nodata and previews."""

import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from dae_jax import Config, DaeError
from dae_jax.io import image_files
from dae_jax.signals import collection, tiles

NOISE = np.random.default_rng(0).integers(256, size=(32, 48, 3), dtype=np.uint8)
RAMP = (np.add.outer(np.arange(32), 4 * np.arange(48)) + 20).astype(np.uint8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image.tif"


def read_values(path):
    ((values, _),) = image_files.read_image_file(path).stacks
    return values


def rewrite_image(path, function):
    """Overwrites the image at `path` with `function(intensities)`, and returns the warnings."""
    source_image = image_files.read_image_file(path)
    return source_image.write_copy(path, [function(values) for values, _ in source_image.stacks])


def read_rgb_pixels(path):
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB")).astype(int)


def overwrite_tags(path, **values):
    with tifffile.TiffFile(path, mode="r+") as file:
        for name, value in values.items():
            file.pages.first.tags[name].overwrite(value)


@pytest.mark.parametrize("compression", [None, "tiff_lzw", "jpeg"])
def test_ycbcr_is_denoised_as_rgb_and_converted_back(path, compression):
    Image.new("RGB", (48, 32), (200, 30, 60)).convert("YCbCr").save(path, compression=compression)
    np.testing.assert_allclose(read_values(path)[0, 5, 5], [200, 30, 60], atol=3)
    assert rewrite_image(path, lambda values: values // 2) == []
    # libtiff, through imagecodecs, converts to RGB.
    actual = imagecodecs.tiff_decode(path.read_bytes(), asrgb=True)[5, 5, :3]
    np.testing.assert_allclose(actual, [100, 15, 30], atol=3)


def test_subsampled_ycbcr_decoding_matches_libtiff(path):
    blocks = np.random.default_rng(0).integers(100, 150, (16, 24, 6), dtype=np.uint8)
    strips = iter([compress_strip(blocks[:8]), compress_strip(blocks[8:])])
    options = {"photometric": "ycbcr", "compression": "zlib", "rowsperstrip": 16}
    tifffile.imwrite(path, strips, shape=(32, 47, 3), dtype="u1", **options)
    overwrite_tags(path, YCbCrSubSampling=(2, 2))
    expected = read_rgb_pixels(path)
    np.testing.assert_allclose(read_values(path)[0], expected, atol=1)
    rewrite_image(path, lambda values: values + 10)
    np.testing.assert_allclose(read_rgb_pixels(path), expected + 10, atol=1)


def compress_strip(blocks):
    return bytes(imagecodecs.zlib_encode(blocks))


@pytest.mark.parametrize("bit_depth", [10, 12, 14])
def test_packed_samples_have_data_range_of_bit_depth(path, bit_depth):
    max_value = 2**bit_depth - 1
    tifffile.imwrite(path, RAMP.astype("u2"), bitspersample=bit_depth)
    assert image_files.read_image_file(path).stacks[0].data_range == max_value
    rewrite_image(path, lambda values: values + np.uint16(max_value))
    assert (tifffile.imread(path) == max_value).all()
    for name in ("a.png", "b.png"):
        Image.fromarray(np.full_like(RAMP, 255)).save(path.with_name(name))
    tile_set = tiles.extract_tiles(collection.open_collection(path.parent, Config()), None, False)
    assert tile_set.data_range == 255
    np.testing.assert_allclose(tile_set.train, 255, rtol=1e-6)


@pytest.mark.parametrize(
    "dtype, nodata", [("u1", 0), ("i2", -9999), ("f4", -3.4028235e38), ("f4", np.nan)]
)
def test_nodata_is_imputed_on_read_and_preserved_on_write(path, dtype, nodata):
    pixels = RAMP.astype(dtype)
    pixels[:20, :30] = pixels[25, 40] = nodata
    is_valid = pixels > 0
    tifffile.imwrite(path, pixels, extratags=[(42113, "s", 0, str(nodata))], compression="zlib")
    assert np.isin(read_values(path), RAMP[is_valid]).all()
    rewrite_image(path, lambda values: np.full_like(values, np.nan_to_num(nodata)))
    actual = tifffile.imread(path)
    np.testing.assert_array_equal(actual[~is_valid], pixels[~is_valid])
    assert np.isfinite(actual[is_valid]).all() and (actual[is_valid] != pixels[0, 0]).all()


def test_lerc_mask_is_preserved(path):
    mask = RAMP > 60
    strip = bytes(imagecodecs.lerc_encode(RAMP.astype("f4"), masks=mask))
    tifffile.imwrite(path, iter([strip]), shape=RAMP.shape, dtype="f4", compression="lerc")
    rewrite_image(path, lambda values: values / 2)
    with tifffile.TiffFile(path) as file:
        strip = path.read_bytes()[file.pages.first.dataoffsets[0] :]
    values, actual_mask = imagecodecs.lerc_decode(strip, masks=True)
    np.testing.assert_array_equal(actual_mask, mask)
    np.testing.assert_array_equal(values[mask], RAMP[mask] / 2)


def test_cloud_optimised_layout_is_invalidated_with_warning(path):
    marker = "KNOWN_INCOMPATIBLE_EDITION=NO\n "
    tifffile.imwrite(path, RAMP, compression="zlib", tile=(16, 16), description=marker + ".")
    assert "cloud-optimised" in rewrite_image(path, lambda values: values // 2)[0]
    assert b"KNOWN_INCOMPATIBLE_EDITION=YES\n" in path.read_bytes()


def test_all_nodata_file_is_copied_and_excluded_from_training(path):
    tifffile.imwrite(path, np.zeros_like(RAMP), extratags=[(42113, "s", 0, "0")])
    original_bytes = path.read_bytes()
    assert (
        rewrite_image(path, lambda values: values + 1) == [] and path.read_bytes() == original_bytes
    )
    Image.fromarray(RAMP).save(path.with_name("a.png"))
    tile_set = tiles.extract_tiles(collection.open_collection(path.parent, Config()), None, True)
    assert tile_set.train.min() == RAMP.min()


def test_png_colour_key_transparency_is_preserved(path):
    pixels = NOISE.copy()
    pixels[:5] = 7, 8, 9
    Image.fromarray(pixels).save(path, "PNG", transparency=(7, 8, 9))
    rewrite_image(path, lambda values: np.broadcast_to(np.uint8([7, 8, 9]), values.shape))
    with Image.open(path) as image:
        alpha = np.asarray(image.convert("RGBA"))[..., 3]
    assert (alpha[:5] == 0).all() and (alpha[5:] == 255).all()


def test_lookup_table_indices_are_denoised_as_intensities(path):
    table = (257 * np.array([range(256), np.zeros(256), range(255, -1, -1)])).astype("u2")
    tifffile.imwrite(path, RAMP, colormap=table, imagej=True)
    rewrite_image(path, lambda values: values // 2)
    with tifffile.TiffFile(path) as file:
        np.testing.assert_array_equal(file.asarray(), RAMP // 2)
        np.testing.assert_array_equal(file.pages.first.colormap, table)


@pytest.mark.parametrize("image_format", ["TIFF", "PNG", "BMP"])
def test_unordered_palette_is_denoised_as_rgb(path, image_format):
    Image.fromarray(NOISE).quantize(16).save(path, image_format)
    expected = read_rgb_pixels(path)
    np.testing.assert_array_equal(read_values(path)[0], expected)
    rewrite_image(path, lambda values: values[:, ::-1] ^ 1)
    np.testing.assert_array_equal(read_rgb_pixels(path), expected[::-1])


@pytest.mark.parametrize("subifd_count", [0, 1])
def test_thumbnail_is_updated_and_unrelated_preview_is_reported(path, subifd_count):
    with tifffile.TiffWriter(path, shaped=False) as writer:
        writer.write(RAMP, subifds=subifd_count)
        writer.write(RAMP[1::2, 1::2], subfiletype=1, compression="zlib")
        writer.write(NOISE[:9, :9], subfiletype=1)
    warning_messages = rewrite_image(path, lambda values: values // 2)
    assert warning_messages == ["Copied 1 of its preview images without denoising them."]
    with tifffile.TiffFile(path) as file:
        thumbnail = file.pages.first.pages[0] if subifd_count else file.pages[1]
        np.testing.assert_allclose(thumbnail.asarray(), RAMP[::2, ::2] // 2, atol=2)
        np.testing.assert_array_equal(file.pages[-1].asarray(), NOISE[:9, :9])


def test_mixed_size_pages_and_truncated_series_are_denoised(path):
    stack = np.stack([RAMP] * 5)
    with tifffile.TiffWriter(path) as writer:
        writer.write(NOISE, compression="lzw")
        writer.write(stack, truncate=True)
    rewrite_image(path, lambda values: values // 2)
    np.testing.assert_array_equal(tifffile.imread(path, series=0), NOISE // 2)
    np.testing.assert_array_equal(tifffile.imread(path, series=1), stack // 2)


def test_enlarged_segments_preserve_exif_directory(path):
    exif = Image.Exif()
    exif.get_ifd(0x8769)[0x9003] = "2020:01:02 03:04:05"
    Image.fromarray(RAMP).save(path, exif=exif.tobytes())
    with tifffile.TiffFile(path) as file:
        offset = file.pages.first.dataoffsets[0]
    strip = compress_strip(RAMP)
    path.write_bytes(path.read_bytes()[:offset] + strip + b"vendor block")
    overwrite_tags(path, Compression=8, StripByteCounts=len(strip))
    rewrite_image(path, lambda values: NOISE[None, ..., :1])
    with Image.open(path) as image:
        assert image.getexif().get_ifd(0x8769) == {0x9003: "2020:01:02 03:04:05"}
        np.testing.assert_array_equal(image, NOISE[..., 0])
    assert path.read_bytes().index(b"vendor block") == offset + len(strip)


def test_truncated_strip_is_rejected(path):
    tifffile.imwrite(path, RAMP.astype("u2"), bitspersample=12)
    path.write_bytes(path.read_bytes()[:-72])
    with pytest.raises(DaeError, match=r"image\.tif: the TIFF data is truncated"):
        image_files.read_image_file(path)


def test_compression_without_encoder_is_replaced_with_warning(path):
    Image.fromarray(RAMP > 99).save(path, compression="group4")
    assert rewrite_image(path, lambda values: 1 - values) == [
        "Replaced CCITTFAX4 compression by Deflate."
    ]
    np.testing.assert_array_equal(read_rgb_pixels(path)[..., 0] > 0, RAMP <= 99)


def test_additional_mpf_images_remain_readable(path):
    Image.fromarray(NOISE).save(path, "MPO", save_all=True, append_images=[Image.fromarray(RAMP)])
    assert "additional images" in rewrite_image(path, lambda values: values // 2)[0]
    with Image.open(path) as image:
        image.seek(1)
        np.testing.assert_allclose(np.asarray(image, int), RAMP, atol=4)


def make_bmp(bit_depth, compression, palette, pixel_data):
    """Returns the bytes of a BMP file that is 4 pixels wide and 1 pixel high.

    `bit_depth` and `compression` are header fields; `palette` and `pixel_data` are raw bytes.
    """
    offset, stream = 54 + len(palette), io.BytesIO()
    stream.write(struct.pack("<2sI4xI", b"BM", offset + len(pixel_data), offset))
    fields = 40, 4, 1, 1, bit_depth, compression, len(pixel_data), 0, 0, len(palette) // 4, 0
    stream.write(struct.pack("<IiiHHIIiiII", *fields) + palette + pixel_data)
    return stream.getvalue()


@pytest.mark.parametrize(
    "bit_depth, compression, pixel_data",
    [(4, 0, b"\x01\x23\0\0"), (8, 1, b"\x03\x01\x01\x02\0\x01"), (16, 0, bytes(range(90, 98)))],
)
def test_packed_and_compressed_bmp_is_rewritten(path, bit_depth, compression, pixel_data):
    path.write_bytes(
        make_bmp(bit_depth, compression, NOISE.tobytes()[:16] * (bit_depth < 16), pixel_data)
    )
    expected = read_rgb_pixels(path)[:, ::-1]
    warning_messages = rewrite_image(path, lambda values: values[:, :, ::-1])
    np.testing.assert_array_equal(read_rgb_pixels(path), expected)
    assert ["run-length" in message for message in warning_messages] == [True] * compression
