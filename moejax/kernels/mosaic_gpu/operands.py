"""Weights as a GPU kernel receives and reads them."""

from collections.abc import Iterator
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
from moejax.kernels.mosaic_gpu.primitives import ROWS, STEP, load
from moejax.kernels.mosaic_gpu.unpack import lookup_table, unpack_span
from moejax.quant import GPU_TILES, BlockFormat, PackedWeight, Weight
from moejax.quant.layouts import SPAN


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Operand:
    """Inside a kernel, the arrays are references."""

    planes: tuple[Any, ...]  # floats; or field words, then code words if there are any
    table: Any
    format: BlockFormat | None = field(metadata={"static": True})

    @classmethod
    def of(cls, weight: Weight) -> "Operand":
        """With an expert axis, in whole tiles and spans."""
        if weight.ndim == 2:
            weight = jax.tree.map(lambda plane: plane[None], weight)
        if not isinstance(weight, PackedWeight):
            return cls((pad_to(weight, ROWS, SPAN),), None, None)
        codes, fields = weight.planes
        runs = (codes.reshape(*codes.shape[:-1], ROWS, GPU_TILES.run_words),) if codes.size else ()
        return cls((fields, *runs), lookup_table(weight.format), weight.format)

    def table_space(self) -> Any:
        return None if self.table is None else plgpu.SMEM(self.table.shape, jnp.uint32)

    def with_table_in(self, shared: Any) -> "Operand":
        if shared is not None:
            shared[...] = self.table[...]
        return replace(self, table=shared)

    def unpack(self, target: Target, fields: Any, codes: Any = None) -> Iterator[BFloat16[Array, "64 16"]]:
        assert self.format
        return unpack_span(target, self.format, codes, fields, self.table)

    def read_span(
        self, target: Target, expert: Array, tile: Array, span: Array, width: int = SPAN
    ) -> Iterator[BFloat16[Array, "64 16"]]:
        """Straight from global memory. Only floats come in spans of another width."""
        if self.format:
            return self.unpack(target, *(plane.at[expert, tile, span] for plane in self.planes))
        rows = self.planes[0].at[expert, pl.ds(tile * ROWS, ROWS)]
        columns = (pl.ds(span * width + at, STEP) for at in range(0, width, STEP))
        return (load(rows.at[:, step]).astype(jnp.bfloat16) for step in columns)
