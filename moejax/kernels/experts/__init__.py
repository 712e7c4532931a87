"""A whole SwiGLU layer: gate and up, then down, then the weighted sum over each token's experts."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jaxtyping import Float, Float32

from moejax.jax_settings import numpy_rules
from moejax.kernels.chunks import chunk_tokens, in_chunks
from moejax.kernels.dispatch import Kernels
from moejax.kernels.experts.gating import SWIGLU, Gating
from moejax.kernels.experts.reference import unfused
from moejax.kernels.matmul import matmul
from moejax.kernels.router import ExpertChoice
from moejax.kernels.shapes import require_product, require_shape
from moejax.quant import AdaptedWeight, AnyWeight
from moejax.quant.adapted import base_of
from moejax.quant.packed import described, extras_of, offloaded_in, share_a_store, type_name

FUSED = "fused"


def expert_path(kernels: Kernels, weights: Sequence[AnyWeight], gating: Gating = SWIGLU) -> str:
    """The path that `experts` takes for this gate, up and down: "fused", or "unfused" and why.

    `experts` decides by this very function. Under a gradient, a TPU's run unfused.
    """
    width = weights[0].shape[-2]
    if not kernels.fused:
        return "unfused: turned off"
    if not gating.is_plain:
        return "unfused: it has biases or clamps"
    if width > kernels.fused_max_width:
        return f"unfused: the width, {width:,}, is past fused_max_width, {kernels.fused_max_width:,}"
    if not share_a_store(list(map(base_of, weights))):
        return "unfused: only some of its matrices are offloaded"
    for weight in weights:
        if isinstance(weight, AdaptedWeight) and (kernels.backend not in ("cpu", "gpu") or offloaded_in(weight)):
            return "unfused: it has an adapter"
        if extras := extras_of(base := base_of(weight)):
            return f"unfused: the fused kernels lack {described(type_name(base), extras)}"
    reason = kernels.reason_to_decline("experts", None, weights, None)
    return f"unfused: {reason}" if reason else FUSED


@numpy_rules()
def _unfused(
    kernels: Kernels, x: Array, weights: tuple[AnyWeight, ...], choice: ExpertChoice | None, gating: Gating = SWIGLU
) -> Array:
    return unfused(partial(matmul, kernels), kernels.formulas, x, weights, choice, gating)


def _fused(kernels: Kernels, x: Array, weights: tuple[AnyWeight, ...], choice: ExpertChoice | None) -> Array:
    return kernels.run("experts", x, weights, choice)


def _forward_for_gradient(kernels: Kernels, *operands: Any) -> tuple[Array, Any]:
    """A gradient needs the values that fusing never stores, unless the backend's own works them out again."""
    stays_fused = kernels.differentiates("experts", *operands, instead="the operations that it fuses")
    return jax.vjp(partial(_fused if stays_fused else _unfused, kernels), *operands)


_fused_by_kernels = jax.custom_vjp(_fused, nondiff_argnums=(0,))
_fused_by_kernels.defvjp(_forward_for_gradient, lambda kernels, backward, gradient: backward(gradient))


def experts(
    kernels: Kernels,
    x: Float[Array, "*tokens hidden"],
    gate: AnyWeight,
    up: AnyWeight,
    down: AnyWeight,
    choice: ExpertChoice | None,
    gating: Gating = SWIGLU,
) -> Float32[Array, "*tokens hidden"]:
    """With no choice, the weights are single matrices: a dense layer."""
    rows, choice = jax.tree.map(lambda array: lax.collapse(array, 0, -1), (x, choice))
    require_product(rows, [gate], choice.ids if choice else None)
    require_shape("the up weight", up, gate.shape)
    require_shape("the down weight", down, (*gate.shape[:-2], gate.shape[-1], gate.shape[-2]))
    if choice:
        require_shape("the array of routing weights", choice.weights, choice.ids.shape)
    # The reference needs no custom VJP, and without one `jvp` works too.
    fused = _fused if kernels.backend == "reference" else _fused_by_kernels
    layer = fused if expert_path(kernels, (gate, up, down), gating) == FUSED else partial(_unfused, gating=gating)
    most = chunk_tokens(choice.ids if choice else None, gate.shape[-2:])
    result = in_chunks(lambda rows, choice: layer(kernels, rows, (gate, up, down), choice), (rows, choice), most)
    return result.reshape(x.shape)
