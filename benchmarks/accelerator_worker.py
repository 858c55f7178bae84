"""Runs one case for `benchmarks.accelerator`: compiles, waits for a line on stdin, then times."""

import contextlib
import os
import pathlib
import sys
import traceback
from collections.abc import Iterator

import jax
import torch
from absl import flags

from benchmarks import profiling
from benchmarks.accelerator_cases import CASES, Options
from benchmarks.accelerator_results import ResultWriter
from benchmarks.comparison import DAE_JAX
from benchmarks.timing import Workload
from dae_jax.backend import compilation
from dae_jax.cli.console import run_binary
from dae_jax.errors import lookup_option

_CASE = flags.DEFINE_string("case", "", "The case name, optionally followed by @VARIANT.")
_OUTPUT = flags.DEFINE_string("output", "", "The directory of the result files.")
_READY_FILE = flags.DEFINE_string("ready_file", "", "The file to create after the warm-up.")
_SMALL = flags.DEFINE_bool("small", False, "Whether to use small inputs.")


@contextlib.contextmanager
def record_failure(writer: ResultWriter, activity: str) -> Iterator[None]:
    """Suppresses an exception, and appends it to `writer` as a failure of `activity`."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        writer.append_row("status", status=f"{activity} failed: {error!r}"[:200])


def prepare_workload(name: str, has_baselines: bool, writer: ResultWriter) -> Workload:
    """Returns the compiled workload `name`, without the timers that fail; `writer` records those.

    The baselines are omitted if `has_baselines` is false or if they cannot be built.
    """
    build_workload = lookup_option("case", name, CASES)
    workload: Workload | None = None
    if has_baselines:
        with record_failure(writer, "setup with baselines"):
            workload = build_workload(Options(_SMALL.value, has_baselines=True))
    workload = workload or build_workload(Options(_SMALL.value, has_baselines=False))
    timers, workload.timers = workload.timers, {}
    for timer_name, timer in timers.items():
        if has_baselines or timer_name == DAE_JAX:
            with record_failure(writer, f"warm-up of {timer_name}"):
                workload.warm_ups.get(timer_name, timer)()
                workload.timers[timer_name] = timer
    return workload


def time_workload(workload: Workload, writer: ResultWriter) -> None:
    """Runs the timers of `workload` in interleaved rounds, and appends each time to `writer`."""
    for _ in range(1 if _SMALL.value else workload.round_count):
        for name, timer in workload.timers.items():
            with record_failure(writer, name), profiling.record_compilation() as intervals:
                writer.append_row(
                    "time",
                    who=name,
                    seconds=timer(),
                    xla_compile=profiling.measure_union(intervals["compile"]),
                    metrics=workload.metrics.get(name, {}),
                )


def main() -> None:
    name, _, variant = _CASE.value.partition("@")
    writer = ResultWriter(pathlib.Path(_OUTPUT.value), _CASE.value)
    # The library's compiler options would take precedence over those in XLA_FLAGS.
    compiler_options = compilation._COMPILER_OPTIONS.get(jax.default_backend(), {})
    for flag in os.environ.get("XLA_FLAGS", "").split():
        compiler_options.pop(flag.removeprefix("--").partition("=")[0], None)
    writer.append_row(
        "environment",
        device=jax.devices()[0].device_kind,
        jax=jax.__version__,
        torch=torch.__version__,
        xla_flags=os.environ.get("XLA_FLAGS", ""),
    )
    workload = prepare_workload(name, not variant, writer)
    pathlib.Path(_READY_FILE.value).touch()
    if not sys.stdin.readline():
        return
    time_workload(workload, writer)
    # Variants differ only in their times, and `denoiser` profiles the same job as `denoiser-psnr`.
    if not variant and name != "denoiser-psnr":
        for title, profile in (
            ("host", profiling.profile_host),
            ("device", profiling.profile_device),
        ):
            with record_failure(writer, f"{title} profile"):
                writer.append_profile(title, *profile(workload.run_job))


if __name__ == "__main__":
    run_binary(main)
