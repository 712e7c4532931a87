"""The two ways in which tokens meet experts on other devices. Both run inside `shard_map`, and drop nothing.

The ids in their `choice` are not experts but places in the stacks, numbered across all devices. Each device holds
`room` places.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Float32

from moejax.kernels import NO_EXPERT, ExpertChoice
from moejax.parallel.mesh import EXPERT

LocalExperts = Callable[[Array, ExpertChoice], Array]
_swap = partial(lax.all_to_all, axis_name=EXPERT, split_axis=0, concat_axis=0)


def own_experts(places: Array, room: int) -> Array:
    """Each place's index in this device's stack, or `NO_EXPERT` if another device holds it."""
    return jnp.where(places // room == lax.axis_index(EXPERT), places % room, NO_EXPERT)


def by_sum(
    local: LocalExperts, room: int, x: Float[Array, "tokens hidden"], choice: ExpertChoice
) -> Float32[Array, "tokens hidden"]:
    """Every device has every token, and applies the experts that it holds."""
    return lax.psum(local(x, choice._replace(ids=own_experts(choice.ids, room))), EXPERT)


def _ragged_all_to_all_on_cpu(
    operand: Array, output: Array, starts: Array, sent: Array, destinations: Array, received: Array, axis_name: str
) -> Array:
    """`lax.ragged_all_to_all`, for runs no longer than an equal share."""
    steps = jnp.arange(len(operand) // lax.axis_size(axis_name))
    runs = jnp.where((steps < sent[:, None])[..., None], operand[starts[:, None] + steps], 0)
    places = jnp.where(steps < received[:, None], _swap(destinations)[:, None] + steps, len(output))
    return output.at[places].set(_swap(runs), mode="drop")


def by_all_to_all(
    local: LocalExperts, room: int, x: Float[Array, "tokens hidden"], choice: ExpertChoice, on_cpu: bool
) -> Float32[Array, "tokens hidden"]:
    """Every device has its own tokens. One goes once to each device that it needs, and comes back as one row.

    So no device is sent more than all the tokens, however skewed the routing, and that is the buffers' size.
    """
    peers, tokens = jnp.arange(lax.axis_size(EXPERT)), len(x)
    needs = (choice.ids // room == peers[:, None, None]).any(axis=-1)
    order = jnp.argsort(~needs, axis=1, stable=True)
    # As one array, to save an exchange. Float32 holds any place exactly.
    places, shares = jnp.split(_swap(jnp.hstack([choice.ids.astype(jnp.float32), choice.weights])[order]), 2, axis=-1)
    ids = own_experts(places.astype(jnp.int32), room)
    outgoing, incoming = needs.sum(axis=1), (ids != NO_EXPERT).any(axis=-1).sum(axis=1)

    @partial(jax.named_call, name="exchange")
    def send(rows: Array, sent: Array, received: Array) -> Array:
        exchange = _ragged_all_to_all_on_cpu if on_cpu else lax.ragged_all_to_all
        own_run = jnp.full_like(peers, lax.axis_index(EXPERT) * tokens)
        return exchange(rows, jnp.zeros_like(rows), peers * tokens, sent, own_run, received, axis_name=EXPERT)

    arrived = send(x[order.ravel()], outgoing, incoming)
    results = local(arrived, ExpertChoice(lax.collapse(ids, 0, 2), lax.collapse(shares, 0, 2)))
    returned = send(results.astype(x.dtype), incoming, outgoing)
    places = peers[:, None] * tokens + jnp.maximum(jnp.cumsum(needs, axis=1) - 1, 0)
    rows = (
        jnp.where(need[:, None], returned[at].astype(jnp.float32), 0) for need, at in zip(needs, places, strict=True)
    )
    return sum(rows)  # type: ignore[return-value]
