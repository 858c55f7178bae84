"""Extracts training tiles from a collection of images or signals, in bounded memory."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dae_jax.errors import DaeError
from dae_jax.io.image_files import ImageStack
from dae_jax.io.rows import make_fixed_permutation
from dae_jax.model.convolutional import get_stride
from dae_jax.signals.collection import NoValidPixelsError, SignalCollection
from dae_jax.signals.normalization import infer_data_range, rescale_intensities

# For each spatial rank: the side length of a patch, of a tile, and of a held-out frame's crop.
_SIZES_BY_RANK = {1: (768, 1024, 2**17), 2: (48, 64, 512)}
_MAX_VALUE_COUNT, _HELD_OUT_PIXEL_COUNT, _MAX_VALID_TILE_COUNT = 2**26, 2**19, 128


class Tiles(NamedTuple):
    """Tiles in the data's units. For paired data, the target channels follow the input channels.

    Attributes:
        train: [tiles, *spatial, channels] training tiles.
        frame_indices: The index of each training tile's frame.
        valid: The validation tiles, which are sampled from `held_out`.
        held_out: Centre crops of the frames that are excluded from training. With fewer than five
            frames, the last eighth of each is held out, unless the frame is shorter than two tiles.
        patch_size: The side length of the crop of a tile that the network receives.
        data_range: The full-scale intensity, such as 255, or None if the data has none.
        pixel_count: The number of pixels or samples available for training.
    """

    train: np.ndarray
    frame_indices: np.ndarray
    valid: np.ndarray
    held_out: list[np.ndarray]
    patch_size: int
    data_range: float | None
    pixel_count: int


def extract_tiles(
    inputs: SignalCollection, targets: SignalCollection | None, is_noisy: bool
) -> Tiles:
    """Extracts a random sample of at most 256 MB of tiles from a collection of any size.

    Args:
        inputs: The images or signals.
        targets: The targets, under the names of `inputs`, if training is on pairs.
        is_noisy: Whether `inputs` contains noise.

    Returns:
        The training tiles and the held-out data.

    Raises:
        DaeError: If a stack is invalid, or a target's shape differs from its input's.
    """
    (names, shapes, data_range), rank = _read_metadata(inputs, is_noisy), inputs.spatial_rank
    # If the stacks differ in their channel counts, each channel is a separate frame.
    channel_count = int(shapes[0, -1]) if len(set(shapes[:, -1])) == 1 else 1
    frame_shapes, frame_counts = shapes[:, 1:-1], shapes[:, 0] * shapes[:, -1] // channel_count
    patch_size, tile_size, max_crop_size = _SIZES_BY_RANK[rank]
    median_size = int(np.median(frame_shapes.min(1)))
    if rank == 1 and median_size >= 64:
        # A patch shorter than the signal is cropped at random offsets, which reduces overfitting.
        patch_size = min(patch_size, median_size * 3 // 64 * 16)
    elif median_size <= patch_size:
        patch_size = tile_size = median_size + -median_size % get_stride(rank)
    tile_size = min(tile_size, max(median_size, patch_size))
    frame_count, frame_areas = frame_counts.sum(), frame_shapes.prod(1)
    max_held_out_count = max(4, _HELD_OUT_PIXEL_COUNT // int(np.median(frame_areas)))
    held_out_count = min(max(1, frame_count // 10), max_held_out_count) if frame_count >= 5 else 0
    held_out_mask = make_fixed_permutation(frame_count).argsort() < held_out_count
    tile_counts = [
        math.prod(len(_get_origins(size, tile_size)) for size in shape) for shape in frame_shapes
    ]
    values_per_tile = channel_count * (2 if targets else 1) * tile_size**rank
    sample_fraction = _MAX_VALUE_COUNT / (frame_counts @ tile_counts * values_per_tile)

    rng, chunks, frame_indices, held_out, start = np.random.default_rng(0), [], [], [], 0
    for name in names:
        stacks, data_ranges = zip(*_read_stacks(name, channel_count, inputs, targets), strict=True)
        is_held_out, length = held_out_mask[start : start + len(stacks[0])], stacks[0].shape[1]
        # With fewer than five frames, the last eighth of each is held out.
        end = length - length // 8 if frame_count < 5 and length >= 2 * tile_size else length
        regions = [(i, slice(end, None)) for i in range(len(is_held_out)) if end < length]
        regions += [(i, slice(None)) for i in np.flatnonzero(is_held_out).tolist()]
        for region in regions:
            crops = [_crop_centre(stack[region], max_crop_size) for stack in stacks]
            held_out.append(_concatenate_channels(crops, data_ranges, data_range))
        train_stacks, indices = [stack[:, :end] for stack in stacks], np.flatnonzero(~is_held_out)
        indices, tiles = _sample_tiles(train_stacks, indices, tile_size, sample_fraction, rng)
        chunks.append(_concatenate_channels(tiles, data_ranges, data_range))
        frame_indices.append(start + indices)
        start += len(is_held_out)
    train_tiles, first_frame = np.concatenate(chunks), np.zeros(1, int)
    chunks = [
        _sample_tiles([crop[None]], first_frame, tile_size, 1, rng)[1][0] for crop in held_out
    ]
    valid_tiles = np.concatenate([train_tiles[:0], *chunks])
    valid_tiles = valid_tiles[make_fixed_permutation(len(valid_tiles))[:_MAX_VALID_TILE_COUNT]]
    pixel_count = int(min(frame_counts @ frame_areas, train_tiles[..., 0].size))
    indices = np.concatenate(frame_indices)
    return Tiles(train_tiles, indices, valid_tiles, held_out, patch_size, data_range, pixel_count)


def _read_metadata(inputs: SignalCollection, is_noisy: bool) -> tuple[list[str], Any, float | None]:
    """Returns the names, the shapes and the most frequent data range of the stacks in `inputs`.

    Files without valid pixels are skipped. `is_noisy` states whether the stacks contain noise.
    """
    shape_by_name, range_counts, errors = {}, collections.Counter[float | None](), []
    for name in inputs.readers:
        try:
            stack, data_range = inputs.read_stack(name)
        except NoValidPixelsError as error:
            # The empty tiles of a mosaic contain no training data.
            errors.append(error)
            continue
        shape_by_name[name] = stack.shape
        is_image = inputs.spatial_rank == 2
        range_counts[(data_range or infer_data_range(stack, is_noisy)) if is_image else None] += 1
    if not shape_by_name:
        raise errors[0]
    # If the floats of one stack exceed [0, 1], the collection has no data range.
    data_range = None if range_counts.keys() == {None, 1.0} else range_counts.most_common(1)[0][0]
    shapes: np.ndarray = np.array(list(shape_by_name.values()))
    channel_counts, frequencies = np.unique(shapes[:, -1], return_counts=True)
    modal_count = channel_counts[frequencies.argmax()]
    if not is_noisy and set(channel_counts) <= {1, modal_count}:
        # Clean greyscale images in a colour collection are broadcast to colour.
        shapes[:, -1] = modal_count
    return list(shape_by_name), shapes, data_range


def _read_stacks(
    name: str, channel_count: int, *sources: SignalCollection | None
) -> Iterator[ImageStack]:
    """Yields the stack `name` from each of `sources` (inputs, then targets) that is not None.

    Each stack is broadcast or reshaped to `channel_count` channels.

    Raises:
        DaeError: If the shape of the target does not match the shape of the input.
    """
    stacks = [source.read_stack(name) for source in sources if source]
    input_shape = stacks[0].values.shape
    for stack, data_range in stacks:
        if stack.shape[:-1] != input_shape[:-1] or stack.shape[-1] not in (1, input_shape[-1]):
            raise DaeError(
                f"The target of {name} has the shape {stack.shape}, but the input has "
                f"{input_shape}, as (frames, *spatial, channels): the shapes must be equal."
            )
        stack = np.broadcast_to(stack, (*input_shape[:-1], max(channel_count, input_shape[-1])))
        if stack.shape[-1] != channel_count:
            stack = np.moveaxis(stack, -1, 1).reshape(-1, *stack.shape[1:-1], 1)
        yield ImageStack(stack, data_range)


def _concatenate_channels(
    arrays: list[np.ndarray], data_ranges: Sequence[float | None], target_range: float | None
) -> np.ndarray:
    pairs = zip(arrays, data_ranges, strict=True)
    channels = [rescale_intensities(array, target_range, data_range) for array, data_range in pairs]
    return np.concatenate(channels, -1)


def _crop_centre(frame: np.ndarray, max_size: int) -> np.ndarray:
    sides = frame.shape[:-1]
    return frame[*(slice(max(0, side - max_size) // 2, (side + max_size) // 2) for side in sides)]


def _get_origins(length: int, tile_size: int) -> np.ndarray:
    """Returns the start indices of overlapping tiles of `tile_size` on an axis of `length`."""
    last_origin = max(0, length - tile_size)
    return np.linspace(0, last_origin, 1 + math.ceil(last_origin / (0.625 * tile_size))).astype(int)


def _sample_tiles(
    stacks: list[np.ndarray],
    frame_indices: np.ndarray,
    tile_size: int,
    fraction: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Samples tiles at the same positions in each stack.

    Args:
        stacks: [frames, *spatial, channels] arrays of equal shape.
        frame_indices: The frames to sample from.
        tile_size: The side length of a tile. Smaller frames are padded by reflection.
        fraction: The probability that a tile is selected.
        rng: The random number generator that selects the tiles.

    Returns:
        The frame index of each tile, and the tiles of each stack.
    """
    shape = stacks[0].shape[1:-1]
    origins = [_get_origins(size, tile_size) for size in shape]
    grid = np.meshgrid(frame_indices, *origins, indexing="ij")
    is_selected = rng.random(grid[0].shape) < fraction
    index, tiles = tuple(axis[is_selected] for axis in grid), []
    for stack in stacks:
        if min(shape) < tile_size:
            padding = [(0, 0), *((0, max(0, tile_size - size)) for size in shape), (0, 0)]
            stack = np.pad(stack, padding, "symmetric")
        windows = sliding_window_view(stack, (tile_size,) * len(shape), range(1, 1 + len(shape)))  # type: ignore[call-overload]
        tiles.append(np.moveaxis(windows[index], 1, -1))
    return index[0], tiles
