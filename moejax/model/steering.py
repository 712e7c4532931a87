"""`route`'s settings as edits of the routing points, and the rules that hold after any edit of those."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int32

from moejax.errors import MoejaxError
from moejax.kernels import NO_EXPERT, RouterConfig
from moejax.kernels.router import log_weights_of
from moejax.model.activations import At, Change
from moejax.model.points import IN_EXPERTS
from moejax.model.replay import Replayed
from moejax.model.routing import Steering

Stray = Int32[Array, "3"]  # a layer, how many experts it has, and an id that is none of them or else `NO_EXPERT`


def _replayed(recorded: Replayed, live: Array, at: At) -> Array:
    count = live.shape[-1]
    padding = (0, 0), (0, 0), (0, max(0, count - recorded.ids.shape[-1]))
    ids = jnp.pad(recorded.ids[..., :count], padding, constant_values=NO_EXPERT)
    return jnp.where(recorded.live[..., None], live, ids)


def _without_barred(ids: Array, at: At) -> Array:
    return jnp.where(jnp.take_along_axis(at.router_logits, ids, axis=-1) == -jnp.inf, NO_EXPERT, ids)


def _limited(limits: Array, ids: Array, at: At) -> Array:
    return jnp.where(jnp.arange(ids.shape[-1]) < limits[..., None], ids, NO_EXPERT)


def _within_top_p(router: RouterConfig, top_p: Array, ids: Array, at: At) -> Array:
    shares, places = jax.nn.softmax(log_weights_of(at.router_logits, ids, router)), jnp.arange(ids.shape[-1])
    own, other = shares[..., :, None], shares[..., None, :]
    ahead = (other > own) | ((other == own) & (places < places[:, None]))
    kept = (jnp.where(ahead, other, 0).sum(axis=-1) < top_p) | ~ahead.any(axis=-1) | (top_p == 1)
    return jnp.where(kept, ids, NO_EXPERT)


def _zero_in_empty_slots(x: Array, at: At) -> Array:
    return jnp.where(jnp.expand_dims(at.expert_ids == NO_EXPERT, range(3, x.ndim)), 0, x)


class Strays:
    """Takes out the ids that name no expert, which JAX would quietly read as the last one."""

    tokens: Bool[Array, "batch tokens"] | None = None
    example: Stray | None = None

    def __call__(self, ids: Array, at: At) -> Array:
        experts = at.router_logits.shape[-1]
        outside = (ids < NO_EXPERT) | (ids >= experts)
        found = jnp.where(outside.any(), ids.ravel()[outside.argmax()], NO_EXPERT)
        self.tokens, self.example = outside.any(axis=-1), jnp.array([at.layer, experts, found], jnp.int32)
        return jnp.where(outside, NO_EXPERT, ids)


def refuse_strays(strays: Sequence[Stray]) -> None:
    """Traced code cannot raise. There the token's logits are NaN."""
    for layer, experts, found in (np.asarray(stray) for stray in strays if not isinstance(stray, jax.core.Tracer)):
        if found != NO_EXPERT:
            raise MoejaxError(
                f"an edit of 'expert_ids' in layer {layer} gave the id {found}, outside -1 to {experts - 1}"
            )


def routed(
    edits: Sequence[Change],
    router: RouterConfig,
    steering: Steering | None,
    replay: Replayed | None,
    limits: Int32[Array, "batch tokens"],
    strays: Strays,
) -> list[Change]:
    """All the changes of a sparse layer, around the user's edits. `limits` says how many experts a token may take."""
    edited, limited = {point for point, _ in edits}, partial(_limited, limits)
    changes: list[Change] = []
    if replay is not None:
        changes.append(("expert_ids", partial(_replayed, replay)))
    if steering or "router_logits" in edited:
        changes.append(("expert_ids", _without_barred))
    changes.append(("expert_ids", limited))
    if steering:
        changes += [
            ("router_logits", lambda logits, at: jnp.where(steering.mask, -jnp.inf, logits + steering.bias)),
            ("expert_ids", partial(_within_top_p, router, steering.top_p)),
            ("expert_weights", lambda weights, at: jnp.where(steering.zero[at.expert_ids], 0, weights)),
        ]
    changes += edits
    if "expert_ids" in edited or replay is not None:
        changes += [("expert_ids", strays), ("expert_ids", limited)]
    return changes + [(point, _zero_in_empty_slots) for point in ("expert_weights", *IN_EXPERTS) if point in edited]
