"""Implements `dae export`, which writes a model's function for `jax.export.deserialize`."""

from collections.abc import Sequence

from absl import flags

from dae_jax.errors import DaeError


def define_flags(flag_values: flags.FlagValues) -> None:
    """Defines the flags of `dae export` in `flag_values`."""
    for name, default, help_text in (
        ("model", None, "The model directory that training wrote."),
        ("output", None, "The output file. OUTPUT.json describes its columns and classes."),
        ("function", "encode", "encode, decode, reconstruct, impute or predict."),
    ):
        flags.DEFINE_string(name, default, help_text, flag_values=flag_values)


def run_command(flag_values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Exports --function of --model to --output.

    Args:
        flag_values: The parsed flags.
        arguments: The positional arguments, of which there must be none.

    Raises:
        DaeError: If a flag or the model is invalid.
    """
    if arguments:
        raise DaeError(f"Unexpected argument {arguments[0]!r}: write flags as --name=value.")
    for name in ("model", "output"):
        if not flag_values[name].value:
            raise DaeError(f"dae export requires --{name}.")
    # Imported lazily, so that --help does not import JAX.
    from dae_jax.io.files import parse_local_path
    from dae_jax.serialization.export import export_model
    from dae_jax.serialization.model_directory import find_model_directory, load_model

    output_path = parse_local_path(flag_values.output)
    if output_path.resolve().is_relative_to(find_model_directory(flag_values.model).resolve()):
        raise DaeError(f"{output_path} is inside the model directory: choose another output.")
    exported = export_model(load_model(flag_values.model), output_path, flag_values.function)
    (input_type,), (output_type,) = exported.in_avals, exported.out_avals
    print(
        f"Wrote {flag_values.function}, from {input_type} to {output_type}, for "
        f"{', '.join(exported.platforms)} to {output_path}, and its description to "
        f"{output_path}.json"
    )
    if input_type.dtype == "float64":
        print("A column's offset requires float64: call it inside `with jax.enable_x64():`.")
