"""Flash attention on a TPU. JAX's own kernels take no packed sequences that start within a cache."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import BFloat16, Float32, Int32

from moejax.kernels.attention import KeysAndValues, has_latents
from moejax.kernels.chunks import pad_to
from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_tpu.attention_mask import BlockedMask, Ranges
from moejax.kernels.mosaic_tpu.launch import launch
from moejax.kernels.mosaic_tpu.matrix_unit import LANES, dot

_LOWEST = -1e30  # finite, so that a row with nothing to see gives 0 and not NaN


def attend(
    target: Target,
    queries: BFloat16[Array, "batch key_heads rows head"],
    cache: KeysAndValues,
    starts: Int32[Array, " batch"],
    stops: Int32[Array, " batch"],
    pages: Int32[Array, "batch pages"],
    group: int,
    firsts: Int32[Array, "batch rows"] | None = None,
) -> tuple[BFloat16[Array, "batch key_heads rows head"], Float32[Array, "batch key_heads rows"]]:
    """The results, and log2 of each row's sum of exp2(scores). Row r belongs to token r // group."""
    (batch, key_heads, rows, _), width = queries.shape, cache.values.shape[-1]
    page_count = pages.shape[1]
    mask = BlockedMask(rows, cache.keys.shape[2], group, page_count)
    height, length = mask.height, mask.length
    queries = pad_to(queries, height, 1)
    parts = jnp.split(queries, [width], axis=-1) if has_latents(queries, cache) else [queries]

    def kernel(starts: Any, stops: Any, _pages: Any, first: Any, last: Any, *refs: Any) -> None:
        query_refs, keys_ref, values_ref, firsts_ref, result, log_total, peak, total, mixed = refs
        sequence, _, row_block, step = map(pl.program_id, range(4))
        ranges, index = Ranges(first, last), sequence * mask.row_blocks + row_block

        @pl.when(step == 0)
        def _clear() -> None:
            peak[...] = jnp.full_like(peak, _LOWEST)
            total[...] = jnp.zeros_like(total)
            mixed[...] = jnp.zeros_like(mixed)

        @pl.when(ranges.covers(index, step))
        def _absorb() -> None:
            block = ranges.block(index, step)
            scores = dot(query_refs[-1][...], keys_ref[...], summed=(1, 1))
            if len(query_refs) > 1:
                scores += dot(query_refs[0][...], values_ref[...], summed=(1, 1))
            scores = mask.apply(scores, row_block, block, starts[sequence], stops[sequence], firsts_ref, row_axis=0)
            new_peak = jnp.maximum(peak[...], scores.max(axis=1, keepdims=True))
            shares, keep = jnp.exp2(scores - new_peak), jnp.exp2(peak[...] - new_peak)
            live = lax.broadcasted_iota(jnp.int32, values_ref.shape, 0) < stops[sequence] - block * length
            added = dot(shares, jnp.where(live, values_ref[...].astype(jnp.float32), 0))
            peak[...], total[...] = new_peak, total[...] * keep + shares.sum(axis=1, keepdims=True)
            mixed[...] = mixed[...] * keep + added

        @pl.when(step == mask.key_blocks - 1)
        def _finish() -> None:
            divisor = jnp.maximum(total[...], 1)  # the peak's own share is 1, so this changes only an empty row
            result[...] = (mixed[...] / divisor).astype(result.dtype)
            # Turned to lie along the lanes, since in memory a column takes the room of 128.
            log_total[...] = jnp.broadcast_to(peak[...] + jnp.log2(divisor), (height, LANES)).T[:1]

    def live_keys(sequence: Array, key_head: Array, row_block: Array, step: Array, *integers: Any) -> tuple[Any, ...]:
        _, _, pages, *ranges = integers
        block = Ranges(*ranges).block(sequence * mask.row_blocks + row_block, step)
        if page_count == 1:
            return pages[sequence], key_head, block, 0
        return pages[sequence * page_count + block], key_head, 0, 0  # a page is one block

    def by_rows(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, height, width), lambda *at: (*at[:3], 0))

    by_keys = [pl.BlockSpec((None, None, length, part.shape[-1]), live_keys) for part in cache]
    beside_rows = pl.BlockSpec((None, height, 1), lambda *at: (at[0], at[2], 0))
    results, log_totals = launch(
        target,
        "flash_attention",
        kernel,
        (starts, stops, pages.ravel(), *mask.keys_of_rows(starts, stops, firsts)),
        [
            jax.ShapeDtypeStruct((*queries.shape[:3], width), jnp.bfloat16),
            jax.ShapeDtypeStruct((batch, key_heads, 1, queries.shape[2]), jnp.float32),
        ],
        grid=(batch, key_heads, mask.row_blocks, mask.key_blocks),
        in_specs=[[by_rows(part.shape[-1]) for part in parts], *by_keys, None if firsts is None else beside_rows],
        out_specs=[by_rows(width), pl.BlockSpec((None, None, 1, height), lambda *at: (*at[:2], 0, at[2]))],
        scratch_shapes=[pltpu.VMEM((height, size), jnp.float32) for size in (1, 1, width)],
    )(parts, *cache, None if firsts is None else pad_to(firsts[..., None], height, 1))
    return results[:, :, :rows], log_totals[:, :, 0, :rows]
