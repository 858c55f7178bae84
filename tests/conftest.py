import gc
import os
import pathlib
import subprocess
import sys
from unittest import mock

import numpy as np
import pandas as pd
import pytest

ROOT = pathlib.Path(__file__).parents[1]
REAL_DATA_DIRECTORY = os.environ.get("DAE_DATA_DIR")
# Parallel workers, and the commands that they start, share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Compilation dominates the run time of most tests, and disabling XLA optimisations halves the
# compilation time. The `optimized` marker enables them again.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
# Parallel workers already use every core, and idle BLAS threads busy-wait.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_collection_finish():
    """Raises the garbage collection threshold, since each full collection scans JAX's caches."""
    gc.freeze()
    gc.set_threshold(200_000, 50)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Enables XLA optimisations, including in subprocesses, if `item` is marked `optimized`."""
    if item.get_closest_marker("optimized") is None:
        return (yield)
    import jax

    previous_value = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        with mock.patch.dict(os.environ, JAX_DISABLE_MOST_OPTIMIZATIONS="0"):
            return (yield)
    finally:
        jax.config.update("jax_disable_most_optimizations", previous_value)


@pytest.fixture(autouse=True, scope="session")
def isolated_cache(tmp_path_factory, pytestconfig):
    """Redirects the cache and data directories to temporary ones."""
    with pytest.MonkeyPatch.context() as patch:
        cache_directory = tmp_path_factory.mktemp("cache")
        patch.setenv("DAE_CACHE_DIR", str(cache_directory))
        patch.setenv("TFDS_DATA_DIR", str(tmp_path_factory.mktemp("tfds")))
        # Parallel workers and later runs share compiled code; --cache-clear deletes it.
        (cache_directory / "compiled").symlink_to(pytestconfig.cache.mkdir("compiled"))
        patch.delenv("DAE_DATA_DIR", raising=False)
        yield


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA_DIRECTORY:
        pytest.skip("set DAE_DATA_DIR to test on the original archives")
    return pathlib.Path(REAL_DATA_DIRECTORY)


@pytest.fixture(scope="session")
def digits():
    import dae_jax

    return dae_jax.load_dataset("digits")


@pytest.fixture(scope="session")
def table():
    """Returns a 240-row table whose feature columns depend on the class column `kind`.

    The numeric columns have different scales, `id` is a unique identifier, and three columns have
    missing values.
    """
    rng = np.random.default_rng(0)
    class_index = rng.integers(3, size=240)
    frame = pd.DataFrame(
        {
            "id": [f"r{row_index:04d}" for row_index in range(240)],
            "mass": (5000 + 1000 * class_index + rng.normal(0, 60, 240)).round(1),
            "ratio": (0.01 * class_index + rng.normal(0, 0.001, 240)).round(5),
            "côte": np.array(["été", "hiver", "=1+1"])[class_index],
            "depth": (-20.0 * class_index + rng.normal(0, 1, 240)).round(2),
            "kind": np.array(["ant", "bee", "007"])[class_index],
        }
    )
    for offset, name in enumerate(["mass", "ratio", "côte"]):
        frame.loc[offset::12, name] = None
    return frame


@pytest.fixture(scope="session")
def python():
    """Returns a function that starts a Python subprocess and returns its `Popen` object.

    Positional arguments are passed to the interpreter. Keyword arguments set environment variables,
    and a value of None removes the variable.
    """

    def start_process(*arguments, **environment):
        if "JAX_NUM_CPU_DEVICES" in environment:
            environment["JAX_PLATFORMS"] = "cpu"
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env={
                name: value
                for name, value in (os.environ | environment).items()
                if value is not None
            },
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return start_process


@pytest.fixture(scope="session")
def succeeds():
    """Returns a function that waits for a process, asserts exit code 0, and returns its output."""

    def wait_for_success(process):
        try:
            output, _ = process.communicate(timeout=400)
        finally:
            process.kill()
        assert process.returncode == 0, output
        return output

    return wait_for_success
