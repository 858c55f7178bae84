"""Corrupts rows with fixed random keys, so that every model is tested on the same inputs."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from dae_jax.backend.prng import call_with_key
from dae_jax.backend.specs import spec_jit
from dae_jax.io.rows import Rows, get_sample_size, pad_rows, round_up_to_bucket
from dae_jax.model.objectives import Objective
from dae_jax.preprocessing.preprocessor import Preprocessor
from dae_jax.preprocessing.splits import EncodedSplit, PreparedData
from dae_jax.presets.evaluation import Condition

# The draw index of each split's first block. The offset makes the splits' noise independent.
_FIRST_DRAW_INDICES = {"test": 0, "valid": 2**30}


def corrupt_inputs(objective: Objective, x: Array, noise: float, draw_index: int = 0) -> Array:
    """Returns `x` corrupted by `objective` at the noise level `noise`.

    `draw_index` selects a fixed random key, which no training run uses.
    """
    return call_with_key(
        lambda key: objective.corrupt(key, x, jnp.float32(noise)).rows, 0, 2**30, draw_index
    )


_corrupt_jitted = spec_jit(corrupt_inputs)


def corrupt_on_host(
    objective: Objective, x: np.ndarray, noise: float, draw_index: int = 0
) -> np.ndarray:
    """Returns `corrupt_inputs(objective, x, noise, draw_index)` for a host array `x`.

    The rows are padded, so that small row counts share one compilation.
    """
    padded_inputs = pad_rows(x, max(512, round_up_to_bucket(len(x))))
    return np.asarray(_corrupt_jitted(objective, padded_inputs, noise, draw_index))[: len(x)]


def corrupt_split(inputs: PreparedData, name: str, condition: Condition) -> EncodedSplit | None:
    """Returns a lazy view of the labelled rows of a split, corrupted under `condition`.

    Args:
        inputs: The prepared data.
        name: The name of the split: "valid" or "test".
        condition: The corruption and the noise level.

    Returns:
        The split, whose source has the data's own units, or None if it has no labelled rows.
    """
    if not (split := inputs.get_labelled_split(name)):
        return None
    source = _CorruptedSource(split.rows, inputs.preprocessor, condition, _FIRST_DRAW_INDICES[name])
    return dataclasses.replace(split, rows=inputs.preprocessor.make_input_rows(source))


class _CorruptedSource:
    """An array-like source of corrupted, unscaled rows.

    Rows are corrupted in fixed blocks with one key each. A row's values therefore do not depend on
    the chunks in which it is read, whose size varies with the architecture and the device.
    """

    def __init__(
        self, rows: Rows, preprocessor: Preprocessor, condition: Condition, first_draw_index: int
    ) -> None:
        self.shape = len(rows), rows.source_width
        self._block_size = block_size = get_sample_size(rows.source_width)

        @functools.lru_cache(maxsize=1)
        def corrupt_block(index: int) -> np.ndarray:
            x = rows.take(slice(index * block_size, (index + 1) * block_size))
            x = corrupt_on_host(condition.objective, x, condition.level, first_draw_index + index)
            return preprocessor.unscale_inputs(x)

        self._corrupt_block = corrupt_block

    def __getitem__(self, row_indices: np.ndarray) -> np.ndarray:
        block_indices, offsets = np.divmod(row_indices, self._block_size)
        boundaries = np.flatnonzero(np.diff(block_indices)) + 1
        chunks = zip(
            block_indices[np.r_[0, boundaries]], np.split(offsets, boundaries), strict=True
        )
        return np.concatenate([self._corrupt_block(int(index))[rows] for index, rows in chunks])
