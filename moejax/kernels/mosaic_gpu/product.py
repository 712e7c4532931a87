"""The forward product on a GPU: tiles of tokens times their experts' weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import BFloat16, Float

from moejax.kernels.chunks import pad_to
from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_gpu.inner_loops import Stream, multiply_with_mma, multiply_with_wgmma
from moejax.kernels.mosaic_gpu.operand import Operand, span_of
from moejax.kernels.mosaic_gpu.primitives import ROWS, launch, round_up, sigmoid, store, store_transposed
from moejax.kernels.tiles import Tiling, TokenTiles
from moejax.quant import GPU_TILES, AdaptedWeight, AnyWeight, LowRank, PackedWeight, Weight
from moejax.quant.adapted import base_of
from moejax.quant.layouts import SPAN
from moejax.quant.packed import wrong_layout

Parts = Float[Array, "splits tiles tokens padded_rows"]  # each split has summed over some of the columns


def unsupported(weights: Sequence[Weight]) -> str | None:
    if (largest := max(plane.size for plane in jax.tree.leaves(weights))) >= 2**31:
        return f"a weight of {largest:,} elements would overflow 32-bit offsets"
    return wrong_layout(weights, GPU_TILES)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Update:
    """The second half of an adapter's work, which a block adds to its sums before it stores them."""

    b: Operand
    inner: Any  # the parts of the tokens times `a`
    scale: float = field(metadata={"static": True})

    @classmethod
    def of(cls, update: LowRank, inner: Parts) -> "_Update":
        b = Operand.of(update.b, span_of([update.b]))
        missing = round_up(update.rank, b.span) - inner.shape[-1]
        return cls(b, jnp.pad(inner, [(0, 0)] * 3 + [(0, max(0, missing))]), update.scale)

    def added(self, target: Target, total: Array, stream: Stream, tile: Array, wanted: Array) -> Array:
        parts = [self.inner.at[split, tile] for split in range(self.inner.shape[0])]
        spans = jnp.where(wanted, -(-self.b.planes[0].shape[2] // self.b.span), 0)
        (update,) = multiply_with_mma(target, parts, [stream._replace(weight=self.b)], 0, spans)
        return total + self.scale * update


def inner_products(
    target: Target, tiling: Tiling, x: Array, tiles: TokenTiles, weights: Sequence[AnyWeight]
) -> list[Parts | None]:
    """For each weight that has an adapter, the tokens times its first factor. All are one launch."""
    factors = [weight.update.a for weight in weights if isinstance(weight, AdaptedWeight)]
    products = iter(partial_products(target, tiling, x, tiles, factors) if factors else [])
    return [next(products) if isinstance(weight, AdaptedWeight) else None for weight in weights]


def multiply_tiles(
    target: Target,
    tiling: Tiling,
    x: Float[Array, "#tiles tokens columns"],
    tiles: TokenTiles,
    weights: Sequence[AnyWeight],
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
    weights: Sequence[AnyWeight],
    dtype: DTypeLike = jnp.float32,
    gated: bool = False,
    inners: Sequence[Parts | None] | None = None,
) -> list[Parts]:
    """`inners` are the `inner_products`, if the caller has them already."""
    inners = inners or inner_products(target, tiling, x, tiles, weights)
    updates = [
        _Update.of(weight.update, inner) if isinstance(weight, AdaptedWeight) and inner is not None else None
        for weight, inner in zip(weights, inners, strict=True)
    ]
    span = span_of(bases := [base_of(weight) for weight in weights])
    x, operands = pad_to(x.astype(jnp.bfloat16), span), [Operand.of(base, span) for base in bases]
    tile_count, spans = len(tiles.owners), x.shape[2] // span
    row_tiles = [-(-weight.shape[-2] // ROWS) for weight in weights]
    # To apply the gate, a block must hold both whole sums.
    groups = [[0, 1]] if gated else [[index] for index in range(len(weights))]
    wanted = 1 if gated else -(-tiling.blocks * tiling.streams // (tile_count * sum(row_tiles)))
    splits = next(count for count in range(min(wanted, spans), spans + 1) if spans % count == 0)
    # For each weight, so that one of a few rows does not narrow the blocks of the others.
    repeats = [math.gcd(max(1, tiling.streams // len(groups[0])), count) for count in row_tiles]
    block_ends = list(accumulate(row_tiles[w] // repeats[w] for w, *_ in groups))
    pipelined = tiling.stages and all(operand.format for operand in operands)

    def kernel(
        place: list[Array], experts_ref: Any, x_ref: Any, weight_refs: Any, update_refs: Any, *refs: Any
    ) -> None:
        (tile, split, row_block), (*result_refs, spaces, b_spaces) = place, refs  # neighbours share their tokens
        expert, share, tokens = experts_ref[tile], spans // splits, x_ref.at[tile if len(x) > 1 else 0]

        def compute(group: list[int], result_ref: Any, first_tile: Array) -> None:
            ready = [weight_refs[w].with_shared(spaces[w]) for w in group]
            streams = [Stream(weight, expert, first_tile + r) for r in range(repeats[group[0]]) for weight in ready]
            if pipelined:
                totals = multiply_with_wgmma(target, tokens, streams, split * share, share, tiling.stages)
            else:
                totals = multiply_with_mma(target, [tokens], streams, split * share, share)
            for position, w in enumerate(group):
                if update := update_refs[w]:
                    update = _Update(update.b.with_shared(b_spaces[w]), update.inner, update.scale)
                    for at in range(position, len(streams), len(group)):
                        totals[at] = update.added(target, totals[at], streams[at], tile, wanted=split == 0)
            if gated:
                totals = [gate * sigmoid(gate) * up for gate, up in zip(totals[::2], totals[1::2], strict=True)]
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
        [[operand.shared_space() for operand in operands], [update and update.b.shared_space() for update in updates]],
    )(tiles.owners, x, operands, updates)


def unpack_matrix(target: Target, weight: PackedWeight) -> BFloat16[Array, "rows columns"]:
    """For so many tokens that unpacking once, for cuBLAS, is less work than unpacking for each tile of them."""
    operand, grid = Operand.of(weight, SPAN), (-(-weight.rows // ROWS), -(-weight.columns // SPAN))

    def kernel(place: list[Array], weight_ref: Operand, result: Any, space: Any) -> None:
        tile, span = place
        values = jnp.concatenate(list(weight_ref.with_shared(space).read_span(target, 0, tile, span)), axis=1)
        store(result.at[pl.ds(tile * ROWS, ROWS), pl.ds(span * SPAN, SPAN)], values)

    result = jax.ShapeDtypeStruct((grid[0] * ROWS, grid[1] * SPAN), jnp.bfloat16)
    padded = launch(target, "unpack_matrix", kernel, grid, result, [operand.shared_space()])(operand)
    return padded[: weight.rows, : weight.columns]
