"""Parses and dispatches `dae COMMAND --flag=value …`. JAX is imported only when a command runs."""

import difflib
import gc
import importlib
import sys
import types

from absl import flags

from dae_jax.cli import options, process
from dae_jax.cli.console import configure_process, run_with_error_handling
from dae_jax.errors import DaeError, lookup_option

COMMAND_SUMMARIES = {
    "train": "Train one denoising autoencoder or a sweep of them, and save the best.",
    "encode": "Write each row's code.",
    "denoise": "Remove the noise from images or signals, or write each row's reconstruction.",
    "impute": "Impute missing values, and leave observed values unchanged.",
    "score": "Find outliers: write each row's score, p-value and highest-contributing column.",
    "predict": "Write each row's predicted class and class probabilities, or its numeric target.",
    "compare": "Compare the runs of work directories: means, paired differences and plots.",
    "export": "Write the model's functions as a file that JAX runs without dae_jax.",
}
# These commands have a module of the same name, with `define_flags` and `run_command`.
_COMMAND_MODULES = {name: f"dae_jax.cli.{name}" for name in ("compare", "export")}
_POSITIONAL_ARGUMENTS = {"compare": "RUN [RUN ...] "}
_HELP_ARGUMENTS = {"-h", "--help", "help"}


def main(argv: list[str] | None = None) -> int:
    """Runs one `dae` command.

    Args:
        argv: The command and its flags. If None, they are read from `sys.argv`, and process-wide
            state such as signal handling is configured.

    Returns:
        The exit code: 0 on success, 1 on an error, and 130 on SIGINT.
    """
    if argv is None:
        configure_process()
        argv = sys.argv[1:]
    return run_with_error_handling(lambda: _dispatch_command(*argv))


def _dispatch_command(command: str = "--help", *arguments: str) -> None:
    if command in _HELP_ARGUMENTS:
        command_list = "\n".join(f"  {name:<9}{text}" for name, text in COMMAND_SUMMARIES.items())
        print(f"Usage: dae COMMAND --flag=value ...\n\n{command_list}\n\nFlags: dae COMMAND --help")
        return
    summary, flag_values = lookup_option("command", command, COMMAND_SUMMARIES), flags.FlagValues()
    if command in _COMMAND_MODULES:
        importlib.import_module(_COMMAND_MODULES[command]).define_flags(flag_values)
    elif command == "train":
        options.define_training_flags(flag_values)
    else:
        options.define_inference_flags(flag_values, command)
    import_help = "Python files or modules to run first, which register custom components."
    flags.DEFINE_list("import", None, import_help, flag_values=flag_values)
    if _HELP_ARGUMENTS & set(arguments):
        usage = _POSITIONAL_ARGUMENTS.get(command, "")
        print(f"Usage: dae {command} {usage}--flag=value ...\n\n{summary}\n")
        print(options.format_flag_help(flag_values))
        return
    positional_arguments = _parse_flags(flag_values, command, arguments)
    process.import_user_modules(flag_values["import"].value or ())
    if command in _COMMAND_MODULES:
        module = importlib.import_module(_COMMAND_MODULES[command])
        module.run_command(flag_values, positional_arguments)
    elif command == "train":
        _import_module_without_gc("dae_jax.cli.train").run_train_command(flag_values)
    elif command == "score":
        _import_module_without_gc("dae_jax.cli.score").run_score_command(flag_values)
    else:
        _import_module_without_gc("dae_jax.cli.apply").run_apply_command(command, flag_values)


def _import_module_without_gc(module_name: str) -> types.ModuleType:
    """Imports and returns `module_name` with garbage collection disabled, to start faster."""
    # Disabling garbage collection saves 20% of a short command's run time.
    gc.disable()
    try:
        return importlib.import_module(module_name)
    finally:
        gc.freeze()
        gc.enable()


def _parse_flags(
    flag_values: flags.FlagValues, command: str, arguments: tuple[str, ...]
) -> list[str]:
    """Parses `arguments` into `flag_values`, and returns the positional arguments."""
    try:
        _, *extra_arguments = flag_values([command, *arguments])
    except flags.UnrecognizedFlagError as error:
        matches = difflib.get_close_matches(error.flagname, list(flag_values), n=1)
        hint = f"did you mean --{matches[0]}?" if matches else f"see dae {command} --help."
        raise DaeError(f"dae {command} has no flag --{error.flagname}: {hint}") from None
    except flags.Error as error:
        raise DaeError(f"{error}: see dae {command} --help.") from None
    if extra_arguments and command not in _POSITIONAL_ARGUMENTS:
        raise DaeError(f"Unexpected argument {extra_arguments[0]!r}: write flags as --name=value.")
    return extra_arguments
