"""Measures sweeps through `dae train`: a mixed sweep, an extended sweep, and peak memory.

    python -m benchmarks.workflow

It needs MNIST, and takes about 25 minutes on two cores. Each side of a comparison starts with an
empty compilation cache, which its commands then share.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd
from absl import flags

from benchmarks.harness import Row, run_cases

SEPARATE_SEEDS = flags.DEFINE_integer(
    "separate_seeds", 5, "Seeds to run as separate commands; later seeds are extrapolated.", 2, 5
)
_SEED_COUNT = 5
_MIXED_SWEEP = {
    "corruption": ["mask", "gaussian", "salt_pepper"],
    "hidden": ["64", "256"],
    "lam": ["inf", "100", "10"],
}


class Usage(NamedTuple):
    """The wall time of a command, and its peak resident memory."""

    seconds: float
    megabytes: float


def run_training(directory: str, name: str, *arguments: str) -> Usage:
    """Runs `dae train` with `arguments`, and the work directory `name` under `directory`."""
    command = [sys.executable, "-m", "dae_jax", "train", f"--workdir={directory}/{name}"]
    environment = os.environ | {"DAE_CACHE_DIR": f"{directory}/cache"}
    start_time = time.perf_counter()
    command += ["--notensorboard", *arguments]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"dae train {' '.join(arguments)} failed.")
    return Usage(time.perf_counter() - start_time, usage.ru_maxrss / 1024)


def time_mixed_sweep() -> Iterator[Row]:
    """Yields the times of 90 runs on `digits`, as one sweep and as separate commands."""
    sweep_flags = [f"--sweep={name}={','.join(values)}" for name, values in _MIXED_SWEEP.items()]
    with tempfile.TemporaryDirectory() as directory:
        sweep = run_training(directory, "sweep", *sweep_flags, f"--seeds={_SEED_COUNT}")
    seconds_by_seed = [0.0] * SEPARATE_SEEDS.value
    with tempfile.TemporaryDirectory() as directory:
        for seed, values in itertools.product(
            range(SEPARATE_SEEDS.value), itertools.product(*_MIXED_SWEEP.values())
        ):
            options = [
                f"--{name}={value}" for name, value in zip(_MIXED_SWEEP, values, strict=True)
            ]
            name = "-".join([*values, str(seed)])
            seconds_by_seed[seed] += run_training(directory, name, *options, f"--seed={seed}")[0]
    # Only the first seed compiles, so the last seed predicts those that were not run.
    seconds = sum(seconds_by_seed) + seconds_by_seed[-1] * (_SEED_COUNT - len(seconds_by_seed))
    measure = f"seconds: separate commands ({len(seconds_by_seed)} seeds run); one sweep"
    yield _build_row(measure, seconds, sweep.seconds)


def time_extension() -> Iterator[Row]:
    """Yields the time to add 5 seeds to 25 on MNIST, and the time of all 30 at once."""
    options = "--data=mnist", "--hidden=256", "--epochs=2"
    with tempfile.TemporaryDirectory() as directory:
        whole = run_training(directory, "whole", *options, "--seeds=30")
        expected_rows = pd.read_csv(f"{directory}/whole/results.csv")
    with tempfile.TemporaryDirectory() as directory:
        run_training(directory, "extended", *options, "--seeds=25")
        extension = run_training(directory, "extended", *options, "--seeds=30")
        actual_rows = pd.read_csv(f"{directory}/extended/results.csv")
    row = _build_row("seconds: adding 5 seeds; all 30", extension.seconds, whole.seconds)
    yield row | {"identical_rows": str(actual_rows.equals(expected_rows))}


def measure_peak_memory() -> Iterator[Row]:
    """Yields the peak memory of sweeps of 20 and of 2 widths, each of which compiles separately."""
    megabytes = []
    for group_count in (20, 2):
        widths = ",".join(str(256 - index) for index in range(group_count))
        with tempfile.TemporaryDirectory() as directory:
            usage = run_training(directory, "run", f"--sweep=hidden={widths}", "--epochs=10")
        megabytes.append(usage.megabytes)
    yield _build_row("megabytes: 20 groups; 2 groups", *megabytes)


def _build_row(measure: str, first: float, second: float) -> Row:
    return {"measure": measure, "first": first, "second": second, "ratio": first / second}


if __name__ == "__main__":
    cases = {"mixed": time_mixed_sweep, "extension": time_extension, "memory": measure_peak_memory}
    run_cases(cases, "docs/results/workflow.csv")
