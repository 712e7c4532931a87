"""The transformer block that both encoders are made of.

Rows come in tiles, of which only the first so many are live. That count is data, so one program serves every size up to
its own, and does no work for the rest.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Float32, Int32

from moejax.jax_settings import numpy_rules
from moejax.kernels import Kernels, KeysAndValues, attention
from moejax.kernels.attention.cpu import takes_heads_of
from moejax.kernels.formulas import rotate
from moejax.media.config import EncoderConfig

Weights = Mapping[str, Array]  # by the names in `config.shapes`
Tiles = Float32[Array, "tiles rows width"]


@dataclass(frozen=True)
class Numerics:
    kernels: Kernels  # for attention
    dtype: Any  # of what enters a product

    @classmethod
    def beside(cls, kernels: Kernels, dtype: Any, config: EncoderConfig) -> Self:
        """From the decoder's. An accelerator's kernels are made for a few heads to a key, and for other sizes."""
        if kernels.backend == "cpu" and takes_heads_of(config.width // config.head_count):
            return cls(kernels, dtype)
        kernels.record("encoder_attention", "reference")
        return cls(Kernels("reference", kernels.target), dtype)


def product(subscripts: str, left: Array, right: Array) -> Float32[Array, "..."]:
    """In the type of `left`, which for float32 an accelerator would otherwise round."""
    precision = "highest" if left.dtype == jnp.float32 else "default"
    return jnp.einsum(
        subscripts, left, right.astype(left.dtype), precision=precision, preferred_element_type=jnp.float32
    )


def through_live_tiles(function: Callable[..., Any], carried: Any, count: Int32[Array, ""], *arrays: Any) -> Any:
    """`lax.scan` over each tile that has any of the first `count` rows. The other tiles give zeros."""
    tiles, rows = jax.tree.leaves(arrays)[0].shape[:2]

    def of_tile(index: Any, carried: Any) -> Any:
        return function(carried, *jax.tree.map(lambda array: array[index], arrays))

    def fill(index: Array, state: Any) -> Any:
        carried, own = of_tile(index, state[0])
        return carried, jax.tree.map(lambda whole, tile: whole.at[index].set(tile), state[1], own)

    like = jax.eval_shape(of_tile, 0, carried)[1]
    zeros = jax.tree.map(lambda tile: jnp.zeros((tiles, *tile.shape), tile.dtype), like)
    return lax.fori_loop(0, -(-count // rows), fill, (carried, zeros))[1]


def over_live_tiles(function: Callable[..., Any], count: Int32[Array, ""], *arrays: Any) -> Any:
    return through_live_tiles(lambda _, *tiles: (None, function(*tiles)), None, count, *arrays)


class Castable(nnx.Module):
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


class MLP(Castable):
    """A norm and two layers. Rows are joined to fit the norm, and then to fit the first layer."""

    def __init__(self, weights: Weights, names: tuple[str, ...], epsilon: float, tanh_gelu: bool = False) -> None:
        self.norm, self.tanh_gelu = LayerNorm(weights, names[0], epsilon), tanh_gelu
        self.up, self.down = Linear(weights, names[1]), Linear(weights, names[2])

    def __call__(self, x: Float32[Array, "rows width"]) -> Float32[Array, "joined outputs"]:
        x = self.norm(x.reshape(-1, self.norm.scale.shape[0])).reshape(-1, self.up.weight.shape[1])
        return self.down(jax.nn.gelu(self.up(x), approximate=self.tanh_gelu))


def _attend(
    kernels: Kernels, queries: Float[Array, "rows heads head"], seen: KeysAndValues, count: Int32[Array, ""]
) -> tuple[Float32[Array, "rows heads head"], KeysAndValues]:
    """To the first `count` keys. Causal attention does that for the last of them, so all rows pass as its heads."""
    (rows, heads, head), last = queries.shape, jnp.reshape(count - 1, 1)
    keys, values = (part[:, None, :, last[0]] for part in seen)  # written again where they are
    firsts = jnp.zeros((1, 1), jnp.int32)  # without which a CPU would share out the keys, as for decoding
    grouped = queries.swapaxes(0, 1).reshape(1, 1, -1, head)
    result, seen = attention(kernels, grouped, keys, values, seen, last, last + 1, head**-0.5, firsts=firsts)
    return result.reshape(heads, rows, head).swapaxes(0, 1), seen


class Block(Castable):
    def __init__(self, config: EncoderConfig, weights: Weights, name: str, numerics: Numerics, tanh_gelu: bool) -> None:
        self.head_count, self.numerics = config.head_count, numerics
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
        return [part.astype(self.numerics.dtype) for part in (queries, keys, values)]

    @jax.jit
    @numpy_rules()
    def __call__(self, x: Tiles, count: Int32[Array, ""], rotation: tuple[Array, Array] | None = None) -> Tiles:
        """Each of the first `count` rows sees all of those."""
        own = self.cast(self.numerics.dtype)
        queries, *others = over_live_tiles(own._heads, count, x, rotation)

        def finish(seen: KeysAndValues, x: Array, queries: Array) -> tuple[KeysAndValues, Array]:
            mixed, seen = _attend(self.numerics.kernels, queries, seen, count)
            x += own.output(mixed.reshape(x.shape))
            return seen, x + own.mlp(x)

        seen = KeysAndValues._make(lax.collapse(part, 0, 2).swapaxes(0, 1)[None] for part in others)
        return through_live_tiles(finish, seen, count, x, queries)
