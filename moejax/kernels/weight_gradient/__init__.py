"""The gradient of `matmul` for float weights."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Float32, Int32

from moejax.kernels.chunks import chunk_tokens, in_chunks
from moejax.kernels.dispatch import Kernels
from moejax.kernels.shapes import require_shape


def weight_gradient(
    kernels: Kernels,
    x: Float[Array, "tokens *shared_or_k columns"],
    dy: Float32[Array, "tokens *k rows"],
    ids: Int32[Array, "tokens k"] | None,
    expert_count: int,
) -> Float32[Array, "*experts rows columns"]:
    """`dy.T @ x` over each expert's assignments. An expert with none gets exactly zero."""
    if ids is None:
        return jnp.dot(dy.T, x, precision=lax.Precision.HIGHEST)
    require_shape("the input", x, (len(ids), x.shape[-1]), (*ids.shape, x.shape[-1]))
    require_shape("the gradient", dy, (*ids.shape, dy.shape[-1]))
    most = chunk_tokens(ids, (x.shape[-1], dy.shape[-1]))
    return in_chunks(
        lambda *chunk: kernels.run("weight_gradient", *chunk, expert_count), (x, dy, ids), most, summed=True
    )
