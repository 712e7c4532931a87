"""Flash attention on a GPU. cuDNN's, as JAX offers it, needs a T x T mask once queries start past position 0."""

import math
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import BFloat16, Float, Float32, Int32

from moejax.kernels.attention import CACHE_BLOCK, KeysAndValues, has_latents
from moejax.kernels.chunks import pad_to
from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_gpu import generation
from moejax.kernels.mosaic_gpu.primitives import (
    LINE,
    RESULT,
    ROWS,
    SWIZZLE_WIDTH,
    across,
    add_product,
    launch,
    load,
    load_line,
    round_up,
    sigmoid,
    store,
    summed_line,
    window,
    zeros,
)

_BLOCKS_TO_FILL_A_CARD = 128
_FEWEST_LATENTS = 32  # in a step. Fewer of their narrow keys cannot be copied in tiles
_LOWEST = -1e30  # finite, so that a row with nothing to see gives 0 and not NaN


def lines_of(head: int) -> tuple[int, int]:
    """Registers hold the sums of only one line of a head. Gives the number of lines, and their padded width."""
    return -(-head // LINE), min(LINE, round_up(head, SWIZZLE_WIDTH))


def masked(
    scores: Array, keys_axis: int, first_key: Array, first_row: Array, group: int, floors: Array | None
) -> Array:
    """Hides the keys after each row's token, and any before its floor. `first_row` counts from position 0."""
    key, row = (plgpu.broadcasted_iota(jnp.int32, scores.shape, a, layout=RESULT) for a in (keys_axis, 1 - keys_axis))
    # Offsets go to the first axis, of which a thread has only two values.
    offset = first_row - first_key * group
    scores = jnp.where(row + offset >= key * group if keys_axis else row >= key * group - offset, scores, -jnp.inf)
    if floors is None:
        return scores
    return jnp.where(key >= floors - first_key if keys_axis else key + first_key >= floors, scores, -jnp.inf)


def visible_blocks(
    start: Array, stop: Array, first_row: Array, group: int, firsts_ref: Any, length: int
) -> tuple[Array | int, Array]:
    """The first block of keys that a block of rows sees, and how many it does."""
    visible = jnp.minimum(stop, start + lax.div(first_row + ROWS - 1, group) + 1)
    first = 0 if firsts_ref is None else lax.div(firsts_ref[first_row], length)
    return first, jnp.maximum(lax.div(visible + length - 1, length) - first, 0)


def attend(
    target: Target,
    queries: BFloat16[Array, "batch key_heads rows head"],
    cache: KeysAndValues,
    starts: Int32[Array, " batch"],
    stops: Int32[Array, " batch"],
    pages: Int32[Array, "batch pages"],
    group: int,
    firsts: Int32[Array, "batch rows"] | None = None,
) -> tuple[Float[Array, "batch key_heads rows head"], Float32[Array, "batch key_heads rows"]]:
    """Row r belongs to token r // group. Scores are exponents of 2. Also gives the logarithm of each row's total."""
    (batch, _, rows, _), head = queries.shape, cache.values.shape[-1]
    results, log_totals = attend_in_parts(target, queries, cache, starts, stops, pages, group, firsts)
    merged = results[0] if len(results) == 1 else merge_parts(target, results, log_totals, rows, batch)
    return merged[:, :, :rows, :head], reduce(jnp.logaddexp2, log_totals)[:, :, :rows]


def attend_in_parts(
    target: Target,
    queries: BFloat16[Array, "batch key_heads rows head"],
    cache: KeysAndValues,
    starts: Int32[Array, " batch"],
    stops: Int32[Array, " batch"],
    pages: Int32[Array, "batch pages"],
    group: int,
    firsts: Int32[Array, "batch rows"] | None = None,
) -> tuple[BFloat16[Array, "splits batch key_heads padded_rows wide"], Float32[Array, "splits batch key_heads _"]]:
    """With few rows, blocks share out the keys. Gives each split's result, and the logarithm of its weight.

    A wide head takes a block for each line, and each of those works out the same scores. The part of a query
    that meets a latent is too wide to stay in registers, and is read again at each step.
    """
    (batch, key_heads, _, _), value_size = queries.shape, cache.values.shape[-1]
    lines, width = lines_of(value_size)
    key_width, for_latents = math.prod(lines_of(cache.keys.shape[-1])), None
    if is_latent := has_latents(queries, cache):
        for_latents, queries = pad_to(queries[..., :value_size], ROWS, lines * width), queries[..., value_size:]
    queries, keys = pad_to(queries, ROWS, key_width), pad_to(cache.keys, CACHE_BLOCK, key_width)
    values = pad_to(cache.values, CACHE_BLOCK, lines * width)
    row_blocks, page_tokens, page_count = queries.shape[2] // ROWS, keys.shape[2], pages.shape[1]
    length = CACHE_BLOCK // (1 if generation(target) == "hopper" else 2 * lines)  # mma needs the keys in registers
    length = max(length, _FEWEST_LATENTS) if is_latent else length
    wanted = _BLOCKS_TO_FILL_A_CARD // (batch * key_heads * row_blocks * lines)
    splits = max(1, min(wanted, page_count * page_tokens // CACHE_BLOCK))
    blocks_in_a_page, latent_lines = page_tokens // length, lines if is_latent else 0

    def kernel(place: list[Array], *refs: Any) -> None:
        starts_ref, stops_ref, pages_ref, queries_ref, for_latents_ref, keys_ref, values_ref, firsts_ref = refs[:8]
        result_ref, log_total_ref = refs[8:]
        countdown, sequence, key_head, split = place[:4]
        line = place[4] if lines > 1 else 0
        first_row = (row_blocks - 1 - countdown) * ROWS  # late rows see the most keys, so they go first
        start, own_rows = starts_ref[sequence], pl.ds(first_row, ROWS)
        own_firsts = None if firsts is None else firsts_ref.at[sequence]
        lowest, blocks = visible_blocks(start, stops_ref[sequence], first_row, group, own_firsts, length)
        first, end = (lowest + lax.div(blocks * edge, splits) for edge in (split, split + 1))
        own_queries = load(queries_ref.at[sequence, key_head, own_rows])
        floors = None if own_firsts is None else across(load(own_firsts.at[own_rows], RESULT.reduce(1)), length)

        def block_at(step: Array) -> Array:
            """The step's block, numbered through the whole cache. A pipeline also asks for some past its end."""
            page = pages_ref[sequence, jnp.minimum(lax.div(first + step, blocks_in_a_page), page_count - 1)]
            return (page * key_heads + key_head) * blocks_in_a_page + lax.rem(first + step, blocks_in_a_page)

        def line_of_values(number: Any) -> Any:
            return window((length, width), lambda step: (block_at(step), number))

        def absorb(step: Any, key_block: Any, value_block: Any, *rest: Any) -> Any:
            *latent_blocks, (peak, total, result) = rest
            scores = add_product(target, zeros(length), own_queries, key_block.transpose((1, 0)))
            for number, latent_block in enumerate(latent_blocks):
                part = load(for_latents_ref.at[sequence, key_head, own_rows, pl.ds(number * width, width)])
                scores = add_product(target, scores, part, latent_block.transpose((1, 0)))
            scores = masked(scores, 1, (first + step[0]) * length, start * group + first_row, group, floors)
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            shares, keep = jnp.exp2(scores - across(new_peak, length)), jnp.exp2(peak - new_peak)
            mixed = add_product(target, result * across(keep, width), shares.astype(jnp.bfloat16), value_block)
            return new_peak, total * keep + shares.sum(axis=1), mixed

        nothing = plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), RESULT.reduce(1))
        peak, total, result = plgpu.emit_pipeline(
            absorb,
            grid=(end - first,),
            in_specs=[
                window((length, key_width), lambda step: (block_at(step), 0)),
                *map(line_of_values, [line, *range(latent_lines)]),
            ],
            max_concurrent_steps=2,
            init_carry=(nothing + _LOWEST, nothing, zeros(width)),
        )(keys_ref, *[values_ref] * (1 + latent_lines))
        total = jnp.maximum(total, 1.0)  # as it already is, unless the row saw nothing
        own = split, sequence, key_head, own_rows
        store(result_ref.at[*own, pl.ds(line * LINE, width)], result * across(1 / total, width))

        @pl.when(line == 0)
        def _() -> None:
            log_total_ref[own] = peak + jnp.log2(total)

    in_one_run = (lax.collapse(part, 0, 3) for part in (keys, values))
    shape = (splits, *queries.shape[:3], lines * LINE)
    return launch(
        target,
        "flash_attention",
        kernel,
        (row_blocks, batch, key_heads, splits, lines),  # blocks that read the same keys are neighbours
        [jax.ShapeDtypeStruct(shape, jnp.bfloat16), jax.ShapeDtypeStruct(shape[:-1], jnp.float32)],
    )(starts, stops, pages, queries, for_latents, *in_one_run, None if firsts is None else pad_to(firsts, ROWS))


def merge_parts(
    target: Target,
    results: BFloat16[Array, "splits batch key_heads padded_rows wide"],
    log_totals: Float32[Array, "splits batch key_heads padded_rows"],
    rows: int,
    room: int,
    gates: Float32[Array, "splits room queries_and_gates"] | None = None,
) -> BFloat16[Array, "room key_heads rows wide"]:
    """One launch, where XLA makes four. Sequences past the batch hold garbage."""
    splits, batch, key_heads, _, width = results.shape

    def kernel(place: list[Array], results_ref: Any, log_totals_ref: Any, gates_ref: Any, merged: Any) -> None:
        logs = [log_totals_ref[split, *place] for split in range(splits)]
        peak = reduce(jnp.maximum, logs)
        shares = [jnp.exp2(log - peak) for log in logs]
        parts = (load_line(results_ref.at[split, *place]).astype(jnp.float32) for split in range(splits))
        total = reduce(jnp.add, map(jnp.multiply, parts, shares))
        if gates_ref is not None:
            sequence, key_head, row = place
            total *= sigmoid(summed_line(gates_ref, sequence, pl.ds((2 * (key_head * rows + row) + 1) * width, width)))
        merged[*place] = (total / reduce(jnp.add, shares)).astype(jnp.bfloat16)

    result = jax.ShapeDtypeStruct((room, key_heads, rows, width), jnp.bfloat16)
    return launch(target, "merge_attention", kernel, (batch, key_heads, rows), result)(results, log_totals, gates)
