"""Plain XLA, for any device. It scores all the blocks that a row has room for."""

import jax.numpy as jnp
from jax import Array, lax

from moejax.kernels.chunks import in_chunks

_MOST_SCORES = 1 << 26


def run(
    queries: Array, keys: Array, starts: Array, stops: Array, pages: Array, firsts: Array, count: int, block_size: int
) -> Array:
    batch, tokens, heads, _ = queries.shape
    own_keys = lax.collapse(keys[pages, 0], 1, 3)
    own_keys = jnp.pad(own_keys, ((0, 0), (0, max(0, count - own_keys.shape[1])), (0, 0)))
    places = jnp.arange(own_keys.shape[1])

    def choose(queries: Array, positions: Array, firsts: Array) -> Array:
        """The operands and the result are [tokens, batch, ...]."""
        first_place = (firsts[..., None] + block_size - 1) // block_size
        finished = jnp.where(positions < stops, (positions - firsts + 1) // block_size, 0)[..., None]
        by_head = jnp.einsum("tbhd,bnd->tbhn", queries, own_keys, precision=lax.Precision.HIGHEST)
        scores = jnp.where(by_head > 0, by_head, 0).sum(axis=2)
        is_finished = (places >= first_place) & (places < first_place + finished)
        best_scores, best = lax.top_k(jnp.where(is_finished, scores, -1), count)
        in_order = jnp.sort(jnp.where(best_scores < 0, len(places), best), axis=-1)
        return jnp.where(jnp.arange(count) < finished, in_order - first_place, 0).astype(jnp.int32)

    by_token = queries.swapaxes(0, 1), starts + jnp.arange(tokens)[:, None], firsts.T
    return in_chunks(choose, by_token, max(1, _MOST_SCORES // (batch * heads * len(places)))).swapaxes(0, 1)
