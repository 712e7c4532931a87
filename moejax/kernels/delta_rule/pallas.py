"""The reference's chunks, with one kernel in place of its loop. All else is batched products, which XLA runs."""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from moejax.kernels.delta_rule import DeltaInputs, DeltaState, Heads, reference
from moejax.kernels.delta_rule.recurrence import Chains, Chunks, carry_rows, rounded_product
from moejax.kernels.dispatch import Target

_WIDEST_KEY = 256


def decline(
    target: Target, heads: Heads, inputs: DeltaInputs, filters: Array, state: DeltaState, *_: object
) -> str | None:
    if heads.key_size > _WIDEST_KEY:
        return f"the key size is {heads.key_size}, over {_WIDEST_KEY}"
    rows, tokens = inputs.channels.shape[:2]
    memories = max(len(state.memory), rows * -(-tokens // reference.CHUNK))
    too_many = tokens > 1 and memories * math.prod(state.memory.shape[1:]) > 2**31
    return f"the memories of {memories:,} chunks or slots would overflow 32-bit offsets" if too_many else None


def has_gradient(target: Target, *operands: Any) -> bool:
    """Only generating has slots."""
    *_, slots, _firsts = operands
    return slots is None


def _chains(slots: Array, starts: Array, live: Array) -> Chains:
    continues = reference.continuing_rows(slots, live)
    chain = jnp.cumsum(~continues)
    lengths = (chain[:, None] == chain).sum(axis=1, dtype=jnp.int32)
    return Chains(slots, jnp.where(live & ~continues, lengths, 0), (starts == 0).astype(jnp.int32))


def _recur(
    target: Target, memory: Array, prepared: reference.Prepared, starts: Array, live: Array, slots: Array | None
) -> tuple[Array, Array]:
    def by_value_head(array: Array, dtype: Any = jnp.float32) -> Array:
        return lax.collapse(array, 2, 4).astype(dtype)

    reads = rounded_product("...ij,...jk->...ik", prepared.solver, prepared.from_start * prepared.keys)
    chunks = Chunks(
        decays=by_value_head(prepared.from_start[..., -1, 0]),
        reads=by_value_head(reads, jnp.bfloat16),
        writes=by_value_head(prepared.to_end * prepared.keys, jnp.bfloat16),
        values=by_value_head(rounded_product("...jv,...ij->...vi", prepared.values, prepared.solver)),
    )
    old = lax.collapse(memory, 1, 3)
    if slots is None:
        new, *carried = carry_rows(target, reference.where_rows(live & (starts > 0), old, 0), chunks)
        new = reference.where_rows(live, new, old)
    else:
        new, *carried = target.pallas.carry_memory(target, old, _chains(slots, starts, live), chunks)

    before, updates = (array.reshape(*prepared.solver.shape[:4], *array.shape[3:]) for array in carried)
    recalled = prepared.from_start * rounded_product("bchtk,bchgvk->bchgtv", prepared.queries[:, :, :, 0], before)
    results = recalled + rounded_product("...ij,...vj->...iv", prepared.scores, updates)
    return new.reshape(memory.shape), reference.where_rows(live, results, 0)


def run(
    target: Target, heads: Heads, inputs: DeltaInputs, filters: Array, state: DeltaState, *places: Any
) -> tuple[Array, DeltaState]:
    starts, stops, slots, firsts = places
    # A single token has no loop to save, and would fill no tensor core.
    recur = reference.by_loop if inputs.channels.shape[1] == 1 else partial(_recur, target)
    return reference.run(heads, inputs, filters, state, starts, stops, slots, firsts, recur)
