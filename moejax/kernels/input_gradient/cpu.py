import jax.numpy as jnp
from jax import Array

from moejax.kernels import native
from moejax.kernels.dispatch import Target
from moejax.quant import Weight


def decline(target: Target, dy: Array, weight: Weight, ids: Array | None) -> str | None:
    return native.unsupported([weight])


def sum_transposed(terms: list[tuple[Array, Weight]], ids: Array) -> Array:
    """The sum of each gradient times its weight. A gradient has a row for each token, or for each assignment."""
    gradients, weights = zip(*terms, strict=True)
    result = jnp.zeros((*ids.shape, weights[0].shape[-1]), jnp.float32)
    return native.call_with_weights("moejax_input_gradient", [result], ids, *gradients, weights=weights)[0]


def run(target: Target, dy: Array, weight: Weight, ids: Array | None) -> Array:
    return sum_transposed([(dy, weight)], jnp.zeros(len(dy), jnp.int32) if ids is None else ids)
