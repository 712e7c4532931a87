"""The two backward products on a GPU."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import BFloat16, Float, Float32, Int32

from moejax.kernels.chunks import pad_to
from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_gpu import generation
from moejax.kernels.mosaic_gpu.operand import Operand, span_of
from moejax.kernels.mosaic_gpu.primitives import (
    ROWS,
    STEP,
    SWIZZLE_WIDTH,
    add_product,
    launch,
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
    return sum_transposed(target, [(dy, weight)], tiles, jnp.float32)


def _add_transposed(
    target: Target, totals: list[Array], dy: Any, weight: Operand, expert: Array, span: Array, staged: Any, space: Any
) -> list[Array]:
    """A block's walk down the rows of one weight. Each of the totals has a strip of the span."""
    weight = weight.with_shared(space)
    pipelined = weight.format and generation(target) == "hopper"
    planes = [plane.at[expert] for plane in weight.planes] if pipelined else []
    windows = weight.windows(lambda step: (step, span), axes=2) if pipelined else []

    def add_rows(step: Any, gradients: Any, *fetched: Any) -> list[Array]:
        *words, totals = fetched
        steps = weight.unpack(target, *words) if pipelined else weight.read_span(target, expert, step[0], span)
        added = []
        for total in totals:
            stage(target, staged, jnp.concatenate([next(steps) for _ in range(total.shape[1] // STEP)], axis=1))
            added.append(add_product(target, total, gradients, staged))
        return added

    return plgpu.emit_pipeline(
        add_rows,
        grid=(dy.shape[1] // ROWS,),
        in_specs=[window((ROWS, ROWS), lambda step: (0, step)), *windows],
        max_concurrent_steps=2,
        init_carry=totals,
    )(dy, *planes)


def sum_transposed(
    target: Target, terms: Sequence[tuple[Float[Array, "tiles tokens _"], Weight]], tiles: TokenTiles, dtype: DTypeLike
) -> Float[Array, "tiles tokens columns"]:
    """The sum of each `dy @ weight`. A block has a tile of 64 tokens, and a span of columns.

    Here the weights are the right operand, which a tensor core can read from shared memory either way round. So they
    are unpacked just as in the forward product, and staged there.
    """
    dys, weights = [pad_to(dy.astype(jnp.bfloat16), ROWS) for dy, _ in terms], [weight for _, weight in terms]
    span, columns = span_of(weights, SWIZZLE_WIDTH), weights[0].shape[-1]
    operands, spans = [Operand.of(weight, span) for weight in weights], -(-columns // span)
    strip = min(span, _STRIP if generation(target) == "hopper" else SWIZZLE_WIDTH)  # mma needs it in registers again

    def kernel(place: list[Array], experts: Any, dy_refs: Any, weight_refs: list[Operand], *refs: Any) -> None:
        (tile, own_span), (result, staged) = place, refs
        expert = experts[tile]

        @pl.when(expert >= 0)
        def _() -> None:
            totals = [zeros(strip)] * (span // strip)
            for dy, weight in zip(dy_refs, weight_refs, strict=True):
                add = partial(_add_transposed, target, totals, dy.at[tile], weight, expert, own_span, staged)
                totals = pl.run_scoped(add, weight.shared_space())  # which the next weight then has for its own
            for index, total in enumerate(totals):
                store(result.at[tile, :, pl.ds(own_span * span + index * strip, strip)], total)

    return launch(
        target,
        "transposed_product",
        kernel,
        (len(tiles.owners), spans),
        jax.ShapeDtypeStruct((len(tiles.owners), ROWS, spans * span), dtype),
        [swizzled_space(strip)],
    )(tiles.owners, dys, operands)[..., :columns]


def sum_outer_products(
    target: Target,
    x: BFloat16[Array, "tiles tokens columns"],
    dy: BFloat16[Array, "tiles tokens rows"],
    tile_counts: Int32[Array, " experts"],
) -> Float32[Array, "experts rows columns"]:
    """A block walks over one expert's tiles of 64 tokens."""
    rows, columns = dy.shape[2], x.shape[2]
    if rows < min(ROWS, columns):  # only the columns of a result can be few
        return sum_outer_products(target, dy, x, tile_counts).swapaxes(1, 2)
    strip, kept = min(_STRIP, round_up(columns, SWIZZLE_WIDTH)), min(_STRIP, round_up(columns, 8))
    x, dy = pad_to(x, strip), pad_to(dy, ROWS)
    strips = x.shape[2] // strip

    def kernel(place: list[Array], edges: Any, x_ref: Any, dy_ref: Any, result: Any) -> None:
        expert, own_rows, own_strip = place
        first = edges[expert]

        def add_tile(_: Any, gradients: Any, inputs: Any, total: Array) -> Array:
            return add_product(target, total, gradients.transpose((1, 0)), inputs)

        total = plgpu.emit_pipeline(
            add_tile,
            grid=(edges[expert + 1] - first,),
            in_specs=[
                window((None, ROWS, ROWS), lambda step: (first + step, 0, own_rows)),
                window((None, ROWS, strip), lambda step: (first + step, 0, own_strip)),
            ],
            max_concurrent_steps=2,
            init_carry=zeros(strip),
        )(dy_ref, x_ref)
        store(result.at[expert, pl.ds(own_rows * ROWS, ROWS), pl.ds(own_strip * kept, kept)], total[:, :kept])

    return launch(
        target,
        "outer_products",
        kernel,
        (len(tile_counts), dy.shape[2] // ROWS, strips),
        jax.ShapeDtypeStruct((len(tile_counts), dy.shape[2], strips * kept), jnp.float32),
    )(jnp.cumulative_sum(tile_counts, include_initial=True), x, dy)[:, :rows, :columns]
