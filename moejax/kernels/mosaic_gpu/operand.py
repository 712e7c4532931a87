"""Weights as a GPU kernel receives and reads them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import BFloat16

from moejax.kernels.chunks import pad_to
from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_gpu.primitives import LINE, ROWS, STEP, load, round_up, window
from moejax.kernels.mosaic_gpu.unpack import lookup_table, unpack_span
from moejax.quant import GPU_TILES, BlockFormat, PackedWeight, Weight
from moejax.quant.layouts import SPAN

Steps = Iterator[BFloat16[Array, "64 16"]]
_BANK_PADDING = 8  # puts consecutive lines of shared memory in different banks


def span_of(weights: Sequence[Weight], multiple: int = STEP) -> int:
    """The columns that a kernel takes at a time. A whole packed span's worth of floats would not fit in registers."""
    if any(isinstance(weight, PackedWeight) for weight in weights):
        return SPAN
    return min(SPAN // 2, round_up(weights[0].shape[-1], multiple))


def _padded(floats: Array, span: int) -> Array:
    """Pads to whole tiles and spans. A few rows of whole lines stay as they are, and so do a few pairs of columns."""
    rows, columns = floats.shape[1:]
    if rows < ROWS and min(columns, span) >= LINE:
        return pad_to(floats, span if columns >= span else LINE)
    return pad_to(floats, ROWS, span if columns >= span else 2)


def _pieces(rows: int, columns: int) -> list[tuple[slice, slice]]:
    """Cuts a part of a tile into pieces that Mosaic can copy: 128, 256 or any multiple of 512 numbers."""
    size, unit = (rows, 4) if rows < ROWS else (columns, 8)
    edges = sorted({0, size, *(size - size % step for step in (unit, unit // 2, unit // 4))})
    stretches = [slice(*pair) for pair in pairwise(edges)]
    return [(own, slice(columns)) if rows < ROWS else (slice(rows), own) for own in stretches]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Operand:
    """Inside a kernel, the arrays are references.

    Floats that are smaller than a tile, as an adapter's factors are, are not padded, which would copy them in every
    step. They are read through a patch of shared memory that is otherwise zero.
    """

    planes: tuple[Any, ...]  # floats; or field words, then code words if there are any
    table: Any
    format: BlockFormat | None = field(metadata={"static": True})
    span: int = field(metadata={"static": True})
    patch: Any = None

    @classmethod
    def of(cls, weight: Weight, span: int) -> "Operand":
        """A single matrix becomes a stack of one expert."""
        if weight.ndim == 2:
            weight = jax.tree.map(lambda plane: plane[None], weight)
        if not isinstance(weight, PackedWeight):
            return cls((_padded(weight, span),), None, None, span)
        codes, fields = weight.planes
        runs = (codes.reshape(*codes.shape[:-1], ROWS, GPU_TILES.run_words),) if codes.size else ()
        return cls((fields, *runs), lookup_table(weight.format), weight.format, span)

    @property
    def _own_part(self) -> tuple[int, int]:
        """The rows and columns of a tile that these floats fill."""
        _, rows, columns = self.planes[0].shape
        return min(rows, ROWS), min(columns, self.span)

    def shared_space(self) -> Any:
        if self.format:
            return None if self.table is None else plgpu.SMEM(self.table.shape, jnp.uint32)
        is_whole = self._own_part == (ROWS, self.span)
        return None if is_whole else plgpu.SMEM((ROWS, self.span + _BANK_PADDING), jnp.bfloat16)

    def with_shared(self, shared: Any) -> "Operand":
        """Sets up the table or the patch in shared memory, after which the operand can be read."""
        if shared is None:
            return self
        shared[...] = self.table[...] if self.format else jnp.zeros(shared.shape, shared.dtype)
        return replace(self, table=shared) if self.format else replace(self, patch=shared)

    def windows(self, place: Callable[[Array], tuple[Any, ...]], axes: int) -> list[Any]:
        """For a pipeline whose steps each fetch one span of one tile. `place` gives so many indices of its planes."""

        def of(words: tuple[int, ...]) -> Any:
            return window((*[None] * axes, *words), lambda step: (*place(step), *[0] * len(words)), swizzled=False)

        return [of(plane.shape[3:]) for plane in self.planes]

    def unpack(self, target: Target, fields: Any, codes: Any = None) -> Steps:
        assert self.format
        return unpack_span(target, self.format, codes, fields, self.table)

    def read_span(self, target: Target, expert: Array | int, tile: Array, span: Array) -> Steps:
        """Reads a span straight from global memory."""
        if self.format:
            return self.unpack(target, *(plane.at[expert, tile, span] for plane in self.planes))
        (rows, columns), steps = self._own_part, range(0, self.span, STEP)
        floats = self.planes[0].at[expert, pl.ds(tile * rows, rows), pl.ds(span * columns, columns)]
        if self.patch is None:
            return (load(floats.at[:, at : at + STEP]).astype(jnp.bfloat16) for at in steps)
        for piece in _pieces(rows, columns):
            source = floats.at[piece]
            spread = plgpu.Layout.WG_STRIDED(source.shape, vec_size=1 if math.prod(source.shape) == LINE else 2)
            self.patch[piece] = load(source, spread).astype(jnp.bfloat16)
        return (load(self.patch.at[:, at : at + STEP]) for at in steps)
