"""Trains a sweep with linear probes in one process, in PyTorch's most optimised mode.

    python -m benchmarks.torch_job DATA.npz MEMBERS EPOCHS LEARNING_RATE C

The probe's penalty `C` is an argument, whereas dae-jax searches for it. The script prints the test
error of each model in the sweep.
"""

import functools
import sys

import numpy as np
import torch

from benchmarks import torch_peer

HIDDEN_SIZE, BATCH_SIZE, LAM = 2048, 256, 100


def main(path: str, member_count: int, epochs: int, learning_rate: float, c_value: float) -> None:
    with np.load(path) as data:
        x, x_test = (
            torch_peer.copy_to_device(data[name] / np.float32(255)) for name in ("x", "test")
        )
        y, y_test = data["y"], data["test_y"]
    for seed in range(member_count):
        torch.manual_seed(seed)
        params = torch_peer.init_layer(x.shape[1], HIDDEN_SIZE)
        loss_fn = functools.partial(torch_peer.compute_sigmoid_loss, params, lam=LAM)
        run_steps = torch_peer.build_trainer(
            loss_fn,
            [params],
            [x],
            BATCH_SIZE,
            torch_peer.OPTIMIZED_MODES[-1],
            learning_rate=learning_rate,
        )
        run_steps(epochs * (len(x) // BATCH_SIZE))
        with torch.no_grad():
            code, test_code = (
                (rows @ params["w"].T + params["b"]).sigmoid() for rows in (x, x_test)
            )
        print(
            100 * np.mean(torch_peer.predict_with_probe(code, y, c_value, test_code) != y_test),
            file=sys.stderr,
        )


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:4]), *map(float, sys.argv[4:]))  # type: ignore[arg-type]
