"""The shape of a TPU's registers, and the one product that every kernel uses."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Float32

SUBLANES, LANES = 8, 128  # of a register


def dot(
    left: Float[Array, "_ _"], right: Float[Array, "_ _"], summed: tuple[int, int] = (1, 0)
) -> Float32[Array, "_ _"]:
    """Rounds both to bfloat16, and adds up in float32 over the `summed` axis of each."""
    if summed[0] == 0:  # the matrix unit can only turn its right operand
        left = left.astype(jnp.float32).T
    axes = ((1,), (summed[1],)), ((), ())
    left, right = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    if summed[1] == 1 and len(right) == 1:  # Pallas gives this to the vector unit, and fails to lower it in bfloat16
        left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    return lax.dot_general(left, right, axes, preferred_element_type=jnp.float32)
