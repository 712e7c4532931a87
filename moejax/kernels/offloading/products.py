"""Products with offloaded experts. The tokens' rows go to the host, and the CPU's kernels multiply them there."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from moejax.errors import MoejaxError
from moejax.kernels.dispatch import Target
from moejax.kernels.native import on_host
from moejax.kernels.offloading.pool import Pool
from moejax.kernels.offloading.store import ExpertStore
from moejax.kernels.router import ExpertChoice
from moejax.kernels.tiles import NO_EXPERT
from moejax.quant.packed import OffloadedWeight, Shape
from moejax.roles import FEED_FORWARD

Results = Sequence[np.ndarray]

# On the host. `chosen` has, for each weight, the store's number of every assignment's expert.


def multiply_on_host(
    operation: str, store: ExpertStore, roles: Sequence[str], results: Results, x: np.ndarray, chosen: np.ndarray
) -> None:
    if (chosen != chosen[0]).any():
        raise MoejaxError("offloaded experts cannot have their gate, up and down matrices from different experts")
    for result in results:
        result[chosen[0] == NO_EXPERT] = 0

    def multiply(pool: Pool, places: np.ndarray) -> None:
        on_host.multiply(operation, x, places, *pool.operands(roles), results)

    store.apply(chosen[0], multiply)


def experts_on_host(
    store: ExpertStore, width: int, results: Results, x: np.ndarray, chosen: np.ndarray, shares: np.ndarray
) -> None:
    """Experts are applied as they arrive, but summed in the usual order, which keeps every bit."""
    hidden, outputs = (np.empty((*shares.shape, size), np.float32) for size in (width, x.shape[1]))
    multiply_on_host("experts", store, FEED_FORWARD, (hidden, outputs), x, chosen)
    on_host.combine(outputs, shares, results[0])


# In a program.


def call_host(
    target: Target, fill: Callable[..., None], shapes: Sequence[Shape], *operands: Array, dtype: Any = np.float32
) -> list[Array]:
    """`fill(results, *operands)`, on NumPy's arrays."""
    like = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]

    def in_place(_: Any, results: Any, *buffers: Any) -> None:
        fill(list(map(np.asarray, results)), *map(np.asarray, buffers))

    def with_copies(*arrays: Any) -> Results:
        results = [np.empty(shape, dtype) for shape in shapes]
        fill(results, *map(np.ascontiguousarray, arrays))
        return results

    if target.backend == "cpu":
        return buffer_callback(in_place, like, vmap_method="sequential")(*operands)
    return jax.pure_callback(with_copies, like, *operands, vmap_method="sequential")


def _chosen(weights: Sequence[OffloadedWeight], ids: Array) -> Array:
    return jnp.stack([jnp.where(ids == NO_EXPERT, NO_EXPERT, jnp.asarray(each.numbers)[ids]) for each in weights])


def _product(
    operation: str, target: Target, x: Array, weights: Sequence[OffloadedWeight], ids: Array, widths: Sequence[int]
) -> list[Array]:
    fill = partial(multiply_on_host, operation, weights[0].store, [weight.role for weight in weights])
    shapes = [(*ids.shape, width) for width in widths]
    return call_host(target, fill, shapes, x.astype(jnp.float32), _chosen(weights, ids))


def matmul(target: Target, x: Array, weights: Sequence[OffloadedWeight], ids: Array) -> list[Array]:
    return _product("matmul", target, x, weights, ids, [weight.rows for weight in weights])


def input_gradient(target: Target, dy: Array, weight: OffloadedWeight, ids: Array) -> Array:
    return _product("input_gradient", target, dy, [weight], ids, [weight.columns])[0]


def experts(target: Target, x: Array, weights: Sequence[OffloadedWeight], choice: ExpertChoice) -> Array:
    fill = partial(experts_on_host, weights[0].store, weights[0].rows)
    operands = x.astype(jnp.float32), _chosen(weights, choice.ids), choice.weights.astype(jnp.float32)
    return call_host(target, fill, [x.shape], *operands)[0]
