"""The two backward products on a GPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import BFloat16, Float, Float32, Int32

from moejax.kernels.chunks import pad_to
from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_gpu import generation
from moejax.kernels.mosaic_gpu.operand import Operand, span_of
from moejax.kernels.mosaic_gpu.primitives import (
    RIGHT,
    ROWS,
    STEP,
    SWIZZLE_WIDTH,
    add_product,
    launch,
    load,
    mma,
    round_up,
    stage,
    store,
    swizzled_space,
    window,
    zeros,
)
from moejax.kernels.tiles import TokenTiles
from moejax.quant import Weight

_STRIP = 128


def multiply_transposed(
    target: Target, dy: Float[Array, "tiles tokens rows"], tiles: TokenTiles, weight: Weight
) -> Float32[Array, "tiles tokens columns"]:
    """A block has 64 tokens and a span of columns, and walks down the rows.

    Here the weights are the right operand, which a tensor core can read from shared memory either way round. So they
    are unpacked just as in the forward product, and staged there.
    """
    span = span_of([weight], SWIZZLE_WIDTH)
    dy, operand, strip = pad_to(dy.astype(jnp.bfloat16), ROWS), Operand.of(weight, span), min(span, _STRIP)
    spans, pipelined = -(-weight.shape[-1] // span), operand.format and generation(target) == "hopper"

    def kernel(place: list[Array], experts: Any, dy_ref: Any, weight_ref: Operand, *refs: Any) -> None:
        (tile, part, own_span), (result, staged, space) = place, refs
        expert = experts[tile]

        @pl.when(expert >= 0)
        def _() -> None:
            ready = weight_ref.with_shared(space)
            planes = [plane.at[expert] for plane in ready.planes] if pipelined else []
            windows = ready.windows(lambda step: (step, own_span)) if pipelined else []

            def add_rows(step: Any, gradients: Any, *fetched: Any) -> list[Array]:
                *words, totals = fetched
                steps = ready.unpack(target, *words) if words else ready.read_span(target, expert, step[0], own_span)
                added = []
                for total in totals:
                    stage(target, staged, jnp.concatenate([next(steps) for _ in range(strip // STEP)], axis=1))
                    added.append(add_product(target, total, gradients, staged))
                return added

            totals = plgpu.emit_pipeline(
                add_rows,
                grid=(dy.shape[2] // ROWS,),
                in_specs=[window((ROWS, ROWS), lambda step: (part, step)), *windows],
                max_concurrent_steps=2,
                init_carry=[zeros(strip)] * (span // strip),
            )(dy_ref.at[tile], *planes)
            for index, total in enumerate(totals):
                store(result.at[tile, pl.ds(part * ROWS, ROWS), pl.ds(own_span * span + index * strip, strip)], total)

    return launch(
        target,
        "transposed_product",
        kernel,
        (len(dy), dy.shape[1] // ROWS, spans),
        jax.ShapeDtypeStruct((*dy.shape[:2], spans * span), jnp.float32),
        [swizzled_space(strip), operand.shared_space()],
    )(tiles.owners, dy, operand)[..., : weight.shape[-1]]


def sum_outer_products(
    target: Target,
    x: BFloat16[Array, "tiles tokens columns"],
    dy: BFloat16[Array, "tiles tokens rows"],
    tile_counts: Int32[Array, " experts"],
) -> Float32[Array, "experts rows columns"]:
    """A block walks over one expert's tiles. Tokens are made the last axis, which is the one that mma sums over."""
    rows, columns = dy.shape[2], x.shape[2]
    if rows < min(ROWS, columns):  # only the right operand can be narrow
        return sum_outer_products(target, dy, x, tile_counts).swapaxes(1, 2)
    strip = min(_STRIP, round_up(columns, 8))
    x, dy = pad_to(x, strip).swapaxes(1, 2), pad_to(dy, ROWS).swapaxes(1, 2)

    def kernel(place: list[Array], edges: Any, x_ref: Any, dy_ref: Any, result: Any) -> None:
        expert, own_rows, own_columns = place[0], pl.ds(place[1] * ROWS, ROWS), pl.ds(place[2] * strip, strip)

        def add_tile(tile: Any, total: Array) -> Array:
            inputs = load(x_ref.at[tile, own_columns].transpose((1, 0)), RIGHT)
            return mma(target, total, load(dy_ref.at[tile, own_rows]), inputs)

        result[expert, own_rows, own_columns] = lax.fori_loop(edges[expert], edges[expert + 1], add_tile, zeros(strip))

    return launch(
        target,
        "outer_products",
        kernel,
        (len(tile_counts), dy.shape[1] // ROWS, x.shape[1] // strip),
        jax.ShapeDtypeStruct((len(tile_counts), dy.shape[1], x.shape[1]), jnp.float32),
    )(jnp.cumulative_sum(tile_counts, include_initial=True), x, dy)[:, :rows, :columns]
