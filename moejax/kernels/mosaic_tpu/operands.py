"""Weights as a TPU kernel receives and reads them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import BFloat16, Float, Float32

from moejax.kernels.chunks import pad_to
from moejax.kernels.mosaic_tpu.unpack import lookup_table, unpack_span
from moejax.quant import TPU_TILES, BlockFormat, PackedWeight, Weight
from moejax.quant.layouts import SPAN

ROWS = TPU_TILES.tile_rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Operand:
    """Inside a kernel, the arrays are references to one expert's block."""

    planes: tuple[Any, ...]  # floats; or field words, then code words if there are any
    table: Any
    format: BlockFormat | None = field(metadata={"static": True})
    row_tiles: int = field(metadata={"static": True})  # of one expert

    @classmethod
    def of(cls, weight: Weight) -> "Operand":
        """The first axis runs through the tiles of all experts."""
        row_tiles = -(-weight.shape[-2] // ROWS)
        if isinstance(weight, PackedWeight):
            planes = tuple(lax.collapse(plane, 0, -3) for plane in weight.planes[::-1] if plane.size)
            return cls(planes, lookup_table(weight.format), weight.format, row_tiles)
        weight = pad_to(weight, ROWS, SPAN)
        return cls((weight.reshape(-1, ROWS, weight.shape[-1]),), None, None, row_tiles)

    def blocks(self, row_tiles: int, expert_and_block: Callable[..., tuple[Any, Any]]) -> "Operand":
        def first(*at: Any) -> Any:
            expert, block = expert_and_block(*at)
            return expert * (self.row_tiles // row_tiles) + block

        def spec(plane: Array) -> pl.BlockSpec:
            return pl.BlockSpec((row_tiles, *plane.shape[1:]), lambda *at: (first(*at), *[0] * (plane.ndim - 1)))

        table = None if self.table is None else pl.BlockSpec(self.table.shape, lambda *_: (0, 0))
        return replace(self, planes=tuple(map(spec, self.planes)), table=table)

    def reorder(self, x: Float[Array, "*tokens columns"], back: bool = False) -> Float[Array, "*tokens columns"]:
        """Into the order in which weights are unpacked, or back. As a product, since a TPU shuffles lanes slowly."""
        if not self.format:
            return x
        order = np.eye(SPAN, dtype=x.dtype)[TPU_TILES.steps.ravel()]
        spans = jnp.split(x, x.shape[-1] // SPAN, axis=-1)
        return jnp.concatenate([jnp.dot(s, order if back else order.T, precision="highest") for s in spans], axis=-1)

    def multiply(
        self, x: BFloat16[Array, "tokens inner"], tile: Any, span: Any, transposed: bool = False
    ) -> Float32[Array, "tokens outer"]:
        """By one span of one tile: summed over its columns, or if `transposed` over its rows."""
        if self.format:
            fields, codes, *_ = (*(plane.at[tile, span] for plane in self.planes), None)
            weights, columns_axis = unpack_span(self.format, codes, fields, self.table), 0
        else:
            weights, columns_axis = self.planes[0][tile, :, span_columns(span)], 1
        axes = ((1,), (columns_axis ^ transposed,)), ((), ())
        return lax.dot_general(x, weights.astype(jnp.bfloat16), axes, preferred_element_type=jnp.float32)


def span_columns(span: Any) -> Any:
    return pl.ds(pl.multiple_of(span * SPAN, SPAN), SPAN)


def over_spans(spans: int, body: Callable[[Any, Any], Any], state: Any) -> Any:
    """Unrolled, so that unpacking one span overlaps multiplying the last, but by 8 at most."""
    unroll = max(count for count in range(1, 9) if spans % count == 0)

    def run(outer: Any, state: Any) -> Any:
        return lax.fori_loop(0, unroll, lambda inner, state: body(outer * unroll + inner, state), state, unroll=True)

    return run(0, state) if unroll == spans else lax.fori_loop(0, spans // unroll, run, state)
