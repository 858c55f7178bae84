"""Flag definitions. The training flags are generated from the fields of `Config`."""

import dataclasses
import functools
from typing import Any

from absl import flags

from dae_jax.config import COLUMN_SETTINGS, DETECTOR_SETTINGS, Config, convert_setting_values
from dae_jax.errors import DaeError, lookup_option

_FLAG_FIELDS = [field for field in dataclasses.fields(Config) if field.metadata["kind"]]
_DEFINE_FUNCTIONS: dict[type, Any] = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_boolean,
    list: flags.DEFINE_list,
}
# The commands that train a model if --model is unset, and the training settings that each command
# accepts.
TRAINING_SETTINGS = {
    "impute": (*COLUMN_SETTINGS, "epochs", "ensemble", "seed"),
    "denoise": ("sigma", "ignore", "decimal", "width", "depth", "epochs", "seed"),
    "score": tuple(name for name in DETECTOR_SETTINGS if name != "missing"),
}
DATA_DIR_HELP = "A directory of archives to use before any download (default $DAE_DATA_DIR)."


def define_training_flags(flag_values: flags.FlagValues) -> None:
    """Defines the flags of `dae train` in `flag_values`."""
    define_flag = functools.partial(_define_flag, flag_values)
    define_flag(str, "data", "digits", "A dataset name, a file, or a directory of images.")
    define_flag(str, "test_data", None, "A dataset name or a file to test on.")
    define_flag(str, "unlabelled_data", None, "Additional rows for pretraining.")
    define_flag(str, "targets", None, "For denoising: clean data, or a second acquisition.")
    define_flag(str, "label", None, "The label column of a table.")
    define_flag(str, "label_file", None, "The labels of an array, as .npy or IDX.")
    define_flag(str, "test_label_file", None, "The labels of test_data.")
    _define_input_flags(flag_values)
    define_flag(bool, "stream", None, "Stream tables from disk (default: only large tables).")
    define_flag(str, "workdir", None, "The output directory (default: a directory under runs/).")
    define_flag(bool, "tensorboard", None, "Also write event files (default: if installed).")
    sweep_help = "NAME=VALUES: sweep any setting, such as hidden=64,256/128. Repeatable."
    flags.DEFINE_multi_string("sweep", None, sweep_help, flag_values=flag_values)
    define_flag(bool, "keep_models", False, "Save every run's model, and not only the best.")
    define_flag(str, "init", None, "A model directory: continue from its weights and settings.")
    define_flag(bool, "check_inputs", True, "Reject data unlike the training data of --init.")
    _define_config_flags(flag_values, _FLAG_FIELDS, allow_sweeps=True)
    define_flag(str, "coordinator", None, "HOST:PORT of process 0 of a distributed run, or auto.")
    define_flag(int, "processes", None, "The number of processes in a distributed run.")
    define_flag(int, "process_id", None, "The index of this process, from 0.")


def define_inference_flags(flag_values: flags.FlagValues, command: str) -> None:
    """Defines in `flag_values` the flags of `command`, which is any command but "train"."""
    define_flag = functools.partial(_define_flag, flag_values)
    model_note = " If unset, a model is trained on the data." * (command in TRAINING_SETTINGS)
    image_note = "; for images, a directory" * (command == "denoise")
    define_flag(str, "model", None, f"The model directory that training wrote.{model_note}")
    define_flag(str, "data", None, "A dataset name or a file.")
    define_flag(str, "output", None, f"A .npy, .parquet, .csv, .tsv or .txt file{image_note}.")
    define_flag(str, "split", "all", "The split of a dataset: train, test, or all (both).")
    _define_input_flags(flag_values)
    define_flag(list, "missing", None, "Missing-value tokens, overriding the model's.")
    if command != "score":
        define_flag(bool, "check_inputs", True, "Reject data outside the training distribution.")
    if command == "denoise":
        define_flag(bool, "overwrite", False, "Replace images in the output directory.")
    if command == "impute":
        define_flag(int, "draws", None, "The number of random completions, numbered in `draw`.")
    if command == "score":
        define_flag(float, "fdr", 0.1, "The false discovery rate among rows marked as outliers.")
        define_flag(list, "keep", None, "Columns to copy to the output, such as identifiers.")
        define_flag(bool, "cells", False, "Add each value's contribution and its expected value.")
        define_flag(str, "map", None, "For images: pixel scores as .npy, or the top 10 as .png.")
    if command == "encode":
        define_flag(bool, "all_layers", False, "Concatenate the codes of all layers.")
    setting_names = (*TRAINING_SETTINGS.get(command, ()), *["layout"] * (command == "denoise"))
    fields = [field for field in _FLAG_FIELDS if field.name in setting_names]
    _define_config_flags(flag_values, fields, allow_sweeps=False)


def build_config(flag_values: flags.FlagValues) -> Config:
    """Returns the `Config` that `flag_values` specifies; raises `DaeError` on an invalid value."""
    settings: dict[str, Any] = {}
    for field in _FLAG_FIELDS:
        if field.name in flag_values and (value := flag_values[field.name].value) is not None:
            try:
                settings[field.name] = (
                    convert_setting_values(field, value) if field.metadata["many"] else value
                )
            except ValueError:
                expected_type = "integers" if field.metadata["kind"] is int else "numbers"
                raise DaeError(
                    f"--{field.name} takes {expected_type}, not {','.join(value)}."
                ) from None
    return Config(**settings)


def parse_sweep(arguments: list[str]) -> dict[str, list[Any]]:
    """Parses the --sweep flags.

    Args:
        arguments: Strings of the form NAME=VALUES. Commas separate the values, and slashes separate
            the items of a value that is a list, such as the layers of `hidden`.

    Returns:
        The values of each swept setting.

    Raises:
        DaeError: If a name is unknown or repeated, or a value has the wrong type.
    """
    sweep: dict[str, list[Any]] = {}
    for argument in arguments:
        name, _, text = argument.partition("=")
        field = lookup_option("sweep setting", name, {field.name: field for field in _FLAG_FIELDS})
        if name in sweep or not text:
            raise DaeError(f"--sweep={argument}: give each setting once, as --sweep={name}=A,B.")
        try:
            sweep[name] = [_parse_swept_value(field, value.strip()) for value in text.split(",")]
        except ValueError as error:
            raise DaeError(f"--sweep={argument} has an invalid value: {error}.") from None
    return sweep


def _parse_swept_value(field: dataclasses.Field[Any], text: str) -> Any:
    if field.metadata["kind"] is bool:
        return flags.BooleanParser().parse(text)
    if field.metadata["many"] and not field.metadata["sweeps"]:
        return convert_setting_values(field, text.split("/"))
    return convert_setting_values(field, [text])[0]


def format_flag_help(flag_values: flags.FlagValues) -> str:
    """Returns one line of help for each flag in `flag_values`, in definition order."""
    lines = []
    for name in flag_values:
        flag = flag_values[name]
        default = "" if flag.default is None else f" Default: {flag.default}."
        lines.append(f"  --{'[no]' * flag.boolean + name:<24}{flag.help}{default}")
    return "\n".join(lines)


def _define_config_flags(
    flag_values: flags.FlagValues, fields: list[dataclasses.Field[Any]], allow_sweeps: bool
) -> None:
    for field in fields:
        help_text = field.metadata["help"]
        if allow_sweeps and field.metadata["sweeps"]:
            help_text += " A comma list sweeps."
        if field.metadata["many"]:
            _define_flag(flag_values, list, field.name, None, help_text)
        else:
            _define_flag(flag_values, field.metadata["kind"], field.name, field.default, help_text)


def _define_input_flags(flag_values: flags.FlagValues) -> None:
    _define_flag(flag_values, bool, "header", None, "Whether a text table has a header row.")
    _define_flag(flag_values, str, "data_dir", None, DATA_DIR_HELP)


def _define_flag(
    flag_values: flags.FlagValues, value_type: type, name: str, default: Any, help_text: str
) -> None:
    _DEFINE_FUNCTIONS[value_type](name, default, help_text, flag_values=flag_values)
