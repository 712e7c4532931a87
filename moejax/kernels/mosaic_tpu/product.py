"""The forward product on a TPU. Its grid visits only the live tiles, of which a mesh's device has few."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Float

from moejax.kernels.chunks import pad_to
from moejax.kernels.dispatch import Target
from moejax.kernels.formulas import XLA
from moejax.kernels.mosaic_tpu.chips import chip_of
from moejax.kernels.mosaic_tpu.column_order import reorder_tiles
from moejax.kernels.mosaic_tpu.launch import launch, live_first
from moejax.kernels.mosaic_tpu.operands import ROWS, FloatOperand, Operand, PackedOperand, largest_divisor
from moejax.kernels.tiles import Tiling, TokenTiles
from moejax.quant import TPU_TILES, PackedWeight, Weight
from moejax.quant.layouts import SPAN
from moejax.quant.packed import wrong_layout

_NARROW_STREAMS = 8  # with a span of columns or less, a row is so little work that a block takes more


def unsupported(weights: Sequence[Weight]) -> str | None:
    if any(plane.dtype == jnp.float16 for plane in jax.tree.leaves(weights)):
        return "it cannot load float16 weights"
    return wrong_layout(weights, TPU_TILES)


def _block_rows(operands: Sequence[Operand], streams: int) -> int:
    rows, floats = operands[0].rows, [operand for operand in operands if isinstance(operand, FloatOperand)]
    if len(floats) < len(operands):
        return ROWS * largest_divisor(-(-rows // ROWS), streams)
    most = _NARROW_STREAMS if floats[0].columns <= SPAN else streams
    return min(rows, ROWS * largest_divisor(-(-rows // ROWS), most))


def multiply_operands(
    target: Target,
    streams: int,
    inputs: dict[str, Array],
    tiles: TokenTiles,
    operands: Sequence[Operand],
    dtype: DTypeLike,
) -> Float[Array, "tiles tokens rows"]:
    """Multiplies by one weight, or by a gate and an up. `inputs` has the activations for each `kind` of operand."""
    inputs = {operand.kind: inputs[operand.kind] for operand in operands}
    tokens = tiles.assignments.shape[1]
    rows, block_rows = operands[0].rows, _block_rows(operands, streams)
    row_blocks = -(-rows // block_rows)
    visited, count = live_first(tiles.live)

    def kernel(_visited: Any, _experts: Any, x_refs: dict[str, Any], weights: list[Operand], result: Any) -> None:
        products = [weight.multiply(x_refs[weight.kind]) for weight in weights]
        result[...] = (XLA.swiglu(*products) if len(products) == 2 else products[0]).astype(dtype)

    def by_tile(x: Array) -> pl.BlockSpec:
        shared = len(x) == 1
        return pl.BlockSpec((None, *x.shape[1:]), lambda _, step, visited, __: (0 if shared else visited[step], 0, 0))

    def place(block: Any, step: Any, _visited: Any, experts: Any) -> tuple[Any, ...]:
        return experts[step], block, 0

    return launch(
        target,
        "product",
        kernel,
        (visited, tiles.experts[visited]),
        jax.ShapeDtypeStruct((len(visited), tokens, row_blocks * block_rows), dtype),
        grid=(row_blocks, count),  # tiles are the inner axis, so an expert's block is fetched once
        in_specs=[jax.tree.map(by_tile, inputs), [operand.blocks(block_rows, place) for operand in operands]],
        out_specs=pl.BlockSpec((None, tokens, block_rows), lambda block, step, visited, _: (visited[step], 0, block)),
    )(inputs, list(operands))[..., :rows]


def fit_in_vmem(target: Target, streams: int, x: Array, operands: Sequence[Operand]) -> bool:
    """Blocks are held twice, and half of VMEM is left for intermediate values and the small block of results."""
    weights = _block_rows(operands, streams) * sum(operand.bytes_in_row for operand in operands)
    inputs = len({operand.kind for operand in operands}) * x.size // len(x) * x.dtype.itemsize
    return 2 * (weights + inputs) < chip_of(target).vmem_bytes / 2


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
    x, chip = x.astype(jnp.bfloat16), chip_of(target)
    operands = [PackedOperand.of(chip, w) if isinstance(w, PackedWeight) else FloatOperand.of(w) for w in weights]
    inputs = {FloatOperand.kind: x}
    if any(isinstance(operand, PackedOperand) for operand in operands):
        live = tiles.live if len(x) > 1 else jnp.ones(1, bool)
        inputs[PackedOperand.kind] = reorder_tiles(target, pad_to(x, SPAN), live)

    def multiply(group: Sequence[Operand], dtype: DTypeLike) -> Array:
        return multiply_operands(target, tiling.streams, inputs, tiles, group, dtype)

    if not gated:
        return [multiply([operand], dtype) for operand in operands]
    if fit_in_vmem(target, tiling.streams, x, operands):
        return [multiply(operands, dtype)]
    return [XLA.swiglu(*(multiply([operand], jnp.float32) for operand in operands)).astype(dtype)]
