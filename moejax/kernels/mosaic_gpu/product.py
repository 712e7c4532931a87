"""The forward product on a GPU: tiles of tokens times their experts' weights."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Float, Float32

from moejax.kernels.chunks import pad_to
from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_gpu.primitives import (
    RIGHT,
    ROWS,
    STEP,
    SWIZZLE_WIDTH,
    SWIZZLED,
    launch,
    load,
    mma,
    store_transposed,
    wgmma,
    zeros,
)
from moejax.kernels.mosaic_gpu.unpack import Operand
from moejax.kernels.tiles import Tiling, TokenTiles
from moejax.quant import GPU_TILES, Weight
from moejax.quant.layouts import SPAN
from moejax.quant.packed import wrong_layout

# The inner loops of a GPU block: a few weight tiles times one tile of tokens.
#
# Weights are the left operand, because that is the one which tensor cores take from registers.


class Stream(NamedTuple):
    """One tile of rows of one expert."""

    weight: Operand
    expert: Array
    tile: Array


def multiply_with_mma(
    target: Target, x: Any, streams: Sequence[Stream], first_span: Array, spans: int
) -> list[Float32[Array, "64 tokens"]]:
    """Loads straight into registers, on any card."""
    parts = 1 if any(stream.weight.format for stream in streams) else 2  # a whole span of floats would not fit there
    width = SPAN // parts

    def add_span(index: Any, totals: list[Array]) -> list[Array]:
        span = first_span * parts + index
        steps = (weight.read_span(target, expert, tile, span, width) for weight, expert, tile in streams)
        for step, operands in enumerate(zip(*steps, strict=True)):
            tokens = load(x.at[:, pl.ds(span * width + step * STEP, STEP)].transpose((1, 0)), RIGHT)
            totals = [mma(target, total, a, tokens) for total, a in zip(totals, operands, strict=True)]
        return totals

    return lax.fori_loop(0, spans * parts, add_span, [zeros(x.shape[0])] * len(streams))


def multiply_with_wgmma(
    target: Target, x: Any, streams: Sequence[Stream], first_span: Array, spans: int, stages: int
) -> list[Float32[Array, "64 tokens"]]:
    """Hopper: the copy engine fetches the next spans while this one is unpacked and multiplied."""
    planes = [plane.at[expert, tile] for weight, expert, tile in streams for plane in weight.planes]
    specs = [plgpu.BlockSpec((x.shape[0], SPAN), lambda index: (0, first_span + index), transforms=SWIZZLED)]
    for plane in planes:
        whole = (0,) * (len(plane.shape) - 1)
        specs.append(plgpu.BlockSpec((None, *plane.shape[1:]), lambda index, rest=whole: (first_span + index, *rest)))

    def accumulate(*totals: Any) -> list[Array]:
        def add_span(_: Any, tokens: Any, *staged: Any) -> None:
            unread = iter(staged)
            for (weight, _, _), total in zip(streams, totals, strict=True):
                steps = weight.unpack(target, *(next(unread) for _ in weight.planes))
                for at in range(0, SPAN, SWIZZLE_WIDTH):
                    a = jnp.concatenate([next(steps) for _ in range(SWIZZLE_WIDTH // STEP)], axis=1)
                    wgmma(target, total, a, tokens.at[:, at : at + SWIZZLE_WIDTH].transpose((1, 0)))
            plgpu.wgmma_wait(0)

        plgpu.emit_pipeline(add_span, grid=(spans,), in_specs=specs, max_concurrent_steps=stages)(x, *planes)
        return [total[...] for total in totals]

    return pl.run_scoped(accumulate, *[plgpu.ACC((ROWS, x.shape[0]))] * len(streams))


def unsupported(weights: Sequence[Weight]) -> str | None:
    if (largest := max(plane.size for plane in jax.tree.leaves(weights))) >= 2**31:
        return f"a weight of {largest:,} elements would overflow 32-bit offsets"
    return wrong_layout(weights, GPU_TILES)


def multiply_tiles(
    target: Target,
    tiling: Tiling,
    x: Float[Array, "#tiles tokens columns"],
    tiles: TokenTiles,
    weights: Sequence[Weight],
    dtype: DTypeLike = jnp.float32,
    gated: bool = False,
) -> list[Float[Array, "tiles tokens rows"]]:
    """One result for each weight or, if `gated`, silu(first) * second. Tiles that are not live hold garbage."""
    results = partial_products(target, tiling, x, tiles, weights, dtype, gated)
    # Added one by one, which XLA fuses into whatever reads them.
    return [sum(result[1:], result[0])[..., : w.shape[-2]] for result, w in zip(results, weights, strict=False)]


def partial_products(
    target: Target,
    tiling: Tiling,
    x: Float[Array, "#tiles tokens columns"],
    tiles: TokenTiles,
    weights: Sequence[Weight],
    dtype: DTypeLike = jnp.float32,
    gated: bool = False,
) -> list[Float[Array, "splits tiles tokens padded_rows"]]:
    """Each split has summed over some of the columns."""
    x, operands = pad_to(x.astype(jnp.bfloat16), SPAN), [Operand.of(weight) for weight in weights]
    tile_count, spans = len(tiles.owners), x.shape[2] // SPAN
    row_tiles = [-(-weight.shape[-2] // ROWS) for weight in weights]
    # To apply the gate, a block must hold both whole sums.
    groups = [[0, 1]] if gated else [[index] for index in range(len(weights))]
    wanted = 1 if gated else -(-tiling.blocks * tiling.streams // (tile_count * sum(row_tiles)))
    splits = next(count for count in range(min(wanted, spans), spans + 1) if spans % count == 0)
    # For each weight, so that one of a few rows does not narrow the blocks of the others.
    repeats = [math.gcd(max(1, tiling.streams // len(groups[0])), count) for count in row_tiles]
    block_ends = list(accumulate(row_tiles[w] // repeats[w] for w, *_ in groups))
    pipelined = tiling.stages and all(operand.format for operand in operands)
    multiply: Any = partial(multiply_with_wgmma, stages=tiling.stages) if pipelined else multiply_with_mma

    def kernel(place: list[Array], experts_ref: Any, x_ref: Any, weight_refs: list[Operand], *refs: Any) -> None:
        (tile, split, row_block), (*result_refs, tables) = place, refs  # blocks that share tokens are neighbours
        expert, share = experts_ref[tile], spans // splits

        def compute(group: list[int], result_ref: Any, first_tile: Array) -> None:
            ready = [weight_refs[w].with_table_in(tables[w]) for w in group]
            streams = [Stream(weight, expert, first_tile + r) for r in range(repeats[group[0]]) for weight in ready]
            totals = multiply(target, x_ref.at[tile if len(x) > 1 else 0], streams, split * share, share)
            if gated:
                totals = [gate / (1 + jnp.exp(-gate)) * up for gate, up in zip(totals[::2], totals[1::2], strict=True)]
            for r, total in enumerate(totals):
                store_transposed(result_ref.at[split, tile, :, pl.ds((first_tile + r) * ROWS, ROWS)], total)

        for group, result_ref, start, end in zip(groups, result_refs, [0, *block_ends], block_ends, strict=False):
            run = partial(compute, group, result_ref, (row_block - start) * repeats[group[0]])
            pl.when((expert >= 0) & (row_block >= start) & (row_block < end))(run)

    stored = dtype if splits == 1 else jnp.float32
    return launch(
        target,
        "wgmma_product" if pipelined else "mma_product",
        kernel,
        (tile_count, splits, block_ends[-1]),
        [jax.ShapeDtypeStruct((splits, tile_count, x.shape[1], row_tiles[w] * ROWS), stored) for w, *_ in groups],
        [[operand.table_space() for operand in operands]],
    )(tiles.owners, x, operands)
