"""Weights as a format would hold them, for training that knows of quantization."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float, Float32

from moejax.errors import MoejaxError
from moejax.jax_settings import numpy_rules
from moejax.quant.converting import dequantize
from moejax.quant.encode import encode, encode_traced, type_named
from moejax.quant.formats import FORMATS
from moejax.quant.packed import FLOAT_TYPES, PackedWeight


@partial(jax.custom_jvp, nondiff_argnums=(1,))
@numpy_rules()
def _rounded(values: Array, type_name: str) -> Array:
    if type_name in FLOAT_TYPES:
        # XLA may leave out a conversion that is undone at once.
        return jax.lax.optimization_barrier(values.astype(FLOAT_TYPES[type_name])).astype(jnp.float32)
    block_format, rows = FORMATS[type_name], values.reshape(-1, values.shape[-1])
    traced = isinstance(rows, jax.core.Tracer)
    data: Any = encode_traced(rows, block_format) if traced else encode(np.asarray(rows), block_format).data
    return dequantize(PackedWeight.from_bytes(data, block_format)).reshape(values.shape)


_rounded.defjvp(lambda type_name, values, changes: (_rounded(values[0], type_name), changes[0]))


def rounded(array: Float[ArrayLike, "*rows columns"], type: str) -> Float32[Array, "*rows columns"]:
    """Encoded as a type such as "Q4_K" along the last axis, and decoded again. Its gradient is the identity."""
    type_name, values = type_named(type), jnp.asarray(array, jnp.float32)
    block = FORMATS[type_name].block_size if type_name in FORMATS else 1
    if not values.ndim or not values.size or values.shape[-1] % block:
        raise MoejaxError(f"{type_name} takes rows of whole blocks of {block}, and the array has shape {values.shape}")
    return _rounded(values, type_name)
