"""The backward pass of flash attention on a TPU: one kernel for the queries, and one for the keys and values.

Each works the scores out again, block by block. They have keys down and rows across, so that what is known of each row
lies along the lanes and takes no padding.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import BFloat16, Float32, Int32

from moejax.kernels.attention import KeysAndValues
from moejax.kernels.chunks import pad_to
from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_tpu.attention_mask import BlockedMask, Ranges
from moejax.kernels.mosaic_tpu.launch import launch
from moejax.kernels.mosaic_tpu.matrix_unit import LANES, dot


class _Inputs(NamedTuple):
    """Whole arrays, or how they are cut into blocks, or inside a kernel references to the blocks."""

    queries: Any
    d_results: Any
    keys: Any
    values: Any
    log_totals: Any
    deltas: Any
    firsts: Any


def _block_specs(mask: BlockedMask, inputs: _Inputs, row_and_key_block: Callable[..., tuple[Any, Any]]) -> _Inputs:
    def row_block(*at: Any) -> Any:
        return row_and_key_block(*at)[0]

    def key_block(*at: Any) -> Any:
        return row_and_key_block(*at)[1]

    head = inputs.queries.shape[-1]
    by_rows = pl.BlockSpec((None, None, mask.height, head), lambda *at: (*at[:2], row_block(*at), 0))
    by_keys = pl.BlockSpec((None, None, mask.length, head), lambda *at: (*at[:2], key_block(*at), 0))
    across = pl.BlockSpec((None, None, 1, mask.height), lambda *at: (*at[:2], 0, row_block(*at)))
    firsts = pl.BlockSpec((None, 1, mask.height), lambda *at: (at[0], 0, row_block(*at)))
    return _Inputs(by_rows, by_rows, by_keys, by_keys, across, across, None if inputs.firsts is None else firsts)


def _sum_over_blocks(
    target: Target, mask: BlockedMask, inputs: _Inputs, starts: Array, stops: Array, ranges: Ranges, of_keys: bool
) -> list[Array]:
    """The gradients of the keys and values, summed over blocks of rows; or of the queries, over blocks of keys."""
    batch, key_heads, _, head = inputs.queries.shape
    blocks, steps = (mask.key_blocks, mask.row_blocks) if of_keys else (mask.row_blocks, mask.key_blocks)
    primals = [inputs.keys, inputs.values] if of_keys else [inputs.queries]
    size = mask.length if of_keys else mask.height

    def row_and_key_block(sequence: Any, _: Any, block: Any, step: Any, *integers: Any) -> tuple[Any, Any]:
        other = Ranges(*integers[-2:]).block(sequence * blocks + block, step)
        return (other, block) if of_keys else (block, other)

    def kernel(starts: Any, stops: Any, first: Any, last: Any, refs: _Inputs, *outputs: Any) -> None:
        results, sums = outputs[: len(primals)], outputs[len(primals) :]
        at = sequence, _, block, step = tuple(map(pl.program_id, range(4)))

        @pl.when(step == 0)
        def _clear() -> None:
            for total in sums:
                total[...] = jnp.zeros_like(total)

        @pl.when(Ranges(first, last).covers(sequence * blocks + block, step))
        def _add() -> None:
            row_block, key_block = row_and_key_block(*at, first, last)
            scores = dot(refs.keys[...], refs.queries[...], summed=(1, 1))
            start, stop = starts[sequence], stops[sequence]
            scores = mask.apply(scores, row_block, key_block, start, stop, refs.firsts, row_axis=1)
            shares = jnp.exp2(scores - refs.log_totals[...])
            d_scores = shares * (dot(refs.values[...], refs.d_results[...], summed=(1, 1)) - refs.deltas[...])
            if of_keys:
                sums[0][...] += dot(d_scores, refs.queries[...])
                sums[1][...] += dot(shares, refs.d_results[...])
            else:
                sums[0][...] += dot(d_scores, refs.keys[...], summed=(0, 0))

        @pl.when(step == steps - 1)
        def _finish() -> None:
            for result, total in zip(results, sums, strict=True):
                result[...] = total[...].astype(result.dtype)

    return launch(
        target,
        "attention_key_gradients" if of_keys else "attention_query_gradients",
        kernel,
        (starts, stops, *ranges),
        [jax.ShapeDtypeStruct(primal.shape, jnp.bfloat16) for primal in primals],
        grid=(batch, key_heads, blocks, steps),
        in_specs=[_block_specs(mask, inputs, row_and_key_block)],
        out_specs=[pl.BlockSpec((None, None, size, head), lambda *at: (*at[:3], 0))] * len(primals),
        scratch_shapes=[pltpu.VMEM((size, head), jnp.float32)] * len(primals),
    )(inputs)


def attention_gradients(
    target: Target,
    queries: BFloat16[Array, "batch key_heads rows head"],
    cache: KeysAndValues,
    starts: Int32[Array, " batch"],
    stops: Int32[Array, " batch"],
    group: int,
    firsts: Int32[Array, "batch rows"] | None,
    log_totals: Float32[Array, "batch key_heads rows"],
    d_results: BFloat16[Array, "batch key_heads rows head"],
    deltas: Float32[Array, "batch key_heads rows"],
) -> tuple[BFloat16[Array, "batch key_heads rows head"], KeysAndValues]:
    """The gradients of the queries and keys still lack a factor of ln 2. The cache must be zero from `stops` on."""
    rows, positions = queries.shape[2], cache.keys.shape[2]
    mask = BlockedMask(rows + -rows % LANES, positions + -positions % LANES, group)  # blocks of whole registers

    def across(array: Array) -> Array:
        return pad_to(array[..., None, :], mask.height)

    inputs = _Inputs(
        queries=pad_to(queries, mask.height, 1),
        d_results=pad_to(d_results, mask.height, 1),  # zeros, so the added rows add nothing
        keys=pad_to(cache.keys, mask.length, 1),
        values=pad_to(cache.values, mask.length, 1),
        log_totals=across(log_totals),
        deltas=across(deltas),
        firsts=None if firsts is None else across(firsts),
    )
    keys_of_rows = mask.keys_of_rows(starts, stops, firsts)
    (d_queries,) = _sum_over_blocks(target, mask, inputs, starts, stops, keys_of_rows, of_keys=False)
    d_keys, d_values = _sum_over_blocks(
        target, mask, inputs, starts, stops, mask.rows_of_keys(keys_of_rows), of_keys=True
    )
    return d_queries[:, :, :rows], KeysAndValues(d_keys[:, :, :positions], d_values[:, :, :positions])
