"""Reads TIFF files, and writes copies in which the strips or tiles of each page are replaced.

Tags, EXIF directories and vendor blocks keep their offsets, so all pointers remain valid.
"""

import dataclasses
import pathlib
import shutil
from collections.abc import Iterator
from typing import Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from dae_jax.errors import DaeError
from dae_jax.io.images import tiff_codecs, tiff_storage
from dae_jax.io.images.raster import ColourTransform, ImageFile, Raster, check_size

_PHOTOMETRICS = {"MINISBLACK", "MINISWHITE", "RGB", "YCBCR", "PALETTE", "SEPARATED"}
_YCBCR_COEFFICIENTS, _REFERENCE_BLACK_WHITE, _GDAL_NODATA = 529, 532, 42113
# Without these options, tifffile opens the other files of a multi-file dataset to list its series.
_SINGLE_FILE_OPTIONS: dict[str, Any] = {"is_ome": False, "is_mmstack": False, "is_ndtiff": False}


def read_image(path: pathlib.Path) -> ImageFile:
    """Returns the rasters of the TIFF file at `path`, and a writer for modified copies.

    Raises:
        ValueError: If the file contains no image or is truncated.
        DaeError: If the file has an unsupported sample format or is over the size limit.
    """
    with tifffile.TiffFile(path, **_SINGLE_FILE_OPTIONS) as file:
        pages = [page for page in _list_pages(file.pages) if not page.keyframe.is_mask]
        if not pages:
            raise ValueError("the TIFF file contains no image")
        has_full_size = not all(page.keyframe.is_reduced for page in pages)
        images = [page for page in pages if not (page.keyframe.is_reduced and has_full_size)]
        stacks = _find_truncated_stacks(file, pages)
        check_size(
            path,
            max(page.keyframe.imagelength * page.keyframe.imagewidth for page in pages),
            sum(stacks.get(page.offset, page).nbytes for page in pages),
        )
        rasters = [_read_raster(path, page, stacks.get(page.offset)) for page in images]
        previews = [
            (page, _read_raster(path, page, None), image_index)
            for page, image_index in _match_previews(pages, images)
        ]
        encoded_pages = [*images, *(page for page, *_ in previews)]
        encoders = {page.offset: tiff_codecs.build_encoder(page.keyframe) for page in encoded_pages}

    def write_copy(output_path: pathlib.Path, new_samples: list[np.ndarray]) -> list[str]:
        updates = list(zip(images, new_samples, strict=True))
        for page, preview, index in previews:
            samples = _resample_preview(preview, rasters[index], new_samples[index])
            if samples is not None:
                updates.append((page, samples))
        shutil.copyfile(path, output_path)
        messages = tiff_storage.replace_pixels(
            output_path, [(page, encoders[page.offset], samples) for page, samples in updates]
        )
        if stale_count := len(pages) - len(updates):
            messages.append(f"Copied {stale_count} of its preview images without denoising them.")
        return messages

    return ImageFile(rasters, write_copy)


def _list_pages(pages: Any) -> Iterator[Any]:
    """Yields each non-empty TIFF page in `pages`, followed recursively by its SubIFD pages."""
    for page in pages:
        if page.size:
            yield page
        if page.subifds:
            yield from _list_pages(page.aspage().pages)


def _find_truncated_stacks(file: Any, pages: list[Any]) -> dict[int, Any]:
    """Returns the truncated series of the TIFF `file`, keyed by the offset of their first page.

    A truncated series, such as a large ImageJ stack, has a page for only its first frame, and
    stores the other frames contiguously after it. A series is omitted if one of `pages` points into
    the data of its later frames.
    """
    if not (file.is_imagej or file.is_shaped or file.is_stk):
        return {}
    return {
        series.keyframe.offset: series
        for series in file.series
        if series.is_truncated
        and not any(0 < page.dataoffsets[0] - series.dataoffset < series.nbytes for page in pages)
    }


def _read_raster(path: pathlib.Path, page: Any, series: Any) -> Raster:
    """Decodes the samples of a TIFF page and reads the tags that describe their colours.

    Args:
        path: The path of the file, for the error message.
        page: The page to decode.
        series: The truncated series that starts at `page`, or None to decode only `page`.

    Returns:
        The samples with their bit depth, nodata value, palette and colour transform.

    Raises:
        DaeError: If the photometric interpretation or the sample format is unsupported.
    """
    layout = page.keyframe
    if (reason := _describe_unsupported_format(layout)) is not None:
        raise DaeError(f"{path} has {reason}: save it as grey or RGB, in 8, 16 or 32 bits.")
    samples = tiff_codecs.decode_samples(page, series)
    alpha_indices = [index for index, sample_type in enumerate(layout.extrasamples) if sample_type]
    base_count = layout.samplesperpixel - len(layout.extrasamples)
    colour_count = base_count + alpha_indices[0] if alpha_indices else layout.samplesperpixel
    palette, transform = None, None
    if layout.photometric == PHOTOMETRIC.PALETTE:
        # Some writers store 8-bit colours in the 16-bit entries.
        shift = 8 if layout.colormap.max() > 255 else 0
        palette, colour_count = (layout.colormap.T >> shift).astype(np.uint8), 1
    elif layout.photometric == PHOTOMETRIC.YCBCR and not tiff_codecs.is_decoded_as_rgb(layout):
        transform, colour_count = _build_ycbcr_transform(layout), 3
    nodata = layout.tags.valueof(_GDAL_NODATA)
    return Raster(
        samples,
        colour_count,
        layout.bitspersample if samples.dtype.kind == "u" else None,
        float(nodata.replace(",", ".")) if nodata else None,
        palette,
        transform=transform,
        is_premultiplied=layout.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,),
    )


def _describe_unsupported_format(page: Any) -> str | None:
    """Returns a description of the unsupported format of `page`, or None if it is supported."""
    name = getattr(page.photometric, "name", page.photometric)
    if name not in _PHOTOMETRICS:
        return f"the photometric interpretation {name}"
    if page.dtype is None or page.dtype.kind not in "biuf" or isinstance(page.bitspersample, tuple):
        return f"samples of {page.bitspersample} bits in sample format {int(page.sampleformat)}"
    return None


def _build_ycbcr_transform(page: Any) -> ColourTransform:
    """Builds the YCbCr-to-RGB transform of `page`, following TIFF 6.0, section 21."""

    def read_rationals(tag_code: int, default: list[float]) -> np.ndarray:
        terms = page.tags.valueof(tag_code)
        return np.array(default) if terms is None else np.divide(terms[::2], terms[1::2])

    max_sample, midpoint = 2**page.bitspersample - 1, 2 ** (page.bitspersample - 1)
    luma_red, luma_green, luma_blue = read_rationals(_YCBCR_COEFFICIENTS, [0.299, 0.587, 0.114])
    levels = read_rationals(_REFERENCE_BLACK_WHITE, [0, max_sample, *[midpoint, max_sample] * 2])
    black_level, white_level = levels[::2], levels[1::2]
    red_row, blue_row = np.array([1, 0, 2 - 2 * luma_red]), np.array([1, 2 - 2 * luma_blue, 0])
    green_row = (np.array([1, 0, 0]) - luma_red * red_row - luma_blue * blue_row) / luma_green
    scale = np.array([max_sample, midpoint - 1, midpoint - 1]) / (white_level - black_level)
    matrix = np.array([red_row, green_row, blue_row]) * scale
    return ColourTransform(matrix.astype(np.float32), black_level.astype(np.float32))


def _match_previews(pages: list[Any], images: list[Any]) -> list[tuple[Any, int]]:
    """Returns a pair (page, image_index) for each thumbnail or pyramid level in `pages`.

    `images` are the full-resolution pages, and `image_index` is the index in `images` of the
    preview's probable source. If the number of previews of one shape is `len(images)`, they are
    matched in order. Otherwise, each preview is matched to the image that precedes it in `pages`.
    """
    image_indices = {page.offset: index for index, page in enumerate(images)}
    levels: dict[tuple[int, ...], list[tuple[Any, int]]] = {}
    preceding_index = 0
    for page in pages:
        if page.offset in image_indices:
            preceding_index = image_indices[page.offset]
        elif _describe_unsupported_format(page.keyframe) is None:
            levels.setdefault(page.shape, []).append((page, preceding_index))
    preview_pairs = []
    for level in levels.values():
        for page_index, (page, preceding_index) in enumerate(level):
            index = page_index if len(level) == len(images) else preceding_index
            if page.keyframe.imagedepth == images[index].keyframe.imagedepth:
                preview_pairs.append((page, index))
    return preview_pairs


def _resample_preview(
    preview: Raster, source: Raster, new_samples: np.ndarray
) -> np.ndarray | None:
    """Recomputes the samples of a preview image from the denoised full-resolution image.

    Args:
        preview: The thumbnail or pyramid level.
        source: The original full-resolution image.
        new_samples: The denoised samples of `source`.

    Returns:
        The new samples of `preview`, or None if `preview` is not a downscaled copy of `source`.
    """
    if preview.missing_mask.all() or source.missing_mask.all():
        return preview.samples
    thumbnail = preview.decode_intensities()
    source_frames = source.decode_intensities()[: len(thumbnail)]
    if (thumbnail.shape[-1], thumbnail.dtype) != (source_frames.shape[-1], source_frames.dtype):
        return None
    denoised_raster = dataclasses.replace(source, samples=new_samples)
    denoised_frames = denoised_raster.decode_intensities()[: len(thumbnail)]
    height, width = thumbnail.shape[1:3]
    # A preview made by decimation differs from the average by the image's noise.
    noise_variance = np.square(source_frames.astype(np.float32) - denoised_frames).mean()
    tolerance = 2 * noise_variance + thumbnail.var() / 4
    if np.square(_resize_frames(source_frames, height, width) - thumbnail).mean() > tolerance:
        return None
    resized_frames = _resize_frames(denoised_frames, height, width)
    resized_frames = resized_frames if thumbnail.dtype.kind == "f" else resized_frames.round()
    return preview.encode_intensities(resized_frames.astype(thumbnail.dtype))


def _resize_frames(frames: np.ndarray, height: int, width: int) -> np.ndarray:
    """Returns `frames` resized to `height` × `width` pixels with a box filter, as float32.

    The axes of the input and of the result are [frames, rows, columns, channels].
    """
    resized_frames = np.empty((len(frames), height, width, frames.shape[-1]), np.float32)
    for frame, channel in np.ndindex(len(frames), frames.shape[-1]):
        plane = Image.fromarray(frames[frame, ..., channel].astype(np.float32))
        plane = plane.resize((width, height), Image.Resampling.BOX)
        resized_frames[frame, ..., channel] = np.asarray(plane)
    return resized_frames
