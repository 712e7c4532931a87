import jax.numpy as jnp
from jax import Array

from moejax.kernels import native
from moejax.kernels.dispatch import Target


def decline(*_: object) -> None:
    return None


def run(target: Target, x: Array, dy: Array, ids: Array, expert_count: int) -> Array:
    result = jnp.zeros((expert_count, dy.shape[-1], x.shape[-1]), jnp.float32)
    return native.kernel("moejax_weight_gradient", [result])(x.astype(jnp.float32), dy, ids)[0]
