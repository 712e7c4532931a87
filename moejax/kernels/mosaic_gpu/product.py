"""The forward product on a GPU: tiles of tokens times their experts' weights."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Float

from moejax.kernels.chunks import pad_to
from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_gpu.multiply import Stream, multiply_with_mma, multiply_with_wgmma
from moejax.kernels.mosaic_gpu.operands import Operand
from moejax.kernels.mosaic_gpu.primitives import ROWS, launch, store_transposed
from moejax.kernels.tile_sizes import Tiling
from moejax.kernels.tiles import TokenTiles
from moejax.quant import GPU_TILES, Weight
from moejax.quant.layouts import SPAN
from moejax.quant.packed import wrong_layout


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
