"""The gated delta rule, with the convolution and norms before it. Each key head works alone, with its value heads."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float32, Int32

from moejax.kernels.dispatch import Kernels
from moejax.kernels.reference_gradient import with_reference_gradient
from moejax.kernels.shapes import require_places, require_shape

OPERATION = "delta_rule"


class DeltaState(NamedTuple):
    """Float32 whatever the activations are: in 16 bits, a head that remembers for long would drift."""

    memory: Float32[Array, "batch key_heads group key value"]
    recent: Float32[Array, "batch key_heads taps-1 channels"]  # the last tokens, from before the convolution


class DeltaInputs(NamedTuple):
    channels: Float32[Array, "batch tokens key_heads channels"]  # a query, a key, and then the group's values
    log_decays: Float32[Array, "batch tokens key_heads group"]
    strengths: Float32[Array, "batch tokens key_heads group"]


def _call(run: Callable[..., Any], *operands: Any) -> Any:
    return run(*operands)


def delta_rule(
    kernels: Kernels,
    inputs: DeltaInputs,
    filters: Float32[Array, "key_heads taps channels"],
    state: DeltaState,
    starts: Int32[Array, " batch"],
    stops: Int32[Array, " batch"],
    slots: Int32[Array, " batch"] | None = None,
    firsts: Int32[Array, "batch tokens"] | None = None,
) -> tuple[Float32[Array, "batch tokens key_heads group value"], DeltaState]:
    """The places are as in `attention`. A sequence's first token sees no state, whatever its slot holds.

    Rows that share a slot are neighbours, no shorter than the convolution, and full but for the last.
    """
    (batch, tokens, heads, channels), taps = inputs.channels.shape, filters.shape[1]
    sequences, (group, key, value) = batch if slots is None else len(state.memory), state.memory.shape[-3:]
    require_shape("the convolution", filters, (heads, taps, channels))
    require_shape("the cache", state.memory, (sequences, heads, group, key, value))
    require_shape("the cache", state.recent, (sequences, heads, taps - 1, channels))
    require_shape("the array of channels", inputs.channels, (batch, tokens, heads, 2 * key + group * value))
    for gates in inputs[1:]:
        require_shape("the array of gates", gates, (batch, tokens, heads, group))
    require_places(batch, tokens, starts, stops, slots, firsts)
    if not batch * tokens:
        return jnp.zeros((batch, tokens, heads, group, value), jnp.float32), state
    return with_reference_gradient(kernels, OPERATION, _call, inputs, filters, state, starts, stops, slots, firsts)
