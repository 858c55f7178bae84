"""Times end-to-end jobs in dae-jax, PyTorch and scikit-learn.

    python -m benchmarks.jobs --output=docs/results/jobs.csv

It needs the `benchmark` extra and MNIST, and takes about half an hour on two cores.
`ratio` is a row's time divided by the time in the first row of the same case. docs/performance.md
explains each case.
"""

import functools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import dae_jax
from benchmarks import torch_peer
from benchmarks.comparison import DAE_JAX, compute_time_ratios
from benchmarks.harness import Row, load_mnist, run_cases
from benchmarks.speed import make_extrapolating_timer, scale_for_device
from benchmarks.sweeps import CODE_ON_DISK, SWEEPS, build_sweep_timers, load_digit_rows
from benchmarks.timing import (
    Timer,
    format_flags,
    measure_command,
    time_call,
    time_first_call,
    time_train_command,
)
from dae_jax.backend.hardware import is_cpu_backend
from dae_jax.estimators import DenoisingAutoencoder
from dae_jax.tasks.prediction.probe import fit_probe

_MEMBER_SETTINGS: dict[str, Any] = {
    "hidden": 2048,
    "noise": 0.3,
    "lam": 100,
    "distance": "cross_entropy",
    "batch_size": 256,
}


def benchmark_eight_members() -> Iterator[Row]:
    """Yields the times of dae-jax and PyTorch to train eight seeds and their probes on MNIST.

    PyTorch trains on 50,000 rows, because `dae train` holds out the other 10,000 for validation.
    """
    (x, y, x_test, y_test), learning_rate = load_mnist(), 0.01
    flags = "--data=mnist", *format_flags(_MEMBER_SETTINGS), f"--learning_rate={learning_rate}"
    with tempfile.TemporaryDirectory() as directory:
        pixels = {"x": x[:50_000], "test": x_test}
        pixels = {name: (255 * rows).round().astype(np.uint8) for name, rows in pixels.items()}
        np.savez(path := f"{directory}/mnist.npz", y=y[:50_000], test_y=y_test, **pixels)  # type: ignore[arg-type]

        def time_torch_job(member_count: int, epochs: int, c_value: float) -> float:
            return measure_command(
                path, member_count, epochs, learning_rate, c_value, module="benchmarks.torch_job"
            )[0]

        config = dae_jax.Config(
            **_MEMBER_SETTINGS, learning_rate=learning_rate, epochs=10, valid_size=0
        )
        code = dae_jax.train(x[:50_000], config).model.encode(x)
        c_value = fit_probe(code[:50_000], y[:50_000], 10, (code[50_000:], y[50_000:])).c
        del code
        # Populate both libraries' compilation caches first.
        time_train_command(*flags, "--epochs=1")
        time_torch_job(1, 1, 1e-6)
        timers = {
            DAE_JAX: lambda: time_train_command(*flags, "--epochs=10", "--seeds=8"),
            "torch and scikit-learn" if is_cpu_backend() else "torch": lambda: time_torch_job(
                8, 10, c_value
            ),
        }
        yield from compute_time_ratios(timers, round_count=1)


def benchmark_reference_epoch() -> Iterator[Row]:
    """Yields the seconds per MNIST epoch of `dae train` and of each optimised PyTorch mode.

    To exclude startup, the time of a two-epoch `dae train` is subtracted from the time of a longer
    run, and the difference is divided by the number of additional epochs.
    """
    x, extra_epochs = load_mnist()[0], scale_for_device(8)
    with tempfile.TemporaryDirectory() as directory:
        np.save(f"{directory}/x.npy", x)
        flags = f"--data={directory}/x.npy", *format_flags(_MEMBER_SETTINGS), "--valid_size=0"
        time_train_command(*flags, "--epochs=2")

        def time_epoch() -> float:
            long_seconds = time_train_command(*flags, f"--epochs={2 + extra_epochs}")
            return (long_seconds - time_train_command(*flags, "--epochs=2")) / extra_epochs

        timers: dict[str, Timer] = {DAE_JAX: time_epoch}
        for mode in torch_peer.OPTIMIZED_MODES:
            run_steps = torch_peer.build_autoencoder_trainer(
                torch_peer.copy_to_device(x), 2048, 256, mode, 100
            )
            timers[f"torch {mode}"] = make_extrapolating_timer(
                run_steps, len(x) / 256, 2 * len(x) // 256
            )
        yield from compute_time_ratios(timers)


def benchmark_probes() -> Iterator[Row]:
    """Times eight seeds of `dae train` without and with linear probes."""
    x, y = (array[:20_000] for array in load_mnist()[:2])
    with tempfile.TemporaryDirectory() as directory:
        np.save(f"{directory}/x.npy", x)
        np.save(f"{directory}/y.npy", y)
        unlabelled_flags = [
            f"--data={directory}/x.npy",
            *format_flags(_MEMBER_SETTINGS | {"hidden": 1024}),
        ]
        labelled_flags = [*unlabelled_flags, f"--label_file={directory}/y.npy"]
        time_train_command(*labelled_flags, "--epochs=1")
        timers: dict[str, Timer] = {
            name: functools.partial(time_train_command, *flags, "--epochs=5", "--seeds=8")
            for name, flags in (
                ("without probes", unlabelled_flags),
                ("with probes", labelled_flags),
            )
        }
        yield from compute_time_ratios(timers, round_count=2)


def benchmark_sweep(name: str, modes: tuple[str, ...], round_count: int = 3) -> Iterator[Row]:
    """Yields the end-to-end time ratios of the sweep `name`, over `round_count` rounds.

    PyTorch runs in a sequential loop, and under `torch.func.vmap` in each of `modes`.
    """
    modes += ("graphed",) if "eager" in modes and not is_cpu_backend() else ()
    timers = build_sweep_timers(SWEEPS[name](), modes)
    timers[CODE_ON_DISK]()
    yield from compute_time_ratios(timers, round_count)


def run_case_if_gpu(case: Callable[[], Iterator[Row]]) -> Iterator[Row]:
    """Returns the rows of `case`, or a placeholder row on a CPU."""
    return iter([{"who": "unmeasured: needs a GPU"}]) if is_cpu_backend() else case()


def benchmark_new_shape() -> Iterator[Row]:
    """Yields the seconds to fit a small estimator for each state of the compilation cache.

    The compiled code is absent, cached on disk, or cached in memory. An untimed fit runs first, so
    that imports and initialisation are excluded.
    """
    fit_estimator = functools.partial(
        DenoisingAutoencoder(hidden=96, epochs=20).fit, load_digit_rows()[:, :60]
    )
    fit_estimator()
    timers = {
        "never compiled": lambda: time_first_call(fit_estimator, use_disk_cache=False),
        "code on disk": lambda: time_first_call(fit_estimator, use_disk_cache=True),
        "code in memory": lambda: time_call(fit_estimator),
    }
    yield from compute_time_ratios(timers, round_count=5)


def benchmark_commands() -> Iterator[Row]:
    """Times `dae --help`, and `dae train` with default flags and a warm compilation cache."""
    time_train_command()
    timers: dict[str, Timer] = {
        "dae train, repeated": time_train_command,
        "dae --help": lambda: measure_command("--help")[0],
    }
    yield from compute_time_ratios(timers, round_count=5)


def benchmark_missing_values() -> Iterator[Row]:
    """Yields the seconds to encode 10,000 MNIST images under three patterns of missing pixels.

    The model projects each image onto 100 principal components, and has 1,024 hidden units.
    """
    x, _, x_test, _ = load_mnist()
    config = dae_jax.Config(hidden=1024, components=100, epochs=1)
    model = dae_jax.train(x[:10_000].reshape(-1, 28, 28), config).model
    missing_masks: dict[str, Any] = {
        "complete": False,
        "a fifth missing at random": np.random.default_rng(0).random(x_test.shape) < 0.2,
        "the lower half missing": np.arange(784) >= 392,
    }
    timers: dict[str, Timer] = {
        name: functools.partial(time_call, model.encode, np.where(mask, np.float32("nan"), x_test))
        for name, mask in missing_masks.items()
    }
    yield from compute_time_ratios(timers, round_count=5)


CASES: dict[str, Callable[[], Iterator[Row]]] = {
    "eight-members": benchmark_eight_members,
    "reference-epoch": benchmark_reference_epoch,
    "probes": benchmark_probes,
    "sweep-digits": lambda: benchmark_sweep("digits", ("eager", "compiled")),
    "sweep-mixture": lambda: benchmark_sweep("mixture", ("eager", "compiled")),
    "sweep-mnist-gpu": lambda: run_case_if_gpu(
        lambda: benchmark_sweep("mnist", torch_peer.OPTIMIZED_MODES, 1)
    ),
    "new-shape": benchmark_new_shape,
    "commands": benchmark_commands,
    "gaps": benchmark_missing_values,
}

if __name__ == "__main__":
    run_cases(CASES, "runs/jobs.csv")
