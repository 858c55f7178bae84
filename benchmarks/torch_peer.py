"""PyTorch implementations of dae-jax's models, as baselines in eager and in optimised modes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_HAS_BF16 = (
    torch.cuda.is_bf16_supported(including_emulation=False)
    if DEVICE == "cuda"
    else any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
)
# Emulated bfloat16 would slow the baseline down. The last mode is the most optimised.
OPTIMIZED_MODES = ("bf16", "compiled-bf16") if _HAS_BF16 else ("eager", "compiled")
MODES = tuple(dict.fromkeys(("eager", *OPTIMIZED_MODES)))
Params = dict[str, Tensor]

# Adam's moments for always-black pixels decay into denormals, which slow a CPU.
torch.set_flush_denormal(True)
# Beyond its default limit of eight shapes per process, torch.compile would fall back to eager.
torch._dynamo.config.recompile_limit = 256


def copy_to_device(array: np.ndarray) -> Tensor:
    """Returns `array` as a tensor on `DEVICE`."""
    return torch.tensor(array, device=DEVICE)


def init_layer(
    input_size: int, hidden_size: int, tied: bool = True, member_shape: tuple[int, ...] = ()
) -> Params:
    """Returns the parameters of a layer with `input_size` inputs and `hidden_size` units.

    The weights are Glorot-uniform and the biases are zero. `member_shape` is prepended to the shape
    of each parameter. Decoder weights are included unless `tied` is set.
    """
    shapes = {"w": (hidden_size, input_size), "b": (hidden_size,), "c": (input_size,)}
    shapes |= {} if tied else {"v": (input_size, hidden_size)}
    bound = math.sqrt(6 / (input_size + hidden_size))
    return {
        name: torch.empty(*member_shape, *shape, device=DEVICE)
        .uniform_(-bound, bound)
        .mul_(len(shape) > 1)
        .requires_grad_()
        for name, shape in shapes.items()
    }


def compute_sigmoid_loss(params: Params, x: Tensor, lam: float) -> Tensor:
    """Returns the mean loss per row of `x` for a sigmoid autoencoder with parameters `params`.

    The loss is the reconstruction loss plus the consistency term divided by `lam`. The corruption
    is 30% masking, and both terms use cross-entropy.
    """
    cross_entropy = functional.binary_cross_entropy_with_logits
    noisy_logits = functional.linear(x * (torch.rand_like(x) > 0.3), params["w"], params["b"])
    outputs = functional.linear(noisy_logits.sigmoid(), params.get("v", params["w"].T), params["c"])
    total_loss = cross_entropy(outputs.float(), x, reduction="sum")
    if math.isfinite(lam):
        clean_code = functional.linear(x, params["w"], params["b"]).float().sigmoid()
        total_loss = (
            total_loss + cross_entropy(noisy_logits.float(), clean_code, reduction="sum") / lam
        )
    return total_loss / len(x)


def compute_relu_loss(params: Params, x: Tensor, lam: float) -> Tensor:
    """Returns the mean loss per row of `x` for a ReLU autoencoder with parameters `params`.

    The loss is the reconstruction loss plus the consistency term divided by `lam`. The corruption
    is Gaussian noise, and both terms use squared error.
    """
    noisy_code, clean_code = (
        functional.linear(inputs, params["w"], params["b"]).relu()
        for inputs in (x + 0.5 * torch.randn_like(x), x)
    )
    error = (functional.linear(noisy_code, params["v"], params["c"]) - x).square().sum()
    return (error + (noisy_code - clean_code).square().sum() / lam) / len(x)


def compute_classifier_loss(layers: Sequence[Params], x: Tensor, y: Tensor) -> Tensor:
    """Returns the cross-entropy on `x` and `y` of a sigmoid MLP of `layers` with 20% dropout."""
    for params in layers[:-1]:
        x = functional.dropout(functional.linear(x, params["w"], params["b"]).sigmoid(), 0.2)
    return functional.cross_entropy(
        functional.linear(x, layers[-1]["w"], layers[-1]["b"]).float(), y
    )


def build_trainer(
    loss_fn: Callable[..., Tensor],
    params: Sequence[Params],
    data: Sequence[Tensor],
    batch_size: int,
    mode: str,
    member_count: int | None = None,
    learning_rate: float | Tensor = 1e-3,
) -> Callable[[int], None]:
    """Returns a function `run_steps(step_count)` that trains `params` with fused Adam.

    Args:
        loss_fn: Maps one batch of each tensor in `data` to a scalar loss.
        params: The parameters of each layer, which are updated in place.
        data: The training tensors, which have equal row counts.
        batch_size: The number of rows per step.
        mode: A name that enables autocast if it contains "bf16", and `torch.compile` if it contains
            "compiled". On a GPU, every mode except "eager" replays the step as one CUDA graph.
        member_count: The number of models, each with its own batch order, or None for one model.
        learning_rate: The learning rate of Adam. A scalar tensor can be updated between calls.
    """
    use_cuda_graph = DEVICE == "cuda" and mode != "eager"
    tensors = [tensor for layer_params in params for tensor in layer_params.values()]
    optimizer = torch.optim.Adam(tensors, learning_rate, fused=True, capturable=use_cuda_graph)

    def compute_autocast_loss(*batch: Tensor) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled="bf16" in mode):
            return loss_fn(*batch)

    compute_loss: Any = (
        torch.compile(compute_autocast_loss, dynamic=False)
        if "compiled" in mode
        else compute_autocast_loss
    )

    def update_params(batch: Tensor) -> None:
        optimizer.zero_grad()
        compute_loss(*(array[batch if member_count else batch[0]] for array in data)).backward()
        optimizer.step()

    row_count, index_shape = len(data[0]), (member_count or 1, batch_size)
    run_step = capture_cuda_graph(update_params, index_shape) if use_cuda_graph else update_params

    def run_steps(step_count: int) -> None:
        while step_count > 0:
            shuffled_indices = torch.stack(
                [torch.randperm(row_count, device=DEVICE) for _ in range(member_count or 1)]
            )
            batches = shuffled_indices[:, : row_count - row_count % batch_size].split(
                batch_size, 1
            )[:step_count]
            for batch in batches:
                run_step(batch)
            step_count -= len(batches)
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return run_steps


def capture_cuda_graph(
    update: Callable[[Tensor], None], index_shape: tuple[int, int]
) -> Callable[[Tensor], None]:
    """Captures `update` as a CUDA graph, and returns a function that replays the graph.

    Like `update`, the returned function takes a tensor of row indices of shape `index_shape`.
    """
    index_buffer = torch.arange(index_shape[1], device=DEVICE).repeat(index_shape[0], 1)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            update(index_buffer)
    # JAX's threads may use the GPU during capture.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        update(index_buffer)
    # Keep the optimiser's state alive, since the graph stores only its addresses.
    graph.update = update

    def replay_graph(batch: Tensor) -> None:
        index_buffer.copy_(batch)
        graph.replay()

    return replay_graph


def build_autoencoder_trainer(
    x: Tensor,
    hidden_size: int,
    batch_size: int,
    mode: str,
    lam: float,
    tied: bool = True,
    loss_fn: Callable[[Params, Tensor, float], Tensor] = compute_sigmoid_loss,
    member_count: int | None = None,
) -> Callable[[int], None]:
    """Returns a function `run_steps(step_count)` that trains a new autoencoder on `x`.

    The autoencoder has `hidden_size` units, shares its encoder and decoder weights if `tied` is
    set, and minimises `loss_fn(params, batch, lam)`. `batch_size` and `mode` are passed to
    `build_trainer`. If `member_count` is set, that many autoencoders are trained under
    `torch.func.vmap`.
    """
    params = init_layer(x.shape[1], hidden_size, tied, (member_count,) if member_count else ())
    member_loss_fn = (
        torch.func.vmap(loss_fn, (0, 0, None), randomness="different") if member_count else loss_fn
    )
    return build_trainer(
        lambda batch: member_loss_fn(params, batch, lam).sum(),
        [params],
        [x],
        batch_size,
        mode,
        member_count,
    )


def predict_with_probe(code: Any, y: np.ndarray, c_value: float, test_code: Any) -> np.ndarray:
    """Fits logistic regression to `code` and labels `y`, and returns predictions for `test_code`.

    `c_value` is the inverse of the L2 penalty. The fit uses scikit-learn on a CPU, and minimises
    the same objective in PyTorch on a GPU.
    """
    if DEVICE == "cpu":
        # A process that is timed on a GPU should not include this import's time.
        from sklearn.linear_model import LogisticRegression

        return LogisticRegression(C=c_value, max_iter=1000).fit(code, y).predict(test_code)
    x, labels, test_inputs = (
        torch.as_tensor(array, device=DEVICE) for array in (code, y.astype(int), test_code)
    )
    linear_layer = torch.nn.Linear(x.shape[1], int(y.max()) + 1, device=DEVICE)
    solver = torch.optim.LBFGS(
        linear_layer.parameters(), max_iter=1000, tolerance_grad=1e-4, history_size=10,
        line_search_fn="strong_wolfe",
    )  # fmt: skip

    def compute_loss() -> Tensor:
        solver.zero_grad()
        penalty = linear_layer.weight.square().sum() / (2 * c_value * len(x))
        (total_loss := functional.cross_entropy(linear_layer(x), labels) + penalty).backward()
        return total_loss

    solver.step(compute_loss)
    return linear_layer(test_inputs).argmax(1).cpu().numpy()


def encode_rows(x: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Returns the codes of `x` under a randomly initialised sigmoid layer shaped like `kernel`."""
    linear_layer = torch.nn.Linear(*kernel.shape, device=DEVICE)
    with torch.no_grad():
        codes = [
            linear_layer(rows.to(DEVICE)).sigmoid().cpu()
            for rows in torch.from_numpy(x).split(1024)
        ]
    return torch.cat(codes).numpy()


def encode_rows_pinned(x: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Returns codes like `encode_rows`, with bfloat16 matmuls and a page-locked result array."""
    linear_layer = torch.nn.Linear(*kernel.shape, device=DEVICE)
    codes = torch.empty(len(x), kernel.shape[1], pin_memory=DEVICE == "cuda")
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
        for rows, outputs in zip(torch.from_numpy(x).split(4096), codes.split(4096), strict=True):
            logits = linear_layer(rows.to(DEVICE, non_blocking=True))
            outputs.copy_(logits.float().sigmoid(), non_blocking=True)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return codes.numpy()
