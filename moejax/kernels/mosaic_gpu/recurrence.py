"""The delta rule's way through its chunks, on a GPU. A block keeps 64 values of one head's memory in registers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moejax.kernels.chunks import pad_to
from moejax.kernels.delta_rule.recurrence import Carried, Chains, Chunks, Memory
from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_gpu.primitives import (
    LINE,
    RIGHT,
    ROWS,
    SWIZZLE_WIDTH,
    launch,
    load,
    load_transposed,
    mma,
    store,
    store_transposed,
    window,
    zeros,
)

_FEWEST_TOKENS = 32  # of which Mosaic copies a swizzled block on any card


def _in_whole_blocks(chunks: Chunks) -> Chunks:
    """Pads to whole blocks, and puts the chunks of all rows on one axis."""
    reads, writes = (pad_to(cues, _FEWEST_TOKENS, SWIZZLE_WIDTH) for cues in (chunks.reads, chunks.writes))
    extras = None if chunks.extras is None else pad_to(chunks.extras, ROWS, SWIZZLE_WIDTH)
    padded = Chunks(chunks.decays, reads, writes, pad_to(chunks.values, ROWS, _FEWEST_TOKENS), extras)
    return jax.tree.map(lambda array: lax.collapse(array, 0, 2), padded)


def carry_memory(target: Target, memory: Memory, chains: Chains, chunks: Chunks, reverse: bool = False) -> Carried:
    """As `delta_rule/recurrence.py` defines it. The products are small, so mma serves on every card."""
    (rows, per_row, heads, real_values, real_tokens), real_keys = chunks.values.shape, memory.shape[2]
    chunks = _in_whole_blocks(chunks)
    (values, tokens), keys = chunks.values.shape[2:], chunks.reads.shape[3]

    def kernel(place: list[Array], memory_ref: Any, chain: Chains, refs: Chunks, before: Any, updates: Any) -> None:
        row, head, part = place
        count, own_values = chain.lengths[row] * per_row, pl.ds(part * ROWS, ROWS)

        def chunk_at(step: Array) -> Array:
            return row * per_row + (count - 1 - step if reverse else step)

        def advance(step: Any, reads: Any, writes: Any, given: Any, held: Array) -> Array:
            own, rounded = (chunk_at(step[0]), head, own_values), held.astype(jnp.bfloat16)
            recalled = mma(target, zeros(tokens), rounded, load(reads.transpose((1, 0)), RIGHT))
            update = (load(given) - recalled).astype(jnp.bfloat16)
            kept = held * refs.decays[own[:2]]
            if refs.extras is not None:
                kept += load(refs.extras.at[own]).astype(jnp.float32)
            store(before.at[own], rounded)
            store(updates.at[own], update)
            return mma(target, kept, update, load(writes, RIGHT))

        @pl.when(count > 0)
        def _() -> None:
            own = memory_ref.at[chain.slots[row], head, :, own_values]
            by_token = window((None, None, tokens, keys), lambda step: (chunk_at(step), head, 0, 0))
            by_value = window((None, None, ROWS, tokens), lambda step: (chunk_at(step), head, part, 0), swizzled=False)
            held = plgpu.emit_pipeline(
                advance,
                grid=(count,),
                in_specs=[by_token, by_token, by_value],
                max_concurrent_steps=2 if keys <= LINE else 1,  # to fit in a small card's shared memory
                init_carry=jnp.where(chain.fresh[row] == 0, load_transposed(own), zeros(keys)),
            )(refs.reads, refs.writes, refs.values)
            store_transposed(own, held)

    results = [jax.ShapeDtypeStruct((rows * per_row, heads, values, width), jnp.bfloat16) for width in (keys, tokens)]
    carry = launch(target, "carry_memory", kernel, (rows, heads, values // ROWS), results, in_place=True)
    results, memory = carry(pad_to(memory, SWIZZLE_WIDTH, ROWS), chains, chunks)
    before, updates = (array.reshape(rows, per_row, heads, values, -1)[..., :real_values, :] for array in results)
    return memory[..., :real_keys, :real_values], before[..., :real_keys], updates[..., :real_tokens]
