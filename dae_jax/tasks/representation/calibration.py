"""Calibrates a trained model's input handling, so that inference inputs match training inputs."""

import dataclasses
import functools
from typing import Any

import numpy as np

from dae_jax.io.rows import Rows
from dae_jax.model.objectives import Objective
from dae_jax.preprocessing.input_check import fit_input_statistics
from dae_jax.preprocessing.splits import PreparedData
from dae_jax.tasks import forward
from dae_jax.tasks.representation.corrupted_rows import corrupt_on_host
from dae_jax.tasks.state import RowModel


class InputCalibrator:
    """Calibrates the models of one sweep, whose first layer is trained with `objective`."""

    def __init__(self, inputs: PreparedData, objective: Objective) -> None:
        self.inputs, self.objective = inputs, objective
        self.training_sample = inputs.train.rows.sample_rows().take()
        self.fit_ranges = functools.cache(self._compute_ranges)

    def calibrate_model(self, model: RowModel, noise: float) -> RowModel:
        """Returns `model` with its input handling calibrated for the training noise level `noise`.

        The clipping margin and the input statistics are fitted to accept corrupted inputs. Unless
        `params["readout"]` is already set, it receives the arrays that the forward passes need to
        impute missing values, to exclude pooled rare categories and to rescale uncorrupted inputs.
        """
        model = dataclasses.replace(model, **self.fit_ranges(noise))
        if model.params.get("readout"):
            return model
        has_rare_pool = np.array([bool(c.rare_counts) for c in model.preprocessor.input_columns])
        if has_rare_pool.any():
            column_indices = model.layers[0].features.feature_columns
            is_pool = has_rare_pool[column_indices] & (np.diff(column_indices, append=-1) != 0)
            model = _add_readout_params(model, unpooled=~is_pool)
        fill_values = self.objective.noise_model.fills if noise else ()
        if fill_values != (0,) and not model.layers[0].features.gaps:
            model = _add_readout_params(
                model, usual=np.ma.masked_invalid(self.training_sample).mean(0).filled(0)
            )
        if not fill_values or model.layers[0].features.categories:
            return model
        # With few columns, a layer detects which values were replaced, and needs no rescaling. The
        # rescaling is therefore kept only if it lowers the reconstruction error.
        rows = (self.inputs.valid or self.inputs.train).rows.sample_rows().take(slice(256))

        def compute_error(candidate: RowModel) -> float:
            reconstruction = candidate.apply(forward.reconstruct_values, Rows.from_array(rows))
            return np.nansum((reconstruction - rows) ** 2)

        rescaling_model = _add_readout_params(model, fills=fill_values, level=noise)
        return min(model, rescaling_model, key=compute_error)

    def _compute_ranges(self, noise: float) -> dict[str, Any]:
        """Returns the model fields `preprocessor` and `input_statistics`, keyed by name.

        The ranges of both are widened to accept inputs that are corrupted at the level `noise`.
        """
        preprocessor, noisy_values = self.inputs.preprocessor, None
        if noise:
            noisy_inputs = corrupt_on_host(self.objective, self.training_sample, noise)
            scaled_values = preprocessor.invert_transforms(noisy_inputs)
            values = scaled_values[:, : len(preprocessor.offset)]
            low, high = preprocessor.clip_limits
            margin = np.fmax.reduce(np.fmax(low - values, values - high), None, initial=0)
            # The noise of a complete run reaches larger extremes than this sample does.
            preprocessor = dataclasses.replace(preprocessor, margin=1.5 * float(margin))
            noisy_values = preprocessor.get_numeric_values(
                preprocessor.unscale_inputs(noisy_inputs)
            )
        statistics = fit_input_statistics(preprocessor, self.inputs.train.rows, noisy_values)
        return {"preprocessor": preprocessor, "input_statistics": statistics}


def _add_readout_params(model: RowModel, **readout: object) -> RowModel:
    arrays = {name: np.array(value, np.float32) for name, value in readout.items()}
    params = model.params | {"readout": model.params.get("readout", {}) | arrays}
    return dataclasses.replace(model, params=params)
