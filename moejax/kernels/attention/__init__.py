"""Causal grouped-query attention over a cache."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Float32, Int32

from moejax.kernels.differentiation import run_differentiably
from moejax.kernels.dispatch import Kernels
from moejax.kernels.shapes import require_places, require_shape

CACHE_BLOCK = 64  # a GPU reads whole blocks, so it copies a cache whose capacity is no multiple of this


class KeysAndValues(NamedTuple):
    keys: Float[Array, "batch key_heads positions head"]
    values: Float[Array, "batch key_heads positions head"]


def _call(scale: float, run: Callable[..., Any], *arrays: Any) -> Any:
    return run(*arrays[:-1], scale, arrays[-1])


def attention(
    kernels: Kernels,
    queries: Float[Array, "batch tokens heads head"],
    keys: Float[Array, "batch tokens key_heads head"],
    values: Float[Array, "batch tokens key_heads head"],
    cache: KeysAndValues,
    starts: Int32[Array, " batch"],
    stops: Int32[Array, " batch"],
    scale: float,
    slots: Int32[Array, " batch"] | None = None,
    firsts: Int32[Array, "batch tokens"] | None = None,
) -> tuple[Float32[Array, "batch tokens heads head"], KeysAndValues]:
    """Writes each sequence's first `stop - start` tokens to the cache at `start`, and attends.

    Later tokens are padding: they give zeros. Neither they nor the cache past `stop` affect anything.

    `slots` says which of the cache's sequences each row belongs to. Rows may share one if each starts where the one
    before stops, since all are written before any attends. A row with no tokens leaves its slot alone.

    `firsts` packs several sequences into a row: for each token it gives the first place in the cache that it sees.
    They never fall along a row.
    """
    batch, tokens, heads, head = queries.shape
    key_heads, sequences = math.gcd(heads, keys.shape[2]), batch if slots is None else len(cache.keys)
    for fresh, cached in zip((keys, values), cache, strict=True):
        require_shape("the array of keys or values", fresh, (batch, tokens, key_heads, head))
        require_shape("the cache", cached, (sequences, key_heads, cache.keys.shape[2], head))
    require_places(batch, tokens, starts, stops, slots, firsts)
    if queries.size == 0:
        return jnp.zeros(queries.shape, jnp.float32), cache
    arrays = queries, keys, values, cache, starts, stops, slots, firsts
    return run_differentiably(kernels, "attention", partial(_call, scale), *arrays)
