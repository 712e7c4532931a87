from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.jax_settings import numpy_rules
from moejax.kernels import native
from moejax.kernels.attention import KeysAndValues, has_latents
from moejax.kernels.attention.options import PLAIN, AttentionOptions, sink_gradients, with_sinks
from moejax.kernels.attention.reference import append
from moejax.kernels.dispatch import Target

_WIDEST_HEAD, _WIDEST_LATENT = 256, 512  # as in native/loops.h


def takes_heads_of(size: int) -> bool:
    return size % 8 == 0 and size <= _WIDEST_HEAD


def decline(target: Target, queries: Array, keys: Array, values: Array, cache: KeysAndValues, *_: object) -> str | None:
    if not takes_heads_of(head := keys.shape[-1]):
        return f"the head size is {head}, not a multiple of 8 up to {_WIDEST_HEAD}"
    if (latent := values.shape[-1]) % 8 or latent > _WIDEST_LATENT:
        return f"a latent's size is {latent}, not a multiple of 8 up to {_WIDEST_LATENT}"
    if cache.keys.dtype not in (jnp.float32, jnp.bfloat16):
        return f"the cache is {cache.keys.dtype}, not float32 or bfloat16"
    return None


def _forward(
    scale: float, fresh: tuple[Array, ...], cache: KeysAndValues, options: AttentionOptions, places: list[Array]
) -> Any:
    queries, rows = fresh[0], fresh[0].shape[:-1]
    results_like, log_totals_like = (jax.ShapeDtypeStruct(s, jnp.float32) for s in [(*rows, fresh[2].shape[-1]), rows])
    like: Any = [results_like, *cache, log_totals_like]
    kernel = native.kernel("moejax_attention", like, input_output_aliases={3: 1, 4: 2})
    blocks, block_size = (places[0], 0) if options.blocks is None else (options.blocks, options.block_size)
    settings = {"scale": np.float32(scale), "window": np.int32(options.window), "block_size": np.int32(block_size)}
    results, keys, values, log_totals = kernel(*fresh, *cache, blocks, *places, **settings)
    if options.sinks is not None:
        results, log_totals = with_sinks(results, log_totals, options.sinks)
    cache = KeysAndValues(keys, values)
    return (results, cache), (queries, cache, results, log_totals, options, places)


@numpy_rules()
def _backward(scale: float, kept: Any, gradients: tuple[Array, KeysAndValues]) -> Any:
    queries, cache, results, log_totals, options, places = kept
    d_results, d_later = gradients
    (batch, tokens, heads, head), (_, key_heads, capacity, _) = queries.shape, cache.keys.shape
    by_query_head = jax.ShapeDtypeStruct((batch, key_heads, heads // key_heads, capacity, head), jnp.float32)
    kernel = native.kernel("moejax_attention_gradient", [queries, by_query_head, by_query_head])
    settings = {"scale": np.float32(scale), "window": np.int32(options.window)}
    d_queries, *d_own = kernel(queries, *cache, results, log_totals, d_results, *places, **settings)
    if options.sinks is not None:
        is_real = (jnp.arange(tokens) < (places[1] - places[0])[:, None])[..., None]
        by_token = sink_gradients(options.sinks, log_totals, (d_results * results).sum(axis=-1))
        options = replace(options, sinks=by_token.sum(axis=(0, 1), where=is_real))

    # Each place in the new cache came from a new token, or else from the old cache.
    d_new = KeysAndValues._make(own.sum(axis=2) + later for own, later in zip(d_own, d_later, strict=True))
    fresh = jnp.zeros((batch, tokens, key_heads, head), jnp.float32)
    _, through_append = jax.vjp(partial(append, starts=places[0], stops=places[1], pages=None), fresh, fresh, d_new)
    *d_fresh, d_old = through_append(d_new)
    return (d_queries, *d_fresh), KeysAndValues._make(part.astype(cache.keys.dtype) for part in d_old), options, None


_attend = jax.custom_vjp(lambda *operands: _forward(*operands)[0], nondiff_argnums=(0,))
_attend.defvjp(_forward, _backward)


def has_gradient(
    target: Target, queries: Any, keys: Any, values: Any, cache: Any, starts: Any, stops: Any, pages: Any, *rest: Any
) -> bool:
    """Only generating has pages, and without a cache latent attention takes its plain form."""
    return pages is None and not has_latents(queries, cache) and rest[-1].blocks is None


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
    options: AttentionOptions = PLAIN,
) -> tuple[Array, KeysAndValues]:
    fresh = tuple(array.astype(jnp.float32) for array in (queries, keys, values))
    return _attend(scale, fresh, cache, options, native.places(starts, stops, pages, firsts))
