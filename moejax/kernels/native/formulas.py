"""The light operations in C++, where a token's bits do not depend on the batch.

XLA orders a sum by its operand's shape, and fuses a product into a later sum only if nothing else reads it. Either
moves a last bit, and rounding activations to 8 bits and choosing experts both magnify that.
"""

import math
from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.jax_settings import numpy_rules
from moejax.kernels.formulas import XLA, Formulas
from moejax.kernels.native.library import kernel
from moejax.kernels.native.weights import call_with_weights


def _run(formula: Callable[..., Array], *arrays: Array, fits: bool = True, **settings: float) -> Array:
    """The kernel of the formula's name gives the value, and the formula every derivative.

    A user's module may bring other types, or shapes that the formula broadcasts. Then it is XLA's.
    """
    plain = numpy_rules()(partial(formula, **settings))
    if not (fits and jnp.result_type(*arrays) == jnp.float32 and all(array.size and array.ndim for array in arrays)):
        return plain(*arrays)
    call = kernel(f"moejax_{formula.__name__}", [jax.eval_shape(plain, *arrays)])

    def by_kernel(*arrays: Array) -> Array:
        return call(*arrays, **{name: np.float32(value) for name, value in settings.items()})[0]

    return _with_derivatives_of(plain, by_kernel)(*(array.astype(jnp.float32) for array in arrays))


def _with_derivatives_of(plain: Callable[..., Array], by_kernel: Callable[..., Array]) -> Callable[..., Array]:
    function = jax.custom_jvp(by_kernel)
    function.defjvp(lambda primals, tangents: (function(*primals), jax.jvp(plain, primals, tangents)[1]))
    return function


def _in_pieces(stack: Array, first: int, rows: int, tokens: int) -> tuple[Array, Array]:
    """A slice of each head's matrix would be a copy. So the stack is seen as one of small experts, which copies none.

    Also gives the experts that hold these rows, by token, head and piece.
    """
    heads, all_rows, columns = stack.shape
    size = math.gcd(rows, all_rows)
    ids = (all_rows * np.arange(heads)[:, None] + np.arange(first, first + rows, size)) // size
    return stack.reshape(-1, size, columns), jnp.broadcast_to(ids.astype(np.int32), (tokens, *ids.shape))


def _by_head(x: Array, stack: Array, rows: int) -> Array:
    pieces, ids = _in_pieces(stack, stack.shape[1] - rows, rows, math.prod(x.shape[:-2]))
    like = jnp.zeros((*x.shape[:-1], rows), jnp.float32)
    return call_with_weights("moejax_matmul", [like], x, ids, weights=[pieces])[0]


def _back_by_head(x: Array, stack: Array) -> Array:
    pieces, ids = _in_pieces(stack, 0, x.shape[-1], math.prod(x.shape[:-2]))
    by_piece = x.reshape(*x.shape[:-1], ids.shape[-1], -1)
    like = jnp.zeros((*by_piece.shape[:-1], stack.shape[-1]), jnp.float32)
    (products,) = call_with_weights("moejax_input_gradient", [like], ids, by_piece, weights=[pieces])
    return reduce(jnp.add, jnp.unstack(products, axis=-2))


@jax.custom_jvp
def _unfused(x: Array) -> Array:
    """No product is fused into a sum across a select. JAX 0.10 fuses one across an `optimization_barrier`."""
    return jnp.where(jnp.isnan(x), -x, x)


# The select's own derivative would read x, and so make a backward pass run the experts again just for that.
_unfused.defjvp(lambda primals, tangents: (_unfused(*primals), tangents[0]))


class NativeFormulas(Formulas):
    def rms_norm(self, x: Array, scale: Array, epsilon: float) -> Array:
        return _run(XLA.rms_norm, x, scale, fits=scale.shape == x.shape[-scale.ndim :], epsilon=epsilon)

    def rotate(self, x: Array, cos: Array, sin: Array) -> Array:
        fits = cos.shape == sin.shape == (*x.shape[:-2], 1, cos.shape[-1]) and 2 * cos.shape[-1] <= x.shape[-1]
        return _run(XLA.rotate, x, cos, sin, fits=fits)

    def swiglu(self, gates: Array, ups: Array) -> Array:
        return _run(XLA.swiglu, gates, ups, fits=gates.shape == ups.shape)

    def weighted_sum(self, rows: Array, weights: Array) -> Array:
        return _run(XLA.weighted_sum, rows, weights, fits=weights.shape == rows.shape[:-1])

    def by_head(self, x: Array, stack: Array, rows: int) -> Array:
        plain, by_kernel = (partial(function, rows=rows) for function in (XLA.by_head, _by_head))
        return _with_derivatives_of(plain, by_kernel)(x.astype(jnp.float32), stack)

    def back_by_head(self, x: Array, stack: Array) -> Array:
        return _with_derivatives_of(XLA.back_by_head, _back_by_head)(x.astype(jnp.float32), stack)

    def softmax(self, scores: Array) -> Array:
        return _run(XLA.softmax, scores)

    def logsumexp(self, scores: Array) -> Array:
        return _run(XLA.logsumexp, scores)

    def highest(self, scores: Array, count: int) -> Array:
        return kernel("moejax_highest", [jax.ShapeDtypeStruct((count,), jnp.int32)])(scores)[0]

    def copy_row(self, array: Array, source: Array, target: Array) -> Array:
        """JAX 0.10 would widen all of a bfloat16 array for this, which for a server's cache takes seconds."""
        return kernel("moejax_copy_row", [array], input_output_aliases={0: 0})(array, source, target)[0]

    def rounded(self, x: Array) -> Array:
        return _unfused(x) if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x


FORMULAS = NativeFormulas()
