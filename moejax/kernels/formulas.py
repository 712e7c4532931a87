"""The light operations, which XLA runs unless a kernel has fused them."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Float32


def rms_norm(
    x: Float32[Array, "*tokens width"], scale: Float32[Array, " width"], epsilon: float
) -> Float32[Array, "*tokens width"]:
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * scale


def swiglu(
    gates: Float32[Array, "*tokens width"], ups: Float32[Array, "*tokens width"]
) -> Float32[Array, "*tokens width"]:
    return jax.nn.silu(gates) * ups


def rotate(
    x: Float[Array, "*tokens heads head"],
    cos: Float32[Array, "*tokens 1 pairs"],
    sin: Float32[Array, "*tokens 1 pairs"],
) -> Float32[Array, "*tokens heads head"]:
    """RoPE. Element i is paired with element i + pairs, and any after those stay as they are."""
    first, second, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)
