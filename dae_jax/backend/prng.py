"""A fast counter-based PRNG for `jax.random`, with keys derived from a seed and integer indices."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from dae_jax.backend.hardware import is_cpu_backend


def _hash_uint32(x: Array) -> Array:
    """Returns Wellons's lowbias32 hash of `x`, a bijection of uint32 with full avalanche."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def _make_counters(shape: Sequence[int]) -> Array:
    return jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)


# This function is jitted only so that it is traced once, not once per key.
@functools.partial(jax.jit, inline=True)
def _fold_in_data(key_data: Array, data: ArrayLike) -> Array:
    salts = np.array([0x9E3779B9, 0x7F4A7C15], np.uint32)
    salted_key_data = key_data + salts + jnp.asarray(data).astype(jnp.uint32)[..., None]
    return _hash_uint32(_hash_uint32(salted_key_data) ^ key_data[::-1])


def _prevent_fusion(key_data: Array) -> Array:
    """Returns `key_data` unchanged, but prevents XLA from fusing its computation into consumers."""
    # A hash reads its input eight times, so a chain of hashes that is fused into an elementwise
    # loop takes LLVM's vectoriser exponential time. On a CPU, XLA removes `optimization_barrier`
    # before fusion, but never fuses across a loop.
    if not is_cpu_backend():
        return jax.lax.optimization_barrier(key_data)
    return jax.lax.fori_loop(0, 2, lambda _, carry: ~carry, key_data)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _generate_bits(key_data: Array, bit_width: int, shape: Sequence[int]) -> Array:
    key_data = _prevent_fusion(key_data)
    bits = _hash_uint32(_hash_uint32(_make_counters(shape) + key_data[0]) ^ key_data[1])
    if bit_width == 64:
        return (bits.astype(jnp.uint64) << 32) | _hash_uint32(bits + key_data[0])
    return bits.astype(f"uint{bit_width}")


_COUNTER_HASH = jax.extend.random.define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _fold_in_data(jnp.zeros(2, jnp.uint32), seed),
    split=lambda key_data, shape: _fold_in_data(_prevent_fusion(key_data), ~_make_counters(shape)),
    random_bits=_generate_bits,
    fold_in=_fold_in_data,
    name="counter_hash",
    tag="hash",
)


def derive_key(seed: ArrayLike, *fold_in_path: ArrayLike) -> Array:
    """Returns the PRNG key for `seed`, with each integer of `fold_in_path` folded in, in order."""
    # The random bits are a device-independent hash of a counter, which XLA fuses into its consumer.
    # On a CPU, JAX's default generator costs more than a small model's whole training step.
    key = jax.random.key(seed, impl=_COUNTER_HASH)
    for data in fold_in_path:
        key = jax.random.fold_in(key, data)
    return key


def call_with_key[T](
    function: Callable[[Array], T], seed: ArrayLike, *fold_in_path: ArrayLike
) -> T:
    """Returns `function(key)` for the key `derive_key(seed, *fold_in_path)`.

    If `function` raises `NotImplementedError`, it is called again with a Threefry key that has the
    same key data.
    """
    key = derive_key(seed, *fold_in_path)
    try:
        return function(key)
    except NotImplementedError:
        # `jax.random.poisson` rejects every implementation but Threefry, and only tracing shows
        # whether a custom component calls it. Passing Threefry keys to all custom components
        # would change the random streams of their stored runs.
        return function(jax.random.wrap_key_data(jax.random.key_data(key), impl="threefry2x32"))
