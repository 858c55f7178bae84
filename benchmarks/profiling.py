"""Summarises where a dae-jax job spends its time, on the host and on the device."""

import collections
import contextlib
import itertools
import pathlib
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import jax
from jax.experimental import serialize_executable

import dae_jax
from benchmarks.harness import Row
from dae_jax.backend.compilation import clear_compilation_cache

Interval = tuple[float, float]
_PHASE_BY_EVENT = {
    "jaxpr_trace_duration": "trace",
    "jaxpr_to_mlir_module_duration": "lower",
    "backend_compile_duration": "compile",
}
_PACKAGE_DIRECTORY = f"{pathlib.Path(dae_jax.__file__).parent}/"
_SAMPLING_INTERVAL, _TOP_ROW_COUNT = 0.002, 20


def measure_union(intervals: Iterable[Interval]) -> float:
    """Returns the length of the union of the (start, end) `intervals`.

    Examples:
        >>> measure_union([(5, 6), (0, 3), (1, 2), (2, 4)])
        5.0
    """
    length, max_end = 0.0, -float("inf")
    for start, end in sorted(intervals):
        length += max(0, end - max(start, max_end))
        max_end = max(max_end, end)
    return length


@contextlib.contextmanager
def record_compilation() -> Iterator[dict[str, list[Interval]]]:
    """Yields the `time.time` intervals of tracing, lowering, compiling and loading, by phase."""
    intervals: dict[str, list[Interval]] = {
        phase: [] for phase in (*_PHASE_BY_EVENT.values(), "load")
    }
    load_executable = serialize_executable.deserialize_and_load

    def record_event(event: str, duration_secs: float, **_: Any) -> None:
        if phase := _PHASE_BY_EVENT.get(event.rpartition("/")[2]):
            intervals[phase].append((time.time() - duration_secs, time.time()))

    def load_and_record(*arguments: Any, **options: Any) -> Any:
        start_time, executable = time.time(), load_executable(*arguments, **options)
        intervals["load"].append((start_time, time.time()))
        return executable

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        with mock.patch.object(serialize_executable, "deserialize_and_load", load_and_record):
            yield intervals
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


@contextlib.contextmanager
def _sample_stacks() -> Iterator[dict[str, float]]:
    """Yields the seconds that all threads spend in or below each line of `dae_jax`.

    A sample counts for the innermost two frames of its stack that belong to the package.
    """
    seconds_by_line: dict[str, float] = collections.defaultdict(float)
    stop_event = threading.Event()

    def poll_stacks() -> None:
        previous_time = time.perf_counter()
        while not stop_event.wait(_SAMPLING_INTERVAL):
            elapsed_seconds = time.perf_counter() - previous_time
            previous_time += elapsed_seconds
            frames = sys._current_frames()
            # The daemon thread that waits for an interrupt is not part of the job.
            for thread in (thread for thread in threading.enumerate() if not thread.daemon):
                innermost_frame = frames.get(thread.ident or 0)
                locations = (
                    f"{path.removeprefix(_PACKAGE_DIRECTORY)}:{line} {frame.f_code.co_name}"
                    for frame, line in traceback.walk_stack(innermost_frame)
                    if (path := frame.f_code.co_filename).startswith(_PACKAGE_DIRECTORY)
                )
                if location := " < ".join(itertools.islice(locations, 2)):
                    seconds_by_line[location] += elapsed_seconds

    (sampler := threading.Thread(target=poll_stacks, daemon=True)).start()
    try:
        yield seconds_by_line
    finally:
        stop_event.set()
        sampler.join()


def profile_host(run_job: Callable[..., Any]) -> tuple[Row, list[Row]]:
    """Runs `run_job` with no compiled code in memory, and returns its phases and slowest lines.

    The phases, in seconds, add up to `wall`. `prepare` ends at the first progress callback, so it
    contains all the work of a job that does not train. `train` is dispatching, waiting for the
    device and computing learning curves. Time that overlaps two phases counts for the first.
    """
    clear_compilation_cache()
    events = [(time.time(), "prepare")]

    def record_progress(stage: str, fraction: float) -> None:
        events.append((time.time(), "evaluate" if stage == "evaluating" else "train"))

    with record_compilation() as intervals, _sample_stacks() as seconds_by_line:
        run_job(progress=record_progress)
        events.append((time.time(), ""))
    intervals |= {"prepare": [], "train": [], "evaluate": []}
    for (start, phase), (end, _) in itertools.pairwise(events):
        intervals[phase].append((start, end))
    phases: Row = {}
    counted_intervals: list[Interval] = []
    for phase, phase_intervals in intervals.items():
        counted_intervals += phase_intervals
        phases[phase] = max(0.0, measure_union(counted_intervals) - sum(phases.values()))
    lines = collections.Counter(seconds_by_line).most_common(_TOP_ROW_COUNT)
    line_rows = [{"thread_seconds": round(seconds, 3), "line": line} for line, seconds in lines]
    return {"wall": events[-1][0] - events[0][0]} | phases, line_rows


def profile_device(run_job: Callable[..., Any]) -> tuple[Row, list[Row]]:
    """Runs `run_job` under `jax.profiler`, and returns the busy time and the slowest kernels.

    The profiler slows kernel launches, so `busy_fraction` is relative to a run without it. Both
    runs reuse the compiled code in memory. Memory copies count as kernels.
    """
    start_time = time.perf_counter()
    run_job(progress=None)
    wall_seconds = time.perf_counter() - start_time
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    intervals: dict[str, list[Interval]] = collections.defaultdict(list)
    operations: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            run_job(progress=None)
        path = next(pathlib.Path(directory).rglob("*.xplane.pb"))
        for event in _list_kernel_events(jax.profiler.ProfileData.from_file(str(path))):
            start = event.start_ns / 1e9
            intervals[event.name].append((start, start + event.duration_ns / 1e9))
            if event.name not in operations:
                stats = dict(event.stats)
                operations[event.name] = str(stats.get("name") or stats.get("hlo_module", ""))
    seconds = {name: sum(end - start for start, end in spans) for name, spans in intervals.items()}
    kernel_rows = [
        {
            "ms": round(1e3 * total_seconds, 2),
            "percent": round(100 * total_seconds / sum(seconds.values()), 1),
            "count": len(intervals[name]),
            "kernel": name[:90],
            "first_operation": operations[name][-90:],
        }
        for name, total_seconds in collections.Counter(seconds).most_common(2 * _TOP_ROW_COUNT)
    ]
    busy_seconds = measure_union(itertools.chain(*intervals.values()))
    return {
        "warm_wall": wall_seconds,
        "busy": busy_seconds,
        "busy_fraction": busy_seconds / wall_seconds,
        "kernel_count": sum(map(len, intervals.values())),
    }, kernel_rows


def _list_kernel_events(profile: Any) -> Iterator[Any]:
    """Yields the events of `profile` on GPU streams, or those of XLA's operations on a CPU."""
    is_cpu = jax.default_backend() == "cpu"
    for plane in profile.planes:
        for line in plane.lines:
            if plane.name.startswith("/device:") and line.name.startswith("Stream"):
                yield from line.events
            elif is_cpu:
                # The event of a loop or a call contains the events of its body.
                yield from (
                    event
                    for event in line.events
                    if not event.name.startswith(("while", "call", "end: "))
                    and "hlo_op" in dict(event.stats)
                )
