"""Flash attention in which the query heads that share a key head are rows of one matrix."""

import math

import jax.numpy as jnp
from jax import Array, lax

from moejax.kernels.attention import CACHE_BLOCK, KeysAndValues
from moejax.kernels.attention.reference import append
from moejax.kernels.chunks import chunk_tokens, in_chunks
from moejax.kernels.dispatch import Target

_WIDEST_HEAD = 256


def decline(target: Target, queries: Array, keys: Array, values: Array, cache: KeysAndValues, *_: object) -> str | None:
    if queries.shape[-1] > _WIDEST_HEAD:
        return f"the head size is {queries.shape[-1]}, over {_WIDEST_HEAD}"
    return None if cache.keys.dtype == jnp.bfloat16 else f"the cache is {cache.keys.dtype}, not bfloat16"


def run(
    target: Target,
    queries: Array,
    keys: Array,
    values: Array,
    cache: KeysAndValues,
    starts: Array,
    stops: Array,
    slots: Array | None,
    scale: float,
    firsts: Array | None = None,
) -> tuple[Array, KeysAndValues]:
    # The rest of the last block is multiplied by zero, which would let a NaN through.
    cache = append(keys, values, cache, starts, stops, slots, clear=CACHE_BLOCK)
    batch, tokens, key_heads, head = keys.shape
    slots = jnp.arange(batch, dtype=jnp.int32) if slots is None else slots
    group = queries.shape[2] // key_heads

    def attend(rows: Array, offsets: Array, firsts: Array | None) -> Array:
        """Tokens lead in all three, and in the result."""
        rows = jnp.moveaxis(rows, 0, 2)
        edges = starts + offsets[0], stops, slots, group, None if firsts is None else firsts.T.repeat(group, axis=1)
        mixed = target.pallas.attend(target, lax.collapse(rows, 2, 4), cache, *edges)
        return jnp.moveaxis(mixed.reshape(rows.shape), 2, 0)

    rows = (queries * (scale / math.log(2))).astype(jnp.bfloat16).reshape(batch, tokens, key_heads, group, head)
    by_token = rows.swapaxes(0, 1), jnp.arange(tokens), None if firsts is None else firsts.T
    mixed = in_chunks(attend, by_token, chunk_tokens(None, [rows.size // tokens]))
    mixed = mixed.swapaxes(0, 1).reshape(queries.shape)
    real = jnp.arange(tokens) < (stops - starts)[:, None]
    return jnp.where(real[..., None, None], mixed, 0).astype(jnp.float32), cache
