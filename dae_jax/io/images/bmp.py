"""Reads BMP files, and writes copies in which the pixel array is replaced."""

import pathlib
from typing import Any, cast

import numpy as np
from PIL import Image

from dae_jax.io.images.raster import ImageFile, Raster, check_size, pack_rows

# The bit width of a palette index or grey value, by Pillow raw mode.
_INDEX_BITS = {"1": 1, "P;1": 1, "P;4": 4, "P": 8, "L": 8}
# The bit widths of the red, green and blue fields of a 16-bit pixel, by Pillow raw mode.
_FIELD_BITS = {"BGR;15": (5, 5, 5), "BGR;16": (5, 6, 5)}


def read_image(path: pathlib.Path) -> ImageFile:
    """Returns the raster of the BMP file at `path`, and a writer for modified copies."""
    with cast(Any, Image.open(path, formats=["BMP"])) as image:
        check_size(path, image.width * image.height)
        decoder, _, offset, decoder_args = image.tile[0]
        samples = np.atleast_3d(np.asarray(image)).astype(np.uint8)[None]
        flat_palette = image.getpalette() if image.mode == "P" else None
    raw_mode, row_step = decoder_args[0], decoder_args[-1]
    palette = np.array(flat_palette, np.uint8).reshape(-1, 3) if flat_palette else None
    raster = Raster(samples, min(3, samples.shape[-1]), _INDEX_BITS.get(raw_mode), palette=palette)

    def write_copy(output_path: pathlib.Path, new_samples: list[np.ndarray]) -> list[str]:
        data, pixels = bytearray(path.read_bytes()), new_samples[0][0, ::row_step]
        if decoder == "raw":
            rows = np.frombuffer(data, np.uint8, len(pixels) * decoder_args[1], offset)
            _store_rows(rows.reshape(len(pixels), -1), pixels, raw_mode)
            output_path.write_bytes(data)
            return []
        output_path.write_bytes(_replace_run_length_data(data, offset, pixels[..., 0]))
        return ["Dropped the run-length compression, which has no encoder."]

    return ImageFile([raster], write_copy)


def _store_rows(rows: np.ndarray, pixels: np.ndarray, raw_mode: str) -> None:
    """Encodes `pixels` into the byte array `rows` in place, without changing padding or alpha.

    Args:
        rows: The BMP pixel array, of shape [height, bytes_per_row].
        pixels: The new samples, of shape [height, width, samples].
        raw_mode: The Pillow raw mode, which names the byte layout of a pixel.
    """
    width = pixels.shape[1]
    if raw_mode in _INDEX_BITS:
        packed_rows = pack_rows(pixels[..., 0], _INDEX_BITS[raw_mode])
        rows[:, : packed_rows.shape[1]] = packed_rows
    elif raw_mode in _FIELD_BITS:
        bit_widths = np.array(_FIELD_BITS[raw_mode])
        fields = (pixels / 255 * (2**bit_widths - 1)).round().astype(int)
        words = (fields << [bit_widths[1] + bit_widths[2], bit_widths[2], 0]).sum(-1)
        rows[:, : 2 * width] = words.astype("<u2").view(np.uint8)
    else:
        pixel_size = len(raw_mode)
        for channel, start in enumerate(map(raw_mode.index, "RGB")):
            rows[:, start : pixel_size * width : pixel_size] = pixels[..., channel]


def _replace_run_length_data(data: bytearray, offset: int, indices: np.ndarray) -> bytearray:
    """Returns the BMP file content `data`, modified in place to store uncompressed pixels.

    The run-length encoded pixel array at byte `offset` is replaced by the palette indices
    `indices`, of shape [height, width], and the header fields are updated.
    """

    def read_field(start: int, length: int = 4) -> int:
        return int.from_bytes(data[start : start + length], "little")

    rows = pack_rows(indices, read_field(28, 2))
    pixel_data = np.pad(rows, [(0, 0), (0, -rows.shape[1] % 4)]).tobytes()
    old_length = read_field(34) or len(data) - offset
    length_delta = len(pixel_data) - old_length
    # Header fields by byte offset: file length, compression method and pixel array length.
    header_fields = {2: len(data) + length_delta, 30: 0, 34: len(pixel_data)}
    # A version 5 header points to a colour profile, which may follow the pixels.
    if read_field(14) == 124 and 14 + read_field(126) > offset:
        header_fields[126] = read_field(126) + length_delta
    for start, value in header_fields.items():
        data[start : start + 4] = value.to_bytes(4, "little")
    data[offset : offset + old_length] = pixel_data
    return data
