"""From a field's bits to its values, in operations that every backend's compiler accepts."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32, Int32

from moejax.quant.blocks import Field, Number


def _as_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _small_float(bits: Array, exponent_bits: int, fraction_bits: int, signed: bool = True) -> Array:
    """The top exponent is read as any other. Subnormals go through an integer, since hardware would flush them."""
    bias, size = 2 ** (exponent_bits - 1) - 1, exponent_bits + fraction_bits
    magnitude = bits & 2**size - 1
    normal = _as_float((magnitude << 23 - fraction_bits) + (127 - bias << 23))
    value = jnp.where(
        magnitude < 2**fraction_bits, magnitude.astype(jnp.float32) * 2.0 ** (1 - bias - fraction_bits), normal
    )
    return _as_float(lax.bitcast_convert_type(value, jnp.int32) | (bits >> size << 31)) if signed else value


def read_number(field: Field, bits: Int32[Array, "*values"], has_float16: bool = True) -> Float32[Array, "*values"]:
    """Bits above the field's width are ignored."""
    match field.number:
        case Number.INTEGER:
            value = (bits & 2**field.width - 1).astype(jnp.float32)
        case Number.F16 if has_float16:
            value = lax.bitcast_convert_type(bits.astype(jnp.int16), jnp.float16).astype(jnp.float32)
        case Number.F16:
            value = _small_float(bits, 5, 10)
        case Number.BF16 | Number.F32:
            value = _as_float(bits << 32 - field.width)
        case Number.E8M0:
            value = _as_float((bits & 0xFF) << 23)
        case Number.E4M3:
            value = _small_float(bits, 4, 3)
        case Number.UE4M3:  # ggml reads its NaN as zero
            value = _small_float(jnp.where(bits & 0xFF == 0x7F, 0, bits), 4, 3, signed=False)
    if field.step != 1:
        value *= field.step
    return value - field.zero_point if field.zero_point else value
