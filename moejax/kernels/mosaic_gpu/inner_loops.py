"""What a block of the forward product spends its time on: a few tiles of weights times one tile of tokens.

Weights are the left operand, because that is the one which tensor cores take from registers.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float32

from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_gpu.operand import Operand
from moejax.kernels.mosaic_gpu.primitives import RIGHT, ROWS, STEP, SWIZZLE_WIDTH, load, mma, wgmma, window, zeros
from moejax.quant.layouts import SPAN


class Stream(NamedTuple):
    """One tile of rows of one expert."""

    weight: Operand
    expert: Array
    tile: Array


def multiply_with_mma(
    target: Target, x_parts: Sequence[Any], streams: Sequence[Stream], first_span: Array | int, spans: Array | int
) -> list[Float32[Array, "64 tokens"]]:
    """Loads straight into registers, on any card. The tokens are the sum of the parts."""
    width = streams[0].weight.span

    def add_span(index: Any, totals: list[Array]) -> list[Array]:
        span = first_span + index
        steps: list[Any] = []
        for weight, expert, tile in streams:
            own = weight.read_span(target, expert, tile, span)
            steps.append(own if weight.patch is None else list(own))  # the next stream may use the same patch
        for step, operands in enumerate(zip(*steps, strict=True)):
            columns = pl.ds(span * width + step * STEP, STEP)
            tokens = reduce(jnp.add, (load(x.at[:, columns].transpose((1, 0)), RIGHT) for x in x_parts))
            totals = [mma(target, total, a, tokens.astype(a.dtype)) for total, a in zip(totals, operands, strict=True)]
        return totals

    return lax.fori_loop(0, spans, add_span, [zeros(x_parts[0].shape[0])] * len(streams))


def multiply_with_wgmma(
    target: Target, x: Any, streams: Sequence[Stream], first_span: Array, spans: int, stages: int
) -> list[Float32[Array, "64 tokens"]]:
    """Hopper: the copy engine fetches the next spans while this one is unpacked and multiplied."""
    planes = [plane.at[expert, tile] for weight, expert, tile in streams for plane in weight.planes]
    windows = [window((x.shape[0], SPAN), lambda step: (0, first_span + step))]
    for stream in streams:
        windows += stream.weight.windows(lambda step: (first_span + step,), axes=1)

    def accumulate(*totals: Any) -> list[Array]:
        def add_span(_: Any, tokens: Any, *staged: Any) -> None:
            unread = iter(staged)
            for (weight, _, _), total in zip(streams, totals, strict=True):
                steps = weight.unpack(target, *(next(unread) for _ in weight.planes))
                for at in range(0, SPAN, SWIZZLE_WIDTH):
                    a = jnp.concatenate([next(steps) for _ in range(SWIZZLE_WIDTH // STEP)], axis=1)
                    wgmma(target, total, a, tokens.at[:, at : at + SWIZZLE_WIDTH].transpose((1, 0)))
            plgpu.wgmma_wait(0)

        plgpu.emit_pipeline(add_span, grid=(spans,), in_specs=windows, max_concurrent_steps=stages)(x, *planes)
        return [total[...] for total in totals]

    return pl.run_scoped(accumulate, *[plgpu.ACC((ROWS, x.shape[0]))] * len(streams))
