"""Calling a Pallas TPU kernel whose blocks are chosen by prefetched integers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Bool, Int32

from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_tpu.chips import chip_of

MOST_CORES = 2  # a v4 or a v5p shares a grid's parallel axes between two


def live_first(live: Bool[Array, " items"]) -> tuple[Int32[Array, " items"], Int32[Array, ""]]:
    """The indices of the live items in order, and the length of a grid's axis that visits only those.

    That axis cannot be parallel. It is never empty: with nothing live, it visits the last item.
    """
    so_far = jnp.cumsum(live, dtype=jnp.int32)
    indices = (so_far[:-1] <= jnp.arange(len(live))[:, None]).sum(axis=1, dtype=jnp.int32)
    return indices, jnp.maximum(so_far[-1], 1)


def launch(
    target: Target,
    name: str,
    body: Callable[..., None],
    integers: Sequence[Array],
    results: Any,
    *,
    grid: tuple[int | Array, ...],
    in_order: int = 1,
    in_place: Mapping[int, int] | None = None,
    **blocks: Any,
) -> Callable[..., Any]:
    """Only the grid's last `in_order` axes may carry anything from one step to the next.

    `in_place` gives, by an operand's number, the result that overwrites it.
    """
    call = pl.pallas_call(
        body,
        results,
        grid_spec=pltpu.PrefetchScalarGridSpec(num_scalar_prefetch=len(integers), grid=grid, **blocks),
        input_output_aliases={len(integers) + operand: result for operand, result in (in_place or {}).items()},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel",) * (len(grid) - in_order) + ("arbitrary",) * in_order,  # type: ignore[arg-type]
            vmem_limit_bytes=chip_of(target).vmem_bytes,
        ),
        interpret=target.interpret,
        name=name,
    )
    return lambda *operands: call(*integers, *operands)
