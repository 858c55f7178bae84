"""DnCNN (Zhang et al., 2017) in compiled bfloat16 PyTorch: 17 layers of 64 channels."""

import copy
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks import torch_peer
from benchmarks.torch_peer import DEVICE

_BATCH_SIZE, _PATCH_SIZE, _LEARNING_RATE = 8, 40, 1e-3
# `build_fixed_length_trainer` updates the learning rate at this interval, in steps.
_SCHEDULE_INTERVAL = 25

torch.backends.cudnn.benchmark = True


def build_network() -> nn.Module:
    """Returns an untrained DnCNN that predicts the noise residual."""
    layers: list[nn.Module] = [nn.Conv2d(1, 64, 3, padding=1), nn.ReLU()]
    for _ in range(15):
        layers += [nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.ReLU()]
    output_layer = nn.Conv2d(64, 1, 3, padding=1, bias=False)
    nn.init.zeros_(output_layer.weight)
    return nn.Sequential(*layers, output_layer).to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _make_denoise_fn(model: Any) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function that denoises an image in [0, 255] with `model`."""

    def denoise_image(image: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(image).to(DEVICE)[None, None] / 255
        with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
            return (255 * (x - model(x).float()))[0, 0].cpu().numpy()

    return denoise_image


def compile_denoise_fn(is_enabled: bool = True) -> Callable[[np.ndarray], np.ndarray]:
    """Returns the denoising function of an untrained network, compiled if `is_enabled` is set."""
    model = build_network().eval()
    return _make_denoise_fn(
        torch.compile(model, options={"freezing": True}) if is_enabled else model
    )


def _sample_patches(images: np.ndarray, patch_count: int, rng: np.random.Generator) -> torch.Tensor:
    """Returns `patch_count` random patches of `images`, rotated together and scaled to [0, 1]."""
    windows = np.lib.stride_tricks.sliding_window_view(  # type: ignore[call-overload]
        images, (_PATCH_SIZE,) * 2, (1, 2)
    )
    patches = windows[tuple(rng.integers(size, size=patch_count) for size in windows.shape[:3])]
    rotated_patches = np.rot90(patches, int(rng.integers(4)), (1, 2)).copy()
    return torch.from_numpy(rotated_patches).to(DEVICE)[:, None] / 255


def _compute_loss(model: Any, x: torch.Tensor, sigma: float) -> torch.Tensor:
    """Returns the MSE of `model` at predicting noise of std `sigma` / 255 that is added to `x`."""
    noise = sigma / 255 * torch.randn_like(x)
    return (model(x + noise).float() - noise).square().mean()


def _compute_learning_rate(fraction: float) -> float:
    """Returns the learning rate after `fraction` of a cosine decay."""
    return float(_LEARNING_RATE * (1 + np.cos(np.pi * fraction)) / 2)


def build_fixed_length_trainer(
    clean_images: np.ndarray, sigma: float, batch_size: int, mode: str
) -> Callable[[int], tuple[float, Callable[[np.ndarray], np.ndarray]]]:
    """Returns a function that trains a DnCNN from its initial weights for a given step count.

    That function returns the training seconds, without compilation, and a denoising function that
    is valid until the next call. The patches of `clean_images` stay on the device, and receive
    noise of standard deviation `sigma`. `batch_size` and `mode` are passed to `build_trainer`.
    """
    torch.manual_seed(0)
    model, rng = build_network(), np.random.default_rng(0)
    initial_state = copy.deepcopy(model.state_dict())
    patches = torch.cat([_sample_patches(clean_images, 64 * batch_size, rng) for _ in range(32)])

    def compute_loss(x: torch.Tensor) -> torch.Tensor:
        return _compute_loss(model, x, sigma)

    def train_network(step_count: int) -> tuple[float, Callable[[np.ndarray], np.ndarray]]:
        model.train().load_state_dict(initial_state)
        # A CUDA graph reads the learning rate from device memory. It is zero during compilation.
        learning_rate = torch.zeros((), device=DEVICE)
        params: Any = [dict(model.named_parameters())]
        run_steps = torch_peer.build_trainer(
            compute_loss, params, [patches], batch_size, mode, learning_rate=learning_rate
        )
        run_steps(1)
        start_time = time.perf_counter()
        for step in range(0, step_count, _SCHEDULE_INTERVAL):
            learning_rate.fill_(_compute_learning_rate(step / step_count))
            run_steps(min(_SCHEDULE_INTERVAL, step_count - step))
        return time.perf_counter() - start_time, _make_denoise_fn(model.eval())

    return train_network


def train_with_snapshots(
    clean_images: np.ndarray, sigma: float, snapshot_times: tuple[float, ...]
) -> Iterator[tuple[float, Callable[[np.ndarray], np.ndarray]]]:
    """Trains a DnCNN on `clean_images` with Gaussian noise of standard deviation `sigma`.

    Yields the elapsed seconds and a denoising function at each of `snapshot_times`, which are in
    seconds of training.

    The learning rate follows a cosine decay that ends at the last snapshot time.
    """
    torch.manual_seed(0)
    model, rng, elapsed_seconds = build_network(), np.random.default_rng(0), 0.0
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    compiled_model = torch.compile(model)

    def run_step() -> None:
        fraction = elapsed_seconds / snapshot_times[-1]
        optimizer.param_groups[0]["lr"] = _compute_learning_rate(fraction)
        with torch.autocast(DEVICE, torch.bfloat16):
            patches = _sample_patches(clean_images, _BATCH_SIZE, rng)
            loss = _compute_loss(compiled_model, patches, sigma)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    # The first step compiles, and is excluded from the time.
    run_step()
    for snapshot_time in snapshot_times:
        while elapsed_seconds < snapshot_time:
            start_time = time.perf_counter()
            run_step()
            elapsed_seconds += time.perf_counter() - start_time
        yield elapsed_seconds, _make_denoise_fn(copy.deepcopy(model).eval())
