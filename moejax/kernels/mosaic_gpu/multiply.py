"""The inner loops of a GPU block: a few weight tiles times one tile of tokens.

Weights are the left operand, because that is the one which tensor cores take from registers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float32

from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_gpu.operands import Operand
from moejax.kernels.mosaic_gpu.primitives import (
    RIGHT,
    ROWS,
    STEP,
    SWIZZLE_WIDTH,
    SWIZZLED,
    load,
    mma,
    wgmma,
    zeros,
)
from moejax.quant.layouts import SPAN


class Stream(NamedTuple):
    """One tile of rows of one expert."""

    weight: Operand
    expert: Array
    tile: Array


def multiply_with_mma(
    target: Target, x: Any, streams: Sequence[Stream], first_span: Array, spans: int
) -> list[Float32[Array, "64 tokens"]]:
    """Loads straight into registers, on any card."""
    parts = 1 if any(stream.weight.format for stream in streams) else 2  # a whole span of floats would not fit there
    width = SPAN // parts

    def add_span(index: Any, totals: list[Array]) -> list[Array]:
        span = first_span * parts + index
        steps = (weight.read_span(target, expert, tile, span, width) for weight, expert, tile in streams)
        for step, operands in enumerate(zip(*steps, strict=True)):
            tokens = load(x.at[:, pl.ds(span * width + step * STEP, STEP)].transpose((1, 0)), RIGHT)
            totals = [mma(target, total, a, tokens) for total, a in zip(totals, operands, strict=True)]
        return totals

    return lax.fori_loop(0, spans * parts, add_span, [zeros(x.shape[0])] * len(streams))


def multiply_with_wgmma(
    target: Target, x: Any, streams: Sequence[Stream], first_span: Array, spans: int, stages: int
) -> list[Float32[Array, "64 tokens"]]:
    """Hopper: the copy engine fetches the next spans while this one is unpacked and multiplied."""
    planes = [plane.at[expert, tile] for weight, expert, tile in streams for plane in weight.planes]
    specs = [plgpu.BlockSpec((x.shape[0], SPAN), lambda index: (0, first_span + index), transforms=SWIZZLED)]
    for plane in planes:
        whole = (0,) * (len(plane.shape) - 1)
        specs.append(plgpu.BlockSpec((None, *plane.shape[1:]), lambda index, rest=whole: (first_span + index, *rest)))

    def accumulate(*totals: Any) -> list[Array]:
        def add_span(_: Any, tokens: Any, *staged: Any) -> None:
            unread = iter(staged)
            for (weight, _, _), total in zip(streams, totals, strict=True):
                steps = weight.unpack(target, *(next(unread) for _ in weight.planes))
                for at in range(0, SPAN, SWIZZLE_WIDTH):
                    a = jnp.concatenate([next(steps) for _ in range(SWIZZLE_WIDTH // STEP)], axis=1)
                    wgmma(target, total, a, tokens.at[:, at : at + SWIZZLE_WIDTH].transpose((1, 0)))
            plgpu.wgmma_wait(0)

        plgpu.emit_pipeline(add_span, grid=(spans,), in_specs=specs, max_concurrent_steps=stages)(x, *planes)
        return [total[...] for total in totals]

    return pl.run_scoped(accumulate, *[plgpu.ACC((ROWS, x.shape[0]))] * len(streams))
