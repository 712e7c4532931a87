"""Flash attention on a TPU. JAX's own kernels want a fixed mask or a paged cache."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import BFloat16, Float, Int32

from moejax.kernels.attention import KeysAndValues
from moejax.kernels.chunks import pad_to
from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_tpu.launch import launch

_BLOCK_ROWS = 256
_BLOCK_KEYS = 512
_LOWEST = -1e30  # finite, so that a row with nothing to see gives 0 and not NaN


def attend(
    target: Target,
    queries: BFloat16[Array, "batch key_heads rows head"],
    cache: KeysAndValues,
    starts: Int32[Array, " batch"],
    stops: Int32[Array, " batch"],
    slots: Int32[Array, " batch"],
    group: int,
    firsts: Int32[Array, "batch rows"] | None = None,
) -> Float[Array, "batch key_heads rows head"]:
    """Row r belongs to token r // group. Scores are exponents of 2."""
    batch, key_heads, rows, head = queries.shape
    capacity = cache.keys.shape[2]
    height, length = min(_BLOCK_ROWS, rows + -rows % 16), min(_BLOCK_KEYS, capacity)
    queries = pad_to(queries, height, 1)

    def last_block(sequence: Array, row_block: Array, starts: Any, stops: Any) -> Array:
        visible = jnp.minimum(stops[sequence], starts[sequence] + lax.div((row_block + 1) * height - 1, group) + 1)
        return lax.div(jnp.maximum(visible, 1) - 1, length)

    def kernel(starts: Any, stops: Any, _slots: Any, *refs: Any) -> None:
        queries_ref, keys_ref, values_ref, *packed, result, peak, total, mixed = refs
        sequence, _, row_block, block = map(pl.program_id, range(4))
        last = last_block(sequence, row_block, starts, stops)

        @pl.when(block == 0)
        def _clear() -> None:
            peak[...], total[...], mixed[...] = (
                jnp.full_like(peak, _LOWEST),
                jnp.zeros_like(total),
                jnp.zeros_like(mixed),
            )

        @pl.when(block <= last)
        def _absorb() -> None:
            axes = ((1,), (1,)), ((), ())
            scores = lax.dot_general(queries_ref[...], keys_ref[...], axes, preferred_element_type=jnp.float32)
            row, key = (lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (0, 1))
            ahead = (block * length - starts[sequence]) * group - row_block * height
            scores = jnp.where(row - key * group >= ahead, scores, -jnp.inf)
            for floors in packed:
                scores = jnp.where(block * length + key >= floors[...], scores, -jnp.inf)
            new_peak = jnp.maximum(peak[...], scores.max(axis=1, keepdims=True))
            shares, keep = jnp.exp2(scores - new_peak), jnp.exp2(peak[...] - new_peak)
            live = lax.broadcasted_iota(jnp.int32, values_ref.shape, 0) < stops[sequence] - block * length
            values = jnp.where(live, values_ref[...].astype(jnp.float32), 0).astype(jnp.bfloat16)
            added = jnp.dot(shares.astype(jnp.bfloat16), values, preferred_element_type=jnp.float32)
            peak[...], total[...] = new_peak, total[...] * keep + shares.sum(axis=1, keepdims=True)
            mixed[...] = mixed[...] * keep + added

        @pl.when(block == last)
        def _finish() -> None:
            result[...] = (mixed[...] / total[...]).astype(result.dtype)

    def live_keys(sequence: Array, key_head: Array, row_block: Array, block: Array, *integers: Any) -> tuple[Any, ...]:
        *edges, slots = integers
        return slots[sequence], key_head, jnp.minimum(block, last_block(sequence, row_block, *edges)), 0

    by_rows = pl.BlockSpec((None, None, height, head), lambda *at: (*at[:3], 0))
    by_keys = pl.BlockSpec((None, None, length, head), live_keys)
    floors = [] if firsts is None else [pad_to(firsts[..., None], height, 1)]
    beside_rows = pl.BlockSpec((None, height, 1), lambda *at: (at[0], at[2], 0))
    return launch(
        target,
        "flash_attention",
        kernel,
        (starts, stops, slots),
        jax.ShapeDtypeStruct(queries.shape, jnp.bfloat16),
        grid=(batch, key_heads, queries.shape[2] // height, -(-capacity // length)),
        in_specs=[by_rows, by_keys, by_keys, *[beside_rows] * len(floors)],
        out_specs=by_rows,
        scratch_shapes=[pltpu.VMEM((height, width), jnp.float32) for width in (1, 1, head)],
    )(queries, *cache, *floors)[:, :, :rows]
