"""Looking at what passes through the layers, from inside the compiled step."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array
from jaxtyping import Bool, Float, Float32, Int32

from moejax.parallel import Inside


class Routed(NamedTuple):
    """What a router made of each token. The logits are its own, before any steering."""

    expert_ids: Int32[Array, "batch tokens k"]
    weights: Float32[Array, "batch tokens k"]
    logits: Float32[Array, "batch tokens experts"]


class Activations(NamedTuple):
    """Of one layer. Whatever an observer does not use costs nothing."""

    real: Bool[Array, "batch tokens"]  # false for padding
    attention_input: Float32[Array, "batch tokens hidden"]
    heads: Float[Array, "batch tokens all_heads"]
    feed_forward_input: Float32[Array, "batch tokens hidden"]
    routed: Routed | None  # of a sparse layer
    inside: Inside | None  # if the observer asks
    output: Float32[Array, "batch tokens hidden"]


class Observer(NamedTuple):
    function: Callable[[Activations], Any]  # called for each layer; gives any pytree, or None
    looks_inside: bool = False  # the feed-forward part, which then runs unfused


NOTHING = Observer(lambda seen: None)
ROUTING = Observer(lambda seen: seen.routed)
