"""Generates the README's image: a photograph denoised by training on that noisy image only.

    python -m experiments.photograph

It takes 20 seconds on two cores, and raises the PSNR from 21.5 to about 31 dB.
"""

import pathlib

import numpy as np
import skimage.data
from absl import flags
from skimage.metrics import peak_signal_noise_ratio

from dae_jax import denoising_plots, plots
from dae_jax.cli.console import run_binary
from dae_jax.estimators import DenoisingAutoencoder

_OUTPUT = flags.DEFINE_string("output", "docs/results/photograph.png", "Output image path.")


def main() -> None:
    clean_image = skimage.data.chelsea()
    noisy_image = np.random.default_rng(0).poisson(clean_image / 4) * 4.0
    denoised_image = DenoisingAutoencoder(noisy=True, width=24, epochs=40).fit_transform(
        noisy_image
    )
    for name, image in {"Noisy": noisy_image, "Denoised": denoised_image}.items():
        print(f"{name}: {peak_signal_noise_ratio(1.0 * clean_image, image, data_range=255):.1f} dB")
    plots.save_figure(
        denoising_plots.before_and_after([(noisy_image, denoised_image)]),
        pathlib.Path(_OUTPUT.value),
    )


if __name__ == "__main__":
    run_binary(main)
