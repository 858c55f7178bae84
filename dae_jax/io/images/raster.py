"""Conversion between the samples that a file stores and the intensities that are denoised."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from dae_jax.errors import DaeError

MAX_PIXELS, MAX_BYTES = 170_000_000, 2**32
# A palette is a lookup table if the mean distance between adjacent entries is below this fraction
# of the mean distance between entries that are half the palette apart.
_MAX_RELATIVE_PALETTE_STEP = 0.15
_MAX_REFLECTION_COUNT = 8


class ColourTransform(NamedTuple):
    """An affine conversion to RGB: `rgb = (samples - offset) @ matrix.T`."""

    matrix: np.ndarray
    offset: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Raster:
    """The stored samples of one image, and the metadata that maps them to intensities.

    Attributes:
        samples: The values as the file stores them, of shape [frames, height, width, samples].
        colour_count: The number of leading samples of each pixel that are denoised. The remaining
            samples, such as alpha, are copied.
        bit_depth: The number of significant bits of an unsigned sample, or None if all bits are.
        nodata: A number that marks a missing sample, or a tuple that marks a transparent pixel.
        palette: The uint8 RGB colours, of shape [entries, 3], if the samples are palette indices.
        transparent_indices: The indices of the transparent palette entries. A transparent pixel is
            never modified, and an opaque pixel never becomes transparent.
        transform: The conversion to RGB, if the samples are YCbCr.
        is_premultiplied: Whether the colours are multiplied by the alpha that follows them.
    """

    samples: np.ndarray
    colour_count: int
    bit_depth: int | None = None
    nodata: float | tuple[int, ...] | None = None
    palette: np.ndarray | None = None
    transparent_indices: tuple[int, ...] = ()
    transform: ColourTransform | None = None
    is_premultiplied: bool = False

    @property
    def data_range(self) -> float | None:
        """The maximum intensity that `bit_depth` allows, or None if the dtype determines it."""
        is_packed = self.bit_depth and self.bit_depth < 8 * self.samples.itemsize
        if not is_packed or self._indexed_colours is not None:
            return None
        return float(self._max_sample)

    @functools.cached_property
    def missing_mask(self) -> np.ndarray:
        """A mask that is true where a sample is nodata, non-finite or transparent.

        Its shape is [frames, height, width, colour_count].
        """
        return self._compute_missing_mask(self.samples[..., : self.colour_count])

    def decode_intensities(self) -> np.ndarray:
        """Returns intensities [frames, height, width, channels], with missing samples imputed."""
        colours = _impute_missing_samples(self.samples[..., : self.colour_count], self.missing_mask)
        if self._indexed_colours is not None:
            return self._indexed_colours[colours[..., 0]]
        if self.transform:
            rgb = (colours - self.transform.offset) @ self.transform.matrix.T
            return rgb.round().clip(0, self._max_sample).astype(colours.dtype)
        return colours

    def encode_intensities(self, intensities: np.ndarray) -> np.ndarray:
        """Returns a copy of `samples` that encodes `intensities`. Inverts `decode_intensities`."""
        original_colours, colours = self.samples[..., : self.colour_count], intensities
        if self._indexed_colours is not None:
            colours = self._find_nearest_indices(self._indexed_colours, intensities)
        elif self.transform:
            # Transforming only the intensity difference keeps unchanged pixels exact.
            delta = intensities.astype(np.float32) - self.decode_intensities()
            colours = (original_colours + delta @ np.linalg.inv(self.transform.matrix).T).round()
        if self.samples.dtype.kind == "u":
            colours = colours.clip(0, self._max_sample)
        if self.is_premultiplied:
            alpha = self.samples[..., self.colour_count, None]
            colours = np.minimum(colours, np.maximum(alpha, original_colours))
        samples = self.samples.copy()
        new_colours = samples[..., : self.colour_count]
        new_colours[...] = colours
        # A valid sample that now equals `nodata` is moved one step towards its original value.
        collision_mask = self._compute_missing_mask(new_colours)
        values, targets = new_colours[collision_mask], original_colours[collision_mask]
        if values.dtype.kind == "f":
            new_colours[collision_mask] = np.nextafter(values, targets)
        else:
            new_colours[collision_mask] = values + (targets > values) - (targets < values)
        np.copyto(new_colours, original_colours, where=self.missing_mask)
        return samples

    @property
    def _max_sample(self) -> int:
        max_value = 2 ** (self.bit_depth or 8 * self.samples.itemsize) - 1
        return max_value if self.palette is None else min(max_value, len(self.palette) - 1)

    @functools.cached_property
    def _indexed_colours(self) -> np.ndarray | None:
        """The RGB palette that decodes the samples, or None if the samples are used directly.

        The samples are used directly if there is no palette, or if the palette is a smooth gradient
        without transparent entries, whose indices are themselves intensities.
        """
        if self.palette is None:
            return None
        # Writers pad a palette with black.
        max_used_index = self.samples[..., 0].max()
        last_index = int(np.flatnonzero(self.palette.any(1)).max(initial=max_used_index))
        palette = self.palette[: last_index + 1]
        entries = palette.astype(float)
        near_distance, far_distance = (
            np.linalg.norm(entries[shift:] - entries[: len(entries) - shift], axis=1).mean()
            for shift in (min(1, last_index), len(entries) // 2)
        )
        is_gradient = near_distance < _MAX_RELATIVE_PALETTE_STEP * far_distance
        return None if is_gradient and not self.transparent_indices else palette

    def _compute_missing_mask(self, colours: np.ndarray) -> np.ndarray:
        if self.transparent_indices:
            return np.isin(colours, self.transparent_indices)
        if isinstance(self.nodata, tuple):
            return np.broadcast_to((colours == self.nodata).all(-1, keepdims=True), colours.shape)
        mask = ~np.isfinite(colours)
        return mask if self.nodata is None else mask | (colours == self.nodata)

    def _find_nearest_indices(self, palette: np.ndarray, rgb: np.ndarray) -> np.ndarray:
        original_indices = self.samples[..., 0]
        opaque_indices = np.flatnonzero(~self._compute_missing_mask(np.arange(len(palette))))
        tree = scipy.spatial.KDTree(palette[opaque_indices])
        nearest_indices = opaque_indices[tree.query(rgb)[1]]
        is_unchanged = (palette[nearest_indices] == palette[original_indices]).all(-1)
        return np.where(is_unchanged, original_indices, nearest_indices)[..., None]


class ImageFile(NamedTuple):
    """The decoded images of a file, and a function that writes a modified copy of the file.

    Attributes:
        rasters: The images in the file, excluding thumbnails.
        write: Writes a copy of the file, given an output path and new samples for each raster.
            Returns a warning for each feature that was dropped or not updated.
    """

    rasters: list[Raster]
    write: Callable[[pathlib.Path, list[np.ndarray]], list[str]]


def check_size(path: pathlib.Path, pixel_count: int, byte_count: int = 0) -> None:
    """Raises `DaeError` if `pixel_count` or `byte_count`, from a file header, exceeds its limit."""
    if pixel_count > MAX_PIXELS or byte_count > MAX_BYTES:
        raise make_size_error(path)


def make_size_error(path: pathlib.Path) -> DaeError:
    """Returns the error for an image at `path` that exceeds the size limits."""
    return DaeError(
        f"{path} is over the limit of {MAX_PIXELS // 10**6} megapixels per image or "
        f"{MAX_BYTES // 2**30} GB per stack: split it into smaller files."
    )


def pack_rows(rows: np.ndarray, bit_depth: int) -> np.ndarray:
    """Packs each unsigned integer of `rows` into `bit_depth` bits, most significant bit first.

    Returns:
        A uint8 array of shape [row_count, byte_count]. Each row is padded to a byte boundary.

    Examples:
        >>> pack_rows(np.array([[0xABC], [0x123]], np.uint16), 12).tobytes().hex()
        'abc01230'
    """
    octets = np.ascontiguousarray(rows, rows.dtype.newbyteorder(">"))[..., None].view(np.uint8)
    bits = np.unpackbits(octets, axis=-1)[..., -bit_depth:]
    return np.packbits(bits.reshape(len(rows), -1), axis=-1)


def _impute_missing_samples(colours: np.ndarray, missing_mask: np.ndarray) -> np.ndarray:
    """Returns `colours` with the samples at `missing_mask` imputed from the valid samples.

    This prevents nodata values from biasing the denoising of adjacent pixels. Both arrays have
    shape [frames, height, width, channels]. If all samples are missing, none is replaced.
    """
    if not missing_mask.any() or missing_mask.all():
        return colours
    imputed_colours = colours.copy()
    for frame, channel in np.argwhere(missing_mask.any((1, 2))):
        plane, mask = imputed_colours[frame, ..., channel], missing_mask[frame, ..., channel]
        if mask.all():
            plane[...] = colours[~missing_mask].mean(dtype=float)
        else:
            _reflect_pixels_into_mask(plane, mask.copy())
    return imputed_colours


def _reflect_pixels_into_mask(plane: np.ndarray, mask: np.ndarray) -> None:
    """Overwrites the pixels of the 2-D array `plane` where `mask` is true, in place.

    Each masked pixel gets the value of its mirror image across the nearest boundary of `mask`,
    which preserves the noise statistics, or else the nearest valid value. `mask` is modified too.
    """
    for _ in range(_MAX_REFLECTION_COUNT):
        masked_indices = np.array(np.nonzero(mask))
        nearest_indices = scipy.ndimage.distance_transform_edt(
            mask, return_distances=False, return_indices=True
        )[:, mask]
        offsets = nearest_indices - masked_indices
        reflected_indices = nearest_indices + offsets - np.sign(offsets)
        clipped_indices = reflected_indices.clip(0, np.array(mask.shape)[:, None] - 1)
        is_valid = (reflected_indices == clipped_indices).all(0) & ~mask[*clipped_indices]
        plane[*masked_indices] = plane[*np.where(is_valid, clipped_indices, nearest_indices)]
        mask[*masked_indices] = ~is_valid
        if is_valid.all():
            return
