import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.kernels import native
from moejax.kernels.attention import KeysAndValues
from moejax.kernels.dispatch import Target

_WIDEST_HEAD = 256  # kWidestHead in native/loops.h


def takes_heads_of(size: int) -> bool:
    return size % 8 == 0 and size <= _WIDEST_HEAD


def decline(target: Target, queries: Array, keys: Array, values: Array, cache: KeysAndValues, *_: object) -> str | None:
    if not takes_heads_of(head := queries.shape[-1]):
        return f"the head size is {head}, not a multiple of 8 up to {_WIDEST_HEAD}"
    if cache.keys.dtype not in (jnp.float32, jnp.bfloat16):
        return f"the cache is {cache.keys.dtype}, not float32 or bfloat16"
    return None


def has_gradient(*_: object) -> bool:
    return False


def run(
    target: Target,
    queries: Array,
    keys: Array,
    values: Array,
    cache: KeysAndValues,
    starts: Array,
    stops: Array,
    slots: Array | None,
    scale: float,
    firsts: Array | None = None,
) -> tuple[Array, KeysAndValues]:
    queries, *fresh = (array.astype(jnp.float32) for array in (queries, keys, values))
    kernel = native.kernel("moejax_attention", [queries, *cache], input_output_aliases={3: 1, 4: 2})
    places = native.places(starts, stops, slots, firsts)
    result, keys, values = kernel(queries, *fresh, *cache, *places, scale=np.float32(scale))
    return result, KeysAndValues(keys, values)
