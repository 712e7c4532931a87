"""Flash attention in which the query heads that share a key head are rows of one matrix."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from moejax.kernels.attention import CACHE_BLOCK, KeysAndValues
from moejax.kernels.attention.reference import append
from moejax.kernels.chunks import chunk_tokens, in_chunks
from moejax.kernels.dispatch import Target, kernel_settings

_WIDEST_HEAD = 256
_NO_SHARE = 1e30  # as the logarithm of a row's total, it leaves every key a share of 0


def decline(target: Target, queries: Array, keys: Array, values: Array, cache: KeysAndValues, *_: object) -> str | None:
    if queries.shape[-1] > _WIDEST_HEAD:
        return f"the head size is {queries.shape[-1]}, over {_WIDEST_HEAD}"
    return None if cache.keys.dtype == jnp.bfloat16 else f"the cache is {cache.keys.dtype}, not bfloat16"


def has_gradient(
    target: Target, queries: Any, keys: Any, values: Any, cache: Any, starts: Any, stops: Any, pages: Any, *_: object
) -> bool:
    return pages is None  # which only generating has


def _forward(target: Target, group: int, queries: Array, cache: KeysAndValues, places: Any) -> tuple[Array, Any]:
    starts, stops, pages, firsts = places
    with kernel_settings():
        results, log_totals = target.pallas.attend(target, queries, cache, starts, stops, pages, group, firsts)
    return results, (queries, cache, places, results, log_totals)


@kernel_settings()
def _backward(target: Target, group: int, kept: Any, d_results: Array) -> tuple[Array, KeysAndValues, None]:
    """Scores are worked out again, a block at a time. Padding is cleared first, since it may hold NaN."""
    queries, cache, (starts, stops, _, firsts), results, log_totals = kept
    capacity = cache.keys.shape[2]
    real = (starts[:, None] + jnp.arange(queries.shape[2]) // group < stops[:, None])[:, None]
    live = jnp.arange(capacity)[:, None] < stops[:, None, None, None]
    deltas = (d_results.astype(jnp.float32) * results.astype(jnp.float32)).sum(axis=-1)
    d_queries, (d_keys, d_values) = target.pallas.attention_gradients(
        target,
        jnp.where(real[..., None], queries, 0),
        KeysAndValues._make(jnp.where(live, part, 0) for part in cache),
        starts,
        stops,
        group,
        None if firsts is None else jnp.where(real[:, 0], firsts, capacity),
        jnp.where(real, log_totals, _NO_SHARE),
        d_results,
        jnp.where(real, deltas, 0),
    )

    def by_exponent(gradient: Array) -> Array:  # in float32, since bfloat16's ln 2 is off by a quarter of a percent
        return (gradient.astype(jnp.float32) * math.log(2)).astype(gradient.dtype)

    return by_exponent(d_queries), KeysAndValues(by_exponent(d_keys), d_values), None


_attend = jax.custom_vjp(lambda *operands: _forward(*operands)[0], nondiff_argnums=(0, 1))
_attend.defvjp(_forward, _backward)


def run(
    target: Target,
    queries: Array,
    keys: Array,
    values: Array,
    cache: KeysAndValues,
    starts: Array,
    stops: Array,
    pages: Array | None,
    scale: float,
    firsts: Array | None = None,
) -> tuple[Array, KeysAndValues]:
    # The rest of the last block is multiplied by zero, which would let a NaN through.
    cache = append(keys, values, cache, starts, stops, pages, clear=CACHE_BLOCK)
    batch, tokens, key_heads, head = keys.shape
    pages = jnp.arange(batch, dtype=jnp.int32)[:, None] if pages is None else pages
    group = queries.shape[2] // key_heads

    def attend(rows: Array, offsets: Array, firsts: Array | None) -> Array:
        """Tokens lead in all three, and in the result."""
        rows = jnp.moveaxis(rows, 0, 2)
        places = starts + offsets[0], stops, pages, None if firsts is None else firsts.T.repeat(group, axis=1)
        mixed = _attend(target, group, lax.collapse(rows, 2, 4), cache, places)
        return jnp.moveaxis(mixed.reshape(rows.shape), 2, 0)

    rows = (queries * (scale / math.log(2))).astype(jnp.bfloat16).reshape(batch, tokens, key_heads, group, head)
    by_token = rows.swapaxes(0, 1), jnp.arange(tokens), None if firsts is None else firsts.T
    mixed = in_chunks(attend, by_token, chunk_tokens(None, [rows.size // tokens]))
    mixed = mixed.swapaxes(0, 1).reshape(queries.shape)
    real = jnp.arange(tokens) < (stops - starts)[:, None]
    return jnp.where(real[..., None, None], mixed, 0).astype(jnp.float32), cache
