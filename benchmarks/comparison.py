"""Compares the run time of dae-jax with baseline libraries and with the matmul lower bound."""

import contextlib
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import torch

from benchmarks import torch_peer
from benchmarks.harness import Row
from benchmarks.timing import Timer, measure_cold_start, run_interleaved_timers, time_call
from dae_jax.backend.hardware import has_fast_bfloat16, is_cpu_backend
from dae_jax.backend.matmul import compute_matmul

DAE_JAX, MATMUL_BOUND = "dae-jax", "matrix products alone"
_INNER_SIZE, _COLUMN_COUNT = 784, 2048


def compare_timers(
    timers: Mapping[str, Timer], multiplication_count: float = 0, round_count: int = 3
) -> Iterator[Row]:
    """Yields the median seconds of each of `timers`, and its ratio to the time of dae-jax.

    The first key of `timers` must be `DAE_JAX`. Each timer runs `round_count` times. The first
    dae-jax round starts from empty caches, and adds its compilation time and peak memory to the
    dae-jax row.

    `multiplication_count` is the number of scalar multiplications in the workload. If it is
    nonzero, a `MATMUL_BOUND` row is added, whose ratio is the fraction of peak matmul throughput
    that dae-jax reaches.
    """
    if multiplication_count:
        timers = {**timers, MATMUL_BOUND: lambda: multiplication_count * time_multiplication()}
    costs: dict[str, float] = {}

    def time_dae_jax() -> float:
        with contextlib.nullcontext(costs) if costs else measure_cold_start() as measured_costs:
            seconds = timers[DAE_JAX]()
        costs.update(measured_costs)
        return seconds

    for row in list(compute_time_ratios({**timers, DAE_JAX: time_dae_jax}, round_count)):
        yield row | (costs if row["who"] == DAE_JAX else {})


def compute_time_ratios(timers: Mapping[str, Timer], round_count: int = 3) -> Iterator[Row]:
    """Yields the median seconds of each of `timers` over `round_count` interleaved rounds.

    Each row also has the median, minimum and maximum ratio to the time of the first timer.
    """
    times = run_interleaved_timers(timers, round_count)
    for index, (name, seconds) in enumerate(times.items()):
        ratio = seconds / times.iloc[:, 0]
        ratio_range = (
            {"least": ratio.min(), "most": ratio.max()} if round_count > 1 and index else {}
        )
        yield {"who": name, "seconds": seconds.median(), "ratio": ratio.median()} | ratio_range


def time_multiplication() -> float:
    """Returns the seconds per scalar multiplication in a large matmul.

    Both XLA and PyTorch are timed, and the lower time is returned.
    """
    precision = "bfloat16" if has_fast_bfloat16() else "float32"
    row_count, repeat_count = (512, 30) if is_cpu_backend() else (16_384, 200)
    inputs = jnp.ones((row_count, _INNER_SIZE), precision)
    kernel = jnp.ones((_COLUMN_COUNT, _INNER_SIZE), precision)
    left_matrix, right_matrix = (
        torch.ones(array.shape, dtype=getattr(torch, precision), device=torch_peer.DEVICE)
        for array in (inputs, kernel)
    )

    def run_xla(repeat_count: int) -> None:
        _repeat_matmul(inputs, kernel, repeat_count).block_until_ready()

    def run_torch(repeat_count: int) -> None:
        for _ in range(repeat_count):
            result = left_matrix @ right_matrix.T
        result[0, 0].item()

    # The first call of each function is a warm-up.
    min_seconds = min(
        [time_call(run_matmuls, matmul_count) for matmul_count in (1, repeat_count)][1]
        for run_matmuls in (run_xla, run_torch)
    )
    return min_seconds / (repeat_count * row_count * _INNER_SIZE * _COLUMN_COUNT)


@jax.jit
def _repeat_matmul(inputs: jax.Array, kernel: jax.Array, repeat_count: int) -> jax.Array:
    """Returns the last of `repeat_count` sequential matmuls of `inputs` and `kernel`."""

    def run_iteration(
        _: jax.Array, carry: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        # Each matmul depends on the previous one, so that XLA cannot hoist it out of the loop.
        inputs = carry[0].at[0, 0].set(jnp.sign(carry[1][0, 0]).astype(kernel.dtype))
        return inputs, compute_matmul(inputs, kernel, kernel.dtype.name, transposed=True)

    initial_carry = inputs, jnp.zeros((len(inputs), _COLUMN_COUNT))
    return jax.lax.fori_loop(0, repeat_count, run_iteration, initial_carry)[1]
