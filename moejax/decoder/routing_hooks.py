"""`route`'s settings as hooks at the routing points, and the rules that hold after any edit of those."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int32

from moejax.decoder.routing import Replayed, Steering
from moejax.errors import MoejaxError
from moejax.kernels import NO_EXPERT
from moejax.kernels.router import log_weights_of
from moejax.kernels.shapes import require_shape
from moejax.nn.block import Runtime
from moejax.nn.context import At, Hook
from moejax.nn.points import IN_EXPERTS

InvalidId = Int32[Array, "3"]  # a layer, how many experts it has, and an id that is none of them or else `NO_EXPERT`


def _with_all_experts(expert_count: int, logits: Array, at: At) -> Array:
    require_shape("what the router gives", logits, (*at.ids.shape, expert_count))
    return logits


def _replayed(recorded: Replayed, live: Array, at: At) -> Array:
    count = live.shape[-1]
    padding = (0, 0), (0, 0), (0, max(0, count - recorded.ids.shape[-1]))
    ids = jnp.pad(recorded.ids[..., :count], padding, constant_values=NO_EXPERT)
    return jnp.where(recorded.live[..., None], live, ids)


def _without_masked(ids: Array, at: At) -> Array:
    return jnp.where(jnp.take_along_axis(at.router_logits, ids, axis=-1) == -jnp.inf, NO_EXPERT, ids)


def _limited(top_k: int, limits: Array, ids: Array, at: At) -> Array:
    if ids.shape[-1] > top_k:
        raise MoejaxError(
            f"a module chooses {ids.shape[-1]} experts, and ctx.top_k is {top_k}; `route(experts_per_token)` sets that"
        )
    return jnp.where(jnp.arange(ids.shape[-1]) < limits[..., None], ids, NO_EXPERT)


def _within_top_p(runtime: Runtime, top_p: Array, ids: Array, at: At) -> Array:
    formulas, places = runtime.formulas, jnp.arange(ids.shape[-1])
    shares = formulas.softmax(log_weights_of(at.router_logits, ids, runtime.config.router, formulas))
    own, other = shares[..., :, None], shares[..., None, :]
    ahead = (other > own) | ((other == own) & (places < places[:, None]))
    before = formulas.weighted_sum(ahead.swapaxes(-1, -2).astype(jnp.float32), shares)
    kept = (before < top_p) | ~ahead.any(axis=-1) | (top_p == 1)
    return jnp.where(kept, ids, NO_EXPERT)


def _zero_without_an_expert(x: Array, at: At) -> Array:
    return jnp.where(jnp.expand_dims(at.expert_ids == NO_EXPERT, range(3, x.ndim)), 0, x)


class IdCheck:
    """Takes out the ids that name no expert, which JAX would quietly read as the last one."""

    def __init__(self) -> None:
        self.is_needed = False  # even without an edit or a replay
        self.invalid_tokens: Bool[Array, "batch tokens"] | None = None
        self.examples: list[InvalidId] = []

    def __call__(self, expert_count: int, ids: Array, at: At) -> Array:
        outside = (ids < NO_EXPERT) | (ids >= expert_count)
        found = jnp.where(outside.any(), ids.ravel()[outside.argmax()], NO_EXPERT)
        self.invalid_tokens = outside.any(axis=-1)
        self.examples.append(jnp.array([at.layer, expert_count, found], jnp.int32))
        return jnp.where(outside, NO_EXPERT, ids)


def refuse_invalid_ids(examples: Sequence[InvalidId]) -> None:
    """Traced code cannot raise. There the token's logits are NaN."""
    for layer, experts, found in (np.asarray(each) for each in examples if not isinstance(each, jax.core.Tracer)):
        if found != NO_EXPERT:
            raise MoejaxError(
                f"an edit or a module at 'expert_ids' in layer {layer} gave the id {found}, outside -1 to {experts - 1}"
            )


def routing_hooks(
    edits: Sequence[Hook],
    runtime: Runtime,
    expert_count: int,
    top_k: int,
    steering: Steering | None,
    replayed: Replayed | None,
    limits: Int32[Array, "batch tokens"],
    id_check: IdCheck,
) -> list[Hook]:
    """All the hooks of a sparse layer, around the user's edits. `limits` says how many experts a token may take."""
    edited = {edit.point for edit in edits}
    limit = Hook("expert_ids", partial(_limited, top_k, limits))
    hooks = [Hook("router_logits", partial(_with_all_experts, expert_count))]
    if replayed is not None:
        hooks.append(Hook("expert_ids", partial(_replayed, replayed)))
    if steering or "router_logits" in edited:
        hooks.append(Hook("expert_ids", _without_masked))
    hooks.append(limit)
    if steering:
        hooks += [
            Hook("router_logits", lambda logits, at: jnp.where(steering.mask, -jnp.inf, logits + steering.bias)),
            Hook("expert_ids", partial(_within_top_p, runtime, steering.top_p)),
            Hook("expert_weights", lambda weights, at: jnp.where(steering.zero[at.expert_ids], 0, weights)),
        ]
    hooks += edits
    if id_check.is_needed or "expert_ids" in edited or replayed is not None:
        hooks += [Hook("expert_ids", partial(id_check, expert_count)), limit]
    return hooks + [
        Hook(point, _zero_without_an_expert) for point in ("expert_weights", *IN_EXPERTS) if point in edited
    ]
