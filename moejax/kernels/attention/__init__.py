"""Causal grouped-query attention over a cache."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Float32, Int32

from moejax.kernels.attention.options import PLAIN, AttentionOptions
from moejax.kernels.differentiation import run_differentiably
from moejax.kernels.dispatch import Kernels
from moejax.kernels.shapes import require_places, require_shape

CACHE_BLOCK = 64  # a GPU reads whole blocks, so it copies a cache whose capacity is no multiple of this
PAGE_TOKENS = 256  # kStretchKeys in native/loops.h, so that pages change no bit on a CPU


class KeysAndValues(NamedTuple):
    """Unless there is a table of pages, each sequence has one, however long."""

    keys: Float[Array, "pages key_heads positions key"]
    values: Float[Array, "pages key_heads positions value"]


def has_latents(queries: Array, cache: KeysAndValues) -> bool:
    """In latent attention the values are also the first part of the keys, and the cache holds them once."""
    return queries.shape[-1] != cache.keys.shape[-1]


def _call(scale: float, run: Callable[..., Any], *arrays: Any) -> Any:
    return run(*arrays[:-2], scale, *arrays[-2:])


def attention(
    kernels: Kernels,
    queries: Float[Array, "batch tokens heads head"],
    keys: Float[Array, "batch tokens key_heads key"],
    values: Float[Array, "batch tokens key_heads value"],
    cache: KeysAndValues,
    starts: Int32[Array, " batch"],
    stops: Int32[Array, " batch"],
    scale: float,
    pages: Int32[Array, "batch pages"] | None = None,
    firsts: Int32[Array, "batch tokens"] | None = None,
    options: AttentionOptions = PLAIN,
) -> tuple[Float32[Array, "batch tokens heads value"], KeysAndValues]:
    """Writes each sequence's first `stop - start` tokens to the cache at `start`, and attends.

    Later tokens are padding: they give zeros. Neither they nor the cache past `stop` affect anything.

    `pages` names, in order, those that hold each row's sequence. If a row has several, they have `PAGE_TOKENS` each.
    Any rows may read one page. They may write to one if they are of one sequence, and each starts where the one before
    stops, since all are written before any attends. A row with no tokens leaves its pages alone.

    `firsts` packs several sequences into a row: for each token it gives the first place in the cache that it sees.
    They never fall along a row.

    Queries, keys and values are equally wide, or else a query is as wide as the other two together: see `has_latents`.
    """
    batch, tokens, heads, head = queries.shape
    key_heads = math.gcd(heads, keys.shape[2])  # so that key heads which do not divide the heads are refused below
    page_count = batch if pages is None else len(cache.keys)
    is_paged = pages is not None and pages.shape[-1] > 1
    if pages is not None:
        require_shape("the table of pages", pages, (batch, pages.shape[-1] if firsts is None else 1))
    page_tokens = PAGE_TOKENS if is_paged else cache.keys.shape[2]
    widths = keys.shape[-1], values.shape[-1]
    needed_widths = widths if sum(widths) == head else (head, head)
    for fresh, cached, width in zip((keys, values), cache, needed_widths, strict=True):
        require_shape("the array of keys or values", fresh, (batch, tokens, key_heads, width))
        require_shape("the cache", cached, (page_count, key_heads, page_tokens, width))
    if options.sinks is not None:
        require_shape("the array of sinks", options.sinks, (heads,))
    if options.blocks is not None:
        require_shape("the array of chosen blocks", options.blocks, (batch, tokens, options.blocks.shape[-1]))
    require_places(batch, tokens, starts, stops, None, firsts)
    if queries.size == 0:
        return jnp.zeros((batch, tokens, heads, widths[1]), jnp.float32), cache
    arrays = queries, keys, values, cache, starts, stops, pages, firsts, options
    return run_differentiably(kernels, "attention", partial(_call, scale), *arrays)
