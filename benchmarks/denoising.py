"""Measures the PSNR in dB of the input and output of `dae denoise`.

    python -m benchmarks.denoising --output=docs/results/denoising.csv

It needs MNIST, and takes about a minute on two cores. Denoised digits reach about 20 dB.
"""

import pathlib
import tempfile
from collections.abc import Iterator, Mapping

import numpy as np
import skimage.data
import skimage.util
from skimage.metrics import peak_signal_noise_ratio

from benchmarks.harness import Row, load_mnist, run_cases
from benchmarks.timing import measure_command


def evaluate_cli_denoising(
    train_images: np.ndarray,
    clean_images: np.ndarray,
    inputs: Mapping[str, np.ndarray],
    *flags: str,
) -> Iterator[Row]:
    """Runs `dae train` with `flags` on `train_images`, and `dae denoise` on each of `inputs`.

    Yields one row per input, with the PSNR before and after denoising. The PSNR is relative to
    `clean_images`, whose values are in [0, 1].
    """
    with tempfile.TemporaryDirectory() as name:
        data_path, output_path, workdir = (
            pathlib.Path(name, file_name) for file_name in ("data.npy", "output.npy", "run")
        )
        np.save(data_path, train_images)
        measure_command("train", f"--data={data_path}", f"--workdir={workdir}", *flags)
        for input_name, noisy_images in inputs.items():
            np.save(data_path, noisy_images)
            measure_command(
                "denoise", f"--model={workdir}", f"--data={data_path}", f"--output={output_path}"
            )
            arrays = {"input_db": noisy_images, "output_db": np.load(output_path)}
            yield {"input": input_name} | {
                name: peak_signal_noise_ratio(
                    clean_images, images.astype(clean_images.dtype), data_range=1
                )
                for name, images in arrays.items()
                if images is not clean_images
            }


def benchmark_noisy_digits() -> Iterator[Row]:
    """Returns PSNR rows for MNIST digits with Gaussian noise, stored as floats and as 8 bits."""
    train_images, clean_images = (
        x.reshape(-1, 28, 28) for x in (load_mnist()[0][:9000], load_mnist()[2])
    )
    noisy_images = clean_images + np.random.default_rng(0).normal(0, 0.4, clean_images.shape)
    inputs = {
        "noisy": noisy_images,
        "noisy, saved in 8 bits": (255 * noisy_images.clip(0, 1)).round() / 255,
    }
    return evaluate_cli_denoising(
        train_images, clean_images, inputs, "--corruption=gaussian", "--noise=0.4"
    )


def benchmark_photographs() -> Iterator[Row]:
    """Returns PSNR rows for clean and for 30% masked patches of one photograph.

    The model has default settings, and is trained on patches of three other photographs.
    """
    *train_images, clean_images = (
        skimage.util.view_as_windows(load_image() / 255, 16, 8).reshape(-1, 16, 16)
        for load_image in (
            skimage.data.coins,
            skimage.data.moon,
            skimage.data.grass,
            skimage.data.camera,
        )
    )
    masked_images = clean_images * (np.random.default_rng(0).random(clean_images.shape) > 0.3)
    return evaluate_cli_denoising(
        np.vstack(train_images), clean_images, {"clean": clean_images, "30% masked": masked_images}
    )


if __name__ == "__main__":
    run_cases(
        {"noisy-digits": benchmark_noisy_digits, "photographs": benchmark_photographs},
        "runs/denoising.csv",
    )
