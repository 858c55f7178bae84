"""Implements `dae compare`, which compares the runs of one or more work directories."""

from collections.abc import Sequence

from absl import flags

from dae_jax.errors import DaeError
from dae_jax.io.files import parse_local_path


def define_flags(flag_values: flags.FlagValues) -> None:
    """Defines the flags of `dae compare` in `flag_values`."""
    output_help = "A directory for the table, as Markdown, CSV and LaTeX, and for the plots."
    metrics_help = "Columns of results.csv to compare. The default depends on the task."
    baseline_help = "Settings of the baselines, such as lam=inf. Default: the first condition."
    flags.DEFINE_string("output", None, output_help, flag_values=flag_values)
    flags.DEFINE_list("metrics", None, metrics_help, flag_values=flag_values)
    flags.DEFINE_multi_string("baseline", None, baseline_help, flag_values=flag_values)


def run_command(flag_values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Prints the comparison of the work directories, and writes it to --output if that is set.

    Args:
        flag_values: The parsed flags of `dae compare`.
        arguments: The paths of the work directories.

    Raises:
        DaeError: If a flag or a directory is invalid, the runs are not comparable, or the output
            would replace a file that an earlier comparison did not write.
    """
    # Imported lazily, so that `dae compare --help` does not import pandas.
    from dae_jax.reporting.comparison import FILE_PATTERNS, compare_runs, list_saved_files
    from dae_jax.reporting.conditions import read_run_table

    if not arguments:
        raise DaeError("dae compare requires a work directory: dae compare RUN [RUN ...].")
    baseline = _parse_baseline(flag_values.baseline or [])
    output_directory = flag_values.output and parse_local_path(flag_values.output)
    if output_directory:
        if output_directory.is_file():
            raise DaeError(f"--output={output_directory} is a file: specify a directory.")
        names = {path.name for pattern in FILE_PATTERNS for path in output_directory.glob(pattern)}
        if unrelated_names := names - list_saved_files(output_directory):
            raise DaeError(
                f"{output_directory / min(unrelated_names)} exists, and dae compare did not write "
                "it: move it, or use another --output."
            )
    comparison = compare_runs(list(map(read_run_table, arguments)), flag_values.metrics, baseline)
    print(comparison, flush=True)
    if output_directory:
        print(f"\nWrote to {output_directory}: {', '.join(comparison.save(output_directory))}")


def _parse_baseline(values: Sequence[str]) -> dict[str, str]:
    """Returns the settings in the `values` of --baseline, which are comma lists of NAME=VALUE."""
    settings: dict[str, str] = {}
    for item in (item for value in values for item in value.split(",")):
        name, separator, value = item.strip().partition("=")
        if not separator or name in settings:
            raise DaeError(
                f"Invalid --baseline={item}: specify NAME=VALUE once for each setting, such as "
                "--baseline=lam=inf,hidden=256/128."
            )
        settings[name] = value
    return settings
