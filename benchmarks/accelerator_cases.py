"""Builds the workloads of `benchmarks.accelerator`."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import dae_jax
from benchmarks import restoration, speed, sweeps, torch_dncnn, torch_peer
from benchmarks.comparison import DAE_JAX
from benchmarks.harness import Row, load_mnist
from benchmarks.restoration import DenoiseFn
from benchmarks.timing import Timer, Workload, time_call, time_first_call

_SIGMA, _TARGET_PSNR = 25, 28.6
# A search for the target PSNR ends after a training run of this many seconds.
_MAX_TRIAL_SECONDS = 12


class Options(NamedTuple):
    """Whether a workload `is_small` enough for a CPU, and whether it `has_baselines`."""

    is_small: bool
    has_baselines: bool

    def select_modes(self, *modes: str) -> tuple[str, ...]:
        """Returns the PyTorch modes to time: `modes`, only "eager" if small, or none."""
        return (("eager",) if self.is_small else modes) if self.has_baselines else ()

    def select_size[T](self, full_value: T, small_value: T) -> T:
        """Returns `small_value` if `is_small` is set, or else `full_value`."""
        return small_value if self.is_small else full_value


def build_epoch(sizes: tuple[int, int, int], batch_size: int, options: Options) -> Workload:
    """Returns one epoch of `batch_size` for the row count, input size and unit count in `sizes`."""
    sizes = options.select_size(sizes, (2 * batch_size, 64, 32))
    modes = options.select_modes(*torch_peer.OPTIMIZED_MODES)
    return speed.build_epoch_workload(*sizes, batch_size, modes)


def build_sweep(name: str, modes: tuple[str, ...], options: Options) -> Workload:
    """Returns the sweep `name` against the PyTorch `modes`, with compiled code on disk for both."""
    x, config, loss_fn = sweeps.SWEEPS[name]()
    if options.is_small:
        x, config = x[:512], dataclasses.replace(config, hidden=16, epochs=2, seeds=2)
    timers = sweeps.build_sweep_timers(
        sweeps.SweepCase(x, config, loss_fn), options.select_modes(*modes)
    )
    torch_timers = {key: timer for key, timer in timers.items() if key.startswith("torch vmap")}
    is_long = name == "mnist"
    profiled_config = dataclasses.replace(config, epochs=2) if is_long else config
    return Workload(
        {DAE_JAX: timers[sweeps.CODE_ON_DISK]} | torch_timers,
        functools.partial(dae_jax.train, x, profiled_config),
        round_count=1 if is_long else 3,
        # `build_sweep_timers` has already compiled the PyTorch code.
        warm_ups=dict.fromkeys(torch_timers, lambda: None),
    )


def _build_default_job(
    data: Any, config: dae_jax.Config, short_epochs: int, score: Callable[[Any], Row]
) -> Workload:
    """Returns a workload that trains `config` on `data` once, with compiled code on disk.

    `score` maps the trained model to its metrics, and is not timed. The warm-up and the profile
    train for `short_epochs` epochs.
    """
    short_config = dataclasses.replace(config, epochs=short_epochs)
    run_short_job = functools.partial(dae_jax.train, data, short_config)
    metrics: dict[str, Row] = {}

    def time_job() -> float:
        models: list[dae_jax.Model] = []
        seconds = time_first_call(
            lambda: models.append(dae_jax.train(data, config).model), use_disk_cache=True
        )
        metrics[DAE_JAX] = score(models[0])
        return seconds

    warm_ups: Any = {DAE_JAX: lambda: score(run_short_job().model)}
    return Workload({DAE_JAX: time_job}, run_short_job, 1, warm_ups, metrics)


def build_imputer(options: Options) -> Workload:
    """Returns the default imputer and MissForest on `california`, with 30% of values missing."""
    from benchmarks import imputation, imputers

    table, incomplete_table = (
        frame[: options.select_size(None, 200)]
        for frame in imputation.load_masked_table("california", "random")
    )
    config = dae_jax.Config(task="impute", epochs=options.select_size(None, 2))
    outputs: dict[str, Any] = {}
    metrics: dict[str, Row] = {}

    def run_job(progress: Any = None) -> None:
        model = dae_jax.train(incomplete_table, config, progress=progress).model
        outputs[DAE_JAX] = model.impute(incomplete_table)

    def run_missforest() -> None:
        iterations = options.select_size(4, 1)
        outputs["MissForest"] = imputers.impute_missforest(incomplete_table, iterations)

    def time_and_score(name: str, run_imputer: Callable[[], None]) -> float:
        seconds = time_first_call(run_imputer, use_disk_cache=True)
        metrics[name] = imputation.score_imputation(table, incomplete_table, outputs[name])
        return seconds

    timers: dict[str, Timer] = {
        name: functools.partial(time_and_score, name, run_imputer)
        for name, run_imputer in ((DAE_JAX, run_job), ("MissForest", run_missforest))
    }
    return Workload(timers, run_job, 1, {"MissForest": lambda: None}, metrics)


def build_ladder(options: Options) -> Workload:
    """Returns the default ladder network on MNIST with 1,000 labels. It has no baseline."""
    x, y, x_test, y_test = (array[: options.select_size(None, 300)] for array in load_mnist())
    labels = np.where(np.arange(len(y)) < options.select_size(1000, 100), y, np.array(None))
    small_settings = {"width": 16, "hidden": 16, "depth": 1, "epochs": 1, "batch_size": 8}
    settings: Any = options.select_size({}, small_settings)
    return _build_default_job(
        dae_jax.Dataset(dae_jax.Split(x.reshape(-1, 28, 28), labels)),
        dae_jax.Config(task="predict", method="ladder", **settings),
        # A shorter run would add updates of the running averages, which the default job lacks.
        options.select_size(5, 1),
        lambda model: {"test_error": 100 * np.mean(model.predict(x_test) != y_test)},
    )


def _load_denoising_job(options: Options) -> tuple[np.ndarray, dae_jax.Config, int, Any]:
    """Returns the training images, the config, the profile's epoch count and a PSNR function."""
    train_images = np.stack(restoration.load_images("Train400")[: options.select_size(None, 2)])
    test_images = restoration.load_images("BSD68")
    test_images = options.select_size(test_images, [test_images[0][:64, :64]])
    settings: Any = options.select_size({}, {"width": 4, "epochs": 1, "batch_size": 2})
    return (
        train_images.astype(np.uint8),
        dae_jax.Config(sigma=_SIGMA, **settings),
        options.select_size(max(1, round(2**23 / train_images.size)), 1),
        functools.partial(restoration.compute_mean_psnr, clean_images=test_images, sigma=_SIGMA),
    )


def build_denoiser(options: Options) -> Workload:
    """Returns the default denoiser on Train400. `build_target_psnr` has its baseline."""
    images, config, short_epochs, compute_psnr = _load_denoising_job(options)
    return _build_default_job(
        images,
        config,
        short_epochs,
        lambda model: {"psnr": compute_psnr(model.denoise), "image_count": len(images)},
    )


def build_target_psnr(options: Options) -> Workload:
    """Returns the training time of the denoiser and of DnCNN to `_TARGET_PSNR` on BSD68.

    Each trial restarts with twice the duration, since both learning rates decay to zero. The result
    is interpolated in log time between the last two trials, or is NaN if no trial succeeds. Both
    networks have their compiled code in memory.
    """
    images, config, short_epochs, compute_psnr = _load_denoising_job(options)
    target_psnr = options.select_size(_TARGET_PSNR, 10.0)
    metrics: dict[str, Row] = {}

    def run_job(progress: Any = None, scale: int = 1) -> Any:
        trial_config = dataclasses.replace(config, epochs=scale * short_epochs)
        return dae_jax.train(images, trial_config, progress=progress).model

    def run_dae_jax_trial(scale: int) -> tuple[float, DenoiseFn]:
        models: list[dae_jax.Model] = []
        return time_call(lambda: models.append(run_job(scale=scale))), models[0].denoise

    trials: dict[str, Callable[[int], tuple[float, DenoiseFn]]] = {DAE_JAX: run_dae_jax_trial}
    for mode in options.select_modes(torch_peer.OPTIMIZED_MODES[-1]):
        batch_size, step_count = options.select_size((32, 500), (1, 2))
        train_dncnn = torch_dncnn.build_fixed_length_trainer(images, _SIGMA, batch_size, mode)
        trials[f"DnCNN {mode}"] = lambda scale: train_dncnn(scale * step_count)  # noqa: B023

    def time_to_target(name: str) -> float:
        times, psnr_values = [], []
        for scale in (2**exponent for exponent in itertools.count()):
            seconds, denoise = trials[name](scale)
            times.append(seconds)
            psnr_values.append(compute_psnr(denoise))
            print(f"{name}: {psnr_values[-1]:.2f} dB after {seconds:.2f} s", flush=True)
            if psnr_values[-1] >= target_psnr or seconds > _MAX_TRIAL_SECONDS:
                break
        metrics[name] = {"psnr": psnr_values[-1], "trial_seconds": seconds, "trials": len(times)}
        return math.exp(np.interp(target_psnr, psnr_values[-2:], np.log(times[-2:]), right=np.nan))

    timers: dict[str, Timer] = {name: functools.partial(time_to_target, name) for name in trials}
    warm_ups: Any = {name: lambda name=name: compute_psnr(trials[name](1)[1]) for name in trials}
    return Workload(timers, run_job, 1, warm_ups, metrics)


def build_throughput(options: Options) -> Workload:
    """Returns the seconds per megapixel of the denoiser and of DnCNN, from host to host."""
    images, config, _, _ = _load_denoising_job(options)
    model = dae_jax.train(images[:8], dataclasses.replace(config, epochs=1)).model
    shape = options.select_size((1200, 1600), (64, 64))
    image = restoration.add_noise(np.full(shape, 100, np.float32), _SIGMA)
    denoisers: dict[str, DenoiseFn] = {DAE_JAX: model.denoise}
    for mode in options.select_modes("bf16", "compiled-bf16"):
        denoisers[f"DnCNN {mode}"] = torch_dncnn.compile_denoise_fn("compiled" in mode)
    timers: Any = {
        name: lambda denoise=denoise: time_call(denoise, image) / (image.size / 1e6)
        for name, denoise in denoisers.items()
    }
    return Workload(timers, lambda progress: model.denoise(image), round_count=7)


CASES: dict[str, Callable[[Options], Workload]] = {
    "sweep-mnist": functools.partial(build_sweep, "mnist", torch_peer.OPTIMIZED_MODES[-1:]),
    "sweep-digits": functools.partial(build_sweep, "digits", ("compiled", "graphed")),
    "sweep-mixture": functools.partial(build_sweep, "mixture", ("compiled", "graphed")),
    "reference-epoch": functools.partial(build_epoch, (60_000, 784, 2048), 256),
    "epoch-batch-1024": functools.partial(build_epoch, (20_480, 784, 2048), 1024),
    "epoch-20000-columns": functools.partial(build_epoch, (4096, 20_000, 256), 256),
    "probe": lambda options: speed.build_probe_workload(*options.select_size((), (600, 32))),
    "encode": lambda options: speed.build_encoding_workload(*options.select_size((), (600, 32))),
    "denoiser-throughput": build_throughput,
    "denoiser-psnr": build_target_psnr,
    "denoiser": build_denoiser,
    "imputer": build_imputer,
    "ladder": build_ladder,
}
