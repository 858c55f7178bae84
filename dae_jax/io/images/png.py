"""Reads PNG files, and writes copies that have new pixel data and preserve the other chunks."""

import pathlib
import struct
import zlib
from collections.abc import Iterator

import imagecodecs
import numpy as np

from dae_jax.errors import DaeError
from dae_jax.io.images.raster import ImageFile, Raster, check_size, pack_rows

_SIGNATURE_LENGTH = 8
_PALETTE_COLOUR_TYPE = 3
# The first row, first column, row step and column step of each Adam7 interlacing pass.
_ADAM7_PASSES = (
    (0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2),
    (1, 0, 2, 1),
)  # fmt: skip
# These chunks depend on the exact bytes of the original pixel data.
_INVALIDATED_CHUNKS = {b"iDOT": "Apple's decoding index", b"dSIG": "the digital signature"}
_MAX_IDAT_LENGTH = 2**20


def read_image(path: pathlib.Path) -> ImageFile:
    """Returns the raster of the PNG file at `path`, and a writer for modified copies.

    Raises:
        DaeError: If the file is animated or over the size limit.
    """
    data = path.read_bytes()
    chunks = list(_split_chunks(data))
    payloads = dict(chunks)
    header = payloads[b"IHDR"]
    width, height, bit_depth, colour_type, is_interlaced = struct.unpack(">IIBBxx?", header)
    check_size(path, width * height)
    if b"acTL" in payloads:
        raise DaeError(f"{path} is animated: save its frames as a TIFF stack.")
    has_palette = colour_type == _PALETTE_COLOUR_TYPE
    # Decoding as greyscale, without PLTE and tRNS, prevents expansion of the samples to RGBA.
    raw_header = header[:9] + b"\0" + header[10:] if has_palette else header
    signature = data[:_SIGNATURE_LENGTH]
    raw_chunks = [chunk for chunk in chunks if chunk[0] in (b"IDAT", b"IEND")]
    pixels = imagecodecs.png_decode(signature + _join_chunks([(b"IHDR", raw_header), *raw_chunks]))
    samples = np.atleast_3d(pixels)[None]
    if bit_depth < 8:
        samples = samples >> (8 - bit_depth)
    transparency = payloads.get(b"tRNS", b"")
    if has_palette:
        palette = np.frombuffer(payloads[b"PLTE"], np.uint8).reshape(-1, 3)
        indices = tuple(index for index, alpha in enumerate(transparency) if alpha < 255)
        raster = Raster(samples, 1, bit_depth, palette=palette, transparent_indices=indices)
    else:
        colour_count = 3 if samples.shape[-1] > 2 else 1
        colour_key = tuple(np.frombuffer(transparency, ">u2")[:colour_count].tolist()) or None
        raster = Raster(samples, colour_count, bit_depth, colour_key)

    def write_copy(output_path: pathlib.Path, new_samples: list[np.ndarray]) -> list[str]:
        stream = _encode_pixels(new_samples[0][0], bit_depth, is_interlaced)
        starts = range(0, len(stream), _MAX_IDAT_LENGTH)
        pixel_chunks = [(b"IDAT", stream[start : start + _MAX_IDAT_LENGTH]) for start in starts]
        new_chunks = [chunk for chunk in chunks if chunk[0] not in _INVALIDATED_CHUNKS]
        index = [name for name, _ in new_chunks].index(b"IDAT")
        new_chunks = [chunk for chunk in new_chunks if chunk[0] != b"IDAT"]
        new_chunks[index:index] = pixel_chunks
        trailer = data[_SIGNATURE_LENGTH + sum(12 + len(payload) for _, payload in chunks) :]
        output_path.write_bytes(signature + _join_chunks(new_chunks) + trailer)
        return [
            f"Dropped {description} ({name.decode()}), which new pixels invalidate."
            for name, description in _INVALIDATED_CHUNKS.items()
            if name in payloads
        ]

    return ImageFile([raster], write_copy)


def _split_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields the name and payload of each chunk of the PNG `data`, up to and including IEND."""
    offset, name = _SIGNATURE_LENGTH, b""
    while name != b"IEND":
        length, name = int.from_bytes(data[offset : offset + 4]), data[offset + 4 : offset + 8]
        end = offset + 8 + length
        if end + 4 > len(data):
            raise ValueError("the PNG data is truncated")
        is_critical = name[:1].isupper()
        if is_critical and zlib.crc32(data[offset + 4 : end]).to_bytes(4) != data[end : end + 4]:
            raise ValueError(f"the PNG chunk at byte {offset} has an invalid checksum")
        yield name, data[offset + 8 : end]
        offset = end + 4


def _join_chunks(chunks: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join(
        len(payload).to_bytes(4) + name + payload + zlib.crc32(name + payload).to_bytes(4)
        for name, payload in chunks
    )


def _encode_pixels(pixels: np.ndarray, bit_depth: int, is_interlaced: bool) -> bytes:
    """Returns `pixels` encoded as the zlib stream that the IDAT chunks of a PNG file contain.

    Args:
        pixels: The samples, of shape [height, width, samples].
        bit_depth: The number of bits per sample.
        is_interlaced: Whether to use Adam7 interlacing.
    """
    if is_interlaced:
        passes = (pixels[top::dy, left::dx] for top, left, dy, dx in _ADAM7_PASSES)
        streams = (_encode_pixels(image, bit_depth, False) for image in passes if image.size)
        return zlib.compress(b"".join(map(zlib.decompress, streams)))
    if bit_depth < 8:
        # PNG filters operate on bytes, so the packed rows can be encoded as an 8-bit grey image.
        pixels = pack_rows(pixels[..., 0], bit_depth)
    chunks = _split_chunks(bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels))))
    return b"".join(payload for name, payload in chunks if name == b"IDAT")
