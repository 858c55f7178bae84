"""Writes a model's pure functions to files that `jax.export.deserialize` reads."""

import contextlib
import dataclasses
import json
import pathlib

import jax

from dae_jax.errors import DaeError, lookup_option
from dae_jax.io.files import PathLike, parse_local_path, write_atomically
from dae_jax.io.storage import DESCRIPTION_FILE
from dae_jax.model.products import Products
from dae_jax.tasks import numeric_rows
from dae_jax.tasks.pure_functions import list_float64_columns
from dae_jax.trained_model import Model

PLATFORMS = ("cpu", "cuda", "tpu")
_FUNCTION_GETTERS = {
    "encode": Model.get_encode_fn,
    "decode": Model.get_decode_fn,
    "reconstruct": Model.get_reconstruct_fn,
    "impute": Model.get_impute_fn,
    "predict": Model.get_predict_fn,
}


def export_model(model: Model, path: PathLike, function: str = "encode") -> jax.export.Exported:
    """Writes one pure function of a model, with its weights, for use without this package.

    The function takes any number of rows, runs on CPU, CUDA and TPU, and supports `jax.grad`. Its
    input is float32, or float64 if the offset of a column requires that.

    Args:
        model: A model with a network for rows.
        path: The output file. A second file, with `.json` appended to this name, receives
            `model.describe_columns()` and `model.classes`.
        function: "encode", "decode", "reconstruct", "impute" or "predict".

    Returns:
        The exported function.

    Raises:
        DaeError: If `function` is unknown or does not apply to `model`, or if `path` is inside a
            model directory or would replace a file that is not from an earlier export.
    """
    path = parse_local_path(path)
    description_path = path.with_name(f"{path.name}.json")
    _validate_output(path, description_path)
    get_function = lookup_option("function", function, _FUNCTION_GETTERS)
    # Automatic precision depends on the local hardware, and the file must not.
    products = Products(half=model.settings.get("precision") == "bfloat16")
    layers = tuple(dataclasses.replace(layer, products=products) for layer in model.layers)
    pure_function = get_function(dataclasses.replace(model, layers=layers))
    row_shape = numeric_rows.get_row_shape(model.preprocessor)
    row_shape = (layers[-1].hidden,) if function == "decode" else row_shape
    with jax.enable_x64(bool(list_float64_columns(model, function == "predict"))):
        input_type = jax.ShapeDtypeStruct(
            (*jax.export.symbolic_shape("rows"), *row_shape), jax.numpy.result_type(float)
        )
        exported = jax.export.export(jax.jit(pure_function), platforms=PLATFORMS)(input_type)
        content = exported.serialize(vjp_order=1)
    description = {
        "function": function,
        "columns": model.describe_columns(),
        "classes": None if model.classes is None else model.classes.tolist(),
    }
    with (
        write_atomically(description_path) as json_path,
        write_atomically(path) as function_path,
    ):
        function_path.write_bytes(content)
        json_path.write_text(json.dumps(description, indent=1), encoding="utf-8")
    return exported


def _validate_output(path: pathlib.Path, description_path: pathlib.Path) -> None:
    if (path.resolve().parent / DESCRIPTION_FILE).exists():
        raise DaeError(f"{path} is inside the model directory: choose another output.")
    with contextlib.suppress(OSError, ValueError, TypeError):
        if set(json.loads(description_path.read_bytes())) == {"function", "columns", "classes"}:
            return
    for existing_path in filter(pathlib.Path.exists, (path, description_path)):
        raise DaeError(f"{existing_path} is not from an earlier export: choose another output.")
