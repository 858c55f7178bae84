"""The built-in optimisers, each a function from a learning rate to an Optax transformation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from dae_jax.backend.hardware import has_fast_bfloat16
from dae_jax.backend.matmul import materialize_transpose
from dae_jax.model.products import Products

type Optimizer = Callable[[Any], optax.GradientTransformation] | optax.GradientTransformation


def get_weight_decay_mask(params: Any) -> Any:
    """Returns a tree that is true for the arrays of `params` with at least two dimensions."""
    return jax.tree.map(lambda array: array.ndim > 1, params)


def _orthogonalize_matrix(matrix: jax.Array) -> jax.Array:
    """Returns `matrix` with its singular values replaced by approximately 1.

    `matrix` must have at least as many columns as rows. The approximation uses three preconditioned
    Newton–Schulz iterations.
    """
    matmul = Products(half=has_fast_bfloat16()).matmul
    gram_matrix = matmul(matrix, matrix, transposed=True)
    row_scales = jax.lax.rsqrt(jnp.abs(gram_matrix).sum(1, keepdims=True) + 1e-30)
    matrix, gram_matrix = row_scales * matrix, row_scales * gram_matrix * row_scales.T
    for step in range(3):
        gram_matrix = matmul(matrix, matrix, transposed=True) if step else gram_matrix
        matrix = 3.4445 * matrix + matmul(
            2.0315 * matmul(gram_matrix, gram_matrix) - 4.775 * gram_matrix, matrix
        )
    return matrix


def _orthogonalize_updates(momenta: Any, params: Any) -> Any:
    """Returns the tree `momenta` with each matrix orthogonalised and multiplied by 5.

    Matrices of equal shape share one compiled loop. `params` is unused, but `optax.stateless`
    passes it.
    """
    leaves, treedef = jax.tree.flatten(momenta)
    matrices = [
        materialize_transpose(matrix) if len(matrix) > matrix.shape[1] else matrix
        for matrix in leaves
    ]
    results_by_shape = {}
    for shape in sorted({matrix.shape for matrix in matrices}):
        stacked_matrices = jnp.stack([matrix for matrix in matrices if matrix.shape == shape])
        results_by_shape[shape] = iter(jax.lax.map(_orthogonalize_matrix, stacked_matrices))
    # The entries of an orthogonal matrix are much smaller than those of an Adam update.
    updates = [5 * next(results_by_shape[matrix.shape]) for matrix in matrices]
    return jax.tree.unflatten(
        treedef,
        [
            update if update.shape == matrix.shape else update.T
            for update, matrix in zip(updates, leaves, strict=True)
        ],
    )


# `optax.contrib.muon` cannot resume stored checkpoints: its state has two more arrays, and its
# momentum is scaled and bias-corrected differently. With three AOL-preconditioned steps, on a CPU
# without bfloat16, its update takes about as long (21 ms against 21 ms for the table model, 22
# against 24 for the U-Net) and compiles in 2.8 s against 1.9 s. It has no bfloat16 matmuls, and its
# float32 ones took a fifth of a training step on a CPU.
def muon(
    learning_rate: Any, max_aspect_ratio: int = 8, weight_decay: float = 0.1
) -> optax.GradientTransformation:
    """Returns the Muon optimiser: orthogonalised momentum for matrices, and Adam otherwise.

    Args:
        learning_rate: The step size.
        max_aspect_ratio: Matrices with a greater ratio between their dimensions use Adam.
        weight_decay: The decoupled weight decay of every parameter.

    Returns:
        The gradient transformation.
    """

    def label_parameter(array: jax.Array) -> str:
        uses_muon = array.ndim == 2 and max(array.shape) <= max_aspect_ratio * min(array.shape)
        return "muon" if uses_muon else "adam"

    momentum = optax.trace(0.95, nesterov=True)
    transforms: dict[Any, optax.GradientTransformation] = {
        "muon": optax.chain(momentum, optax.stateless(_orthogonalize_updates)),
        "adam": optax.scale_by_adam(b2=0.99),
    }
    return optax.chain(
        optax.partition(transforms, functools.partial(jax.tree.map, label_parameter)),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )


# A 3 × 3 convolution kernel is stored as a matrix of aspect ratio 9.
convolutional_muon = functools.partial(muon, max_aspect_ratio=9, weight_decay=0.05)
OPTIMIZERS: dict[str, Optimizer] = {
    "adam": optax.adam,
    "adamw": functools.partial(optax.adamw, weight_decay=0.05, mask=get_weight_decay_mask),
    "sgd": optax.sgd,
    "momentum": functools.partial(optax.sgd, momentum=0.9),
    "muon": muon,
}
