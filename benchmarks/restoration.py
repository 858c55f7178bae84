"""Benchmarks the convolutional denoiser through the CLI, on photographs, digits and an ECG.

    python -m benchmarks.restoration --images=data/images --ecg=data/ecg/mitdb_100.npy

`--images` contains Train400, Set12 and BSD68. Except in `one-picture`, noise is Gaussian and
unclipped. Denoised images are clipped to the data range, and PSNR is averaged over images. A case
on Train400 takes five minutes on two cores.
"""

import os
import pathlib
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.ndimage
import scipy.signal
from absl import flags
from PIL import Image
from skimage.restoration import denoise_nl_means

import dae_jax
from benchmarks.harness import Row, load_mnist, run_cases
from benchmarks.timing import measure_command

_IMAGE_DIRECTORY = flags.DEFINE_string(
    "images", "data/images", "Directory of the three image sets."
)
_ECG_PATH = flags.DEFINE_string("ecg", "data/ecg/mitdb_100.npy", "MIT-BIH record 100.")
DenoiseFn = Callable[[np.ndarray], np.ndarray]


def load_images(name: str) -> list[np.ndarray]:
    """Loads the PNG files of the dataset `name` as float32 arrays, sorted by file name."""
    paths = sorted(pathlib.Path(_IMAGE_DIRECTORY.value, name).glob("*.png"))
    return [np.asarray(Image.open(path), np.float32) for path in paths]


def add_noise(image: np.ndarray, sigma: float, seed: int = 0) -> np.ndarray:
    """Returns `image` plus Gaussian noise with standard deviation `sigma`."""
    return image + sigma * np.random.default_rng(seed).standard_normal(image.shape, np.float32)


def compute_mean_psnr(
    denoise: DenoiseFn, clean_images: list[np.ndarray], sigma: float, data_range: float = 255
) -> float:
    """Returns the mean PSNR of `denoise` on `clean_images` with noise of std `sigma` added."""
    outputs = (
        denoise(add_noise(x, sigma, seed)).clip(0, data_range)
        for seed, x in enumerate(clean_images, 1)
    )
    errors = [np.square(y - x).mean() for x, y in zip(clean_images, outputs, strict=True)]
    return float(np.mean(10 * np.log10(data_range**2 / np.array(errors))))


def measure_throughput(denoise: DenoiseFn) -> float:
    """Returns megapixels per second of `denoise` on a two-megapixel image, after a warm-up."""
    image = add_noise(np.full((1200, 1600), 100, np.float32), 25)
    denoise(image)
    start_time = time.perf_counter()
    denoise(image)
    return image.size / 1e6 / (time.perf_counter() - start_time)


def train_denoiser(data: Any, *settings: str) -> tuple[dae_jax.Model, Row]:
    """Runs `dae train` on the array or path `data`, with the flags in `settings`.

    Returns the trained model, and a result row with the flags, seconds and CPU core count.
    """
    with tempfile.TemporaryDirectory() as directory:
        if isinstance(data, np.ndarray):
            np.save(f"{directory}/data.npy", data)
            data = f"{directory}/data.npy"
        flags = "--task=denoise", f"--data={data}", f"--workdir={directory}/run", *settings
        seconds, _ = measure_command("train", *flags)
        return dae_jax.load_model(f"{directory}/run"), {
            "flags": " ".join(settings),
            "seconds": seconds,
            "cores": len(os.sched_getaffinity(0)),
        }


def benchmark_photographs(
    sigmas: tuple[int, ...], *settings: str, data: Any = None
) -> Iterator[Row]:
    """Yields the PSNR on Set12 and BSD68 at each noise standard deviation in `sigmas`.

    The model is trained with the flags in `settings` on `data`, or on Train400 if `data` is None.
    """
    model, row = train_denoiser(
        f"{_IMAGE_DIRECTORY.value}/Train400" if data is None else data, *settings
    )
    for sigma in sigmas:
        psnr_by_dataset = {
            name: compute_mean_psnr(model.denoise, load_images(name), sigma)
            for name in ("Set12", "BSD68")
        }
        yield row | {"sigma": sigma} | psnr_by_dataset


def benchmark_short_run() -> Iterator[Row]:
    """Yields the PSNR after two epochs of training, under noise of standard deviation 25."""
    yield from benchmark_photographs((25,), "--sigma=25", "--epochs=2")


def make_self_ensemble(denoise: DenoiseFn) -> DenoiseFn:
    """Returns a function that averages `denoise` over an image's eight rotations and flips."""

    def average_denoised_images(x: np.ndarray) -> np.ndarray:
        outputs = [np.rot90(denoise(np.rot90(x, k)), -k) for k in range(4)]
        return np.mean(outputs + [np.rot90(denoise(np.rot90(x.T, k)), -k).T for k in range(4)], 0)

    return average_denoised_images


def benchmark_large_model() -> Iterator[Row]:
    """Yields the PSNR of a model of width 64 and depth 2, without and with self-ensembling."""
    settings = "--sigma=25", "--width=64", "--depth=2", "--epochs=36"
    model, row = train_denoiser(f"{_IMAGE_DIRECTORY.value}/Train400", *settings)
    for transform_count, denoise in ((1, model.denoise), (8, make_self_ensemble(model.denoise))):
        psnr_by_dataset = {
            name: compute_mean_psnr(denoise, load_images(name), 25) for name in ("Set12", "BSD68")
        }
        yield row | {"sigma": 25, "turns": transform_count} | psnr_by_dataset


def benchmark_noisy_training() -> Iterator[Row]:
    """Yields the PSNR of a model trained only on images with noise of standard deviation 25."""
    yield from benchmark_photographs(
        (25,), "--noisy", data=add_noise(np.stack(load_images("Train400")), 25)
    )


def benchmark_single_image() -> Iterator[Row]:
    """Yields the mean PSNR of `dae denoise` on four 8-bit images, training on each separately.

    The baselines are the noisy input, and non-local means with the true noise level.
    """
    rng, clean_images = np.random.default_rng(0), load_images("BSD68")[::17]
    images_by_noise = {
        "sigma 50, clipped": [add_noise(x, 50, seed) for seed, x in enumerate(clean_images)],
        "8 photons at white": [32.0 * rng.poisson(x / 32) for x in clean_images],
    }
    for noise_type, noisy_images in images_by_noise.items():
        psnr_values = []
        for x, noisy_image in zip(clean_images, noisy_images, strict=True):
            noisy_image = noisy_image.round().clip(0, 255).astype(np.uint8)
            with tempfile.TemporaryDirectory() as directory:
                Image.fromarray(noisy_image).save(f"{directory}/x.png")
                measure_command(
                    "denoise", f"--data={directory}/x.png", f"--output={directory}/y.png"
                )
                denoised_image = np.asarray(Image.open(f"{directory}/y.png"))
            sigma = float((noisy_image - x).std())
            baseline = denoise_nl_means(
                noisy_image, 7, 11, 0.6 * sigma, sigma=sigma, preserve_range=True
            )
            psnr_values.append(
                [
                    10 * np.log10(255**2 / np.square(y - x).mean())
                    for y in (noisy_image, baseline, denoised_image)
                ]
            )
        for method, value in zip(
            ("the noisy input", "non-local means", "dae denoise"),
            np.mean(psnr_values, 0),
            strict=True,
        ):
            yield {"flags": f"{noise_type}: {method}", "BSD68": value}


def benchmark_large_image() -> Iterator[Row]:
    """Yields the time and peak memory of `dae denoise` on a large image, then throughput rows."""
    from benchmarks import torch_dncnn

    with tempfile.TemporaryDirectory() as directory:
        model, _ = train_denoiser(
            np.stack(load_images("Train400")[:8]).astype(np.uint8), "--epochs=1"
        )
        dae_jax.save_model(model, f"{directory}/model")
        image = np.tile(load_images("Set12")[-1].astype(np.uint8), (20, 20))
        Image.fromarray(image).save(f"{directory}/a.tif")
        path_flags = f"--data={directory}/a.tif", f"--output={directory}/b.tif"
        seconds, peak_gb = measure_command("denoise", f"--model={directory}/model", *path_flags)
    yield {"megapixels": image.size / 1e6, "seconds": seconds, "peak_gb": peak_gb}
    for name, denoise in (("ours", model.denoise), ("DnCNN", torch_dncnn.compile_denoise_fn())):
        yield {"flags": name, "megapixels_a_second": measure_throughput(denoise)}


def benchmark_digits() -> Iterator[Row]:
    """Yields the PSNR on MNIST digits in [0, 1], under noise of standard deviation 0.4."""
    train, test = (x.reshape(-1, 28, 28) for x in (load_mnist()[0][:9000], load_mnist()[2]))
    model, row = train_denoiser(train, "--sigma=0.4")
    yield row | {"sigma": 0.4, "MNIST": compute_mean_psnr(model.denoise, [test], 0.4, data_range=1)}


def denoise_signal(x: np.ndarray, wavelet: str, mode: str, threshold: float) -> np.ndarray:
    """Returns `x` denoised by applying `threshold` to its undecimated `wavelet` transform."""
    import pywt

    approximation, *details = pywt.swt(x, wavelet, level=5, axis=0, trim_approx=True)
    thresholded_details = [pywt.threshold(detail, threshold, mode) for detail in details]
    return pywt.iswt([approximation, *thresholded_details], wavelet, axis=0)


def benchmark_ecg() -> Iterator[Row]:
    """Yields the RMSE and R-peak errors on the last 20% of an ECG, under noise of 0.1 mV.

    The wavelet baseline is tuned on the training segment.
    """
    record, sigma = np.load(_ECG_PATH.value).astype(np.float32), 20
    train, test = record[:520_000], record[520_000:649_024]
    noisy_test, noisy_valid = add_noise(test, sigma, 1), add_noise(train[:16_384], sigma, 2)
    grid = [
        (name, mode, sigma * multiplier)
        for name in ("haar", "db2", "sym4", "coif1", "coif2", "bior4.4")
        for mode in ("soft", "hard", "garrote")
        for multiplier in (1, 1.5, 2, 2.5, 3, 3.5, 4, 5)
    ]
    best_settings = min(
        grid,
        key=lambda settings: np.square(
            denoise_signal(noisy_valid, *settings) - train[:16_384]
        ).mean(),
    )
    results = [({"flags": "the noisy input"}, noisy_test)]
    results.append(
        (
            {"flags": "wavelets: {} {} {}".format(*best_settings)},
            denoise_signal(noisy_test, *best_settings),
        )
    )
    for data, setting in ((train, f"--sigma={sigma}"), (add_noise(train, sigma), "--noisy")):
        model, row = train_denoiser(data, setting)
        results.append((row, model.denoise(noisy_test)))
    baseline = scipy.ndimage.median_filter(test[:, 0], 201)
    peaks = scipy.signal.find_peaks(test[:, 0] - baseline, height=120, distance=100)[0]
    heights = (test[:, 0] - baseline)[peaks]
    for row, output in results:
        errors = 100 * (output - test)[peaks, 0] / heights
        metrics = {"r_peak_bias": errors.mean(), "r_peak_error": np.abs(errors).mean()}
        yield row | {"sigma": sigma, "rmse": np.sqrt(np.square(output - test).mean())} | metrics


def benchmark_consistency() -> Iterator[Row]:
    """Yields the Set12 PSNR under five kinds of noise, for each of three `lam` values and seeds."""
    config = dae_jax.Config(sigma=25, width=24, epochs=1, seeds=3, lam=[np.inf, 1, 0.1])
    result = dae_jax.train(f"{_IMAGE_DIRECTORY.value}/Train400", config, keep_models=True)
    clean_images, rng = [x[:256, :256] for x in load_images("Set12")], np.random.default_rng(0)
    inputs_by_noise = {
        "poisson": [5 * rng.poisson(x / 5).astype(np.float32) for x in clean_images],
        "impulses": [np.where(rng.random(x.shape) < 0.03, 255 - x, x) for x in clean_images],
    }
    for row, model in zip(result.rows, result.models, strict=True):
        metrics = {
            f"sigma_{sigma}": compute_mean_psnr(model.denoise, clean_images, sigma)
            for sigma in (15, 25, 35)
        }
        for noise_type, inputs in inputs_by_noise.items():
            errors = np.square(np.clip(model.denoise(inputs), 0, 255) - clean_images).mean((1, 2))
            metrics[noise_type] = np.mean(10 * np.log10(255**2 / errors))
        yield {"flags": f"--lam={row['lam']:g} --seed={row['seed']}"} | metrics


def benchmark_dncnn() -> Iterator[Row]:
    """Yields the PSNR of DnCNN on BSD68 after 45 and 135 seconds of training."""
    from benchmarks import torch_dncnn

    for seconds, denoise in torch_dncnn.train_with_snapshots(
        np.stack(load_images("Train400")), 25, (45, 135)
    ):
        yield {
            "seconds": seconds,
            "sigma": 25,
            "BSD68": compute_mean_psnr(denoise, load_images("BSD68"), 25),
        }


CASES: dict[str, Callable[[], Iterator[Row]]] = {
    **{
        f"sigma-{sigma}": lambda sigma=sigma: benchmark_photographs((sigma,), f"--sigma={sigma}")  # type: ignore[misc]
        for sigma in (15, 25, 50)
    },
    "any-level": lambda: benchmark_photographs((15, 25, 50)),
    "larger": benchmark_large_model,
    "short-run": benchmark_short_run,
    "noisy-alone": benchmark_noisy_training,
    "one-picture": benchmark_single_image,
    "large-picture": benchmark_large_image,
    "digits": benchmark_digits,
    "ecg": benchmark_ecg,
    "consistency": benchmark_consistency,
    "dncnn": benchmark_dncnn,
}

if __name__ == "__main__":
    run_cases(CASES, "docs/results/restoration.csv")
