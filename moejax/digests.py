"""Short names for content: of plain data, arrays, files and functions. None depends on where the content is kept.

They guard against mistakes, not against forgery, so arrays and files use XXH3, which runs at the speed of memory.
"""

import hashlib
import json
import re
import secrets
import weakref
from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax.extend.core import Literal

from moejax.jax_settings import numpy_rules

_of_jax_arrays: dict[int, str] = {}  # by id. They never change, and may have to come from a device


def digest(facts: Any) -> str:
    """Of JSON data, in which arrays may stand for lists."""
    text = json.dumps(facts, sort_keys=True, default=lambda value: np.asarray(value).tolist())
    return hashlib.sha256(text.encode()).hexdigest()


def unusual_fields(settings: Any) -> dict[str, Any]:
    """Of a dataclass, those not at their defaults: a field that a later release adds then changes no digest."""
    usual = {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(settings)}
    unusual = {name: value for name in usual if (value := getattr(settings, name)) != usual[name]}
    return {name: unusual_fields(value) if is_dataclass(value) else value for name, value in unusual.items()}


def bytes_digest(array: np.ndarray) -> bytes:
    """Sixteen bytes. Other threads run meanwhile."""
    return xxhash.xxh3_128_digest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def array_digest(array: Any) -> str:
    """Of its type, shape and values. A traced array's are unknown, so it equals nothing."""
    if isinstance(array, jax.core.Tracer):
        return secrets.token_hex(16)
    if not isinstance(array, jax.Array):
        values = np.asarray(array)
        return f"{values.dtype}{values.shape}{bytes_digest(values).hex()}"
    if id(array) not in _of_jax_arrays:
        is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
        _of_jax_arrays[id(array)] = array_digest(np.asarray(jax.random.key_data(array) if is_key else array))
        weakref.finalize(array, _of_jax_arrays.pop, id(array))
    return _of_jax_arrays[id(array)]


def _constants(part: Any) -> Iterator[Any]:
    """Of a jaxpr and all those within it. Its text shows only the scalars."""
    if isinstance(part, tuple | list):
        for each in part:
            yield from _constants(each)
    elif isinstance(part, Literal):
        yield part.val
    elif hasattr(part, "eqns"):
        yield from getattr(part, "consts", ())
        yield from _constants(getattr(part, "jaxpr", part).outvars)
        for equation in part.eqns:
            yield from _constants([*equation.invars, *equation.params.values()])


@numpy_rules()
def computation_digest(function: Callable[..., Any], *operands: Any) -> str:
    """Of what a function computes, as it is now, from operands of these shapes.

    It is taken from the function's trace, so it covers every variable and helper that the function uses, and not its
    name or its place. Another version of JAX may trace it differently.
    """
    jaxpr = jax.make_jaxpr(lambda *operands: function(*operands))(*operands)  # a new function, or JAX would remember
    text = re.sub(r" at 0x[0-9a-f]+", "", str(jaxpr))
    return digest([text, [array_digest(constant) for constant in _constants(jaxpr)]])


def shapes_of(arrays: Any) -> Any:
    """Without their devices, for `computation_digest`."""
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arrays)
