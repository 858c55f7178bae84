"""Imputes, samples and corrects values, and writes them into a copy of a user's rows."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from dae_jax.backend.mapping import RowFunction, map_rows
from dae_jax.errors import DaeError
from dae_jax.io.dataset import validate_rows
from dae_jax.io.rows import Rows, read_dense_rows
from dae_jax.model import conditionals
from dae_jax.preprocessing import write_back
from dae_jax.preprocessing.raw_values import mask_sentinels
from dae_jax.preprocessing.write_back import write_back_array, write_back_frame
from dae_jax.tables import arrow
from dae_jax.tasks import forward
from dae_jax.tasks.imputation import correction
from dae_jax.tasks.imputation.chained_equations import refine_draws
from dae_jax.tasks.state import RowModel, preprocess_rows, require_network


def impute_rows(model: RowModel, x: Any) -> Any:
    """Returns a copy of `x` with its missing values imputed by `model`."""
    return _replace_values(model, x, functools.partial(reconstruct_rows, model), only_missing=True)


def denoise_rows(model: RowModel, x: Any) -> Any:
    """Returns `x` reconstructed by `model`. A table model replaces only the erroneous values."""
    compute_values = functools.partial(reconstruct_rows, model)
    if correction.is_applicable(model):
        compute_values = functools.partial(correction.correct_values, model, validate_rows(x))
    return _replace_values(model, x, compute_values, only_missing=False)


def sample_completion(model: RowModel, x: Any, draw_index: int, rng: np.random.Generator) -> Any:
    """Samples the missing values of each row of `x` jointly.

    Args:
        model: A table model.
        x: Rows with missing values.
        draw_index: The index of the draw, which selects the network of an ensemble.
        rng: The random number generator.

    Returns:
        A completed copy of `x`.

    Raises:
        DaeError: If the model has no conditional distribution for each value.
    """
    require_network(model)
    if not conditionals.is_applicable(model.layers[0]):
        raise DaeError(
            "Draws need a distribution for each value, which this model lacks: run dae train "
            "with the defaults for tables, or with --architecture=tabular --scaling=columns."
        )
    compute_values = functools.partial(sample_values, model, draw_index, rng)
    return _replace_values(model, x, compute_values, only_missing=True)


def reconstruct_rows(model: RowModel, rows: Rows) -> np.ndarray:
    """Returns `model`'s reconstruction of the preprocessed `rows`, in the original units."""
    return model.preprocessor.unscale_and_clip(model.apply(forward.reconstruct_values, rows))


def sample_values(
    model: RowModel, draw_index: int, rng: np.random.Generator, rows: Rows
) -> np.ndarray:
    """Returns the preprocessed `rows` in original units, with their missing values sampled.

    `draw_index` selects the network of `model`'s ensemble, and `rng` is the random number
    generator.
    """
    networks, inputs = forward.split_ensemble_params(model.params), rows.take()
    params = networks[draw_index % len(networks)]

    def apply_prefixed(function: RowFunction, values: np.ndarray, prefix: Any) -> np.ndarray:
        prefixed_values = np.column_stack([np.broadcast_to(prefix, len(values)), values])
        return map_rows(function, model.layers, params, Rows.from_array(prefixed_values))

    seeds, missing_mask = rng.integers(2**24, size=len(inputs)), np.isnan(inputs)
    draws = apply_prefixed(forward.sample_missing_values, inputs, seeds)
    probability_fn = functools.partial(apply_prefixed, forward.compute_knot_probabilities)
    draws = refine_draws(model.layers[0], probability_fn, draws, missing_mask, rng)
    raw_values = model.preprocessor.unscale_and_clip(draws)
    return write_back.sample_rare_categories(raw_values, model.preprocessor, rng)


def _replace_values(
    model: RowModel, x: Any, compute_values: Callable[[Rows], np.ndarray], only_missing: bool
) -> Any:
    """Returns a copy of `x` with the non-NaN results of `compute_values` written into it.

    `compute_values` maps the rows of `x`, as preprocessed by `model`, to values in original units.
    If `only_missing` is true, the observed values of `x` are unchanged.
    """
    original_rows, preprocessor = validate_rows(x), model.preprocessor
    rows = preprocess_rows(model, original_rows)
    new_values = compute_values(rows)
    parsed_values = rows.source if only_missing else None
    if isinstance(original_rows, pd.DataFrame):
        if preprocessor.columns or only_missing:
            frame_preprocessor = preprocessor.adapt_to_frame(original_rows)
            frame = write_back_frame(original_rows, new_values, frame_preprocessor, parsed_values)
        else:
            new_values = np.where(np.isnan(new_values), rows.source, new_values)
            frame = pd.DataFrame(new_values, original_rows.index, original_rows.columns)
        return arrow.restore_table_type(x, frame) if arrow.is_arrow_table(x) else frame
    if preprocessor.columns:
        frame = preprocessor.convert_to_frame(original_rows)
        new_values = write_back_frame(frame, new_values, preprocessor, parsed_values).to_numpy()
    old_values = read_dense_rows(x.data if np.ma.isMaskedArray(x) else original_rows, slice(None))
    if not only_missing:
        np.copyto(new_values, old_values, "unsafe", where=pd.isna(new_values))
    elif new_values.dtype != object:
        raw_values = read_dense_rows(original_rows, slice(None))
        missing_mask = np.isnan(mask_sentinels(raw_values, preprocessor.sentinel_values))
        new_values = write_back_array(old_values, missing_mask, new_values)
    return new_values.reshape(original_rows.shape)
