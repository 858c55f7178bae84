"""Property tests: denoising an image file changes only its pixel values, or prints a warning.

Each seed generates a file. A stub denoiser halves its intensities, and Pillow or tifffile decodes
the input and the output.
"""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from dae_jax.cli.denoise_images import denoise_files

ICC_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
XMP = b"<x:xmpmeta xmlns:x='adobe:ns:meta/'>rights</x:xmpmeta>"
SEEDS = range(60)


@pytest.fixture
def run_command(tmp_path, capsys):
    """Returns a function that denoises an image's bytes and returns (output bytes, stderr)."""

    def denoise_bytes(data):
        # The extension mismatches most formats, to check that the signature selects the reader.
        input_path, output_path = tmp_path / "input.jpg", tmp_path / "output.jpg"
        input_path.write_bytes(data)
        denoise_files(halve_values, {input_path: output_path})
        return output_path.read_bytes(), capsys.readouterr().err

    return denoise_bytes


def choose_option(rng, *options):
    return options[rng.integers(len(options))]


def halve_values(values, *_):
    return values // 2


def draw_subset(rng, options):
    return {name: value for name, value in options.items() if rng.random() < 0.6}


def draw_smooth_pixels(rng, shape):
    """Returns a uint8 gradient image of `shape` [height, width, samples].

    `rng` draws the offset of each channel. The image is smooth, so lossy codecs barely change it.
    """
    rows, columns, _ = np.indices(shape)
    return (rng.integers(30, 120, shape[-1]) + rows + columns).astype(np.uint8)


def make_exif():
    exif = Image.Exif()
    exif.update({274: 6, 315: "A. User"})
    exif.get_ifd(0x8825)[1] = "N"
    return exif.tobytes()


def draw_tiff(rng):
    """Returns the bytes of a random TIFF file, and the absolute error that its codec may cause.

    `rng` selects the file's format options and pixel values.
    """
    variant = choose_option(rng, "plain", "plain", "shaped", "ome", "imagej")
    dtype, bit_depth = choose_option(
        rng, ("u1", 8), ("u1", 4), ("u2", 16), ("u2", 10), ("u2", 12), ("u2", 14), ("i2", 16),
        ("f4", 32), ("f8", 64), ("u4", 32),
    )  # fmt: skip
    sample_count, compression, tolerance = choose_option(rng, 1, 1, 2, 3, 4, 5), None, 0
    if variant == "imagej":
        (dtype, bit_depth), sample_count = choose_option(rng, ("u1", 8), ("u2", 16), ("f4", 32)), 1
    is_planar = sample_count > 1 and choose_option(rng, False, True)
    options = {"photometric": "rgb" if sample_count in (3, 4) else "minisblack"}
    if bit_depth == 8 * np.dtype(dtype).itemsize:
        byte_codecs = [None, "zlib", "lzw", "packbits", "zstd", "lzma", "lerc"]
        image_codecs = ["png", "jpeg2000", "jpegxl"] * (dtype in ("u1", "u2") and sample_count < 4)
        image_codecs += ["jpeg"] * 6 * (dtype == "u1" and sample_count in (1, 3))
        compression = choose_option(rng, *byte_codecs, *image_codecs)
        options["predictor"] = compression in ("zlib", "lzw") and choose_option(rng, False, True)
    shape = (*rng.integers(17, 50, 2), sample_count)
    frames = rng.integers(2 ** min(bit_depth, 15), size=(choose_option(rng, 1, 3), *shape)).astype(
        dtype
    )
    if compression == "jpeg":
        frames, tolerance = np.stack([draw_smooth_pixels(rng, shape) for _ in frames]), 4
    if sample_count > 1:
        options["planarconfig"] = "separate" if is_planar else "contig"
    frames = np.moveaxis(frames, -1, 1) if is_planar else frames
    frames = frames if sample_count > 1 else frames[..., 0]
    options |= {"bitspersample": bit_depth if bit_depth < 16 else None, "compression": compression}
    options |= draw_subset(rng, {"rowsperstrip": 16, "iccprofile": ICC_PROFILE})
    options |= draw_subset(rng, {"resolution": (3.5, 7), "tile": (16, 32)})
    extra_tags = [(274, "H", 1, 6), (700, "B", len(XMP), XMP), (33550, "d", 3, (10, 10, 0))]
    byte_order, buffer = (
        "<" if compression == "lerc" else choose_option(rng, "<", ">"),
        io.BytesIO(),
    )
    is_bigtiff = variant != "imagej" and choose_option(rng, False, True)
    variant_flags = {"ome": variant == "ome", "imagej": variant == "imagej"}
    with tifffile.TiffWriter(
        buffer, byteorder=byte_order, bigtiff=is_bigtiff, **variant_flags
    ) as writer:
        if variant == "plain":
            for index, frame in enumerate(frames):
                tags = [*extra_tags, (285, "s", 0, f"page {index}"), (65001, "I", 1, index)]
                writer.write(frame, metadata=None, extratags=tags, **options)
        else:
            metadata = {"PhysicalSizeX": 0.3, "unit": "um"}
            writer.write(frames, metadata=metadata, extratags=extra_tags, **options)
    return buffer.getvalue(), tolerance


def read_tiff(data):
    """Returns the metadata, the samples and the alpha channel count of the TIFF content `data`.

    The metadata omits the offsets and byte counts of strips and tiles, which a rewrite changes.
    """
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        pages = [page.aspage() for page in file.pages]
        tags = [
            [
                (tag.code, tag.dtype, tag.value)
                for tag in page.tags
                if tag.code not in (273, 279, 324, 325)
            ]
            for page in pages
        ]
        series = [(series.kind, series.axes, series.shape) for series in file.series]
        samples = [np.moveaxis(page.asarray(squeeze=False), 0, -1) for page in pages]
        samples = np.reshape(samples, (-1, pages[0].samplesperpixel))
        alpha_count = sum(map(bool, pages[0].extrasamples))
        return (file.byteorder, file.is_bigtiff, series, tags), samples, alpha_count


def test_tiff_round_trip_changes_only_pixel_values(run_command):
    for seed in range(2 * len(SEEDS)):
        data, tolerance = draw_tiff(np.random.default_rng(seed))
        output, messages = run_command(data)
        (metadata, samples, alpha_count), (actual_metadata, actual, _) = map(
            read_tiff, (data, output)
        )
        assert (actual_metadata, actual.dtype, messages) == (metadata, samples.dtype, ""), seed
        samples[:, : samples.shape[1] - alpha_count] //= 2
        assert np.abs(actual.astype(float) - samples).max() <= tolerance, seed


def make_png_chunk(name, payload):
    return struct.pack(">I", len(payload)) + name + payload + zlib.crc32(name + payload).to_bytes(4)


def encode_scanlines(pixels, bit_depth, is_interlaced):
    """Returns `pixels` as an unfiltered PNG zlib stream with `bit_depth` bits per sample."""
    passes = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
    passes = [*passes, (1, 0, 2, 1)] if is_interlaced else [(0, 0, 1, 1)]
    rows = [row for y, x, dy, dx in passes for row in pixels[y::dy, x::dx] if row.size]
    bit_strings = ["".join(f"{value:0{bit_depth}b}" for value in row.ravel()) for row in rows]
    padded_rows = [row + "0" * (-len(row) % 8) for row in bit_strings]
    return zlib.compress(
        b"".join(b"\0" + int(row, 2).to_bytes(len(row) // 8) for row in padded_rows)
    )


def test_png_round_trip_changes_only_pixel_values(run_command):
    chunks = {
        b"gAMA": (45455).to_bytes(4), b"pHYs": struct.pack(">IIB", 2835, 1000, 1),
        b"iCCP": b"sRGB\0\0" + zlib.compress(ICC_PROFILE), b"eXIf": make_exif()[6:],
        b"tEXt": b"Copyright\0A. User", b"iTXt": b"XML:com.adobe.xmp\0\0\0\0\0" + XMP,
        b"prVt": b"private", b"dSIG": b"signature",
    }  # fmt: skip
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        colour_type, sample_count = choose_option(rng, (0, 1), (2, 3), (3, 1), (4, 2), (6, 4))
        bit_depth = choose_option(rng, *{0: (1, 2, 4, 8, 16), 3: (8,)}.get(colour_type, (8, 16)))
        (height, width), is_interlaced = rng.integers(2, 14, 2), choose_option(rng, False, True)
        pixels = rng.integers(2**bit_depth, size=(height, width, sample_count))
        expected = pixels.copy()
        expected[..., : 3 if sample_count > 2 else 1] //= 2
        header = struct.pack(">IIBBxx?", width, height, bit_depth, colour_type, is_interlaced)
        header_chunks = {b"IHDR": header} | draw_subset(rng, chunks)
        if colour_type == 3:
            header_chunks[b"PLTE"] = np.outer(range(256), [0, 1, 1]).astype(np.uint8).tobytes()
        has_signature = b"dSIG" in header_chunks
        prefix = b"\x89PNG\r\n\x1a\n" + b"".join(
            make_png_chunk(*item) for item in header_chunks.items()
        )
        suffix = make_png_chunk(b"tEXt", b"Late\0text") + make_png_chunk(b"IEND", b"") + b"trailer"
        source_bytes, expected_bytes = (
            prefix
            + make_png_chunk(b"IDAT", encode_scanlines(values, bit_depth, is_interlaced))
            + suffix
            for values in (pixels, expected)
        )
        output, messages = run_command(source_bytes)
        prefix = prefix.replace(make_png_chunk(b"dSIG", b"signature"), b"")
        assert output.startswith(prefix) and output.endswith(suffix), seed
        assert (
            "input.jpg: Dropped the digital signature" in messages
            if has_signature
            else not messages
        )
        actual_pixels, expected_pixels = map(imagecodecs.png_decode, (output, expected_bytes))
        assert np.array_equal(actual_pixels, expected_pixels), seed


def draw_pillow_options(rng, image_format):
    """Returns random Pillow settings for saving an image in `image_format`, drawn from `rng`.

    The result is the image mode, the `Image.save` options, and the tolerated mean pixel error.
    """
    metadata = draw_subset(rng, {"exif": make_exif(), "icc_profile": ICC_PROFILE, "xmp": XMP})
    if image_format == "BMP":
        return choose_option(rng, "L", "RGB", "RGBA", "P"), {"dpi": (300, 150)}, 0
    if image_format == "WEBP":
        is_lossless = choose_option(rng, False, True)
        options = metadata | {"lossless": is_lossless}
        return choose_option(rng, "RGB", "RGBA"), options, 0 if is_lossless else 2
    private_segment = b"\xff\xed\x00\x12Photoshop 3.0\0\0\0"
    extra_options = {
        "comment": "note",
        "dpi": (300, 150),
        "progressive": True,
        "extra": private_segment,
    }
    options = metadata | draw_subset(rng, extra_options) | {"quality": choose_option(rng, 70, 100)}
    mode = choose_option(rng, "L", "RGB", "RGB", "CMYK")
    if mode == "RGB":
        options |= choose_option(
            rng, {"keep_rgb": True}, *({"subsampling": subsampling} for subsampling in range(3))
        )
    return mode, options, 2


def read_with_pillow(data):
    with Image.open(io.BytesIO(data)) as image:
        pixels = np.atleast_3d(np.array(image))
        sampling = [layer[1:3] for layer in getattr(image, "layer", [])]
        segments = sorted(getattr(image, "applist", []))
        metadata = image.format, image.mode, image.info, image.getpalette(), sampling, segments
        return metadata, pixels


@pytest.mark.parametrize("image_format", ["JPEG", "WEBP", "BMP"])
def test_jpeg_webp_and_bmp_round_trips_change_only_pixel_values(run_command, image_format):
    for seed in SEEDS:
        rng, buffer = np.random.default_rng(seed), io.BytesIO()
        mode, options, tolerance = draw_pillow_options(rng, image_format)
        height, width = rng.integers(9, 40, 2).tolist()
        pixels = draw_smooth_pixels(rng, (height, width, len(mode)))
        image = Image.frombytes(mode, (width, height), pixels.tobytes())
        if mode == "P":
            image.putpalette(np.outer(range(256), [1, 0, 1]).astype(np.uint8).tobytes())
        image.save(buffer, image_format, **options)
        trailer = choose_option(rng, b"", b"appended video")
        output, messages = run_command(buffer.getvalue() + trailer)
        metadata, expected = read_with_pillow(buffer.getvalue())
        actual_metadata, actual = read_with_pillow(output)
        assert (actual_metadata, messages) == (metadata, "") and output.endswith(trailer), seed
        if metadata[1] == "RGBA":
            assert np.array_equal(actual[..., 3], expected[..., 3]), seed
            actual, expected = actual[..., :3], expected[..., :3]
        assert np.abs(actual.astype(float) - expected // 2).mean() <= tolerance, seed
