"""In-place replacement of the strips or tiles of a TIFF file."""

import collections
import os
import pathlib
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np
import tifffile
from tifffile import DATATYPE, TIFF

from dae_jax.io.images.tiff_codecs import Encoder, split_segments

# Each pair is the code of the offsets tag and the code of the byte counts tag.
_STRIP_TAGS, _TILE_TAGS = (273, 279), (324, 325)
# GDAL assumes the byte layout of a cloud-optimised GeoTIFF until this header field changes.
_COG_INTACT, _COG_EDITED = b"KNOWN_INCOMPATIBLE_EDITION=NO\n ", b"KNOWN_INCOMPATIBLE_EDITION=YES\n"
_COG_HEADER_LENGTH = 1024


def replace_pixels(path: pathlib.Path, updates: list[tuple[Any, Encoder, np.ndarray]]) -> list[str]:
    """Replaces the pixel data of pages of the TIFF file at `path`.

    Args:
        path: The file to modify in place.
        updates: A tuple (page, encoder, samples) for each page to replace. The new samples have
            shape [frames, height, width, samples].

    Returns:
        A warning for each feature of the file that was dropped.
    """
    offset_counts = collections.Counter(start for page, *_ in updates for start in page.dataoffsets)
    relocated_updates, messages = [], []
    with path.open("r+b") as file:
        for page, encoder, samples in updates:
            is_shared = any(offset and offset_counts[offset] > 1 for offset in page.dataoffsets)
            if is_shared or not page.keyframe.is_contiguous:
                relocated_updates.append((page, encoder, samples))
                continue
            # Contiguous data keeps its offset, as ImageJ requires. The additional frames of a
            # truncated series follow those of its page.
            file.seek(page.dataoffsets[0])
            for frames in np.split(samples, len(samples) // page.keyframe.imagedepth):
                file.writelines(map(encoder.encode, split_segments(page.keyframe, frames)))
        if not relocated_updates:
            return []
        tags = _relocate_segments(file, relocated_updates)
        file.seek(0)
        if (marker_offset := file.read(_COG_HEADER_LENGTH).find(_COG_INTACT)) >= 0:
            file.seek(marker_offset)
            file.write(_COG_EDITED)
            messages.append("Dropped the cloud-optimised byte layout; it is now a plain GeoTIFF.")
    _overwrite_tags(path, tags)
    names = {page.keyframe.compression.name for page, encoder, _ in updates if encoder.tags}
    return messages + [f"Replaced {name} compression by Deflate." for name in sorted(names)]


def _relocate_segments(
    file: BinaryIO, updates: list[tuple[Any, Encoder, np.ndarray]]
) -> dict[int, dict[int, Any]]:
    """Encodes new strips or tiles and writes them at new offsets in `file`.

    The segments reuse the byte ranges of the old segments where they fit, and are otherwise
    appended to `file`.

    Args:
        file: The TIFF file, open for reading and writing.
        updates: A tuple (page, encoder, samples) for each page to replace.

    Returns:
        A mapping from each page's offset to its new tag values, which are keyed by tag code.
    """
    free_extents = _merge_extents(
        (offset, offset + length)
        for page, *_ in updates
        for offset, length in zip(page.dataoffsets, page.databytecounts, strict=True)
        if offset and length
    )
    end_offset = file.seek(0, os.SEEK_END)
    if free_extents and free_extents[-1][1] >= end_offset:
        end_offset = file.truncate(free_extents.pop()[0])
    for start, stop in free_extents:
        file.seek(start)
        file.write(bytes(stop - start))
    tags = {}
    for page, encoder, samples in updates:
        offsets, lengths = list(page.dataoffsets), list(page.databytecounts)
        for index, segment in enumerate(split_segments(page.keyframe, samples)):
            # Segments that a sparse file omits are not written.
            if not (offsets[index] and lengths[index]):
                continue
            data = encoder.encode(segment)
            while free_extents and free_extents[0][1] - free_extents[0][0] < len(data):
                free_extents.popleft()
            if free_extents:
                offsets[index] = free_extents[0][0]
                free_extents[0][0] += len(data)
            else:
                offsets[index], end_offset = end_offset, end_offset + len(data)
            lengths[index] = len(data)
            file.seek(offsets[index])
            file.write(data)
        tag_codes = _TILE_TAGS if _TILE_TAGS[0] in page.keyframe.tags else _STRIP_TAGS
        tags[page.offset] = dict(zip(tag_codes, (offsets, lengths), strict=True)) | encoder.tags
    # Padding ensures that no tag value ends the file. TiffTag.overwrite would extend such a value
    # in place, even over another value that it has appended since.
    file.seek(end_offset)
    file.write(bytes(2))
    return tags


def _merge_extents(extents: Iterable[tuple[int, int]]) -> collections.deque[list[int]]:
    merged_extents = collections.deque[list[int]]()
    for start, stop in sorted(extents):
        if merged_extents and start <= merged_extents[-1][1]:
            merged_extents[-1][1] = max(stop, merged_extents[-1][1])
        else:
            merged_extents.append([start, stop])
    return merged_extents


def _overwrite_tags(path: pathlib.Path, tags: dict[int, dict[int, Any]]) -> None:
    with tifffile.TiffFile(path, mode="r+", is_lsm=False, is_scanimage=False) as file:
        for page_offset, values in tags.items():
            file.filehandle.seek(page_offset)
            page = tifffile.TiffPage(file, index=0)
            for tag_code, value in values.items():
                tag = page.tags[tag_code]
                fits_dtype = np.max(value) <= np.iinfo(TIFF.DATA_FORMATS[tag.dtype][1]).max
                widest_dtype = DATATYPE.LONG8 if file.is_bigtiff else DATATYPE.LONG
                tag.overwrite(value, dtype=tag.dtype if fits_dtype else widest_dtype)
