"""The light operations, each of which treats every token alone."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Float32, Int32


class Formulas:
    """As XLA runs them, unless a kernel has fused them. The `cpu` backend has a subclass."""

    def rms_norm(
        self, x: Float32[Array, "*tokens width"], scale: Float32[Array, "*groups width"], epsilon: float
    ) -> Float32[Array, "*tokens width"]:
        return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * scale

    def rotate(
        self,
        x: Float[Array, "*tokens heads head"],
        cos: Float32[Array, "*tokens 1 pairs"],
        sin: Float32[Array, "*tokens 1 pairs"],
    ) -> Float32[Array, "*tokens heads head"]:
        """RoPE. Element i is paired with element i + pairs, and any after those stay as they are."""
        first, second, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def swiglu(
        self, gates: Float32[Array, "*tokens width"], ups: Float32[Array, "*tokens width"]
    ) -> Float32[Array, "*tokens width"]:
        return jax.nn.silu(gates) * ups

    def weighted_sum(
        self, rows: Float32[Array, "*tokens k width"], weights: Float32[Array, "*tokens k"]
    ) -> Float32[Array, "*tokens width"]:
        return (rows * weights[..., None]).sum(axis=-2)

    def dot(self, x: Float32[Array, "*tokens width"], y: Float32[Array, "*tokens width"]) -> Float32[Array, "*tokens"]:
        return self.weighted_sum(x[..., None], y)[..., 0]

    def by_head(
        self, x: Float32[Array, "*tokens heads columns"], stack: Float[Array, "heads all_rows columns"], rows: int
    ) -> Float32[Array, "*tokens heads rows"]:
        """Each head's `x @ matrix.T`, with the last so many rows of its matrix."""
        return jnp.einsum("...hc,hrc->...hr", x, stack[:, -rows:].astype(x.dtype), precision=lax.Precision.HIGHEST)

    def back_by_head(
        self, x: Float32[Array, "*tokens heads rows"], stack: Float[Array, "heads all_rows columns"]
    ) -> Float32[Array, "*tokens heads columns"]:
        """Each head's `x @ matrix`, with the first rows of its matrix."""
        first_rows = stack[:, : x.shape[-1]].astype(x.dtype)
        return jnp.einsum("...hr,hrc->...hc", x, first_rows, precision=lax.Precision.HIGHEST)

    def softmax(self, scores: Float32[Array, "*tokens width"]) -> Float32[Array, "*tokens width"]:
        return jax.nn.softmax(scores)

    def logsumexp(self, scores: Float32[Array, "*tokens width"]) -> Float32[Array, "*tokens"]:
        return jax.nn.logsumexp(scores, axis=-1)

    def log_softmax(self, scores: Float32[Array, "*tokens width"]) -> Float32[Array, "*tokens width"]:
        shifted = scores - lax.stop_gradient(scores.max(axis=-1, keepdims=True))  # or large scores would lose digits
        return shifted - self.logsumexp(shifted)[..., None]

    def highest(self, scores: Float32[Array, " width"], count: int) -> Int32[Array, " count"]:
        """The indices of the `count` highest scores, from the highest down. Ties go to the lower index."""
        if count < len(scores):
            return lax.top_k(scores, count)[1]
        # With one key, XLA would call a library on a GPU, which might keep the sort out of the CUDA graph.
        return lax.sort((-scores, jnp.arange(len(scores), dtype=jnp.int32)), num_keys=2)[1]

    def copy_row(self, array: Array, source: Int32[Array, ""], target: Int32[Array, ""]) -> Array:
        """Copies along the first axis. That is done in place, if the array is donated."""
        return array.at[target].set(array[source])

    def rounded(self, x: Array) -> Array:
        """Marks a value that should be the same whether or not something else reads it."""
        return x


XLA = Formulas()
