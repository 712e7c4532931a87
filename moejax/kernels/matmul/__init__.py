"""Activations times packed or float weights, dense or by expert."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Float32, Int32

from moejax.jax_settings import numpy_rules
from moejax.kernels.chunks import chunk_tokens, in_chunks
from moejax.kernels.dispatch import Kernels
from moejax.kernels.input_gradient import input_gradient
from moejax.kernels.matmul.reference import with_updates
from moejax.kernels.shapes import require_product
from moejax.kernels.weight_gradient import weight_gradient
from moejax.quant import AnyWeight, Weight
from moejax.quant.packed import extras_of, is_array, share_a_store, without_extras


def _product(kernels: Kernels, x: Array, weights: tuple[Weight, ...], ids: Array | None) -> list[Array]:
    most = chunk_tokens(ids, [size for weight in weights for size in weight.shape[-2:]])
    return in_chunks(lambda x, ids: kernels.run("matmul", x, weights, ids), (x, ids), most)


@numpy_rules()
def _backward(kernels: Kernels, operands: Any, gradients: list[Array]) -> Any:
    x, weights, ids = operands
    to_x: Any = sum(input_gradient(kernels, dy, weight, ids) for dy, weight in zip(gradients, weights, strict=True))
    to_weights = tuple(
        weight_gradient(kernels, x, dy, ids, w.shape[0]).astype(w.dtype) if is_array(w) else None
        for dy, w in zip(gradients, weights, strict=True)
    )
    return (to_x.sum(axis=1) if to_x.ndim > x.ndim else to_x).astype(x.dtype), to_weights, None


_product_by_kernels = jax.custom_vjp(_product, nondiff_argnums=(0,))
_product_by_kernels.defvjp(lambda kernels, *operands: (_product(kernels, *operands), operands), _backward)


def matmul(
    kernels: Kernels,
    x: Float[Array, "*tokens columns"],
    weights: Sequence[AnyWeight],
    ids: Int32[Array, "tokens k"] | None = None,
) -> list[Float32[Array, "*assignments rows"]]:
    """`x @ weight.T` for each of several weights, which may differ in type and in rows.

    With `ids`, weights are [experts, rows, columns], x is [tokens, columns] or [tokens, k, columns],
    and each result is [tokens, k, rows]. The id `NO_EXPERT` gives zeros.
    """
    return with_updates(partial(_without_updates, kernels), x, weights, ids)


def _in_packed_order(x: Array, weight: Weight, ids: Array | None) -> Array:
    if (order := extras_of(weight).get("column_order")) is None:
        return x
    if ids is None:
        return jnp.take(x, order, axis=-1, mode="clip")
    return jnp.take_along_axis(x.reshape(len(x), -1, x.shape[-1]), jnp.asarray(order)[ids], axis=-1, mode="clip")


def _without_updates(kernels: Kernels, x: Array, weights: Sequence[Weight], ids: Array | None) -> list[Array]:
    require_product(x, weights, ids)
    has_own_input = any("column_order" in extras_of(weight) for weight in weights)
    if has_own_input or not share_a_store(weights):
        return [_scaled(kernels, _in_packed_order(x, weight, ids), [weight], ids)[0] for weight in weights]
    return _scaled(kernels, x, weights, ids)


def _scaled(kernels: Kernels, x: Array, weights: Sequence[Weight], ids: Array | None) -> list[Array]:
    plain = tuple(map(without_extras, weights))
    # The reference needs no custom VJP, and without one `jvp` works too.
    product = _product if kernels.backend == "reference" else _product_by_kernels
    results = product(kernels, lax.collapse(x, 0, -1) if ids is None else x, plain, ids)
    for index, weight in enumerate(weights):
        if (multipliers := extras_of(weight).get("multipliers")) is not None:
            results[index] *= multipliers if ids is None else multipliers[ids][..., None]
    return [result.reshape(*x.shape[:-1], result.shape[1]) for result in results] if ids is None else results
