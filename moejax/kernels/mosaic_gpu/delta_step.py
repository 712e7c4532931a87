"""Gated DeltaNet between its two products, for one token in each row, in float32. Keys and values are a line long."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax import ShapeDtypeStruct as Shaped
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import BFloat16, Float32

from moejax.kernels.decode_layer import LayerSettings, Places
from moejax.kernels.delta_rule import Heads
from moejax.kernels.delta_rule.reference import NORM_EPSILON
from moejax.kernels.dispatch import Target
from moejax.kernels.mosaic_gpu.primitives import LINE, RESULT, launch, load, load_line, sigmoid, store, summed_line

Cues = Float32[Array, "rows key_heads members line"]  # each key head's query, its key, and then its values
_BY_KEY, _BY_VALUE = RESULT.reduce(1), RESULT.reduce(0)


def _value_head(heads: Heads, key_head: Array, member: Array) -> Array:
    return member * heads.count + key_head if heads.alternate else key_head * heads.group + member


def convolve(
    target: Target,
    heads: Heads,
    channels: Float32[Array, "splits room channels"],
    filters: Float32[Array, "channels taps"],
    recent: Float32[Array, "slots key_heads held share"],
    places: Places,
) -> tuple[Cues, Float32[Array, "slots key_heads held share"]]:
    """Convolves the channels, and normalises queries and keys. A block takes one line of channels."""
    held = recent.shape[2]

    def kernel(place: list[Array], recent_ref: Any, channels_ref: Any, filters_ref: Any, *refs: Any) -> None:
        (row, key_head, member), (starts, stops, slots, cues) = place, refs
        of_value = 2 * heads.count + _value_head(heads, key_head, member - 2)
        own = pl.ds(jnp.where(member < 2, member * heads.count + key_head, of_value) * LINE, LINE)

        @pl.when(stops[row] > starts[row])
        def _() -> None:
            kept = [recent_ref.at[slots[row], key_head, tap, pl.ds(member * LINE, LINE)] for tap in range(held)]
            tokens = [jnp.where(starts[row] >= held - tap, load_line(ref), 0.0) for tap, ref in enumerate(kept)]
            tokens.append(summed_line(channels_ref, row, own))
            total: Any = sum(x * load_line(filters_ref.at[own, tap]).astype(x.dtype) for tap, x in enumerate(tokens))
            for ref, token in zip(kept, tokens[1:], strict=True):
                ref[...] = token
            mixed = total * sigmoid(total)
            to_unit = lax.rsqrt((mixed * mixed).sum() + NORM_EPSILON) * jnp.where(member == 0, LINE**-0.5, 1.0)
            cues[row, key_head, member] = mixed * jnp.where(member < 2, to_unit, 1.0)

    grid = len(places.starts), heads.count, 2 + heads.group
    run = launch(target, "convolve", kernel, grid, Shaped((*grid, LINE), jnp.float32), in_place=True)
    return run(recent, channels, filters, places.starts, places.stops, places.slots)


class Gating(NamedTuple):
    """The products are in parts. Where one matrix gives both the strengths and the steps, `steps` is None."""

    gates: Float32[Array, "splits room values"]
    strengths: Float32[Array, "splits room _"]
    steps: Float32[Array, "splits room _"] | None
    rates: Float32[Array, " value_heads"]
    step_biases: Float32[Array, " value_heads"]
    norm: Float32[Array, " line"]


def _strength_and_decay(heads: Heads, refs: Gating, row: Array, key_head: Array, member: Array) -> tuple[Array, Array]:
    def summed(parts: Any, column: Array) -> Any:
        return sum(parts[split, row, column] for split in range(parts.shape[0]))

    head, joined = _value_head(heads, key_head, member), 2 * key_head * heads.group + member
    strength = summed(refs.strengths, joined if refs.steps is None else head)
    step = summed(refs.strengths, joined + heads.group) if refs.steps is None else summed(refs.steps, head)
    step += refs.step_biases[head]
    softplus = jnp.maximum(step, 0) + jnp.log(1 + jnp.exp(-jnp.abs(step)))
    return sigmoid(strength), jnp.exp(refs.rates[head] * softplus)


def recur_once(
    target: Target,
    cues: Cues,
    gating: Gating,
    memory: Float32[Array, "slots key_heads group key value"],
    places: Places,
    settings: LayerSettings,
) -> tuple[BFloat16[Array, "room values"], Float32[Array, "slots key_heads group key value"]]:
    """The delta rule, the norm and the gate. A block takes one value head, and has its whole memory in registers."""
    heads = settings.delta
    assert heads

    def spread(vector: Array, axis: int) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, (LINE, LINE), [axis]), RESULT)

    def kernel(place: list[Array], memory_ref: Any, cues_ref: Any, refs: Gating, *rest: Any) -> None:
        (row, key_head, member), (starts, stops, slots, hidden, passed) = place, rest
        own, live = pl.ds(_value_head(heads, key_head, member) * LINE, LINE), stops[row] > starts[row]

        @pl.when(live)
        def _step() -> None:
            query, key = (spread(load(cues_ref.at[row, key_head, kind], _BY_KEY), 0) for kind in range(2))
            strength, decay = _strength_and_decay(heads, refs, row, key_head, member)
            held = memory_ref.at[slots[row], key_head, member]
            left = jnp.where(starts[row] > 0, load(held), 0.0) * decay
            error = load(cues_ref.at[row, key_head, 2 + member], _BY_VALUE) - (left * key).sum(axis=0)
            written = left + key * spread(strength * error, 1)
            store(held, written)
            passed[...] = (written * query).sum(axis=0)  # through shared memory, to become a line
            values, gates = load_line(passed), summed_line(refs.gates, row, own)
            values *= lax.rsqrt((values * values).sum() / LINE + settings.norm_epsilon) * load_line(refs.norm)
            hidden[row, own] = (values * gates * sigmoid(gates)).astype(jnp.bfloat16)

        @pl.when(~live)
        def _idle() -> None:
            hidden[row, own] = jnp.zeros(LINE, jnp.bfloat16)

    return launch(
        target,
        "delta_step",
        kernel,
        (len(places.starts), heads.count, heads.group),
        Shaped(gating.gates.shape[1:], jnp.bfloat16),
        [plgpu.SMEM((LINE,), jnp.float32)],
        in_place=True,
    )(memory, cues, gating, places.starts, places.stops, places.slots)
