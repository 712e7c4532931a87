"""Sparse attention's indexer, which chooses the blocks of its sequence that each token attends to."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32, Int32

from moejax.kernels.dispatch import Kernels
from moejax.kernels.indexer import reference


class IndexCache(NamedTuple):
    """In pages, as keys and values are. Every token keeps its entry, so a sequence can go back to any of them.

    It is float32 whatever the keys and values are: on a CPU, XLA would widen a whole bfloat16 array to write one row.
    """

    entries: Float32[Array, "pages 1 positions entry"]
    keys: Float32[Array, "pages 1 blocks head"]  # each lies at the position of its block's last token, over the size


class Indexing(NamedTuple):
    block_size: int
    chosen: int  # blocks, for each token
    pool: Callable[[Float32[Array, "batch tokens block entry"]], Float32[Array, "batch tokens head"]]  # gives a key


def _appended(
    indexing: Indexing, entries: Array, cache: IndexCache, starts: Array, stops: Array, pages: Array, firsts: Array
) -> IndexCache:
    size, (page_count, _, page_tokens, _) = indexing.block_size, cache.entries.shape
    positions = starts[:, None] + jnp.arange(entries.shape[1])
    rows = jnp.arange(len(pages))

    def page_at(positions: Array) -> Array:
        return pages.at[jnp.expand_dims(rows, range(1, positions.ndim)), positions // page_tokens].get(mode="clip")

    def written(old: Array, new: Array, wanted: Array, places: Array) -> Array:
        own_pages = jnp.where(wanted, page_at(positions), page_count)
        return old.at[own_pages, 0, places].set(new, mode="drop")

    is_real, places = positions < stops[:, None], positions % page_tokens
    all_entries = written(cache.entries, entries, is_real, places)
    in_block = jnp.maximum(positions[..., None] + jnp.arange(1 - size, 1), 0)
    keys = indexing.pool(all_entries[page_at(in_block), 0, in_block % page_tokens])
    ends_a_block = is_real & ((positions - firsts + 1) % size == 0)
    return IndexCache(all_entries, written(cache.keys, keys, ends_a_block, places // size))


def choose_blocks(
    kernels: Kernels,
    indexing: Indexing,
    queries: Float32[Array, "batch tokens heads head"],
    entries: Float32[Array, "batch tokens entry"],
    cache: IndexCache,
    starts: Int32[Array, " batch"],
    stops: Int32[Array, " batch"],
    pages: Int32[Array, "batch pages"] | None = None,
    firsts: Int32[Array, "batch tokens"] | None = None,
) -> tuple[Int32[Array, "batch tokens count"], IndexCache]:
    """Adds the tokens' entries to the cache, and the key of each block that they finish. Places are as in `attention`.

    A block's score is the sum, over heads, of relu(query . key). Each token gets its best finished blocks, in their
    own order, and then zeros. Of equal scores the earlier wins. Nothing here has a gradient.
    """
    pages = jnp.arange(len(starts), dtype=jnp.int32)[:, None] if pages is None else jnp.asarray(pages)
    firsts = jnp.zeros(queries.shape[:2], jnp.int32) if firsts is None else firsts
    cache = lax.stop_gradient(_appended(indexing, lax.stop_gradient(entries), cache, starts, stops, pages, firsts))
    places = starts, stops, pages, firsts
    operands = lax.stop_gradient(queries), cache.keys, *places, indexing.chosen, indexing.block_size
    # It is one plain product and a top-k, which an accelerator's compiler needs no help with.
    return kernels.run("indexer", *operands) if kernels.backend == "cpu" else reference.run(*operands), cache
