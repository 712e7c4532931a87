import jax
import jax.numpy as jnp
from jax import Array

from moejax.kernels.matmul import reference as matmul
from moejax.quant import Weight


def run(dy: Array, weight: Weight, ids: Array | None) -> Array:
    x = jnp.zeros((*dy.shape[:-1], weight.shape[-1]), jnp.float32)
    return jax.vjp(lambda x: matmul.run(x, (weight,), ids)[0], x)[1](dy)[0]
