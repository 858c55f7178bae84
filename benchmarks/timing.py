"""Timing that is robust to system load: timers are interleaved, and only ratios are compared."""

import contextlib
import ctypes
import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from threading import Event, Thread
from typing import Any
from unittest import mock

import jax
import pandas as pd
import psutil

import dae_jax
from dae_jax.backend import compilation

Timer = Callable[[], float]


@dataclasses.dataclass
class Workload:
    """The implementations of one benchmark case.

    Attributes:
        timers: A timer for each implementation, starting with dae-jax.
        run_job: Runs the dae-jax job to profile. It takes the keyword argument `progress`, a
            callback as in `dae_jax.train`.
        round_count: The number of times to run each timer.
        warm_ups: By timer name, a shorter function that compiles the same code as that timer.
        metrics: By timer name, the quality metrics that the timer's last run recorded.
    """

    timers: dict[str, Timer]
    run_job: Callable[..., Any]
    round_count: int = 3
    warm_ups: dict[str, Callable[[], Any]] = dataclasses.field(default_factory=dict)
    metrics: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)


def time_call(function: Callable[..., Any], *arguments: Any) -> float:
    """Returns the wall-clock seconds of `function(*arguments)`."""
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def run_interleaved_timers(timers: Mapping[str, Timer], round_count: int = 3) -> pd.DataFrame:
    """Runs `timers` in `round_count` interleaved rounds, and returns a frame of seconds.

    The frame has one column per timer and one row per round.
    """
    return pd.DataFrame(
        [{name: timer() for name, timer in timers.items()} for _ in range(round_count)]
    )


def time_steady_state(data: Any, config: dae_jax.Config, **options: Any) -> float:
    """Returns the seconds of all steps of `train(data, config, **options)`, without compilation.

    A block is the sequence of steps in one compiled call. The first block of a training stage
    includes compilation, so the stage's time is extrapolated from its later blocks. Each stage
    therefore needs at least two blocks, which two epochs ensure.
    """
    progress_by_stage: dict[str, list[tuple[float, float]]] = {}

    def record_progress(stage: str, fraction: float) -> None:
        progress_by_stage.setdefault(stage, []).append((time.perf_counter(), fraction))

    dae_jax.train(data, config, progress=record_progress, **options)
    del progress_by_stage["evaluating"]
    return sum(
        (last_event[0] - second_event[0])
        * (last_event[1] - first_event[1])
        / (last_event[1] - second_event[1])
        for first_event, second_event, *_, last_event in progress_by_stage.values()
    )


@contextlib.contextmanager
def measure_cold_start() -> Iterator[dict[str, float]]:
    """Clears the compilation cache, and yields a dict that is updated during the `with` block.

    `compile_seconds` is the total compilation time, and `peak_gb` is the peak increase in the
    resident set size (RSS) of this process, in GB.
    """
    compilation.clear_compilation_cache()
    # Reuse of memory freed by earlier cases would not increase RSS. Only glibc has malloc_trim.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    costs, process, stop_event = {"compile_seconds": 0.0, "peak_gb": 0.0}, psutil.Process(), Event()
    initial_rss = process.memory_info().rss

    def record_compile_time(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
            costs["compile_seconds"] += duration_secs

    def poll_memory() -> None:
        while not stop_event.wait(0.05):
            costs["peak_gb"] = max(
                costs["peak_gb"], (process.memory_info().rss - initial_rss) / 1e9
            )

    jax.monitoring.register_event_duration_secs_listener(record_compile_time)
    Thread(target=poll_memory, daemon=True).start()
    try:
        yield costs
    finally:
        stop_event.set()
        jax.monitoring.unregister_event_duration_listener(record_compile_time)


def measure_command(*arguments: Any, module: str = "dae_jax") -> tuple[float, float]:
    """Returns the seconds and peak RSS in GB of running `module` with `arguments`."""
    # A child's peak RSS starts at its parent's RSS, so a small launcher process spawns it.
    launcher_script = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss;"
        "print(time.perf_counter() - start, peak)"
    )
    command = [sys.executable, "-m", module, *map(str, arguments)]
    environment = os.environ | {"TQDM_DISABLE": "1"}
    output = subprocess.check_output(
        [sys.executable, "-c", launcher_script, *command], env=environment
    )
    elapsed_seconds, kibibytes = map(float, output.split())
    return elapsed_seconds, kibibytes * 1024 / 1e9


def time_train_command(*flags: str) -> float:
    """Returns the seconds of `dae train` with `flags`, in a temporary work directory."""
    with tempfile.TemporaryDirectory() as directory:
        return measure_command("train", *flags, f"--workdir={directory}")[0]


def format_flags(settings: Mapping[str, Any]) -> list[str]:
    """Returns a `--name=value` argument for each of `settings`."""
    return [f"--{name}={value}" for name, value in settings.items()]


def time_first_call(function: Callable[..., Any], *arguments: Any, use_disk_cache: bool) -> float:
    """Returns the seconds of `function(*arguments)` with an empty in-memory compilation cache.

    The disk cache is also empty unless `use_disk_cache` is set.
    """
    compilation.clear_compilation_cache()
    with (
        tempfile.TemporaryDirectory() as empty_directory,
        mock.patch.dict(os.environ, {} if use_disk_cache else {"DAE_CACHE_DIR": empty_directory}),
    ):
        return time_call(function, *arguments)
