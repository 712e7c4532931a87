"""Flash attention in which the query heads that share a key head are rows of one matrix."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from moejax.jax_settings import numpy_rules
from moejax.kernels.attention import CACHE_BLOCK, KeysAndValues, has_latents
from moejax.kernels.attention.options import PLAIN, AttentionOptions, sink_gradients, with_sinks
from moejax.kernels.attention.reference import append
from moejax.kernels.chunks import chunk_tokens, in_chunks
from moejax.kernels.dispatch import Target, kernel_settings

_WIDEST_HEAD, _WIDEST_LATENT = 256, 512
_MOST_GATHERED = 1 << 26  # elements of keys at once
_NO_SHARE = 1e30  # as the logarithm of a row's total, it leaves every key a share of 0


def decline(target: Target, queries: Array, keys: Array, values: Array, cache: KeysAndValues, *_: object) -> str | None:
    if keys.shape[-1] > _WIDEST_HEAD:
        return f"the head size is {keys.shape[-1]}, over {_WIDEST_HEAD}"
    if values.shape[-1] > _WIDEST_LATENT:
        return f"a latent's size is {values.shape[-1]}, over {_WIDEST_LATENT}"
    return None if cache.keys.dtype == jnp.bfloat16 else f"the cache is {cache.keys.dtype}, not bfloat16"


def has_gradient(
    target: Target, queries: Any, keys: Any, values: Any, cache: Any, starts: Any, stops: Any, pages: Any, *_: object
) -> bool:
    """Only generating has pages, and without a cache latent attention takes its plain form."""
    return pages is None and not has_latents(queries, cache)


def _forward(
    target: Target, group: int, queries: Array, cache: KeysAndValues, sinks: Array | None, places: Any
) -> tuple[Array, Any]:
    """`sinks` are [key heads, rows]. The kernels' logarithms are to the base 2."""
    starts, stops, pages, firsts = places
    with kernel_settings():
        results, log_totals = target.pallas.attend(target, queries, cache, starts, stops, pages, group, firsts)
    if sinks is not None:
        scaled, joined = with_sinks(results.astype(jnp.float32), log_totals * math.log(2), sinks)
        results, log_totals = scaled.astype(results.dtype), joined / math.log(2)
    return results, (queries, cache, sinks, places, results, log_totals)


@numpy_rules()
@kernel_settings()
def _backward(target: Target, group: int, kept: Any, d_results: Array) -> tuple[Array, KeysAndValues, Any, None]:
    """Scores are worked out again, a block at a time. Padding is cleared first, since it may hold NaN."""
    queries, cache, sinks, (starts, stops, _, firsts), results, log_totals = kept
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

    d_sinks = None if sinks is None else sink_gradients(sinks, log_totals * math.log(2), deltas).sum(axis=0, where=real)
    return by_exponent(d_queries), KeysAndValues(by_exponent(d_keys), d_values), d_sinks, None


_attend = jax.custom_vjp(lambda *operands: _forward(*operands)[0], nondiff_argnums=(0, 1))
_attend.defvjp(_forward, _backward)


def _sinks_of(options: AttentionOptions, key_heads: int, tokens: int) -> Array | None:
    """The sinks as [key heads, rows]."""
    return None if options.sinks is None else jnp.tile(options.sinks.reshape(key_heads, -1), (1, tokens))


def _to_all(target: Target, options: AttentionOptions, rows: Array, cache: KeysAndValues, places: Any) -> Array:
    """`rows` and the result are [tokens, batch, key heads, group, head]."""
    starts, stops, pages, firsts = places
    tokens, _, key_heads, group, _ = rows.shape
    if options.window:
        earliest = starts[:, None] + jnp.arange(tokens, dtype=jnp.int32) + 1 - options.window
        firsts = jnp.maximum(earliest, 0 if firsts is None else firsts)

    def attend(rows: Array, offsets: Array, firsts: Array | None) -> Array:
        sinks, rows = _sinks_of(options, key_heads, len(rows)), jnp.moveaxis(rows, 0, 2)
        places = starts + offsets[0], stops, pages, None if firsts is None else firsts.T.repeat(group, axis=1)
        mixed = _attend(target, group, lax.collapse(rows, 2, 4), cache, sinks, places)
        return jnp.moveaxis(mixed.reshape(*rows.shape[:-1], -1), 2, 0)

    by_token = rows, jnp.arange(tokens), None if firsts is None else firsts.T
    return in_chunks(attend, by_token, chunk_tokens(None, [rows.size // tokens]))


def _to_chosen(target: Target, options: AttentionOptions, rows: Array, cache: KeysAndValues, places: Any) -> Array:
    """Each token's keys are copied out of the cache, and it attends to them as to a short sequence of its own."""
    assert options.blocks is not None
    starts, stops, pages, firsts = places
    (tokens, batch, key_heads, group, head), page_tokens = rows.shape, cache.keys.shape[2]
    count, size = options.blocks.shape[-1], options.block_size
    numbers = jnp.arange(options.most_keys + -options.most_keys % CACHE_BLOCK)

    @jax.checkpoint  # or a gradient would keep every copy
    def attend(rows: Array, positions: Array, firsts: Array, blocks: Array) -> Array:
        finished, rest = jnp.divmod(positions - firsts + 1, size)
        lengths = jnp.where(positions < stops, jnp.minimum(finished, count) * size + rest, 0).ravel()
        chosen = jnp.where(
            numbers < count * size, jnp.take(blocks, numbers // size, axis=-1, mode="clip"), finished[..., None]
        )
        blocks = jnp.where(finished[..., None] > count, chosen, numbers // size)
        # The places past a token's last key repeat its own, since the cache may hold NaN after that.
        seen = jnp.minimum(firsts[..., None] + blocks * size + numbers % size, positions[..., None])
        own_pages = jnp.take_along_axis(pages[None], seen // page_tokens, axis=-1, mode="clip")
        copies = (lax.collapse(part[own_pages, :, seen % page_tokens], 0, 2).swapaxes(1, 2) for part in cache)
        own_places = jnp.maximum(lengths - 1, 0), lengths, jnp.arange(len(lengths), dtype=jnp.int32)[:, None], None
        sinks = _sinks_of(options, key_heads, 1)
        mixed = _attend(target, group, lax.collapse(rows, 0, 2), KeysAndValues._make(copies), sinks, own_places)
        return mixed.reshape(rows.shape)

    positions = starts + jnp.arange(tokens, dtype=jnp.int32)[:, None]
    by_token = rows, positions, jnp.zeros_like(positions) if firsts is None else firsts.T, options.blocks.swapaxes(0, 1)
    return in_chunks(attend, by_token, max(1, _MOST_GATHERED // (batch * key_heads * len(numbers) * head)))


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
    options: AttentionOptions = PLAIN,
) -> tuple[Array, KeysAndValues]:
    # The rest of the last block is multiplied by zero, which would let a NaN through.
    cache = append(keys, values, cache, starts, stops, pages, clear=CACHE_BLOCK)
    batch, tokens, key_heads, _ = keys.shape
    pages = jnp.arange(batch, dtype=jnp.int32)[:, None] if pages is None else pages
    scaled = (queries * (scale / math.log(2))).astype(jnp.bfloat16)
    rows = scaled.reshape(batch, tokens, key_heads, -1, queries.shape[3])
    operands = rows.swapaxes(0, 1), cache, (starts, stops, pages, firsts)
    to_all, to_chosen = (partial(attend, target, options) for attend in (_to_all, _to_chosen))
    if options.blocks is None:
        mixed = to_all(*operands)
    else:
        mixed = lax.cond(stops.max() <= options.most_keys, to_all, to_chosen, *operands)
    real = jnp.arange(tokens) < (stops - starts)[:, None]
    mixed = mixed.swapaxes(0, 1).reshape(*queries.shape[:3], -1)
    return jnp.where(real[..., None, None], mixed, 0).astype(jnp.float32), cache
