"""A running softmax over blocks of keys, skipping those past the live length."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from moejax.kernels.attention import PAGE_TOKENS, KeysAndValues, has_latents
from moejax.kernels.attention.options import PLAIN, AttentionOptions
from moejax.kernels.chunks import in_chunks, pad_to

_BLOCK_KEYS = PAGE_TOKENS
_BLOCK_QUERIES = 512


def append(
    keys: Array, values: Array, cache: KeysAndValues, starts: Array, stops: Array, pages: Array | None, clear: int = 0
) -> KeysAndValues:
    """The places after the last token are set to zero, at least until a multiple of `clear`."""
    sequences, key_heads, page_tokens = cache.keys.shape[:3]
    places = positions = starts[:, None] + jnp.arange(keys.shape[1] + clear)
    own_pages = jnp.arange(sequences)[:, None]
    if pages is not None:  # zeros must not land on what another row writes, or on a page that is not the row's
        page_at = partial(jnp.take_along_axis, pages, axis=1, mode="clip")
        live = stops > starts
        first_pages, next_pages = (page_at(at[:, None] // page_tokens) for at in (starts, stops))
        continued = ((next_pages == first_pages.T) & (stops[:, None] == starts) & live).any(axis=1)
        ends = jnp.where(continued | ~live, stops, stops + -stops % max(clear, 1))
        written = positions < jnp.minimum(ends, pages.shape[1] * page_tokens)[:, None]
        own_pages = page_at(positions // page_tokens)
        places = jnp.where(written, positions % page_tokens, page_tokens + positions)
    where = own_pages[:, None], jnp.arange(key_heads)[:, None], places[:, None]

    def write(old: Array, new: Array) -> Array:
        new = pad_to(new.swapaxes(1, 2), positions.shape[1], 1).astype(old.dtype)
        new = jnp.where((positions < stops[:, None])[:, None, :, None], new, 0)
        return old.at[where].set(new, mode="drop", unique_indices=True)

    return KeysAndValues(write(cache.keys, keys), write(cache.values, values))


def _attend(
    cache: KeysAndValues,
    stops: Array,
    pages: Array | None,
    options: AttentionOptions,
    queries: Array,
    positions: Array,
    firsts: Array,
    blocks: Array | None,
) -> Array:
    """The last four operands, and the result, are [tokens, batch, ...]."""
    page_tokens = cache.keys.shape[2]
    capacity = page_tokens * (1 if pages is None else pages.shape[1])
    block, needed = min(_BLOCK_KEYS, page_tokens), jnp.minimum(stops.max(), positions.max() + 1)
    options = replace(options, blocks=blocks)

    @jax.checkpoint
    def absorb(state: tuple[Array, Array, Array], first: Array) -> tuple[Array, Array, Array]:
        peak, total, result = state
        start = jnp.minimum(first, capacity - block)  # the last block overlaps the one before
        key_positions = start + jnp.arange(block)
        live = (key_positions >= first) & (key_positions < stops[:, None])
        parts = (lax.dynamic_slice_in_dim(part, start % page_tokens, block, axis=2) for part in cache)
        own = slice(None) if pages is None else pages[:, start // page_tokens]
        keys, values = (jnp.where(live[:, None, :, None], part[own], 0) for part in parts)
        if has_latents(queries, cache):
            keys = jnp.concatenate([values, keys], axis=-1)
        visible = live & (key_positions <= positions[..., None]) & (key_positions >= firsts[..., None])
        visible &= options.allows(positions - firsts, key_positions - firsts[..., None])
        scores = jnp.einsum("tbgqd,bgsd->tbgqs", queries, keys, precision=lax.Precision.HIGHEST)
        scores = jnp.where(visible[:, :, None, None], scores, -jnp.inf)
        new_peak = lax.stop_gradient(jnp.maximum(peak, scores.max(axis=-1, keepdims=True)))
        shares, keep = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        mixed = jnp.einsum("tbgqs,bgsd->tbgqd", shares, values, precision=lax.Precision.HIGHEST)
        return new_peak, total * keep + shares.sum(axis=-1, keepdims=True), result * keep + mixed

    @jax.checkpoint  # or a gradient would keep a copy of the cache for every block
    def step(state: tuple[Array, Array, Array], first: Array) -> tuple[tuple[Array, Array, Array], None]:
        return lax.cond(first < needed, absorb, lambda state, _: state, state, first), None

    total = jnp.zeros_like(queries[..., :1])
    peak = total + jnp.finfo(jnp.float32).min
    if options.sinks is not None:  # a key that comes before all others
        sinks = total + options.sinks.reshape(*queries.shape[2:4], 1)
        peak, total = lax.stop_gradient(sinks), jnp.exp(sinks - lax.stop_gradient(sinks))
    state = peak, total, jnp.zeros_like(queries[..., : cache.values.shape[-1]])
    (_, total, result), _ = lax.scan(step, state, jnp.arange(0, capacity, block))
    return result / jnp.where(total == 0, 1, total)


def run(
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
    cache = append(keys, values, cache, starts, stops, pages)
    positions = starts[:, None] + jnp.arange(queries.shape[1])
    real = (positions < stops[:, None])[..., None, None]
    grouped = (jnp.where(real, queries, 0).astype(jnp.float32) * scale).reshape(*keys.shape[:3], -1, queries.shape[3])
    attend = jax.checkpoint(partial(_attend, cache, stops, pages, replace(options, blocks=None)))
    by_token = grouped, positions, jnp.zeros_like(positions) if firsts is None else firsts, options.blocks
    result = in_chunks(attend, jax.tree.map(lambda array: array.swapaxes(0, 1), by_token), _BLOCK_QUERIES)
    return jnp.where(real, result.swapaxes(0, 1).reshape(*queries.shape[:3], -1), 0), cache
