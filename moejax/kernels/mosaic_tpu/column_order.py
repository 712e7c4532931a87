"""A span's weights are unpacked in an order of their own. Activations are put into it, and gradients taken out."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import BFloat16, Bool

from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_tpu.launch import MOST_CORES, launch, live_first
from moejax.kernels.mosaic_tpu.matrix_unit import LANES
from moejax.kernels.mosaic_tpu.operands import largest_divisor, over_spans, span_columns
from moejax.kernels.mosaic_tpu.unpack import look_up
from moejax.quant import TPU_TILES
from moejax.quant.layouts import SPAN


def reorder(source: Any, result: Any, back: bool = False) -> None:
    """Inside a kernel, reorders columns from one reference into another, or in place.

    A span's order is that of a matrix of sublanes by steps, transposed. Gathers move any value exactly, whereas a
    product with a permutation would add a third to the FLOPs of a narrow expert, and several times that in float32.
    """
    steps, sublanes = TPU_TILES.steps.shape
    height, width = (steps, sublanes) if back else (sublanes, steps)  # of the source
    lanes = lax.broadcasted_iota(jnp.int32, (source.shape[0], LANES), 1)
    places = [lanes + first for first in range(0, SPAN, LANES)]
    origins = [(place & height - 1) * width + (place >> height.bit_length() - 1) for place in places]

    def move_span(span: Any, _: None) -> None:
        values = source[:, span_columns(span)].astype(jnp.float32)  # a gather takes 32 bits
        pieces = [values[:, first : first + LANES] for first in range(0, SPAN, LANES)]
        moved = [look_up(pieces, origin, axis=1) for origin in origins]
        result[:, span_columns(span)] = jnp.concatenate(moved, axis=1).astype(result.dtype)

    over_spans(source.shape[1] // SPAN, move_span, None)


def reorder_tiles(
    target: Target, x: BFloat16[Array, "tiles tokens columns"], live: Bool[Array, " tiles"]
) -> BFloat16[Array, "tiles tokens columns"]:
    """Tiles that are not live cost nothing, and hold garbage."""
    _, tokens, columns = x.shape
    parts = largest_divisor(columns // SPAN, MOST_CORES)
    visited, count = live_first(live)
    block = pl.BlockSpec((None, tokens, columns // parts), lambda part, step, visited: (visited[step], 0, part))
    return launch(
        target,
        "reorder_columns",
        lambda _, source, result: reorder(source, result),
        (visited,),
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(parts, count),
        in_specs=[block],
        out_specs=block,
    )(x)
