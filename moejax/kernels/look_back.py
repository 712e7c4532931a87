"""Each token's view of the tokens just before it, in its batch or in a ring that holds its sequence's latest."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int32, Shaped


def look_back(
    x: Shaped[Array, "batch tokens width"],
    distances: Sequence[int],
    before_start: int,
    ring: Shaped[Array, "slots places width"] | None,
    starts: Int32[Array, " batch"],
    stops: Int32[Array, " batch"],
    slots: Int32[Array, " batch"] | None,
    firsts: Int32[Array, "batch tokens"] | None,
) -> tuple[list[Array], Array | None]:
    """Rows are placed as in `delta_rule`: those of one slot are neighbours, and all but the last of them are full."""
    positions = starts[:, None] + jnp.arange(x.shape[1])
    is_real = positions < stops[:, None]
    own_slots = jnp.broadcast_to((jnp.arange(len(x)) if slots is None else slots)[:, None], positions.shape)

    def moved(array: Array, distance: int) -> Array:
        if slots is None:  # which leaves each row on its own device
            return jnp.roll(array, distance, axis=1)
        return jnp.roll(lax.collapse(array, 0, 2), distance, axis=0).reshape(array.shape)

    def at(distance: int) -> Array:
        earlier, wanted = moved(x, distance), positions - distance
        if ring is not None:
            is_here = moved(is_real, distance) & (moved(own_slots, distance) == own_slots)
            is_here &= moved(positions, distance) == wanted
            earlier = jnp.where(is_here[..., None], earlier, ring[own_slots, wanted % ring.shape[1]])
        exists = is_real & (wanted >= (0 if firsts is None else firsts))
        return jnp.where(exists[..., None], earlier, before_start)

    found = list(map(at, distances))
    if ring is None:
        return found, None
    ends = jnp.zeros(len(ring), stops.dtype).at[own_slots[:, 0]].max(jnp.where(stops > starts, stops, 0))
    is_kept = is_real & (positions >= ends[own_slots] - ring.shape[1])
    return found, ring.at[jnp.where(is_kept, own_slots, len(ring)), positions % ring.shape[1]].set(x, mode="drop")
