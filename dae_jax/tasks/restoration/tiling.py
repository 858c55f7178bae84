"""Applies a convolutional layer to frames of any size, in overlapping windows without seams."""

import itertools
import math
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from dae_jax.backend.specs import spec_jit
from dae_jax.backend.substitution import substitute_products
from dae_jax.io.rows import pad_rows
from dae_jax.model.convolutional import Convolutional, get_stride
from dae_jax.model.networks import Layer
from dae_jax.model.restoration import MIN_NOISE_LEVEL, REFERENCE_NOISE_LEVEL
from dae_jax.preprocessing.raw_values import round_to_dtype
from dae_jax.signals import clipping, noise_estimation
from dae_jax.signals.normalization import compute_scale_factor
from dae_jax.signals.preprocessor import SignalPreprocessor
from dae_jax.tasks.state import SignalModel

# The maximum window side, keyed by the number of spatial axes.
_MAX_WINDOW_SIZES = {1: 2**16, 2: 1024}
# Sides are padded to multiples of these, so that frames of many sizes share few compilations.
_SIDE_MULTIPLES = {1: 1024, 2: 32}
_PIXELS_PER_BATCH = 2**16
_NO_NOISE_WARNING = (
    "Some of the input has almost no independent noise, and is left nearly unchanged. For noise "
    "that is spatially correlated, as after JPEG or resizing, train a model on pairs of noisy and "
    "clean data."
)
_denoise_rows = spec_jit(Layer.denoise)


class _Window(NamedTuple):
    """The extent of one window along one spatial axis of a frame.

    Attributes:
        input_indices: The frame indices that the window reads, including its overlap margins.
        valid_slice: The part of the denoised window that is kept.
        output_slice: The position of that part in the output frame.
    """

    input_indices: np.ndarray
    valid_slice: slice
    output_slice: slice


def denoise_frames(
    model: SignalModel,
    stack: np.ndarray,
    max_window_size: int | None = None,
    data_range: float | None = None,
) -> np.ndarray:
    """Denoises a stack of frames.

    Args:
        model: The denoiser.
        stack: An array of shape [frames, *spatial axes, channels].
        max_window_size: The longest side of a window, in place of the default.
        data_range: The full-scale value of `stack`, if its dtype does not imply it.

    Returns:
        An array with the shape and dtype of `stack`.
    """
    (trained_layer,), (params,) = model.layers, model.params["layers"]
    preprocessor, architecture = model.preprocessor, trained_layer.architecture
    assert isinstance(architecture, Convolutional)
    normalizer, channel_count = preprocessor.normalizer, len(preprocessor.normalizer.offset)
    scale_factor = compute_scale_factor(stack, preprocessor.data_range, data_range)
    sides = stack.shape[1:-1]
    windows_by_axis = [list(_list_windows(trained_layer, side, max_window_size)) for side in sides]
    window_shape = [len(windows[0].input_indices) for windows in windows_by_axis]
    layer = architecture.build_layer((*window_shape, channel_count), trained_layer.products)
    layer = substitute_products(layer)
    batch_size = max(1, _PIXELS_PER_BATCH // math.prod(window_shape))
    output = np.empty(stack.shape, stack.dtype)
    # A network that was trained on noisy data alone extrapolates beyond the clipping limits.
    limits = clipping.find_clipping_limits(stack) if normalizer.noise.any() else None

    def denoise_batch(frames: slice, channels: slice, levels: np.ndarray, windows: tuple) -> None:
        input_indices, valid_slices, output_slices = zip(*windows, strict=True)
        values = stack[frames, ..., channels][:, *np.ix_(*input_indices)]
        inputs = normalizer.apply(values * np.float64(scale_factor))
        rows = inputs.reshape(len(inputs), -1)
        factors = REFERENCE_NOISE_LEVEL / levels.clip(MIN_NOISE_LEVEL)
        denoised_rows = _denoise_rows(layer, params, pad_rows(factors * rows, batch_size))
        # Below the minimum training noise level, the correction decays to zero.
        weights = np.square(levels / MIN_NOISE_LEVEL).clip(0, 1)
        rows += weights * (np.asarray(denoised_rows)[: len(rows)] / factors - rows)
        values = normalizer.invert(rows.reshape(inputs.shape)[:, *valid_slices])
        values = values.clip(0, preprocessor.data_range) if preprocessor.clips_output else values
        values = round_to_dtype(values / scale_factor, stack.dtype)
        values = values if limits is None else values.clip(*limits[:, channels])
        output[frames, *output_slices, channels] = values

    batches = []
    start_indices = range(0, len(stack), batch_size), range(0, stack.shape[-1], channel_count)
    for frame_index, channel_index in itertools.product(*start_indices):
        frames = slice(frame_index, frame_index + batch_size)
        channels = slice(channel_index, channel_index + channel_count)
        levels = _estimate_noise_levels(preprocessor, stack[frames, ..., channels], scale_factor)
        for windows in itertools.product(*windows_by_axis):
            batches.append((frames, channels, levels, windows))
    # Two threads overlap the host-side conversion of one batch with the denoising of another.
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(lambda batch: denoise_batch(*batch), batches))
    return output


def _list_windows(layer: Layer, side: int, max_window_size: int | None) -> Iterator[_Window]:
    """Yields overlapping windows of equal length that cover an axis of length `side`.

    The windows are as few as possible, and their margins cover the receptive field of `layer`.
    `max_window_size`, if it is not None, replaces the maximum length in `_MAX_WINDOW_SIZES`.
    """
    assert isinstance(layer.architecture, Convolutional)
    axis_count = len(layer.features.shape) - 1
    margin = layer.architecture.compute_receptive_field(axis_count)
    is_small = side <= layer.features.shape[0]
    multiple = get_stride(axis_count) if is_small else _SIDE_MULTIPLES[axis_count]
    indices = np.pad(np.arange(side), (0, -side % multiple), "symmetric")
    max_length = max(max_window_size or _MAX_WINDOW_SIZES[axis_count], 2 * margin + 2 * multiple)
    window_count = max(1, math.ceil((len(indices) - 2 * margin) / (max_length - 2 * margin)))
    total_length = len(indices) + 2 * margin * (window_count - 1)
    length = min(len(indices), math.ceil(total_length / (window_count * multiple)) * multiple)
    output_start = 0
    while output_start < side:
        start = min(max(0, output_start - margin), len(indices) - length)
        stop = min(side, start + length - margin * (start + length < len(indices)))
        valid_slice = slice(output_start - start, stop - start)
        yield _Window(indices[start : start + length], valid_slice, slice(output_start, stop))
        output_start = stop


def _estimate_noise_levels(
    preprocessor: SignalPreprocessor, stack: np.ndarray, scale_factor: float
) -> np.ndarray:
    """Returns the [frames, 1] noise std of `stack` × `scale_factor`, in training stds.

    If `preprocessor.scales_by_noise_level` is false, every level is `REFERENCE_NOISE_LEVEL`.
    """
    if not preprocessor.scales_by_noise_level:
        return np.full((len(stack), 1), REFERENCE_NOISE_LEVEL, np.float32)
    noise_stds = np.array(list(map(noise_estimation.estimate_noise_std, stack)))
    channel_levels = noise_stds * scale_factor / preprocessor.normalizer.scale
    noise_levels = np.sqrt(np.square(channel_levels).mean(1, keepdims=True))
    if (noise_levels < MIN_NOISE_LEVEL / 2).any():
        warnings.warn(_NO_NOISE_WARNING, stacklevel=1)
    return noise_levels.astype(np.float32)
