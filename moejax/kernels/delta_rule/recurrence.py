"""The one part of the chunked delta rule that must go chunk by chunk, which is therefore an accelerator's kernel.

For each head, with the memory M turned so that it is [value, key], a chunk does this:

    updates = values - M @ reads.T
    M = decay * M + updates @ writes + extras

Products round their operands to bfloat16. Sums and the memory are float32. The gradient is a recurrence of the very
same form, from the last chunk to the first, so one kernel serves both.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import BFloat16, Float32, Int32

from moejax.kernels.dispatch import Target, kernel_settings

Memory = Float32[Array, "slots heads key value"]
Carried = tuple[
    Memory,  # after each chain. Other slots stay as they are
    BFloat16[Array, "rows chunks heads value key"],  # M as each chunk finds it
    BFloat16[Array, "rows chunks heads value tokens"],  # its updates
]  # for a row in no chain, the last two are garbage


class Chains(NamedTuple):
    """A chain is some neighbouring rows that take one slot's memory through all their chunks in turn.

    No two have the same slot. In reverse, each is a single row.
    """

    slots: Int32[Array, " rows"]
    lengths: Int32[Array, " rows"]  # in rows, at a chain's first one. Otherwise 0
    fresh: Int32[Array, " rows"]  # 1 if it starts from zeros, whatever the slot holds


class Chunks(NamedTuple):
    decays: Float32[Array, "rows chunks heads"]
    reads: BFloat16[Array, "rows chunks heads tokens key"]
    writes: BFloat16[Array, "rows chunks heads tokens key"]
    values: Float32[Array, "rows chunks heads value tokens"]
    extras: BFloat16[Array, "rows chunks heads value key"] | None = None


def rounded_product(subscripts: str, a: Array, b: Array) -> Float32[Array, "..."]:
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return jnp.einsum(subscripts, a, b, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)


def _carry(target: Target, memory: Memory, chunks: Chunks, reverse: bool = False) -> Carried:
    numbers = jnp.arange(len(memory), dtype=jnp.int32)
    with kernel_settings():
        chains = Chains(numbers, jnp.ones_like(numbers), jnp.zeros_like(numbers))
        return target.pallas.carry_memory(target, memory, chains, chunks, reverse)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def carry_rows(target: Target, memory: Memory, chunks: Chunks) -> Carried:
    """Runs the recurrence with each row as a chain of its own, whose slot is the row's number."""
    return _carry(target, memory, chunks)


def _forward(target: Target, memory: Memory, chunks: Chunks) -> tuple[Carried, Any]:
    carried = _carry(target, memory, chunks)
    return carried, (chunks.decays, chunks.reads, chunks.writes, *carried[1:])


def _backward(target: Target, kept: Any, gradients: Carried) -> tuple[Memory, Chunks]:
    decays, reads, writes, before, updates = kept
    d_last, d_before, d_updates = gradients
    mirrored = Chunks(decays, -writes, -reads, d_updates.astype(jnp.float32), d_before)
    d_first, d_after, d_values = _carry(target, d_last, mirrored, reverse=True)
    return d_first, Chunks(
        decays=(d_after.astype(jnp.float32) * before.astype(jnp.float32)).sum(axis=(-2, -1)),
        reads=-rounded_product("...vt,...vk->...tk", d_values, before).astype(jnp.bfloat16),
        writes=rounded_product("...vt,...vk->...tk", updates, d_after).astype(jnp.bfloat16),
        values=d_values.astype(jnp.float32),
    )


carry_rows.defvjp(_forward, _backward)
