import jax.numpy as jnp
from jax import Array

from moejax.kernels import native
from moejax.kernels.dispatch import Target
from moejax.kernels.router import ExpertChoice
from moejax.quant import Weight


def decline(target: Target, x: Array, weights: tuple[Weight, ...], choice: ExpertChoice | None) -> str | None:
    return native.unsupported(weights)


def has_gradient(*_: object) -> bool:
    return False


def run(target: Target, x: Array, weights: tuple[Weight, ...], choice: ExpertChoice | None) -> Array:
    if choice is None:
        choice = ExpertChoice(jnp.zeros((len(x), 1), jnp.int32), jnp.ones((len(x), 1), jnp.float32))
    x = x.astype(jnp.float32)
    return native.call_with_weights("moejax_experts", [x], x, *choice, weights=weights)[0]
