"""The gated delta rule, with the convolution and norms before it. Each key head works alone, with its value heads."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float32, Int32

from moejax.kernels.delta_rule.heads import Heads
from moejax.kernels.differentiation import run_differentiably
from moejax.kernels.dispatch import Kernels
from moejax.kernels.shapes import require_places, require_shape


class DeltaState(NamedTuple):
    """Float32 whatever the activations are: in 16 bits, a head that remembers for long would drift."""

    memory: Float32[Array, "batch key_heads group key value"]
    recent: Float32[Array, "batch key_heads taps-1 share"]  # the last tokens' channels, from before the convolution

    @classmethod
    def shapes(cls, heads: Heads, taps: int, batch: int) -> "DeltaState":
        sizes = (heads.group, heads.key_size, heads.value_size), (taps - 1, heads.channels // heads.count)
        return cls._make(jax.ShapeDtypeStruct((batch, heads.count, *own), jnp.float32) for own in sizes)


class DeltaInputs(NamedTuple):
    channels: Float32[Array, "batch tokens channels"]
    log_decays: Float32[Array, "batch tokens value_heads"]
    strengths: Float32[Array, "batch tokens value_heads"]


def _call(heads: Heads, run: Callable[..., Any], *arrays: Any) -> Any:
    return run(heads, *arrays)


def delta_rule(
    kernels: Kernels,
    heads: Heads,
    inputs: DeltaInputs,
    filters: Float32[Array, "taps channels"],
    state: DeltaState,
    starts: Int32[Array, " batch"],
    stops: Int32[Array, " batch"],
    slots: Int32[Array, " batch"] | None = None,
    firsts: Int32[Array, "batch tokens"] | None = None,
) -> tuple[Float32[Array, "batch tokens values"], DeltaState]:
    """The places are as in `attention`. A sequence's first token sees no state, whatever its slot holds.

    Rows that share a slot are neighbours, no shorter than the convolution, and full but for the last.
    """
    batch, tokens, _ = inputs.channels.shape
    require_shape("the convolution", filters, (len(filters), heads.channels))
    needed = DeltaState.shapes(heads, len(filters), batch if slots is None else len(state.memory))
    for array, like in zip(state, needed, strict=True):
        require_shape("the cache", array, like.shape)
    for array, width in zip(inputs, (heads.channels, *[heads.count * heads.group] * 2), strict=True):
        require_shape("the input", array, (batch, tokens, width))
    require_places(batch, tokens, starts, stops, slots, firsts)
    if not batch * tokens:
        return jnp.zeros((batch, tokens, heads.count * heads.group * heads.value_size), jnp.float32), state
    arrays = inputs, filters, state, starts, stops, slots, firsts
    return run_differentiably(kernels, "delta_rule", partial(_call, heads), *arrays)
