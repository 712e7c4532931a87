from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.jax_settings import numpy_rules
from moejax.kernels import native
from moejax.kernels.attention import KeysAndValues
from moejax.kernels.attention.reference import append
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


def _forward(scale: float, fresh: tuple[Array, ...], cache: KeysAndValues, places: list[Array]) -> Any:
    queries = fresh[0]
    results_like: Any = [queries, *cache, jax.ShapeDtypeStruct(queries.shape[:-1], jnp.float32)]
    kernel = native.kernel("moejax_attention", results_like, input_output_aliases={3: 1, 4: 2})
    results, keys, values, log_totals = kernel(*fresh, *cache, *places, scale=np.float32(scale))
    cache = KeysAndValues(keys, values)
    return (results, cache), (queries, cache, results, log_totals, places)


@numpy_rules()
def _backward(scale: float, kept: Any, gradients: tuple[Array, KeysAndValues]) -> Any:
    queries, cache, results, log_totals, places = kept
    d_results, d_later = gradients
    (batch, tokens, heads, head), (_, key_heads, capacity, _) = queries.shape, cache.keys.shape
    by_query_head = jax.ShapeDtypeStruct((batch, key_heads, heads // key_heads, capacity, head), jnp.float32)
    kernel = native.kernel("moejax_attention_gradient", [queries, by_query_head, by_query_head])
    d_queries, *d_own = kernel(queries, *cache, results, log_totals, d_results, *places, scale=np.float32(scale))

    # Each place in the new cache came from a new token, or else from the old cache.
    d_new = KeysAndValues._make(own.sum(axis=2) + later for own, later in zip(d_own, d_later, strict=True))
    fresh = jnp.zeros((batch, tokens, key_heads, head), jnp.float32)
    _, through_append = jax.vjp(partial(append, starts=places[0], stops=places[1], pages=None), fresh, fresh, d_new)
    *d_fresh, d_old = through_append(d_new)
    return (d_queries, *d_fresh), KeysAndValues._make(part.astype(cache.keys.dtype) for part in d_old), None


_attend = jax.custom_vjp(lambda *operands: _forward(*operands)[0], nondiff_argnums=(0,))
_attend.defvjp(_forward, _backward)


def has_gradient(
    target: Target, queries: Any, keys: Any, values: Any, cache: Any, starts: Any, stops: Any, pages: Any, *_: object
) -> bool:
    return pages is None  # which only generating has


def run(
    target: Target,
    queries: Array,
    keys: Array,
    values: Array,
    cache: KeysAndValues,
    starts: Array,
    stops: Array,
    pages: Array | None,
    scale: float,
    firsts: Array | None = None,
) -> tuple[Array, KeysAndValues]:
    fresh = tuple(array.astype(jnp.float32) for array in (queries, keys, values))
    return _attend(scale, fresh, cache, native.places(starts, stops, pages, firsts))
