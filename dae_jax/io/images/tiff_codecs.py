"""Decodes a TIFF page, and encodes its segments (strips or tiles) according to its tags."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TIFF

from dae_jax.io.images.raster import pack_rows

_JPEG_QUALITY = 95
_JPEG_COMPRESSIONS = {6, 7, 33007, 34892}
_JPEG_2000_COMPRESSIONS = {33003, 33004, 33005, 34712}
_LOSSLESS_JPEG_MARKER = b"\xff\xc3"
_COMPRESSION_TAG, _PHOTOMETRIC_TAG, _LERC_PARAMETERS_TAG = 259, 262, 50674
_LERC_COMPRESSIONS = {1: "deflate", 2: "zstd"}


class Encoder(NamedTuple):
    """The encoder of the segments (strips or tiles) of one TIFF page.

    Attributes:
        encode: Encodes a segment of shape [height, width, samples].
        tags: The new values, by tag code, of the tags that this encoding changes.
    """

    encode: Callable[[np.ndarray], bytes]
    tags: dict[int, int]


def is_decoded_as_rgb(page: Any) -> bool:
    """Returns whether tifffile converts `page` from YCbCr to RGB, which it does only for JPEG."""
    return (
        page.photometric == PHOTOMETRIC.YCBCR
        and page.compression in _JPEG_COMPRESSIONS
        and page.planarconfig == PLANARCONFIG.CONTIG
        and not page.extrasamples
    )


def decode_samples(page: Any, series: Any) -> np.ndarray:
    """Decodes the samples of a TIFF page or series.

    Args:
        page: The page to decode.
        series: A series that starts at `page` and has no pages for its other frames, or None.
            If it is not None, all of its frames are decoded.

    Returns:
        The samples, of shape [frames, height, width, samples].

    Raises:
        ValueError: If a segment extends past the end of the file.
    """
    layout = page.keyframe
    end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
    # tifffile pads an incomplete segment with zeros.
    if end > page.parent.filehandle.size and not layout.is_contiguous:
        raise ValueError("the TIFF data is truncated")
    if _has_chroma_blocks(layout):
        array = _decode_segments(page, _decode_chroma_blocks)
    elif layout.compression == COMPRESSION.LERC and layout.dtype.kind == "f":
        array = _decode_segments(page, lambda _, data, __: _decode_masked_lerc(data))
    else:
        array = (page if series is None else series).asarray()
    array = array.reshape(-1, *layout.shaped)
    samples = np.moveaxis(array, 1, -1).reshape(-1, *layout.shaped[2:4], layout.samplesperpixel)
    return samples.astype(np.uint8) if samples.dtype == bool else samples


def split_segments(page: Any, samples: np.ndarray) -> Iterator[np.ndarray]:
    """Yields `samples` split into the strips or tiles of the TIFF `page`, in file order.

    Each segment has shape [height, width, samples]. Tiles at the image border are padded to the
    full tile size, whereas the last strip is not padded.
    """
    plane_count, *spatial_shape, sample_count = page.shaped
    planes = np.moveaxis(samples.reshape(*spatial_shape, plane_count, sample_count), -2, 0)
    shape = _get_segment_shape(page)
    for segment in _list_segment_views(page, planes):
        if page.is_tiled:
            padding = [(0, shape[axis] - segment.shape[axis]) for axis in range(3)]
            segment = np.pad(segment, [*padding, (0, 0)], "edge")
        yield np.ascontiguousarray(segment.reshape(-1, *segment.shape[2:]))


def build_encoder(page: Any) -> Encoder:
    """Returns an encoder that uses the compression of the TIFF `page`, whose file must be open.

    If tifffile cannot encode that compression, the encoder uses Deflate.
    """
    if page.compression not in TIFF.COMPRESSORS:
        tags = {_COMPRESSION_TAG: int(COMPRESSION.ADOBE_DEFLATE)}
        tags |= {_PHOTOMETRIC_TAG: int(PHOTOMETRIC.RGB)} if is_decoded_as_rgb(page) else {}
        return Encoder(functools.partial(_encode_bytes, page, COMPRESSION.ADOBE_DEFLATE), tags)
    if page.compression == COMPRESSION.LERC:
        version, compression_code = page.tags.valueof(_LERC_PARAMETERS_TAG, (4, 0))[:2]
        options = {"version": version, "compression": _LERC_COMPRESSIONS.get(compression_code)}
        return Encoder(functools.partial(_encode_lerc, **options), {})
    if page.compression in TIFF.IMAGE_COMPRESSIONS:
        compress, options = TIFF.COMPRESSORS[page.compression], _get_codec_options(page)
        channels = slice(None) if page.shaped[-1] > 1 else 0
        return Encoder(lambda segment: compress(segment[..., channels], **options), {})
    return Encoder(functools.partial(_encode_bytes, page, page.compression), {})


def _get_codec_options(page: Any) -> dict[str, Any]:
    """Returns the keyword arguments for the imagecodecs encoder of the TIFF `page`.

    A lossy JPEG page is encoded at `_JPEG_QUALITY`. All other pages are encoded losslessly.
    """
    if page.compression in _JPEG_2000_COMPRESSIONS:
        return {"codecformat": "J2K", "bitspersample": page.bitspersample}
    if page.compression not in _JPEG_COMPRESSIONS:
        return {}
    options: dict[str, Any] = {"bitspersample": page.bitspersample}
    if is_decoded_as_rgb(page):
        options |= {"colorspace": "RGB", "outcolorspace": "YCBCR"}
        options["subsampling"] = page.subsampling or (2, 2)
    elif page.shaped[-1] == 3:
        options |= {"colorspace": "RGB", "outcolorspace": "RGB"}
    is_lossless = _is_lossless_jpeg(page)
    return options | ({"lossless": True} if is_lossless else {"level": _JPEG_QUALITY})


def _is_lossless_jpeg(page: Any) -> bool:
    page.parent.filehandle.seek(page.dataoffsets[0])
    data, offset = page.parent.filehandle.read(page.databytecounts[0]), 2
    while (marker := data[offset : offset + 2]) not in (_LOSSLESS_JPEG_MARKER, b"\xff\xda", b""):
        offset += 2 + int.from_bytes(data[offset + 2 : offset + 4])
    return marker == _LOSSLESS_JPEG_MARKER


def _encode_bytes(page: Any, compression: int, segment: np.ndarray) -> bytes:
    """Returns `segment` encoded with `compression` and the predictor and bit layout of `page`."""
    byte_order = page.parent.byteorder
    if page.predictor != 1:
        segment = TIFF.PREDICTORS[page.predictor](segment, axis=-2)
    if _has_chroma_blocks(page):
        segment = _encode_chroma_blocks(segment, *page.subsampling)
    rows = segment.reshape(len(segment), -1)
    if rows.dtype.kind == "f" and page.bitspersample == 24:
        packed_bytes = imagecodecs.float24_encode(rows, byteorder=byte_order)
        rows = np.frombuffer(packed_bytes, np.uint8).reshape(len(rows), -1)
    elif page.bitspersample < 8 * rows.itemsize:
        rows = pack_rows(rows, page.bitspersample)
    elif page.predictor in (1, 2):
        # The floating-point predictors define their own byte order.
        rows = rows.astype(rows.dtype.newbyteorder(byte_order), copy=False)
    # PackBits encodes each row of a two-dimensional array separately, as TIFF requires.
    data = bytes(TIFF.COMPRESSORS[compression](rows.view(np.uint8)))
    return bytes(imagecodecs.bitorder_encode(data)) if page.fillorder == 2 else data


def _get_segment_shape(page: Any) -> tuple[int, int, int]:
    if page.is_tiled:
        return page.tiledepth, page.tilelength, page.tilewidth
    return 1, page.rowsperstrip, page.imagewidth


def _list_segment_views(page: Any, planes: np.ndarray) -> Iterator[np.ndarray]:
    """Yields a [depth, height, width, samples] view of `planes` for each segment, in file order."""
    slices = (
        [slice(start, start + step) for start in range(0, length, step)]
        for length, step in zip(page.shaped[1:4], _get_segment_shape(page), strict=True)
    )
    return (planes[index] for index in itertools.product(range(len(planes)), *slices))


def _has_chroma_blocks(page: Any) -> bool:
    """Returns whether `page` stores each block of luma samples followed by one Cb and one Cr.

    tifffile does not decode this layout.
    """
    return (
        page.photometric == PHOTOMETRIC.YCBCR
        and page.is_subsampled
        and page.compression not in TIFF.IMAGE_COMPRESSIONS
        and (page.shaped[-1], page.bitspersample, page.predictor, page.fillorder) == (3, 8, 1, 1)
    )


def _decode_segments(
    page: Any, decode_segment: Callable[[Any, bytes, int], np.ndarray]
) -> np.ndarray:
    """Returns the samples of the TIFF `page` as an array of shape `page.shaped`.

    Each non-empty strip or tile is decoded by `decode_segment(page.keyframe, data, row_count)`,
    where `data` is the segment's encoded bytes and `row_count` is its height.
    """
    layout, file = page.keyframe, page.parent.filehandle
    planes = np.full(layout.shaped, layout.nodata, layout.dtype)
    extents = zip(page.dataoffsets, page.databytecounts, strict=True)
    for view, (offset, length) in zip(_list_segment_views(layout, planes), extents, strict=True):
        if length:
            file.seek(offset)
            _, height, width, _ = view.shape
            view[...] = decode_segment(layout, file.read(length), height)[:height, :width]
    return planes


def _decode_masked_lerc(data: bytes) -> np.ndarray:
    """Returns the samples of the LERC-compressed segment `data`, with NaN at invalid pixels.

    tifffile ignores the LERC mask that marks those pixels.
    """
    values, masks = imagecodecs.lerc_decode(data, masks=True)
    if masks is not None:
        values[~np.broadcast_to(masks, values.shape[: masks.ndim])] = np.nan
        # libtiff stores samples as separate bands if their masks differ.
        values = np.moveaxis(values, 0, -1) if masks.ndim == 3 else values
    return np.atleast_3d(values)


def _encode_lerc(segment: np.ndarray, **options: Any) -> bytes:
    if not (masks := ~np.isnan(segment)).all():
        if (masks == masks[..., :1]).all():
            options["masks"] = np.ascontiguousarray(masks[..., 0])
        else:
            segment = np.moveaxis(segment, -1, 0).copy()
            options |= {"masks": ~np.isnan(segment), "planar": True}
    return bytes(imagecodecs.lerc_encode(segment, **options))


def _decode_chroma_blocks(page: Any, data: bytes, row_count: int) -> np.ndarray:
    (dx, dy), width = page.subsampling, _get_segment_shape(page)[2]
    shape = -(-row_count // dy), -(-width // dx), dy * dx + 2
    data = TIFF.DECOMPRESSORS[page.compression](data)
    blocks = np.frombuffer(data, np.uint8, np.prod(shape)).reshape(shape)
    chroma = blocks[..., -2:].repeat(dy, 0).repeat(dx, 1)
    luma = blocks[..., :-2].reshape(*shape[:2], dy, dx).swapaxes(1, 2).reshape(chroma.shape[:2])
    return np.dstack([luma, chroma])


def _encode_chroma_blocks(segment: np.ndarray, dx: int, dy: int) -> np.ndarray:
    padding = [(0, -len(segment) % dy), (0, -segment.shape[1] % dx), (0, 0)]
    padded_segment = np.pad(segment, padding, "edge")
    blocks = padded_segment.reshape(len(padded_segment) // dy, dy, -1, dx, 3).swapaxes(1, 2)
    blocks = blocks.reshape(*blocks.shape[:2], dy * dx, 3)
    return np.dstack([blocks[..., 0], blocks[..., 1:].mean(2).round().astype(np.uint8)])
