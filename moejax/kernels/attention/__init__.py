"""Causal grouped-query attention over a cache."""

import math
from importlib import import_module
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Float32, Int32

from moejax.jax_settings import numpy_rules
from moejax.kernels.dispatch import Kernels
from moejax.kernels.shapes import require_shape

CACHE_BLOCK = 64  # a GPU reads whole blocks, so it copies a cache whose capacity is no multiple of this


class KeysAndValues(NamedTuple):
    keys: Float[Array, "batch key_heads positions head"]
    values: Float[Array, "batch key_heads positions head"]


def _attention(kernels: Kernels, scale: float, *operands: Any) -> Any:
    return kernels.run("attention", *operands[:-1], scale, operands[-1])


@numpy_rules()
def _backward(kernels: Kernels, scale: float, operands: Any, gradients: Any) -> Any:
    kernels.record("attention_gradient", "reference")
    run = import_module(f"{__name__}.reference").run
    return jax.vjp(lambda *operands: run(*operands[:-1], scale, operands[-1]), *operands)[1](gradients)


_attention_by_kernels = jax.custom_vjp(_attention, nondiff_argnums=(0, 1))
_attention_by_kernels.defvjp(lambda *arguments: (_attention(*arguments), arguments[2:]), _backward)


def attention(
    kernels: Kernels,
    queries: Float[Array, "batch tokens heads head"],
    keys: Float[Array, "batch tokens key_heads head"],
    values: Float[Array, "batch tokens key_heads head"],
    cache: KeysAndValues,
    starts: Int32[Array, " batch"],
    stops: Int32[Array, " batch"],
    scale: float,
    slots: Int32[Array, " batch"] | None = None,
    firsts: Int32[Array, "batch tokens"] | None = None,
) -> tuple[Float32[Array, "batch tokens heads head"], KeysAndValues]:
    """Writes each sequence's first `stop - start` tokens to the cache at `start`, and attends.

    Later tokens are padding: they give zeros. Neither they nor the cache past `stop` affect anything.

    `slots` says which of the cache's sequences each row belongs to. Rows may share one if each starts where the one
    before stops, since all are written before any attends. A row with no tokens leaves its slot alone.

    `firsts` packs several sequences into a row: for each token it gives the first place in the cache that it sees.
    They never fall along a row.
    """
    batch, tokens, heads, head = queries.shape
    key_heads, sequences = math.gcd(heads, keys.shape[2]), batch if slots is None else len(cache.keys)
    for fresh, cached in zip((keys, values), cache, strict=True):
        require_shape("the array of keys or values", fresh, (batch, tokens, key_heads, head))
        require_shape("the cache", cached, (sequences, key_heads, cache.keys.shape[2], head))
    for edges in (starts, stops, starts if slots is None else slots):
        require_shape("the array of lengths", edges, (batch,))
    if firsts is not None:
        require_shape("the array of first places", firsts, (batch, tokens))
    if queries.size == 0:
        return jnp.zeros(queries.shape, jnp.float32), cache
    run = _attention if kernels.backend == "reference" else _attention_by_kernels
    return run(kernels, scale, queries, keys, values, cache, starts, stops, slots, firsts)
