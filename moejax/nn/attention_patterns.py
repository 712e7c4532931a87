"""Attention written out, for those who read or edit its patterns. The kernels never hold a whole pattern."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Float32, Int32

from moejax.kernels import AttentionOptions, KeysAndValues
from moejax.kernels.attention.options import with_sinks
from moejax.nn.batch import Batch

Patterns = Float32[Array, "batch tokens heads keys"]
Heads = Float[Array, "batch tokens heads head"]
UNSEEN = -1


class Attended(NamedTuple):
    """All that the tokens of some rows may attend to."""

    keys: Float32[Array, "batch keys key_heads head"]
    values: Float32[Array, "batch keys key_heads head"]
    positions: Int32[Array, "batch tokens keys"]  # of each key in the token's sequence, or `UNSEEN`

    def _in_groups(self, by_head: Array) -> Array:
        return by_head.reshape(*by_head.shape[:2], self.keys.shape[2], -1, by_head.shape[-1])

    def limited(self, options: AttentionOptions, batch: Batch) -> "Attended":
        """Hides the keys that lie outside the window or the chosen blocks."""
        allowed = options.allows(batch.positions, self.positions)
        return self._replace(positions=jnp.where(allowed, self.positions, UNSEEN))

    def patterns(self, queries: Heads, scale: float, sinks: Array | None = None) -> Patterns:
        """The attention weights. Each row sums to 1, less the share of its head's sink. Padding gets zeros."""
        grouped = self._in_groups(queries.astype(jnp.float32) * scale)
        scores = jnp.einsum("btgqd,bsgd->btgqs", grouped, self.keys, precision="highest")
        scores = scores.reshape(*queries.shape[:3], -1)
        lowest = jnp.finfo(jnp.float32).min  # with -inf, padding would have NaN
        scores = jnp.where(self.positions[:, :, None] == UNSEEN, lowest, scores)
        patterns = jax.nn.softmax(scores)
        if sinks is not None:
            patterns, _ = with_sinks(patterns, jax.nn.logsumexp(scores, axis=-1), sinks)
        return self.only_visible(patterns)

    def only_visible(self, patterns: Patterns) -> Patterns:
        """Zeroes the hidden keys' weights, so that no edit lets a token see a later one or another sequence."""
        return jnp.where(self.positions[:, :, None] == UNSEEN, 0, patterns)

    def mixed(self, patterns: Patterns) -> Heads:
        heads = jnp.einsum("btgqs,bsgd->btgqd", self._in_groups(patterns), self.values, precision="highest")
        return heads.reshape(*patterns.shape[:3], -1)


def in_rows(keys: Heads, values: Heads, batch: Batch, dtype: DTypeLike) -> Attended:
    """Without a cache, the keys are the row's own columns. They are rounded to `dtype`, as the kernels have them."""
    places = jnp.arange(batch.ordered_shape[1])  # with the padding last
    last = batch.positions_in_row[..., None]
    visible = batch.mask[..., None] & (places <= last) & (places >= last - batch.positions[..., None])
    if batch.packing and batch.packing.order is not None:

        def by_column(own: Array, order: Array) -> Array:
            return jnp.zeros((len(own), len(own)), bool).at[:, order].max(own)

        visible = jax.vmap(by_column)(visible, batch.packing.order)

    def held(array: Array) -> Array:
        return jnp.where(batch.mask[..., None, None], array, 0).astype(dtype).astype(jnp.float32)

    return Attended(held(keys), held(values), jnp.where(visible, batch.positions[:, None], UNSEEN))


def in_cache(cache: KeysAndValues, batch: Batch, has_latents: bool) -> Attended:
    """With a cache, which already holds these tokens, the keys are all the positions that a sequence can fill."""

    def held(part: Array) -> Array:
        pages = part[:, None] if batch.pages is None else part[batch.pages]
        in_order = jax.lax.collapse(pages.swapaxes(2, 3), 1, 3).astype(jnp.float32)
        is_written = jnp.arange(in_order.shape[1]) < batch.stops[:, None]
        return jnp.where(is_written[..., None, None], in_order, 0)

    keys, values = map(held, cache)
    keys = jnp.concatenate([values, keys], axis=-1) if has_latents else keys
    places = jnp.arange(keys.shape[1], dtype=jnp.int32)
    visible = batch.mask[..., None] & (places <= batch.positions[..., None])
    return Attended(keys, values, jnp.where(visible, places, UNSEEN))
