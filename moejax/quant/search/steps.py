"""The arithmetic of a search, in the form that XLA turns into plain vector loops.

Arrays are [weights of a run, runs of a group, groups of a block, blocks], so a vector lane is a block. Trials add an
axis after the first. Short reductions are written out: XLA's own are slow on a CPU, and their order is not fixed.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

RUNS, GROUPS = -3, -2
# JAX 0.10 would otherwise drop the barriers of `kept` before they have had their effect.
KEEPING = {"xla_disable_hlo_passes": "cse_barrier_expander"}
Tree = TypeVar("Tree")
Combine = Callable[[Array, Array], Array]


def kept(tree: Tree) -> Tree:
    """Ends a loop here. Left alone, XLA would compute this again for each of its users."""
    return lax.optimization_barrier(tree)


def total(terms: Iterable[Array], combine: Combine = jnp.add) -> Array:
    return reduce(combine, terms)


def along(array: Array, axis: int, combine: Combine = jnp.add) -> Array:
    """Keeps the axis."""
    if (size := array.shape[axis]) == 1:
        return array
    array = kept(array)
    return kept(total((lax.index_in_dim(array, index, axis % array.ndim) for index in range(size)), combine))


def over_runs(array: Array, count: int, combine: Combine = jnp.add) -> Array:
    """Combines each `count` neighbouring runs, and gives all of them the result."""
    sets = array.reshape(*array.shape[:RUNS], -1, count, *array.shape[GROUPS:])
    return kept(jnp.broadcast_to(along(sets, RUNS, combine), sets.shape).reshape(array.shape))


def nearest_integer(y: Array, low: int, high: int) -> Array:
    return lax.round(jnp.clip(y, low, high), lax.RoundingMethod.TO_NEAREST_EVEN)


def ratio(a: Array | float, b: Array) -> Array:
    """0 where b is, and NaN where b is."""
    usable = ~(jnp.abs(b) < 1e-25)
    return a * usable / jnp.where(usable, b, 1)


def best_of(errors: Array, candidates: Array) -> Array:
    """Along the first axis; the first of equals. By masks, since a select between loads is not vectorised."""
    errors, bits = kept((errors, lax.bitcast_convert_type(candidates, jnp.int32)))
    least, best = errors[0], bits[0]
    for index in range(1, len(errors)):
        best ^= (best ^ bits[index]) & -(errors[index] < least).astype(jnp.int32)
        least = jnp.minimum(least, errors[index])
    return kept(lax.bitcast_convert_type(best, candidates.dtype))
