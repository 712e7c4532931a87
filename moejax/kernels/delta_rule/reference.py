"""The chunked form. Only the memory passes between chunks, so a gradient keeps one for each, and none for a token."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from moejax.kernels.chunks import pad_to
from moejax.kernels.delta_rule import DeltaInputs, DeltaState, Heads
from moejax.quant.triangular import unit_lower_inverse

CHUNK = 64
NORM_EPSILON = 1e-6  # kNormEpsilon in native/loops/recur.h
_sum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


class Prepared(NamedTuple):
    """All that does not depend on the memory. Axes are [..., key heads, group, tokens, ...]."""

    queries: Array  # with a group of one
    keys: Array
    values: Array
    from_start: Array  # how much of the memory is left at each token
    to_end: Array  # how much of each token's update is left after the last
    solver: Array  # from the tokens' errors to their updates
    scores: Array


def where_rows(chosen: Array, new: Array, old: Array | int) -> Array:
    return jnp.where(jnp.expand_dims(chosen, range(1, new.ndim)), new, old)


def continuing_rows(slots: Array, live: Array) -> Array:
    """Which rows continue the sequence of the row before."""
    return live & jnp.roll(live, 1) & (slots == jnp.roll(slots, 1)) & (jnp.arange(len(slots)) > 0)


def _convolved(
    channels: Array, filters: Array, kept: Array, positions: Array, counts: Array, slots: Array | None
) -> tuple[Array, Array]:
    """Returns the convolved channels, which are [batch, tokens, heads, share], and what `kept` becomes."""
    (batch, tokens), held, live = positions.shape, len(filters) - 1, counts > 0
    own = jnp.arange(batch) if slots is None else slots
    continues = continuing_rows(own, live)
    before = jnp.where(positions[:, :1, None, None] > 0, kept[own], 0).swapaxes(1, 2)
    if slots is not None and tokens >= held:
        before = jnp.where(continues[:, None, None, None], jnp.roll(channels[:, -held:], 1, axis=0), before)
    line = jnp.concatenate([before, channels], axis=1)
    total: Any = sum(
        jnp.where((positions >= held - tap)[..., None, None], line[:, tap : tap + tokens], 0) * filters[tap]
        for tap in range(held + 1)
    )
    last = jax.vmap(lambda row, count: lax.dynamic_slice_in_dim(row, count, held))(line, counts).swapaxes(1, 2)
    ends = jnp.where(live & ~jnp.roll(continues, -1), own, len(kept))
    return jax.nn.silu(total), kept.at[ends].set(last, mode="drop")


def _chunked(array: Array) -> Array:
    """From [batch, tokens, heads, group, ...] to [batch, chunks, heads, group, tokens, ...]."""
    size = min(array.shape[1], CHUNK)
    whole = pad_to(array, size, *[1] * (array.ndim - 2))
    return jnp.moveaxis(whole.reshape(len(array), -1, size, *array.shape[2:]), 2, 4)


def _unit(x: Array) -> Array:
    return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + NORM_EPSILON)


@jax.checkpoint
def _prepared(
    queries: Array, keys: Array, values: Array, log_decays: Array, strengths: Array, begins: Array
) -> Prepared:
    queries, keys, tokens = _unit(queries) * queries.shape[-1] ** -0.5, _unit(keys), begins.shape[-1]
    sequence, below = jnp.cumsum(begins, axis=-1), jnp.tri(tokens, k=-1, dtype=bool)
    visible = (sequence[..., :, None] == sequence[..., None, :]) & jnp.tri(tokens, dtype=bool)
    # Summed for each pair: a difference of running sums loses digits, and overflows above the diagonal.
    decays = jnp.exp(jnp.cumsum(jnp.where(below, log_decays[..., None], 0), axis=-2)) * visible
    solver = strengths[..., None, :]
    if tokens > 1:  # a series in place of the inverse would diverge once a token repeats
        solver *= unit_lower_inverse(strengths[..., None] * _sum("...iw,...jw->...ij", keys, keys) * decays)
    from_start = jnp.exp(jnp.cumsum(log_decays, axis=-1)) * (sequence == 0)
    scores = _sum("...iw,...jw->...ij", queries, keys) * decays
    return Prepared(queries, keys, values, from_start[..., None], decays[..., -1, :, None], solver, scores)


@jax.checkpoint
def _advanced(memory: Array, chunk: Prepared) -> tuple[Array, Array]:
    def recalled(cues: Array) -> Array:
        return chunk.from_start * _sum("bhtk,bhgkv->bhgtv", cues[:, :, 0], memory)

    updates = _sum("...ij,...jv->...iv", chunk.solver, chunk.values - recalled(chunk.keys))
    results = recalled(chunk.queries) + _sum("...ij,...jv->...iv", chunk.scores, updates)
    written = _sum("bhtk,bhgtv->bhgkv", chunk.keys[:, :, 0], chunk.to_end * updates)
    return chunk.from_start[..., -1:, :] * memory + written, results


def _through_rows(memory: Array, chunks: Prepared, starts: Array, live: Array) -> tuple[Array, Array]:
    """Rows that have nothing to do with each other. A slot is cleared by selecting, since it may hold NaN."""
    memory = where_rows(live & (starts > 0), memory, 0)
    memory, results = lax.scan(_advanced, memory, jax.tree.map(lambda array: array.swapaxes(0, 1), chunks))
    return memory, results.swapaxes(0, 1)


def _through_slots(memory: Array, slots: Array, chunks: Prepared, starts: Array, live: Array) -> tuple[Array, Array]:
    """Rows of one token never continue each other, so they go together."""

    def step(memory: Array, rows: Any) -> tuple[Array, Array]:
        slots, chunks, starts, live = rows
        own, results = _through_rows(memory[slots], chunks, starts, live)
        return memory.at[jnp.where(live, slots, len(memory))].set(own, mode="drop"), results

    axis = int(chunks.keys.shape[-2] > 1)
    memory, results = lax.scan(
        step, memory, jax.tree.map(lambda a: jnp.expand_dims(a, axis), (slots, chunks, starts, live))
    )
    return memory, lax.collapse(results, 0, 2)


def by_loop(memory: Array, chunks: Prepared, starts: Array, live: Array, slots: Array | None) -> tuple[Array, Array]:
    if slots is not None:
        return _through_slots(memory, slots, chunks, starts, live)
    after, results = _through_rows(memory, chunks, starts, live)
    return where_rows(live, after, memory), results


def run(
    heads: Heads,
    inputs: DeltaInputs,
    filters: Array,
    state: DeltaState,
    starts: Array,
    stops: Array,
    slots: Array | None,
    firsts: Array | None,
    recur: Callable[..., tuple[Array, Array]] = by_loop,
) -> tuple[Array, DeltaState]:
    (batch, tokens, _), parts, size = inputs.channels.shape, heads.count, heads.key_size
    places, live = starts[:, None] + jnp.arange(tokens), stops > starts
    real, positions = (places < stops[:, None])[..., None, None], places if firsts is None else places - firsts
    # Padding neither decays nor writes.
    channels = jnp.where(real, heads.parted_channels(inputs.channels, parts), 0)
    log_decays, strengths = (jnp.where(real, heads.parted(gates, parts), 0) for gates in inputs[1:])
    filters = heads.parted_channels(filters, parts)
    mixed, recent = _convolved(channels, filters, state.recent, positions, stops - starts, slots)
    queries, keys, values = jnp.split(jnp.where(real, mixed, 0)[:, :, :, None], [size, 2 * size], axis=-1)
    values, begins = values.reshape(batch, tokens, parts, heads.group, -1), real & (positions == 0)[..., None, None]
    chunks = _prepared(*map(_chunked, (queries, keys, values, log_decays, strengths, begins)))
    memory, results = recur(state.memory, chunks, starts, live, slots)
    results = jnp.moveaxis(results, 4, 2).reshape(batch, -1, parts, heads.group * heads.value_size)
    return heads.joined(results[:, :tokens]), DeltaState(memory, recent)
