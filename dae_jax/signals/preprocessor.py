"""The preprocessing settings of a restoration model."""

import dataclasses

from dae_jax.signals.normalization import IntensityNormalizer
from dae_jax.tables.columns import Column


@dataclasses.dataclass(frozen=True, eq=False)
class SignalPreprocessor:
    """The preprocessing of a model that denoises images or signals.

    Attributes:
        normalizer: Maps intensities to the network's inputs.
        data_range: The full-scale value of the training images, to which images of another bit
            depth are rescaled. None for signals.
        clips_output: Whether results are clipped to [0, `data_range`].
        columns: The table column of each channel; empty if the training data was not a table.
        scales_by_noise_level: Whether each frame is divided by its estimated noise level.
    """

    normalizer: IntensityNormalizer
    data_range: float | None = None
    clips_output: bool = False
    columns: tuple[Column, ...] = ()
    scales_by_noise_level: bool = False
