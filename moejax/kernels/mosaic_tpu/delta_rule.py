"""The delta rule's recurrence on a TPU. A head's memory stays in VMEM while its chunks stream past."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from moejax.kernels.delta_rule.recurrence import Carried, Chains, Chunks, Memory
from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_tpu.launch import launch, live_first
from moejax.kernels.mosaic_tpu.matrix_unit import LANES, dot
from moejax.kernels.mosaic_tpu.operands import largest_divisor

# One head's products wait for each other, so a step takes several heads: up to so many memories of 128 x 128.
_MOST_HEADS = 4


def carry_memory(target: Target, memory: Memory, chains: Chains, chunks: Chunks, reverse: bool = False) -> Carried:
    """`delta_rule/recurrence.py` gives the meaning."""
    rows, chunk_count, heads, value_size, tokens = chunks.values.shape
    key_size = memory.shape[2]
    together = largest_divisor(heads, max(1, _MOST_HEADS // (-(-key_size // LANES) * -(-value_size // LANES))))

    # For each row, the first row of its chain, and how many of the chain's rows are left from this one on.
    numbers = jnp.arange(rows, dtype=jnp.int32)
    leaders = lax.cummax(jnp.where(chains.lengths > 0, numbers, 0))
    left = leaders + chains.lengths[leaders] - numbers
    visited, count = live_first(left > 0)

    def kernel(visited: Any, _slots: Any, lengths: Any, left: Any, fresh: Any, *refs: Any) -> None:
        old, chunk, new, before, updates, carried = refs
        row, step = visited[pl.program_id(1)], pl.program_id(2)

        @pl.when((lengths[row] > 0) & (step == 0))
        def _begin() -> None:
            for head in range(together):
                carried[head] = jnp.where(fresh[row] != 0, 0, old[head].T)

        for head in range(together):
            state = carried[head]
            update = chunk.values[head] - dot(state, chunk.reads[head], summed=(1, 1))
            before[head], updates[head] = state.astype(before.dtype), update.astype(updates.dtype)
            state = chunk.decays[head] * state + dot(update, chunk.writes[head])
            carried[head] = state if chunk.extras is None else state + chunk.extras[head].astype(jnp.float32)

        @pl.when((left[row] == 1) & (step == chunk_count - 1))
        def _end() -> None:
            for head in range(together):
                new[head] = carried[head].T

        @pl.when(left[row] <= 0)  # there is no chain at all, but the block is written back all the same
        def _keep() -> None:
            new[...] = old[...]

    def of_chunk(block: Any, visit: Any, step: Any, visited: Any, *_: Any) -> tuple[Any, ...]:
        return visited[visit], chunk_count - 1 - step if reverse else step, block, 0, 0

    def of_slot(block: Any, visit: Any, _step: Any, visited: Any, slots: Any, *_: Any) -> tuple[Any, ...]:
        return slots[visited[visit]], block, 0, 0

    def by_chunk(array: Any) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, together, *array.shape[3:]), of_chunk)

    # A line of lanes for each decay, since scalar memory could not hold those of a long sequence.
    chunks = chunks._replace(
        decays=jnp.broadcast_to(chunks.decays[..., None, None], (*chunks.decays.shape, 1, key_size))
    )
    slots = jnp.where(left > 0, chains.slots[leaders], 0)
    by_slot = pl.BlockSpec((None, together, key_size, value_size), of_slot)
    kept = [
        jax.ShapeDtypeStruct((rows, chunk_count, heads, value_size, size), jnp.bfloat16) for size in (key_size, tokens)
    ]
    return launch(
        target,
        "carry_memory",
        kernel,
        (visited, slots, chains.lengths, left, chains.fresh),
        (jax.ShapeDtypeStruct(memory.shape, memory.dtype), *kept),
        grid=(heads // together, count, chunk_count),
        in_order=2,
        in_place={0: 0},
        in_specs=[by_slot, jax.tree.map(by_chunk, chunks)],
        out_specs=(by_slot, *map(by_chunk, kept)),
        scratch_shapes=[pltpu.VMEM((together, value_size, key_size), jnp.float32)],
    )(memory, chunks)
