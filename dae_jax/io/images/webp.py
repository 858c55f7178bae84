"""Reads WebP files, and writes copies in which only the colour bitstream is replaced.

The copy of a lossless file is also lossless.
"""

import io
import pathlib
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
from PIL import Image

from dae_jax.errors import DaeError
from dae_jax.io.images.raster import ImageFile, Raster, check_size

_QUALITY = 95
_HEADER_LENGTH = 12
_LOSSY_CHUNK, _LOSSLESS_CHUNK = b"VP8 ", b"VP8L"


def read_image(path: pathlib.Path) -> ImageFile:
    """Returns the raster of the WebP file at `path`, and a writer for modified copies.

    Raises:
        DaeError: If the file is animated or over the size limit.
    """
    data = path.read_bytes()
    chunks = list(_split_chunks(data))
    chunk_ids = [chunk[:4] for chunk in chunks]
    if b"ANIM" in chunk_ids:
        raise DaeError(f"{path} is animated: save its frames as a TIFF stack.")
    with cast(Any, Image.open(path, formats=["WEBP"])) as image:
        check_size(path, image.width * image.height)
        samples = np.asarray(image)[None]
    codec_id = _LOSSLESS_CHUNK if _LOSSLESS_CHUNK in chunk_ids else _LOSSY_CHUNK

    def write_copy(output_path: pathlib.Path, new_samples: list[np.ndarray]) -> list[str]:
        buffer, pixels = io.BytesIO(), new_samples[0][0]
        if codec_id == _LOSSLESS_CHUNK:
            Image.fromarray(pixels).save(buffer, "WEBP", lossless=True, exact=True)
        else:
            # A lossy file stores alpha in a separate chunk, which is copied.
            Image.fromarray(pixels[..., :3]).save(buffer, "WEBP", quality=_QUALITY)
        bitstream = {chunk[:4]: chunk for chunk in _split_chunks(buffer.getvalue())}[codec_id]
        body = b"WEBP" + b"".join(bitstream if chunk[:4] == codec_id else chunk for chunk in chunks)
        trailer = data[_HEADER_LENGTH + sum(map(len, chunks)) :]
        output_path.write_bytes(b"RIFF" + len(body).to_bytes(4, "little") + body + trailer)
        return []

    return ImageFile([Raster(samples, 3)], write_copy)


def _split_chunks(data: bytes) -> Iterator[bytes]:
    """Yields each RIFF chunk of `data`, including its header and padding."""
    offset, end = _HEADER_LENGTH, min(len(data), 8 + int.from_bytes(data[4:8], "little"))
    while offset < end:
        length = int.from_bytes(data[offset + 4 : offset + 8], "little")
        yield data[offset : (offset := offset + 8 + length + length % 2)]
