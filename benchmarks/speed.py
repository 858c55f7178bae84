"""Times job stages against PyTorch and scikit-learn. `ratio` is baseline time over dae-jax time.

    python -m benchmarks.speed --output=docs/results/speed.csv

It needs the `benchmark` extra and MNIST. docs/performance.md explains each case.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from sklearn.neural_network import BernoulliRBM

import dae_jax
from benchmarks import torch_peer
from benchmarks.comparison import DAE_JAX, compare_timers
from benchmarks.harness import Row, load_mnist, run_cases
from benchmarks.timing import Timer, Workload, time_call, time_steady_state
from dae_jax.backend.hardware import is_cpu_backend
from dae_jax.estimators import DenoisingAutoencoder
from dae_jax.tasks.prediction.probe import fit_probe

REFERENCE_CONFIG = dae_jax.Config(
    hidden=2048, noise=0.3, lam=100, distance="cross_entropy", learning_rate=1e-3, batch_size=256,
    epochs=1, valid_size=0,
)  # fmt: skip


def scale_for_device(count: int) -> int:
    """Returns the epoch or step `count` unchanged on a CPU, and multiplied by 25 on a GPU.

    A GPU needs the longer run for a stable time measurement.
    """
    return count if is_cpu_backend() else 25 * count


def make_extrapolating_timer(
    run_steps: Callable[[int], None], step_count: float, timed_step_count: int
) -> Timer:
    """Warms up `run_steps`, and returns a timer that estimates the seconds of `step_count` steps.

    The timer runs `timed_step_count` steps, and extrapolates linearly.
    """
    run_steps(3)
    timed_step_count = scale_for_device(timed_step_count)
    return lambda: time_call(run_steps, timed_step_count) * step_count / timed_step_count


def build_epoch_workload(
    row_count: int, input_size: int, hidden_size: int, batch_size: int, modes: Sequence[str],
    lam: float = 100, tied: bool = True,
) -> Workload:  # fmt: skip
    """Returns timers for one epoch of a single layer, in dae-jax and in the PyTorch `modes`.

    The layer has `hidden_size` units, and is trained on `row_count` rows of `input_size` values
    with `batch_size`, `lam` and `tied`.
    """
    x = np.resize(load_mnist()[0], (row_count, input_size))
    distance = "cross_entropy" if math.isfinite(lam) else None
    config = dataclasses.replace(
        REFERENCE_CONFIG,
        hidden=hidden_size,
        batch_size=batch_size,
        lam=lam,
        distance=distance,
        tied=tied,
        scaling="shared",
    )
    x_device, step_count = torch_peer.copy_to_device(x), row_count / batch_size
    config = dataclasses.replace(config, epochs=(epochs := scale_for_device(2)))
    timers: dict[str, Timer] = {DAE_JAX: lambda: time_steady_state(x, config) / epochs}
    for mode in modes:
        run_steps = torch_peer.build_autoencoder_trainer(
            x_device, hidden_size, batch_size, mode, lam, tied
        )
        timers[f"torch {mode}"] = make_extrapolating_timer(
            run_steps, step_count, math.ceil(step_count / (8 if mode == "eager" else 2))
        )
    short_config = dataclasses.replace(config, epochs=max(2, epochs // 4))
    return Workload(timers, functools.partial(dae_jax.train, x, short_config))


def benchmark_epoch(
    row_count: int = 60_000, input_size: int = 784, hidden_size: int = 2048, batch_size: int = 256,
    lam: float = 100, tied: bool = True, round_count: int = 3,
) -> Iterator[Row]:  # fmt: skip
    """Yields the time ratios of `build_epoch_workload` over `round_count` rounds, in every mode."""
    sizes = row_count, input_size, hidden_size
    timers = build_epoch_workload(*sizes, batch_size, torch_peer.MODES, lam, tied).timers
    matmul_count = 7 if math.isfinite(lam) else 5
    yield from compare_timers(timers, matmul_count * math.prod(sizes), round_count)


def benchmark_stack() -> Iterator[Row]:
    """Yields the times of dae-jax and PyTorch to train a stack of three 1000-unit layers.

    Each time covers one pretraining epoch per layer and one fine-tuning epoch. In PyTorch, the
    second and third layers receive precomputed inputs.
    """
    (x, y), epochs = (array[:10_000] for array in load_mnist()[:2]), scale_for_device(3)
    config = dae_jax.Config(
        hidden=[1000] * 3, corruption="mask_exact", lam=math.inf, batch_size=100, epochs=epochs,
        finetune_epochs=epochs, finetune_noise=0, valid_size=0,
    )  # fmt: skip
    data = dae_jax.Dataset(dae_jax.Split(x, y))
    timers: dict[str, Timer] = {DAE_JAX: lambda: time_steady_state(data, config) / epochs}
    codes = np.random.default_rng(0).random((10_000, 1000), np.float32)
    pixels, labels, upper_inputs = map(torch_peer.copy_to_device, (x, y.astype(np.int64), codes))
    for mode in torch_peer.MODES:
        layers = [
            torch_peer.init_layer(*shape)
            for shape in [(784, 1000), (1000, 1000), (1000, 1000), (1000, 10)]
        ]
        loss_fn = functools.partial(torch_peer.compute_classifier_loss, layers)
        trainers = (
            torch_peer.build_autoencoder_trainer(pixels, 1000, 100, mode, math.inf),
            torch_peer.build_autoencoder_trainer(upper_inputs, 1000, 100, mode, math.inf),
            torch_peer.build_trainer(loss_fn, layers, [pixels, labels], 100, mode),
        )
        # The second trainer represents both upper layers, so its step count is doubled.
        stage_timers = [
            make_extrapolating_timer(trainer, step_count, 50)
            for trainer, step_count in zip(trainers, (100, 200, 100), strict=True)
        ]
        timers[f"torch {mode}"] = functools.partial(
            lambda stages: sum(timer() for timer in stages), stage_timers
        )
    # A step takes five matmuls per autoencoder, two for the first classifier layer, and three for
    # each other classifier layer.
    yield from compare_timers(timers, len(x) * 1000 * ((5 + 2) * 784 + (5 + 3) * 2000))


def benchmark_exact_masking() -> Iterator[Row]:
    """Times training with `mask_exact` corruption against `mask`."""
    config = dae_jax.Config(
        hidden=1000, lam=math.inf, batch_size=100, epochs=scale_for_device(2), valid_size=0
    )
    timers: dict[str, Timer] = {
        name: functools.partial(
            time_steady_state,
            load_mnist()[0][:10_000],
            dataclasses.replace(config, corruption=corruption),
        )
        for name, corruption in ((DAE_JAX, "mask"), ("dae-jax with mask_exact", "mask_exact"))
    }
    yield from compare_timers(timers, round_count=5)


def benchmark_rbm() -> Iterator[Row]:
    """Yields the seconds per RBM epoch of dae-jax with SGD and with Adam, and of scikit-learn."""
    x = load_mnist()[0][:20_000]
    epochs = scale_for_device(2)
    adam_config = dae_jax.Config(
        method="rbm", hidden=1000, batch_size=100, epochs=epochs, valid_size=0
    )
    baseline = BernoulliRBM(1000, batch_size=100, n_iter=1)
    timers = {
        DAE_JAX: lambda: (
            time_steady_state(x, dataclasses.replace(adam_config, optimizer="sgd")) / epochs
        ),
        "dae-jax with Adam": lambda: time_steady_state(x, adam_config) / epochs,
        "BernoulliRBM": lambda: time_call(baseline.fit, x),
    }
    yield from compare_timers(timers, 5 * x.size * 1000, round_count=5)


def build_probe_workload(row_count: int = 60_000, hidden_size: int = 2048) -> Workload:
    """Returns timers for a linear probe on `hidden_size` features of `row_count` MNIST images.

    The time of dae-jax includes its search for the L2 penalty, on the last sixth of the rows. The
    logistic regression baseline receives the penalty that the search selected.
    """
    x, y, x_test, y_test = (array[:row_count] for array in load_mnist())
    config = dataclasses.replace(REFERENCE_CONFIG, hidden=hidden_size, epochs=2, learning_rate=0.02)
    model, train_count = dae_jax.train(x, config).model, row_count * 5 // 6
    code, test_code = model.encode(x), model.encode(x_test)
    train_split = code[:train_count], y[:train_count]
    valid_split = code[train_count:], y[train_count:]
    baseline_name = "LogisticRegression" if is_cpu_backend() else "torch L-BFGS"
    penalties: list[float] = []
    metrics: dict[str, Row] = {}

    def record_error(name: str, predictions: np.ndarray) -> None:
        metrics[name] = {"test_error": 100 * np.mean(predictions != y_test)}

    def run_dae_jax(progress: object = None) -> None:
        head, c_value = fit_probe(*train_split, 10, valid_split, products=model.layers[0].products)
        penalties.append(c_value)
        record_error(DAE_JAX, (test_code @ head["kernel"] + head["bias"]).argmax(1))

    def run_baseline() -> None:
        predictions = torch_peer.predict_with_probe(*train_split, penalties[-1], test_code)
        record_error(baseline_name, predictions)

    timers: dict[str, Timer] = {
        DAE_JAX: lambda: time_call(run_dae_jax),
        baseline_name: lambda: time_call(run_baseline),
    }
    return Workload(timers, run_dae_jax, metrics=metrics)


def benchmark_probe() -> Iterator[Row]:
    """Yields the time and test error of dae-jax's linear probe and of a logistic regression."""
    workload = build_probe_workload()
    rows = list(compare_timers(workload.timers, round_count=1))
    for row, metrics in zip(rows, workload.metrics.values(), strict=True):
        yield row | metrics


def build_encoding_workload(row_count: int = 60_000, hidden_size: int = 2048) -> Workload:
    """Returns timers that encode `row_count` images to `hidden_size` units, from host to host."""
    x = load_mnist()[0][:row_count]
    estimator = DenoisingAutoencoder(hidden=hidden_size, epochs=1).fit(x[:512])
    kernel = estimator.model_.params["layers"][0]["encoder"]["kernel"]
    timers: dict[str, Timer] = {
        DAE_JAX: lambda: time_call(estimator.model_.encode, x),
        "dae-jax estimator": lambda: time_call(estimator.transform, x),
        "torch eager": lambda: time_call(torch_peer.encode_rows, x, kernel),
    }
    if not is_cpu_backend():
        timers["torch pinned-bf16"] = lambda: time_call(torch_peer.encode_rows_pinned, x, kernel)
    return Workload(timers, lambda progress: estimator.model_.encode(x))


def benchmark_encoding() -> Iterator[Row]:
    """Times encoding MNIST with `Model.encode`, `DenoisingAutoencoder.transform` and PyTorch."""
    timers = build_encoding_workload().timers
    yield from compare_timers(timers, load_mnist()[0].size * 2048, round_count=5)


CASES: dict[str, Callable[[], Iterator[Row]]] = {
    "reference-epoch": lambda: benchmark_epoch(round_count=7),
    "epoch-plain": lambda: benchmark_epoch(row_count=20_000, lam=math.inf),
    "epoch-untied": lambda: benchmark_epoch(row_count=15_000, tied=False),
    "epoch-odd-widths": lambda: benchmark_epoch(input_size=333, hidden_size=777),
    "epoch-batch-20": lambda: benchmark_epoch(row_count=8000, hidden_size=500, batch_size=20),
    "epoch-batch-1024": lambda: benchmark_epoch(row_count=20_480, batch_size=1024),
    "epoch-plain-untied-1024": lambda: benchmark_epoch(
        40_960, batch_size=1024, lam=math.inf, tied=False, round_count=5
    ),
    "epoch-20000-columns": lambda: benchmark_epoch(
        row_count=4096, input_size=20_000, hidden_size=256
    ),
    "sda-3": benchmark_stack,
    "exact-masking": benchmark_exact_masking,
    "rbm-epoch": benchmark_rbm,
    "probe": benchmark_probe,
    "encode": benchmark_encoding,
}

if __name__ == "__main__":
    # Compilation time is measured, so the cache must be off.
    jax.config.update("jax_enable_compilation_cache", False)
    run_cases(CASES, "runs/speed.csv")
