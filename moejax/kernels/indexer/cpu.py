import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.kernels import native
from moejax.kernels.dispatch import Target

_MOST_HEADS = 64  # kBlockQueries in native/loops.h


def decline(target: Target, queries: Array, keys: Array, *_: object) -> str | None:
    heads, head = queries.shape[2:]
    if heads > _MOST_HEADS or head % 8:
        return f"the indexer has {heads} heads of {head}, not up to {_MOST_HEADS} of a multiple of 8"
    return None


def run(
    target: Target,
    queries: Array,
    keys: Array,
    starts: Array,
    stops: Array,
    pages: Array,
    firsts: Array,
    count: int,
    block_size: int,
) -> Array:
    kernel = native.kernel("moejax_indexer", [jax.ShapeDtypeStruct((*queries.shape[:2], count), jnp.int32)])
    places = native.places(starts, stops, pages, firsts)
    return kernel(queries.astype(jnp.float32), keys, *places, block_size=np.int32(block_size))[0]
