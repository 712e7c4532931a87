"""The transformer block that both encoders are made of.

Rows come in tiles, of which only the first so many are live. That count is data, so one program serves every size up to
its own, and does no work for the rest.
"""

from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Float32, Int32

from moejax.jax_settings import numpy_rules
from moejax.kernels.formulas import rotate
from moejax.media.config import EncoderConfig

Weights = Mapping[str, Array]  # by the names in `config.shapes`
Tiles = Float32[Array, "tiles rows width"]


def product(subscripts: str, left: Array, right: Array) -> Float32[Array, "..."]:
    """In the type of `left`, which for float32 an accelerator would otherwise round."""
    precision = "highest" if left.dtype == jnp.float32 else "default"
    return jnp.einsum(
        subscripts, left, right.astype(left.dtype), precision=precision, preferred_element_type=jnp.float32
    )


def over_live_tiles(function: Callable[..., Any], count: Int32[Array, ""], *arrays: Any) -> Any:
    """`function` of each tile that has any of the first `count` rows. The other tiles give zeros."""
    tiles, rows = jax.tree.leaves(arrays)[0].shape[:2]

    def of_tile(index: Any) -> Any:
        return function(*jax.tree.map(lambda array: array[index], arrays))

    def fill(index: Array, results: Any) -> Any:
        return jax.tree.map(lambda whole, tile: whole.at[index].set(tile), results, of_tile(index))

    zeros = jax.tree.map(lambda like: jnp.zeros((tiles, *like.shape), like.dtype), jax.eval_shape(of_tile, 0))
    return lax.fori_loop(0, -(-count // rows), fill, zeros)


class Part(nnx.Module):
    def cast(self, dtype: Any) -> Self:
        """With its matrices in the activations' type, so that a loop over tiles does not convert them each time."""
        return jax.tree.map(lambda weight: weight.astype(dtype if weight.ndim > 1 else jnp.float32), self)


class Linear(nnx.Module):
    def __init__(self, weights: Weights, name: str) -> None:
        self.weight, self.bias = nnx.Param(weights[f"{name}.weight"]), nnx.Param(weights[f"{name}.bias"])

    def __call__(self, x: Float[Array, "rows columns"]) -> Float32[Array, "rows outputs"]:
        weight = self.weight.get_value()
        return product("rc,oc->ro", x.astype(weight.dtype), weight) + self.bias.get_value()


class LayerNorm(nnx.Module):
    def __init__(self, weights: Weights, name: str, epsilon: float) -> None:
        self.scale, self.bias = nnx.Param(weights[f"{name}.weight"]), nnx.Param(weights[f"{name}.bias"])
        self.epsilon = epsilon

    def __call__(self, x: Float32[Array, "rows width"]) -> Float32[Array, "rows width"]:
        x -= x.mean(axis=-1, keepdims=True)
        x *= lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.epsilon)
        return x * self.scale.get_value() + self.bias.get_value()


class MLP(Part):
    """A norm and two layers. Rows are joined to fit the norm, and then to fit the first layer."""

    def __init__(self, weights: Weights, names: tuple[str, ...], epsilon: float, tanh_gelu: bool = False) -> None:
        self.norm, self.tanh_gelu = LayerNorm(weights, names[0], epsilon), tanh_gelu
        self.up, self.down = Linear(weights, names[1]), Linear(weights, names[2])

    def __call__(self, x: Float32[Array, "rows width"]) -> Float32[Array, "joined outputs"]:
        x = self.norm(x.reshape(-1, self.norm.scale.shape[0])).reshape(-1, self.up.weight.shape[1])
        return self.down(jax.nn.gelu(self.up(x), approximate=self.tanh_gelu))


def _attend(
    queries: Float[Array, "heads rows head"],
    keys: Float[Array, "tiles heads rows head"],
    values: Float[Array, "tiles heads rows head"],
    count: Int32[Array, ""],
) -> Float32[Array, "heads rows head"]:
    """To the first `count` keys, with a running softmax."""
    rows = keys.shape[2]

    def absorb(tile: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, result = state
        scores = jnp.where(
            tile * rows + jnp.arange(rows) < count, product("hqd,hkd->hqk", queries, keys[tile]), -jnp.inf
        )
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        shares, keep = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        mixed = product("hqk,hkd->hqd", shares.astype(values.dtype), values[tile])
        return new_peak, total * keep + shares.sum(axis=-1, keepdims=True), result * keep + mixed

    result = jnp.zeros(queries.shape, jnp.float32)
    _, total, result = lax.fori_loop(0, -(-count // rows), absorb, (result[..., :1] - jnp.inf, result[..., :1], result))
    return result / total


class Block(Part):
    def __init__(self, config: EncoderConfig, weights: Weights, name: str, dtype: Any, tanh_gelu: bool) -> None:
        self.head_count, self.dtype = config.head_count, dtype
        self.norm = LayerNorm(weights, f"{name}.ln1", config.norm_epsilon)
        parts = (f"{name}.attn_{part}" for part in ("qkv", "q", "k", "v"))
        self.projections = nnx.List([Linear(weights, part) for part in parts if f"{part}.weight" in weights])
        self.output = Linear(weights, f"{name}.attn_out")
        names = tuple(f"{name}.{part}" for part in ("ln2", "ffn_up", "ffn_down"))
        self.mlp = MLP(weights, names, config.norm_epsilon, tanh_gelu)

    def _heads(self, x: Array, rotation: tuple[Array, Array] | None) -> list[Array]:
        normed = self.norm(x)
        joined = jnp.concatenate([projection(normed) for projection in self.projections], axis=1)
        queries, keys, values = jnp.unstack(joined.reshape(len(x), 3, self.head_count, -1), axis=1)
        if rotation:
            queries, keys = rotate(queries, *rotation), rotate(keys, *rotation)
        return [part.swapaxes(0, 1).astype(self.dtype) for part in (queries * queries.shape[-1] ** -0.5, keys, values)]

    @jax.jit
    @numpy_rules()
    def __call__(self, x: Tiles, count: Int32[Array, ""], rotation: tuple[Array, Array] | None = None) -> Tiles:
        """Each of the first `count` rows sees all of those."""
        own = self.cast(self.dtype)
        queries, keys, values = over_live_tiles(own._heads, count, x, rotation)

        def finish(x: Array, queries: Array) -> Array:
            x += own.output(_attend(queries, keys, values, count).swapaxes(0, 1).reshape(x.shape))
            return x + own.mlp(x)

        return over_live_tiles(finish, count, x, queries)
