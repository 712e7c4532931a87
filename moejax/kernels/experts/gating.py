"""What an expert does around its three products. The default is SwiGLU, which is all that the fused kernels do."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Float32, Int32

from moejax.kernels.formulas import Formulas
from moejax.kernels.tiles import NO_EXPERT


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Gating:
    """
    Args:
        biases: of the gate, up and down products, each with a row for every expert.
        clamp: a limit and an alpha, for `(clip(up, -limit, limit) + 1) * g * sigmoid(alpha * g)`, where g is
            `min(gate, limit)`.
    """

    biases: tuple[Float[Array, "experts width"], ...] = ()
    clamp: tuple[float, float] | None = field(default=None, metadata={"static": True})

    @property
    def is_plain(self) -> bool:
        return not (self.biases or self.clamp)

    def hidden(
        self, formulas: Formulas, gates: Float32[Array, "*k width"], ups: Array, ids: Int32[Array, "*k"] | None
    ) -> Float32[Array, "*k width"]:
        gates, ups = self._with_bias(0, gates, ids), self._with_bias(1, ups, ids)
        if self.clamp is None:
            return formulas.swiglu(gates, ups)
        limit, alpha = self.clamp
        return formulas.swiglu(alpha * jnp.minimum(gates, limit), (jnp.clip(ups, -limit, limit) + 1) / alpha)

    def outputs(self, products: Float32[Array, "*k hidden"], ids: Int32[Array, "*k"] | None) -> Array:
        return self._with_bias(2, products, ids)

    def _with_bias(self, which: int, products: Array, ids: Array | None) -> Array:
        if not self.biases or ids is None:
            return products
        rows = jnp.asarray(self.biases[which])[ids].astype(jnp.float32)
        return jnp.where(ids[..., None] == NO_EXPERT, 0, products + rows)


SWIGLU = Gating()
