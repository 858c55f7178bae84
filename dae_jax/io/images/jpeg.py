"""Reads JPEG files, and writes copies that preserve the metadata segments and trailing data."""

import io
import itertools
import pathlib
import re
from typing import Any, cast

import numpy as np
from PIL import Image, JpegImagePlugin, TiffImagePlugin

from dae_jax.io.images.raster import ImageFile, Raster, check_size

_QUALITY = 95
# The sum of libjpeg's luminance quantisation table at `_QUALITY`.
_QUANTISATION_SUM = 369
_SOI_MARKER, _EOI_MARKER = b"\xff\xd8", b"\xff\xd9"
# Matches a marker, except stuffed zeros, restart markers and padding, which occur within a scan.
_MARKER_PATTERN = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_METADATA_MARKERS = {*range(0xE0, 0xF0), 0xFE}
_MP_ENTRY_TAG = 0xB002


def read_image(path: pathlib.Path) -> ImageFile:
    """Returns the raster of the JPEG file at `path`, and a writer for modified copies."""
    data = path.read_bytes()
    with cast(Any, Image.open(path, formats=["JPEG"])) as image:
        check_size(path, image.width * image.height)
        samples = np.atleast_3d(np.asarray(image))[None]
        mode, size, options = image.mode, image.size, _get_encoder_options(image)
    metadata, _, trailer = _split_segments(data)

    def write_copy(output_path: pathlib.Path, new_samples: list[np.ndarray]) -> list[str]:
        buffer = io.BytesIO()
        Image.frombytes(mode, size, new_samples[0].tobytes()).save(buffer, "JPEG", **options)
        new_metadata, pixel_data, _ = _split_segments(buffer.getvalue())
        segments = list(metadata)
        # The Adobe segment declares the colour transform, so it is taken from the new encoding.
        if adobe_segments := list(filter(_is_adobe_segment, new_metadata)):
            segments = [*itertools.filterfalse(_is_adobe_segment, segments), *adobe_segments]
        image_length = len(_SOI_MARKER) + sum(map(len, segments)) + len(pixel_data)
        warning_messages = []
        for index, segment in enumerate(segments):
            if segment[4:8] == b"MPF\0":
                old_distance = len(data) - len(trailer) - data.index(segment)
                offset_delta = sum(map(len, segments[index:])) + len(pixel_data) - old_distance
                segments[index] = _update_mpf_index(segment, image_length, offset_delta)
                warning_messages = ["Copied the additional images (MPF) without denoising them."]
        output_path.write_bytes(b"".join([_SOI_MARKER, *segments, pixel_data, trailer]))
        return warning_messages

    return ImageFile([Raster(samples, samples.shape[-1])], write_copy)


def _get_encoder_options(image: Any) -> dict[str, Any]:
    """Returns `Image.save` options that match the encoding of `image`, at `_QUALITY` or higher."""
    # As in libjpeg: JFIF implies YCbCr; otherwise use the Adobe segment, or the component IDs.
    has_rgb_ids = bytes(layer[0] for layer in image.layer) == b"RGB"
    transform = image.info.get("adobe_transform", 0 if has_rgb_ids else 1)
    is_rgb = image.mode == "RGB" and "jfif" not in image.info and transform == 0
    tables = list(image.quantization.values())
    is_higher_quality = tables and sum(tables[0]) < _QUANTISATION_SUM
    return {
        "keep_rgb": is_rgb,
        "subsampling": 0 if is_rgb else max(0, JpegImagePlugin.get_sampling(image)),
        "progressive": "progressive" in image.info,
    } | ({"qtables": tables} if is_higher_quality else {"quality": _QUALITY})


def _split_segments(data: bytes) -> tuple[list[bytes], bytes, bytes]:
    """Returns the JPEG file content `data` split into three parts.

    The parts are the list of application and comment segments, the remaining bytes of the image
    after its start-of-image marker, and the bytes after its end-of-image marker.
    """
    metadata, pixel_data, offset = [], [], len(_SOI_MARKER)
    while (marker := _MARKER_PATTERN.search(data, offset)) and marker[0] != _EOI_MARKER:
        end = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        if marker[0][1] in _METADATA_MARKERS:
            pixel_data.append(data[offset : marker.start()])
            metadata.append(data[marker.start() : end])
        else:
            pixel_data.append(data[offset:end])
        offset = end
    end = marker.end() if marker else len(data)
    return metadata, b"".join([*pixel_data, data[offset:end]]), data[end:]


def _is_adobe_segment(segment: bytes) -> bool:
    return segment[1] == 0xEE and segment[4:9] == b"Adobe"


def _update_mpf_index(segment: bytes, image_length: int, offset_delta: int) -> bytes:
    """Returns the Multi-Picture Format (MPF) `segment`, updated for a re-encoded primary image.

    Args:
        segment: The segment that lists the length and offset of each image in the file.
        image_length: The new length of the primary image, in bytes.
        offset_delta: The number of bytes to add to the offset of each other image.
    """
    stream = io.BytesIO(segment[8:])
    directory = TiffImagePlugin.ImageFileDirectory_v2(stream.read(8))
    stream.seek(directory.next)
    directory.load(stream)
    entry_bytes = directory.get(_MP_ENTRY_TAG, b"")
    dtype = "<u4" if directory.prefix == b"II" else ">u4"
    # Each entry has attributes, a length, an offset from the index, and dependent images.
    entries = np.frombuffer(entry_bytes, dtype).reshape(-1, 4).astype(np.int64)
    entries[:1, 1] = image_length
    entries[1:, 2] += offset_delta
    return segment.replace(entry_bytes, entries.astype(dtype).tobytes())
