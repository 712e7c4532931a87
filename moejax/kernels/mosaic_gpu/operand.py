"""Weights as a GPU kernel receives and reads them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import BFloat16

from moejax.kernels.chunks import pad_to
from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_gpu.primitives import ROWS, STEP, load, round_up, window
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
        """With an expert axis."""
        if weight.ndim == 2:
            weight = jax.tree.map(lambda plane: plane[None], weight)
        if not isinstance(weight, PackedWeight):
            rows, columns = weight.shape[1:]
            row_multiple = ROWS if rows >= ROWS or columns < 2 * ROWS else 1  # a block copies 128 numbers at a time
            return cls((pad_to(weight, row_multiple, span if columns >= span else 2),), None, None, span)
        codes, fields = weight.planes
        runs = (codes.reshape(*codes.shape[:-1], ROWS, GPU_TILES.run_words),) if codes.size else ()
        return cls((fields, *runs), lookup_table(weight.format), weight.format, span)

    @property
    def _own_part(self) -> tuple[int, int]:
        """Of a tile of floats."""
        _, rows, columns = self.planes[0].shape
        return min(rows, ROWS), min(columns, self.span)

    def shared_space(self) -> Any:
        if self.format:
            return None if self.table is None else plgpu.SMEM(self.table.shape, jnp.uint32)
        is_whole = self._own_part == (ROWS, self.span)
        return None if is_whole else plgpu.SMEM((ROWS, self.span + _BANK_PADDING), jnp.bfloat16)

    def with_shared(self, shared: Any) -> "Operand":
        """Ready to be read."""
        if shared is None:
            return self
        shared[...] = self.table[...] if self.format else jnp.zeros(shared.shape, shared.dtype)
        return replace(self, table=shared) if self.format else replace(self, patch=shared)

    def windows(self, tile_and_span: Any) -> list[Any]:
        """For a pipeline over one expert's packed planes. Each of its steps fetches a span of one tile."""

        def of(plane: Any) -> Any:
            words = plane.shape[3:]
            return window((None, None, *words), lambda step: (*tile_and_span(step), *[0] * len(words)), swizzled=False)

        return list(map(of, self.planes))

    def unpack(self, target: Target, fields: Any, codes: Any = None) -> Steps:
        assert self.format
        return unpack_span(target, self.format, codes, fields, self.table)

    def read_span(self, target: Target, expert: Array | int, tile: Array, span: Array) -> Steps:
        """Straight from global memory."""
        if self.format:
            return self.unpack(target, *(plane.at[expert, tile, span] for plane in self.planes))
        (rows, columns), steps = self._own_part, range(0, self.span, STEP)
        floats = self.planes[0].at[expert, pl.ds(tile * rows, rows), pl.ds(span * columns, columns)]
        if self.patch is None:
            return (load(floats.at[:, at : at + STEP]).astype(jnp.bfloat16) for at in steps)
        spread = plgpu.Layout.WG_STRIDED((rows, columns), vec_size=1 if rows * columns % 256 else 2)
        self.patch[:rows, :columns] = load(floats, spread).astype(jnp.bfloat16)
        return (load(self.patch.at[:, at : at + STEP]) for at in steps)
