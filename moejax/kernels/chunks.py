"""Long inputs go through a kernel in chunks, so that no offset, launch grid or temporary grows with the length."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

_MOST_ASSIGNMENTS = 1 << 17
_MOST_ELEMENTS = 1 << 29  # which leaves 32-bit offsets room for the padding of tiles


def pad_to(array: Array, *multiples: int) -> Array:
    """Adds zeros until the last axes are multiples of these."""
    multiples = (1,) * (array.ndim - len(multiples)) + multiples
    return jnp.pad(array, [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)])


def chunk_tokens(ids: Array | None, widths: Sequence[int]) -> int:
    """How many tokens a product of matrices with such rows and columns takes at once."""
    return max(1, min(_MOST_ASSIGNMENTS, _MOST_ELEMENTS // max(widths)) // (1 if ids is None else ids.shape[1]))


def in_chunks(function: Callable[..., Any], operands: Sequence[Any], most: int, summed: bool = False) -> Any:
    """Tokens lead in every operand, and in every result unless the chunks' results are `summed`."""
    tokens = len(jax.tree.leaves(operands)[0])
    if tokens == 0:  # no kernel takes that
        one = jax.tree.map(lambda array: jnp.zeros((1, *array.shape[1:]), array.dtype), operands)
        return jax.tree.map(lambda like: jnp.zeros_like(like)[: None if summed else 0], jax.eval_shape(function, *one))
    if tokens <= most:
        return function(*operands)
    count = -(-tokens // most)
    chunks = jax.tree.map(
        lambda array: pad_to(array, count, *[1] * (array.ndim - 1)).reshape(count, -1, *array.shape[1:]), operands
    )
    if summed:
        zeros = jnp.zeros_like(jax.eval_shape(function, *jax.tree.map(lambda array: array[0], chunks)))
        return lax.scan(lambda total, chunk: (total + function(*chunk), None), zeros, chunks)[0]
    results = lax.map(lambda chunk: function(*chunk), chunks)
    return jax.tree.map(lambda array: lax.collapse(array, 0, 2)[:tokens], results)
