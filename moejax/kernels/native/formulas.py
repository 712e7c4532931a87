"""The light operations in C++, where a token's bits do not depend on the batch.

XLA orders a sum by its operand's shape, and fuses a product into a later sum only if nothing else reads it. Either
moves a last bit, and rounding activations to 8 bits and choosing experts both magnify that.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.jax_settings import numpy_rules
from moejax.kernels.formulas import XLA, Formulas
from moejax.kernels.native.library import kernel


def _run(formula: Callable[..., Array], *arrays: Array, fits: bool = True, **settings: float) -> Array:
    """The kernel of the formula's name gives the value, and the formula every derivative.

    A user's module may bring other types, or shapes that the formula broadcasts. Then it is XLA's.
    """
    plain = numpy_rules()(partial(formula, **settings))
    if not (fits and jnp.result_type(*arrays) == jnp.float32 and all(array.size and array.ndim for array in arrays)):
        return plain(*arrays)
    call = kernel(f"moejax_{formula.__name__}", [jax.eval_shape(plain, *arrays)])

    @jax.custom_jvp
    def by_kernel(*arrays: Array) -> Array:
        return call(*arrays, **{name: np.float32(value) for name, value in settings.items()})[0]

    def with_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
        return by_kernel(*primals), jax.jvp(plain, primals, tangents)[1]

    by_kernel.defjvp(with_tangent)
    return by_kernel(*(array.astype(jnp.float32) for array in arrays))


@jax.custom_jvp
def _unfused(x: Array) -> Array:
    """No product is fused into a sum across a select. JAX 0.10 fuses one across an `optimization_barrier`."""
    return jnp.where(jnp.isnan(x), -x, x)


# The select's own derivative would read x, and so make a backward pass run the experts again just for that.
_unfused.defjvp(lambda primals, tangents: (_unfused(*primals), tangents[0]))


class NativeFormulas(Formulas):
    def rms_norm(self, x: Array, scale: Array, epsilon: float) -> Array:
        return _run(XLA.rms_norm, x, scale, fits=scale.shape == x.shape[-1:], epsilon=epsilon)

    def rotate(self, x: Array, cos: Array, sin: Array) -> Array:
        fits = cos.shape == sin.shape == (*x.shape[:-2], 1, cos.shape[-1]) and 2 * cos.shape[-1] <= x.shape[-1]
        return _run(XLA.rotate, x, cos, sin, fits=fits)

    def swiglu(self, gates: Array, ups: Array) -> Array:
        return _run(XLA.swiglu, gates, ups, fits=gates.shape == ups.shape)

    def weighted_sum(self, rows: Array, weights: Array) -> Array:
        return _run(XLA.weighted_sum, rows, weights, fits=weights.shape == rows.shape[:-1])

    def softmax(self, scores: Array) -> Array:
        return _run(XLA.softmax, scores)

    def logsumexp(self, scores: Array) -> Array:
        return _run(XLA.logsumexp, scores)

    def rounded(self, x: Array) -> Array:
        return _unfused(x) if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x


FORMULAS = NativeFormulas()
