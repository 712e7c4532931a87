"""The gradient of `matmul` for its activations, from the same packed weights."""

from jax import Array
from jaxtyping import Float32, Int32

from moejax.kernels.chunks import chunk_tokens, in_chunks
from moejax.kernels.dispatch import Kernels
from moejax.kernels.shapes import require_shape
from moejax.quant import Weight


def input_gradient(
    kernels: Kernels,
    dy: Float32[Array, "tokens *k rows"],
    weight: Weight,
    ids: Int32[Array, "tokens k"] | None = None,
) -> Float32[Array, "tokens *k columns"]:
    """`dy @ weight`, or with `ids` each assignment's row times its expert."""
    require_shape("the gradient", dy, (*(dy.shape[:1] if ids is None else ids.shape), weight.shape[-2]))
    most = chunk_tokens(ids, weight.shape[-2:])
    return in_chunks(lambda dy, ids: kernels.run("input_gradient", dy, weight, ids), (dy, ids), most)
