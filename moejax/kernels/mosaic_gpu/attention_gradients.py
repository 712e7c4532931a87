"""The backward pass of flash attention on a GPU, as FlashAttention-2 describes it, in two launches and no atomics.

A block keeps 64 rows, or 64 keys, in shared memory, and the others stream past. Scores are never stored.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import BFloat16, Float32, Int32

from moejax.kernels.attention import KeysAndValues
from moejax.kernels.chunks import pad_to
from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_gpu import generation
from moejax.kernels.mosaic_gpu.attention import lines_of, masked, visible_blocks
from moejax.kernels.mosaic_gpu.primitives import (
    LINE,
    RESULT,
    ROWS,
    STEP,
    across,
    add_product,
    down,
    launch,
    load,
    stage,
    store,
    swizzled_space,
    window,
    zeros,
)

_BLOCKS_TO_EVEN_OUT = 512  # early keys are seen by many more rows than late ones, so their rows are shared out


class _Operands(NamedTuple):
    """These are padded to whole blocks. Inside a kernel they are references, to one head of one sequence."""

    queries: Any
    d_results: Any
    keys: Any
    values: Any
    log_totals: Any
    deltas: Any

    def of(self, sequence: Array, key_head: Array) -> "_Operands":
        return jax.tree.map(lambda ref: ref.at[sequence, key_head], self)


def _line(block: Any, line: Array, width: int) -> Any:
    return block if block.shape[1] == width else block.at[:, pl.ds(pl.multiple_of(line * width, width), width)]


def _for_queries(target: Target, operands: _Operands, starts: Array, stops: Array, group: int, firsts: Any) -> Array:
    batch, key_heads, rows, wide = operands.queries.shape
    lines, width = lines_of(wide)
    length = ROWS // (1 if generation(target) == "hopper" else 2 * lines)  # keys in a step. mma needs them in registers

    def kernel(
        place: list[Array], refs: _Operands, starts_ref: Any, stops_ref: Any, firsts_ref: Any, *rest: Any
    ) -> None:
        (countdown, sequence, key_head, line), (result, queries, d_results) = place, rest
        first_row, start = rows - (countdown + 1) * ROWS, starts_ref[sequence]  # late rows see the most keys
        own, own_rows = refs.of(sequence, key_head), pl.ds(first_row, ROWS)
        own_firsts = None if firsts is None else firsts_ref.at[sequence]
        first, blocks = visible_blocks(start, stops_ref[sequence], first_row, group, own_firsts, length)
        stage(target, queries, load(own.queries.at[own_rows]))
        stage(target, d_results, load(own.d_results.at[own_rows]))

        def of_rows(ref: Any) -> Array:
            return across(load(ref.at[own_rows], RESULT.reduce(1)), length)

        log_totals, deltas = of_rows(own.log_totals), of_rows(own.deltas)
        floors = None if firsts is None else of_rows(own_firsts)

        def add_keys(step: Any, keys: Any, values: Any, total: Array) -> Array:
            scores = add_product(target, zeros(length), queries, keys.transpose((1, 0)))
            scores = masked(scores, 1, (first + step[0]) * length, start * group + first_row, group, floors)
            d_shares = add_product(target, zeros(length), d_results, values.transpose((1, 0)))
            d_scores = jnp.exp2(scores - log_totals) * (d_shares - deltas)
            return add_product(target, total, d_scores.astype(jnp.bfloat16), _line(keys, line, width))

        total = plgpu.emit_pipeline(
            add_keys,
            grid=(blocks,),
            in_specs=[window((length, wide), lambda step: (first + step, 0))] * 2,
            max_concurrent_steps=2,
            init_carry=zeros(width),
        )(own.keys, own.values)
        store(result.at[sequence, key_head, own_rows, pl.ds(line * width, width)], total)

    return launch(
        target,
        "attention_query_gradient",
        kernel,
        (rows // ROWS, batch, key_heads, lines),
        jax.ShapeDtypeStruct(operands.queries.shape, jnp.bfloat16),
        [swizzled_space(wide)] * 2,
    )(operands, starts, stops, firsts)


def _for_cache(
    target: Target, operands: _Operands, starts: Array, stops: Array, group: int, firsts: Any
) -> list[Float32[Array, "splits batch key_heads positions wide"]]:
    """Here the scores are transposed, so that keys are the rows of every product."""
    (batch, key_heads, positions, wide), rows = operands.keys.shape, operands.queries.shape[2]
    lines, width = lines_of(wide)
    # The rows in a step, which mma has in registers.
    length = ROWS if generation(target) == "hopper" else STEP * LINE // width
    first_keys = jnp.arange(0, positions, ROWS)
    splits = max(1, min(_BLOCKS_TO_EVEN_OUT // (len(first_keys) * batch * key_heads * lines), rows // (4 * ROWS)))
    # The rows that see each block of keys, in steps.
    begins = jnp.maximum(first_keys - starts[:, None], 0) * group // length
    ends = jnp.minimum((stops - starts)[:, None] * group, rows)
    if firsts is not None:
        ends = jnp.minimum(ends, (firsts[:, None] < first_keys[:, None] + ROWS).sum(axis=-1))
    counts = jnp.maximum(-(-ends // length) - begins, 0)

    def kernel(place: list[Array], refs: _Operands, integers: Any, firsts_ref: Any, *rest: Any) -> None:
        (block, sequence, key_head, split, line), (*results, keys, values) = place, rest
        own, own_keys, (starts_ref, begins_ref, counts_ref) = (
            refs.of(sequence, key_head),
            pl.ds(block * ROWS, ROWS),
            integers,
        )
        start, begin, count = starts_ref[sequence], begins_ref[sequence, block], counts_ref[sequence, block]
        first, end = (begin + lax.div(count * edge, splits) for edge in (split, split + 1))
        stage(target, keys, load(own.keys.at[own_keys]))
        stage(target, values, load(own.values.at[own_keys]))

        def add_rows(step: Any, queries: Any, d_results: Any, totals: Any) -> tuple[Array, Array]:
            first_row = (first + step[0]) * length

            def of_rows(ref: Any) -> Array:
                return down(load(ref.at[pl.ds(first_row, length)], RESULT.reduce(0)))

            floors = None if firsts is None else of_rows(firsts_ref.at[sequence])
            scores = add_product(target, zeros(length), keys, queries.transpose((1, 0)))
            scores = masked(scores, 0, block * ROWS, start * group + first_row, group, floors)
            shares = jnp.exp2(scores - of_rows(own.log_totals))
            d_values = add_product(target, totals[1], shares.astype(jnp.bfloat16), _line(d_results, line, width))
            d_shares = add_product(target, zeros(length), values, d_results.transpose((1, 0)))
            d_scores = shares * (d_shares - of_rows(own.deltas))
            return add_product(target, totals[0], d_scores.astype(jnp.bfloat16), _line(queries, line, width)), d_values

        totals = plgpu.emit_pipeline(
            add_rows,
            grid=(end - first,),
            in_specs=[window((length, wide), lambda step: (first + step, 0))] * 2,
            max_concurrent_steps=2,
            init_carry=(zeros(width), zeros(width)),
        )(own.queries, own.d_results)
        for result, total in zip(results, totals, strict=True):
            store(result.at[split, sequence, key_head, own_keys, pl.ds(line * width, width)], total)

    return launch(
        target,
        "attention_cache_gradient",
        kernel,
        (len(first_keys), batch, key_heads, splits, lines),
        [jax.ShapeDtypeStruct((splits, *operands.keys.shape), jnp.float32)] * 2,
        [swizzled_space(wide)] * 2,
    )(operands, (starts, begins, counts), firsts)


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
    """The gradients of the queries and keys still lack a factor of ln 2.

    A row of padding must have zeros for its `d_results` and `deltas`.
    """
    (rows, head), positions = queries.shape[2:], cache.keys.shape[2]
    lines, width = lines_of(head)
    matrices = [pad_to(matrix, ROWS, lines * width) for matrix in (queries, d_results, *cache)]
    operands = _Operands._make([*matrices, pad_to(log_totals, ROWS), pad_to(deltas, ROWS)])
    places = starts, stops, group, None if firsts is None else pad_to(firsts, ROWS)
    d_cache = (parts.sum(axis=0)[:, :, :positions, :head] for parts in _for_cache(target, operands, *places))
    d_queries = _for_queries(target, operands, *places)[:, :, :rows, :head]
    return d_queries, KeysAndValues._make(gradient.astype(jnp.bfloat16) for gradient in d_cache)
