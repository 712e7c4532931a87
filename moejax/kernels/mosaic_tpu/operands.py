"""Weights as a TPU kernel receives and reads them. Inside a kernel, their arrays are references to one block."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import BFloat16, Float, Float32

from moejax.kernels.mosaic_tpu.chips import Chip
from moejax.kernels.mosaic_tpu.matrix_unit import LANES, SUBLANES, dot
from moejax.kernels.mosaic_tpu.unpack import lookup_table, unpack_span
from moejax.quant import TPU_TILES, BlockFormat, PackedWeight
from moejax.quant.layouts import SPAN

ROWS = TPU_TILES.tile_rows
Place = Callable[..., tuple[Any, ...]]  # from a step of the grid to an expert, a block of rows and one of columns


def largest_divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, most + 1) if number % divisor == 0)


def span_columns(span: Any) -> Any:
    return pl.ds(pl.multiple_of(span * SPAN, SPAN), SPAN)


def over_spans(spans: int, body: Callable[[Any, Any], Any], state: Any) -> Any:
    """Loops over spans. Up to 8 are unrolled, so that unpacking one overlaps multiplying the one before."""
    unroll = largest_divisor(spans, 8)

    def run(outer: Any, state: Any) -> Any:
        return lax.fori_loop(0, unroll, lambda inner, state: body(outer * unroll + inner, state), state, unroll=True)

    return run(0, state) if unroll == spans else lax.fori_loop(0, spans // unroll, run, state)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedOperand:
    kind: ClassVar[str] = "packed"
    planes: tuple[Any, ...]  # field words, then code words if there are any: [tiles of all experts, spans, ...]
    table: Any
    chip: Chip = field(metadata={"static": True})
    format: BlockFormat = field(metadata={"static": True})
    rows: int = field(metadata={"static": True})  # of one expert

    @classmethod
    def of(cls, chip: Chip, weight: PackedWeight) -> "PackedOperand":
        planes = tuple(lax.collapse(plane, 0, -3) for plane in weight.planes[::-1] if plane.size)
        return cls(planes, lookup_table(weight.format), chip, weight.format, weight.shape[-2])

    @property
    def spans(self) -> int:
        return self.planes[0].shape[1]

    @property
    def bytes_in_row(self) -> int:
        """A row's bytes in VMEM, where a single line of fields may take the room of a register's 8."""
        words = sum(max(plane.shape[2], SUBLANES) * plane.shape[3] for plane in self.planes)
        return self.spans * words * 4 // ROWS

    def blocks(self, rows: int, place: Place, spans: int | None = None) -> "PackedOperand":
        """The specs of blocks with this many rows and spans. Without `spans`, a block has them all."""

        def index(*at: Any) -> tuple[Any, ...]:
            expert, row_block, column_block = place(*at)
            return expert * -(-self.rows // rows) + row_block, column_block, 0, 0

        planes = (pl.BlockSpec((rows // ROWS, spans or self.spans, *plane.shape[2:]), index) for plane in self.planes)
        table = None if self.table is None else pl.BlockSpec(self.table.shape, lambda *_: (0, 0))
        return replace(self, planes=tuple(planes), table=table)

    def unpack(self, tile: int, span: Any) -> BFloat16[Array, "columns rows"]:
        fields, codes, *_ = (*(plane.at[tile, span] for plane in self.planes), None)
        return unpack_span(self.chip, self.format, codes, fields, self.table)

    def multiply(self, x_ref: Any) -> Float32[Array, "tokens rows"]:
        """The columns of x must be in the order of unpacking."""

        def add_span(span: Any, totals: list[Array]) -> list[Array]:
            x = x_ref[:, span_columns(span)]
            return [total + dot(x, self.unpack(tile, span)) for tile, total in enumerate(totals)]

        zeros = [jnp.zeros((x_ref.shape[0], ROWS), jnp.float32)] * self.planes[0].shape[0]
        return jnp.concatenate(over_spans(self.spans, add_span, zeros), axis=1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FloatOperand:
    """It is never padded or copied. A block has all the columns, so a last block's spare rows spoil no sum."""

    kind: ClassVar[str] = "float"
    stack: Any  # [experts, rows, columns]
    swapped: bool = field(metadata={"static": True})  # to [experts, columns, rows]

    @classmethod
    def of(cls, weight: Float[Array, "*experts rows columns"]) -> "FloatOperand":
        stack = weight.reshape(-1, *weight.shape[-2:])
        return cls(stack.swapaxes(1, 2), True) if stored_swapped(*weight.shape[-2:]) else cls(stack, False)

    @property
    def rows(self) -> int:
        return self.stack.shape[2 if self.swapped else 1]

    @property
    def columns(self) -> int:
        return self.stack.shape[1 if self.swapped else 2]

    @property
    def bytes_in_row(self) -> int:
        return self.columns * self.stack.dtype.itemsize

    def transposed(self) -> "FloatOperand":
        return replace(self, swapped=not self.swapped)

    def blocks(self, rows: int, place: Place) -> "FloatOperand":
        def index(*at: Any) -> tuple[Any, ...]:
            expert, row_block, _ = place(*at)
            return (expert, 0, row_block) if self.swapped else (expert, row_block, 0)

        shape = (None, self.columns, rows) if self.swapped else (None, rows, self.columns)
        return replace(self, stack=pl.BlockSpec(shape, index))

    def multiply(self, x_ref: Any) -> Float32[Array, "tokens rows"]:
        return dot(x_ref[...], self.stack[...], summed=(1, 0 if self.swapped else 1))


Operand = PackedOperand | FloatOperand


def stored_swapped(rows: int, columns: int) -> bool:
    """XLA lays a matrix with few columns out with its rows along the lanes. A kernel that agrees saves a copy."""
    return columns < min(rows, LANES)
