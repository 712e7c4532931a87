"""Operands are checked once, for every backend: C++ would read past a short one, and padding would hide it."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from moejax.errors import MoejaxError
from moejax.quant import AnyWeight


def require_shape(what: str, array: Any, *allowed: tuple[int, ...]) -> None:
    if array.shape not in allowed:
        raise MoejaxError(f"{what} has shape {array.shape}, where {' or '.join(map(str, allowed))} is needed")


def require_product(x: Array, weights: Sequence[AnyWeight], ids: Array | None) -> None:
    columns = x.shape[-1]
    if ids is not None:
        require_shape("the input", x, (len(ids), columns), (*ids.shape, columns))
    experts = () if ids is None else weights[0].shape[:1]
    for weight in weights:
        require_shape("a weight", weight, (*experts, *weight.shape[-2:-1], columns))


def require_places(
    batch: int, tokens: int, starts: Array, stops: Array, slots: Array | None, firsts: Array | None
) -> None:
    for edges in (starts, stops, starts if slots is None else slots):
        require_shape("the array of lengths", edges, (batch,))
    if firsts is not None:
        require_shape("the array of first places", firsts, (batch, tokens))
