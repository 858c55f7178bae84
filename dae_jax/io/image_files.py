"""Discovery of image files, decoding of their intensities, and writing of modified copies."""

import contextlib
import dataclasses
import functools
import importlib
import pathlib
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dae_jax.errors import DaeError
from dae_jax.io.files import convert_errors, write_atomically
from dae_jax.io.images.raster import ImageFile, make_size_error

# The extension determines whether a file is read; its signature determines the reader.
FORMATS = {
    ".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".jpe": "JPEG", ".jfif": "JPEG",
    ".tif": "TIFF", ".tiff": "TIFF", ".btf": "TIFF", ".bmp": "BMP", ".webp": "WebP",
}  # fmt: skip
FORMAT_NAMES = "PNG, JPEG, TIFF, BMP or WebP"
_SIGNATURES = {
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "JPEG": rb"\xff\xd8\xff",
    "TIFF": rb"II[*+]\x00|MM\x00[*+]",
    "BMP": rb"BM",
    "WebP": rb"RIFF....WEBP",
}


class ImageStack(NamedTuple):
    """The frames of an image file that have the same shape and dtype.

    Attributes:
        values: The intensities, of shape [frames, *spatial_shape, channels].
        data_range: The maximum representable intensity, or None if the dtype determines it.
    """

    values: np.ndarray
    data_range: float | None = None


def is_image_file(path: pathlib.Path) -> bool:
    """Returns whether `path` has the extension of a supported image format."""
    return path.suffix.lower() in FORMATS


def scan_directory(directory: pathlib.Path) -> tuple[list[pathlib.Path], list[pathlib.Path]]:
    """Lists the image files under `directory`, recursively.

    Returns:
        The paths of the images, and the skipped paths: other files, hidden entries, unreadable
        subdirectories and symbolic links to directories.
    """
    image_paths, skipped_paths = [], []
    for path in sorted(directory.iterdir()):
        is_hidden = path.name.startswith(".")
        if not is_hidden and path.is_dir() and not path.is_symlink():
            try:
                nested_image_paths, nested_skipped_paths = scan_directory(path)
                image_paths += nested_image_paths
                skipped_paths += nested_skipped_paths
            except PermissionError:
                skipped_paths.append(path)
        elif not is_hidden and is_image_file(path) and path.is_file():
            image_paths.append(path)
        else:
            skipped_paths.append(path)
    return image_paths, skipped_paths


def detect_format(path: pathlib.Path) -> str:
    """Returns the name of the image format whose signature the file at `path` has.

    Raises:
        DaeError: If the file is unreadable or has no supported signature.
    """
    with _convert_read_errors(path), path.open("rb") as file:
        header = file.read(12)
    for format_name, signature in _SIGNATURES.items():
        if re.match(signature, header, re.DOTALL):
            return format_name
    raise DaeError(f"Cannot read {path}: its content is not {FORMAT_NAMES}. Replace or remove it.")


@dataclasses.dataclass(frozen=True, eq=False)
class SourceImage:
    """A decoded image file, whose pages are grouped into `stacks` by shape and dtype."""

    path: pathlib.Path
    file: ImageFile

    @property
    def stacks(self) -> list[ImageStack]:
        """The file's intensities, without alpha, as one stack per frame shape and dtype.

        A page in which all samples are missing (nodata) belongs to no stack.
        """
        return [stack for stack, *_ in self._raster_groups]

    def write_copy(self, path: pathlib.Path, values: Sequence[np.ndarray]) -> list[str]:
        """Writes a copy of the file with new intensities.

        Args:
            path: The output path.
            values: One array of new intensities for each element of `stacks`.

        Returns:
            A warning for each feature of the file that the copy does not preserve.

        Raises:
            DaeError: If encoding or writing fails.
        """
        rasters = self.file.rasters
        samples = [raster.samples for raster in rasters]
        for (_, indices, channel_count), frames in zip(self._raster_groups, values, strict=True):
            frames = np.broadcast_to(frames, (*frames.shape[:-1], channel_count))
            offsets = np.cumsum([len(samples[index]) for index in indices])[:-1]
            for index, raster_frames in zip(indices, np.split(frames, offsets), strict=True):
                samples[index] = rasters[index].encode_intensities(raster_frames)
        message = f"Cannot write {path} from {self.path}: "
        with convert_errors(message), write_atomically(path) as partial_path:
            return self.file.write(partial_path, samples)

    @functools.cached_property
    def _raster_groups(self) -> list[tuple[ImageStack, list[int], int]]:
        """The file's rasters, grouped by frame shape, dtype and data range.

        Each group is a tuple of an `ImageStack`, the indices of its rasters in `file.rasters`, and
        the channel count before identical channels were reduced to one.
        """
        frames_by_layout: dict[tuple[Any, ...], dict[int, np.ndarray]] = {}
        with _convert_read_errors(self.path):
            for index, raster in enumerate(self.file.rasters):
                if not raster.missing_mask.all():
                    values = raster.decode_intensities()
                    frame_layout = values.shape[1:], values.dtype, raster.data_range
                    frames_by_layout.setdefault(frame_layout, {})[index] = values
        raster_groups = []
        for (shape, _, data_range), frames_by_raster in frames_by_layout.items():
            values = np.concatenate(list(frames_by_raster.values()))
            # Identical channels have identical noise, so they are denoised as one channel.
            is_grey = all(np.array_equal(values[..., 0], values[..., i]) for i in range(shape[-1]))
            stack = ImageStack(values[..., :1] if is_grey else values, data_range)
            raster_groups.append((stack, list(frames_by_raster), shape[-1]))
        return raster_groups


def read_image_file(path: pathlib.Path) -> SourceImage:
    """Returns the decoded image file at `path`.

    Raises:
        DaeError: If the file is unreadable, corrupt, unsupported or over the size limit.
    """
    # Readers are imported lazily: every command imports this module, and few need a codec.
    reader = importlib.import_module(f"dae_jax.io.images.{detect_format(path).lower()}")
    with _convert_read_errors(path), warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        return SourceImage(path, reader.read_image(path))


@contextlib.contextmanager
def _convert_read_errors(path: pathlib.Path) -> Iterator[None]:
    """Re-raises any exception in the `with` block as a `DaeError` that names the image `path`."""
    with convert_errors(f"Cannot read {path}: ", ". Replace or remove it."):
        try:
            yield
        except Image.DecompressionBombError:
            raise make_size_error(path) from None
