"""The blocks that take one array and no context. Their weights may be floats, packed or adapted."""

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Float32, Int

from moejax.nn.block import Block, Holder, Runtime, by_role, declare_weight, is_stock, role_of


class Linear(Block):
    """Computes `x @ weight.T`, plus any bias. The weight may be float, packed or adapted."""

    bias: nnx.Param | None = None

    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        self.weight = declare_weight(out_features, in_features)
        if bias:
            self.bias = declare_weight(out_features)

    def __call__(self, x: Float[Array, "*tokens in"]) -> Float32[Array, "*tokens out"]:
        return self._with_bias(multiply(self.runtime, x, self.weight)[0])

    def _with_bias(self, product: Array) -> Array:
        return product if self.bias is None else product + self.bias.get_value()


class Embed(Block):
    """Looks up each id's embedding. An id outside the vocabulary gives NaN."""

    def __init__(self, vocabulary_size: int, hidden_size: int) -> None:
        self.weight = declare_weight(vocabulary_size, hidden_size)

    def __call__(self, ids: Int[Array, "*tokens"]) -> Float32[Array, "*tokens hidden"]:
        table = self.weight.get_value()
        if role_of(self.weight):  # a mesh may have split the table, and padded it
            rows, size = self.runtime.partition.embed(table, ids), self.runtime.config.vocabulary_size
        else:
            rows, size = table[ids], len(table)
        return jnp.where(((ids >= 0) & (ids < size))[..., None], rows, jnp.nan)


class RMSNorm(Block):
    """Root-mean-square norm. With several `groups`, each equal part of its input is normed apart."""

    groups = 1

    def __init__(self, size: int, epsilon: float, groups: int = 1) -> None:
        self.weight = declare_weight(size)
        self.epsilon = epsilon
        if groups > 1:
            self.groups = groups

    def __call__(self, x: Float32[Array, "*tokens size"]) -> Float32[Array, "*tokens size"]:
        rms_norm, scale = self.runtime.formulas.rms_norm, self.weight.get_value()
        if self.groups == 1:
            return rms_norm(x, scale, self.epsilon)
        scale = scale.reshape(self.groups, -1)
        return rms_norm(x.reshape(*x.shape[:-1], *scale.shape), scale, self.epsilon).reshape(x.shape)


def multiply(runtime: Runtime, x: Float[Array, "*tokens in"], *weights: Holder) -> list[Array]:
    """Multiplies `x` by several weights in one kernel, which prepares `x` only once."""
    products = runtime.partition.project(x.astype(runtime.dtype), by_role(*weights))
    for role in products.keys() & {"embedding", "head"}:  # a mesh may pad the vocabulary
        products[role] = products[role][..., : runtime.config.vocabulary_size]
    return [products[role_of(weight)] for weight in weights]


def can_fuse(*linears: nnx.Module) -> bool:
    """Whether a kernel may take their weights, in place of calling them."""
    return all(type(linear) is Linear and is_stock(linear) and role_of(linear.weight) for linear in linears)


def apply_together(x: Float[Array, "*tokens in"], *linears: Linear) -> list[Array]:
    """`[linear(x) for linear in linears]`, as one kernel unless any of them has been swapped."""
    if can_fuse(*linears):
        products = multiply(linears[0].runtime, x, *(linear.weight for linear in linears))
        return [linear._with_bias(product) for linear, product in zip(linears, products, strict=True)]
    return [linear(x) for linear in linears]
