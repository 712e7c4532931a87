"""The trial of a whole decoding layer."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.errors import counted
from moejax.kernels import Kernels
from moejax.kernels.check.cases import Case, Matrix, normal, weight_like
from moejax.kernels.check.mixer_trials import (
    cache_before,
    cached,
    in_pages,
    newest_gain,
    out_of_pages,
    places_for,
    random_state,
)
from moejax.kernels.decode_layer import OPERATION, LayerSettings, Places
from moejax.kernels.decode_layer import reference as reference_layer
from moejax.kernels.tiles import Tiling

_LAYER_TOLERANCE = 1.5e-3  # where the roundings of seven products add up, and pass through a softmax


@dataclass(frozen=True)
class DecodeLayer:
    """The layer has just the experts that a token takes, so that no rounding can change which those are.

    The kernel that chooses is tried apart, among as many as the router has rows.
    """

    weights: tuple[tuple[str, Matrix], ...]  # by role
    rows: int
    head: int  # this, the capacity and the pairs that RoPE turns count only for attention
    capacity: int
    pairs: int
    settings: LayerSettings
    tiling: Tiling | None = None
    operation: str = OPERATION

    def __str__(self) -> str:
        types = dict.fromkeys(matrix.type_name for _, matrix in self.weights if len(matrix.shape) > 1)
        return f"{', '.join(types)}, for {counted(self.rows, 'sequence')}"

    def _run(self, kernels: Kernels, _: Array, weights: Any, x: Array, logits: Array, *state: Any) -> list[Array]:
        places, (after, cache) = state[1], kernels.run(OPERATION, x, weights, *state, self.settings)
        change = jnp.where((places.stops > places.starts)[:, None], after - x, 0)
        choose = partial(kernels.target.pallas.choose, kernels.target) if kernels.support else reference_layer.choose
        with jax.enable_x64(False):
            limits = jnp.maximum(places.limits - jnp.arange(self.rows) % self.settings.experts_per_token, 0)
            ids, shares = choose(logits, limits, self.settings)
        written = cache if self.settings.delta else cached(out_of_pages(cache, self.rows), places.starts, places.stops)
        return [change, (1 + ids) * shares, *written]

    def case(self) -> Case:
        matrices, k = dict(self.weights), self.settings.experts_per_token
        experts, hidden = matrices["router"].shape
        matrices["router"] = matrices["router"]._replace(shape=(k, hidden))
        starts, stops, slots = places_for(self.rows, 1, self.capacity)
        limits = np.full(self.rows, k, np.int32)
        gains = {"value": newest_gain(starts), "down": 3, "query": 0.5, "query_norm": 0.5, "delta_rate": -0.3}
        weights = {
            role: weight_like(n, matrix, gains.get(role, 1)) for n, (role, matrix) in enumerate(matrices.items())
        }
        if self.rows > 2:  # the last is idle, and names a slot that is in use
            starts[-1], stops[-1], limits[-1], slots[-1] = 0, 0, 0, slots[0]
        angles = 3 * normal(6, self.rows, 1, self.pairs)
        cache: Any
        pages: Any = slots[:, None]
        if heads := self.settings.delta:
            cache = random_state(heads, matrices["delta_filters"].shape[1], self.rows)
        else:
            cache = cache_before(starts, matrices["key"].shape[0] // self.head, self.capacity, self.head)
            cache, pages = in_pages(cache, slots)
        places = Places._make([np.cos(angles), np.sin(angles), starts, stops, slots, pages, limits])
        moved = 2 * cache[0].nbytes + sum(plane.nbytes for plane in jax.tree.leaves(weights))
        return Case(
            self._run,
            weights,
            (1 + normal(7, self.rows, hidden), normal(8, self.rows, experts), cache, places),
            moved,
            tolerance=_LAYER_TOLERANCE,
        )
