"""Encodes, decodes and reconstructs a user's rows."""

from typing import Any

import numpy as np

from dae_jax.errors import DaeError
from dae_jax.io.dataset import validate_rows
from dae_jax.io.rows import Rows
from dae_jax.preprocessing.write_back import build_frame
from dae_jax.tasks import forward
from dae_jax.tasks.state import RowModel, preprocess_rows, require_network


def encode_rows(model: RowModel, x: Any, all_layers: bool) -> np.ndarray:
    """Returns the code that the last layer of `model` computes for each row of `x`.

    If `all_layers` is true, the codes of all layers are concatenated instead.
    """
    function = forward.compute_all_codes if all_layers else forward.compute_top_code
    return model.apply(function, preprocess_rows(model, x))


def require_decoder(model: RowModel) -> None:
    """Raises `DaeError` if the decoders of `model` cannot invert its top layer's code."""
    require_network(model)
    if "tuned" in model.params:
        raise DaeError("Fine-tuning moved the codes away from the decoders: use denoise.")
    if any(layer.architecture.has_skip_connections for layer in model.layers):
        raise DaeError("A ladder decodes from all of its layers, not the code: use denoise.")


def decode_codes(model: RowModel, code: Any) -> Any:
    """Decodes the top-layer `code` with the decoders of `model`.

    Returns:
        The rows in their original units, as a frame if `model` was trained on a table, and
        otherwise as an array.

    Raises:
        DaeError: If `model` is fine-tuned or a ladder network, or the column count of `code`
            differs from the top layer's unit count.
    """
    require_decoder(model)
    code, width = validate_rows(np.asarray(code)), model.layers[-1].hidden
    if code.shape[1:] != (width,):
        raise DaeError(f"Codes have {width} columns, not {code.shape[1]}.")
    values = model.preprocessor.unscale_and_clip(
        model.apply(forward.decode_stack, Rows.from_array(code))
    )
    return build_frame(values, model.preprocessor) if model.preprocessor.columns else values


def reconstruct_scaled_rows(model: RowModel, scaled_rows: np.ndarray) -> np.ndarray:
    """Returns the reconstruction of `scaled_rows` by the first layer of `model`, still scaled."""
    inputs = Rows.from_array(model.preprocessor.apply_transforms(scaled_rows))
    return model.preprocessor.invert_transforms(model.apply(forward.reconstruct_values, inputs))
