"""Denoises a user's arrays and tables, after validating their shape and units."""

from typing import Any

import numpy as np
import pandas as pd
import scipy

from dae_jax.config import Config
from dae_jax.errors import DaeError
from dae_jax.preprocessing.raw_values import match_column_names
from dae_jax.signals import collection
from dae_jax.signals.normalization import compute_scale_factor
from dae_jax.tables import arrow
from dae_jax.tables.columns import Column
from dae_jax.tables.schema import infer_columns
from dae_jax.tasks.restoration import tiling
from dae_jax.tasks.state import SignalModel

# An input is assumed to be in different units if its std, relative to the std of the training data,
# is outside these limits.
_MAX_STD_RATIO, _MIN_STD_RATIO = 20, 0.01


def denoise_data(model: SignalModel, x: Any, layout: str | None = None) -> Any:
    """Denoises `x`: an array, a list of arrays, or a table whose columns are a signal.

    Args:
        model: The denoiser.
        x: The noisy data.
        layout: "image", "images", "signal" or "signals", or None to infer the layout from the shape
            of `x`.

    Returns:
        A copy of `x` with the same container, shape and dtype.

    Raises:
        DaeError: If `x` is a table and the model is for images.
    """
    if arrow.is_arrow_table(x):
        return arrow.restore_table_type(x, denoise_data(model, arrow.convert_to_frame(x)))
    if isinstance(x, pd.DataFrame):
        if _count_axes(model) == 2:
            raise DaeError("This model is for images, and a table is a signal: give images.")
        columns = _infer_signal_columns(model, x)
        stack = denoise_stack(model, collection.read_table_signal(x, columns), "the table")
        return collection.write_table_signal(x, columns, stack[0])
    if isinstance(x, list | tuple) and x and np.ndim(x[0]):
        return [denoise_data(model, item, layout and layout.rstrip("s")) for item in x]
    x = np.asanyarray(x)
    stack = collection.reshape_to_stack(x, layout or _infer_layout(model, x.shape))
    return denoise_stack(model, stack, "the array").reshape(x.shape)


def denoise_stack(
    model: SignalModel, stack: np.ndarray, name: str, data_range: float | None = None
) -> np.ndarray:
    """Validates and denoises a stack of frames.

    Args:
        model: The denoiser.
        stack: An array of shape [frames, *spatial axes, channels].
        name: The source of `stack`, for error messages.
        data_range: The full-scale value of `stack`, if its dtype does not imply it.

    Returns:
        An array with the shape and dtype of `stack`.

    Raises:
        DaeError: If `stack` has other axes, channels or units than the training data.
    """
    channel_count, axis_count = len(model.preprocessor.normalizer.offset), _count_axes(model)
    stack = collection.validate_stack(stack, name)
    if stack.ndim != axis_count + 2 or channel_count not in (1, stack.shape[-1]):
        raise DaeError(
            f"This model is for {('signals', 'images')[axis_count - 1]} of {channel_count} "
            f"channels, and these have {stack.ndim - 2} axes and {stack.shape[-1]}: train another."
        )
    _validate_units(model, stack, data_range)
    return tiling.denoise_frames(model, stack, data_range=data_range)


def _count_axes(model: SignalModel) -> int:
    """Returns the number of spatial axes of `model`: 1 for signals, and 2 for images."""
    return len(model.layers[0].features.shape) - 1


def _infer_signal_columns(model: SignalModel, frame: pd.DataFrame) -> tuple[Column, ...]:
    """Returns the training columns of `model`, with the number formats that `frame` uses."""
    if not (trained_columns := model.preprocessor.columns):
        return collection.select_signal_columns(frame, Config())
    frame, decimal = frame[match_column_names(frame, trained_columns)], model.settings["decimal"]
    columns = infer_columns(frame, np.arange(len(frame)), decimal=decimal, dayfirst=False)
    pairs = zip(columns, trained_columns, strict=True)
    return tuple(column if column.is_numeric else fallback for column, fallback in pairs)


def _infer_layout(model: SignalModel, shape: tuple[int, ...]) -> str:
    axis_count = _count_axes(model)
    channel_counts = {len(model.preprocessor.normalizer.offset)}
    channel_counts.update((3, 4) if axis_count == 2 else range(1, 9))
    has_channel_axis = len(shape) == axis_count + 1 and shape[-1] in channel_counts
    is_single = len(shape) == axis_count or has_channel_axis
    if model.settings.get("layout") == "signals" and len(shape) == 2:
        return "signals"
    if axis_count == 1 and len(shape) == 2 and not is_single and shape[1] < min(shape[0], 65):
        return collection.infer_layout(shape)
    return ("signal", "image")[axis_count - 1] + ("" if is_single else "s")


def _validate_units(model: SignalModel, stack: np.ndarray, data_range: float | None) -> None:
    preprocessor, normalizer = model.preprocessor, model.preprocessor.normalizer
    sample = stack[tuple(slice(None, None, side // 200 + 1) for side in stack.shape[:-1])]
    values = sample * np.float64(compute_scale_factor(stack, preprocessor.data_range, data_range))
    inputs = normalizer.apply(values).astype(float)
    noise_level = max(model.settings.get("sigma") or [0]) / normalizer.scale.min()
    is_invalid = np.sqrt(np.square(inputs).mean()) > _MAX_STD_RATIO * (1 + noise_level)
    if stack.dtype.kind == "f":
        is_invalid |= 0 < inputs.std() < _MIN_STD_RATIO and abs(inputs.mean()) > 1
    if preprocessor.clips_output and preprocessor.data_range:
        # Smoothing removes the noise, and leaves the signal that clipping would lose.
        smoothed_values = scipy.ndimage.uniform_filter(values, (1, 9, 9, 1))
        is_invalid |= (np.abs(smoothed_values / preprocessor.data_range - 0.5) > 0.8).mean() > 0.01
    if is_invalid:
        raise DaeError(
            f"These values are {sample.mean():.4g} ± {sample.std():.3g}, and those of training "
            f"were {normalizer.offset.mean():.4g} ± {normalizer.scale.mean():.3g}: give them "
            "in the same units."
        )
