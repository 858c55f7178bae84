"""Random permutations that do not require a sort."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

# After 8 rounds, the distance between two indices is preserved with probability 2⁻⁸.
_ROUND_COUNT = 8


def draw_permutations(key: Array, shape: Sequence[int]) -> Array:
    """Returns an array of `shape` whose rows are random permutations of `range(shape[-1])`.

    The rows are drawn independently with the PRNG key `key`. The algorithm is the swap-or-not
    shuffle (Hoang, Morris and Rogaway, 2012): each round pairs the positions and swaps a pair
    according to its hash, so each element is computed independently.
    """
    *batch_shape, size = shape
    bits = jax.random.bits(key, (2, _ROUND_COUNT + 1, *batch_shape, 1), jnp.uint32)
    offsets, multipliers = (bits[0] % size).astype(jnp.int32), bits[1].astype(jnp.int32)

    def reflect_rank(rank: Array, offset: Array) -> Array:
        return jnp.where(offset < rank, offset - rank + size, offset - rank)

    # One unconditional reflection makes every position equally likely to get every rank.
    rank = reflect_rank(jnp.arange(size, dtype=jnp.int32), offsets[0])
    for offset, multiplier in zip(offsets[1:], multipliers[1:], strict=True):
        partner_rank = reflect_rank(rank, offset)
        pair_id = jnp.maximum(rank, partner_rank) + size
        rank = jnp.where(pair_id * multiplier < 0, partner_rank, rank)
    return rank
