"""Inverting many small triangular matrices, by products alone.

On a CPU, jaxlib 0.10's batched solve blocks one of XLA's threads until others have done its work. As many solves at
once as there are threads, as on a mesh, then hang the process.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32

from moejax.jax_settings import numpy_rules

_times = partial(jnp.matmul, precision=lax.Precision.HIGHEST)


@jax.custom_jvp
@numpy_rules()
def unit_lower_inverse(below: Float32[Array, "*batch n n"]) -> Float32[Array, "*batch n n"]:
    """Inverts the matrix with ones on its diagonal and these values under it. The other values are not read."""
    rows, columns = jnp.indices(below.shape[-2:])

    def joining(power: Array | int) -> Array:
        """What joins each two diagonal blocks, of this power of two, into one."""
        return jnp.where(((rows >> power) % 2 == 1) & (columns >> power == (rows >> power) - 1), below, 0)

    def doubled(power: Array, inverse: Array) -> Array:
        return inverse - _times(inverse, _times(joining(power), inverse))

    def from_pairs(unroll: bool) -> Array:
        of_pairs = jnp.eye(len(rows), dtype=below.dtype) - joining(0)
        return lax.fori_loop(1, (len(rows) - 1).bit_length(), doubled, of_pairs, unroll=unroll)

    # A loop is no CUDA graph, but on a CPU it needs less memory.
    return lax.platform_dependent(cpu=lambda: from_pairs(unroll=False), default=lambda: from_pairs(unroll=True))


@unit_lower_inverse.defjvp
def _with_change(operands: tuple[Array], changes: tuple[Array]) -> tuple[Array, Array]:
    """With this rule, a gradient keeps only the inverse."""
    inverse = unit_lower_inverse(*operands)
    return inverse, -_times(inverse, _times(jnp.tril(changes[0], -1), inverse))
