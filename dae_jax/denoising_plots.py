"""Figures of images and signals before and after denoising."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from dae_jax.plots import normalize_values, panels

_TITLES = ("Noisy", "Denoised", "Their difference")
_MAX_IMAGE_SIZE, _MAX_SIGNAL_LENGTH = 256, 1500


def before_and_after(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> Figure:
    """Plots a centre crop of each noisy frame, its denoised version and their difference.

    Args:
        pairs: Noisy and denoised frames, each of shape [height, width, channels] for an image or
            [length, channels] for a signal.

    Returns:
        A figure with one row of three subplots per pair.
    """
    is_image = pairs[0][0].ndim == 3
    figure, axes = panels(len(pairs), 3, (3.2, 3.3) if is_image else (5, 2.2), sharey="row")
    max_size = _MAX_IMAGE_SIZE if is_image else _MAX_SIGNAL_LENGTH
    for row_axes, pair in zip(axes, pairs, strict=True):
        *sizes, channel_count = pair[0].shape
        crop = [slice(max(0, size - max_size) // 2, (size + max_size) // 2) for size in sizes]
        channels = slice(3 if is_image and channel_count == 3 else 1)
        noisy_frame, denoised_frame = (frame[*crop, channels].astype(float) for frame in pair)
        midpoint = (denoised_frame.min() + denoised_frame.max()) / 2
        frames = noisy_frame, denoised_frame, noisy_frame - denoised_frame + midpoint
        for ax, frame in zip(row_axes, frames, strict=True):
            if is_image:
                ax.imshow(normalize_values(frame, denoised_frame), "gray", vmin=0, vmax=1)
                ax.set_axis_off()
            else:
                ax.plot(frame, linewidth=0.7)
    for ax, title in zip(axes[0], _TITLES, strict=True):
        ax.set_title(title)
    return figure
