import jax.numpy as jnp
from jax import Array

from moejax.kernels import native
from moejax.kernels.dispatch import Target
from moejax.quant import AnyWeight, Weight


def decline(target: Target, x: Array, weights: tuple[Weight, ...], ids: Array | None) -> str | None:
    return native.unsupported(weights)


def run(target: Target, x: Array, weights: tuple[AnyWeight, ...], ids: Array | None) -> list[Array]:
    if ids is None:
        ids = jnp.zeros(len(x), jnp.int32)
    results = [jnp.zeros((*ids.shape, weight.shape[-2]), jnp.float32) for weight in weights]
    return native.call_with_weights("moejax_matmul", results, x.astype(jnp.float32), ids, weights=weights)
