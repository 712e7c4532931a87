import jax.numpy as jnp
from jax import Array

from moejax.kernels import native
from moejax.kernels.dispatch import Target
from moejax.quant import Weight


def decline(target: Target, dy: Array, weight: Weight, ids: Array | None) -> str | None:
    return native.unsupported([weight])


def run(target: Target, dy: Array, weight: Weight, ids: Array | None) -> Array:
    result = jnp.zeros((*dy.shape[:-1], weight.shape[-1]), jnp.float32)
    ids = jnp.zeros(len(dy), jnp.int32) if ids is None else ids
    return native.call_with_weights("moejax_input_gradient", [result], dy, ids, weights=[weight])[0]
