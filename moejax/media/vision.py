"""The vision encoder of Qwen3-VL, Qwen3-Omni and Qwen3.5. It takes one picture at a time: an image, or two frames."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float32, Shaped

from moejax.jax_settings import numpy_rules
from moejax.media.blocks import MLP, Block, Castable, Numerics, Tiles, Weights, over_live_tiles, product
from moejax.media.config import VisionConfig
from moejax.media.patches import normalised, patch_places

_TILE_TOKENS = 64
_ROPE_THETA = 10_000


class PatchEmbedding(Castable):
    def __init__(self, config: VisionConfig, weights: Weights, dtype: Any) -> None:
        self.config, self.dtype = config, dtype
        self.first, self.second = (nnx.Param(weights[f"v.patch_embd.weight{frame}"]) for frame in ("", ".1"))
        self.bias, self.table = nnx.Param(weights["v.patch_embd.bias"]), nnx.Param(weights["v.position_embd.weight"])

    def _learned(self, places: Array, grid: Array) -> Array:
        """The table, stretched bilinearly so that its corners lie on the picture's."""
        side = self.config.table_side
        table = self.table.get_value().reshape(side, side, -1)
        low, rest = jnp.divmod(places * (side - 1), steps := jnp.maximum(grid - 1, 1))
        share = rest.astype(jnp.float32) / steps.astype(jnp.float32)
        ends = (low, 1 - share), (jnp.minimum(low + 1, side - 1), share)
        corners = (table[y[:, 0], x[:, 1]] * (p[:, :1] * q[:, 1:]) for y, p in ends for x, q in ends)
        return sum(corners, jnp.float32(0))

    def _rotation(self, places: Array) -> tuple[Array, Array]:
        """Half of a head's pairs turn with the row, and half with the column."""
        pairs = self.config.width // self.config.head_count // 4
        frequencies = np.float32(_ROPE_THETA ** (-np.arange(pairs) / pairs))
        angles = (places.astype(jnp.float32)[..., None] * frequencies).reshape(len(places), 1, -1)
        return jnp.cos(angles), jnp.sin(angles)

    @jax.jit
    @numpy_rules()
    def __call__(self, patches: Tiles, places: Array, grid: Array) -> tuple[Tiles, tuple[Array, Array]]:
        kernel = jnp.stack([self.first.get_value(), self.second.get_value()], axis=2).astype(self.dtype)

        def embed(patches: Array, places: Array) -> Any:
            x = product("rc,oc->ro", patches.astype(self.dtype), kernel.reshape(len(kernel), -1))
            return x + self.bias.get_value() + self._learned(places, grid), self._rotation(places)

        return over_live_tiles(embed, grid[0] * grid[1], patches, places)


@jax.jit(static_argnums=3)
@numpy_rules()
def _merged(merger: MLP, x: Tiles, count: Array, dtype: Any) -> Array:
    return over_live_tiles(merger.cast(dtype), count, x)


class VisionEncoder(nnx.Module):
    def __init__(self, config: VisionConfig, weights: Weights, numerics: Numerics) -> None:
        self.config, self.dtype = config, numerics.dtype
        self.embedding = PatchEmbedding(config, weights, self.dtype)
        names = (f"v.blk.{layer}" for layer in range(config.layer_count))
        self.blocks = nnx.List([Block(config, weights, name, numerics, tanh_gelu=True) for name in names])
        self.mergers = nnx.List([MLP(weights, names, config.norm_epsilon) for names in config.mergers])

    def _tiled(self, rows: np.ndarray) -> np.ndarray:
        """With a power of two of tiles."""
        size = _TILE_TOKENS * self.config.merge_size**2
        room = size << ((len(rows) - 1) // size).bit_length()
        return np.pad(rows, ((0, room - len(rows)), (0, 0))).reshape(-1, size, rows.shape[1])

    def __call__(
        self, patches: Shaped[np.ndarray, "patches values"], grid: tuple[int, int]
    ) -> Float32[np.ndarray, "depths tokens hidden"]:
        """The tokens' embeddings, and then what DeepStack adds after each of the decoder's first layers."""
        config, count, merged = self.config, np.int32(len(patches)), []
        rows = normalised(config, patches), patch_places(config, grid)
        x, rotation = self.embedding(*map(self._tiled, rows), np.array(grid, np.int32))
        for number, block in enumerate(self.blocks):
            x = block(x, count, rotation)
            if number in config.deepstack:
                merged.append(_merged(self.mergers[1 + config.deepstack.index(number)], x, count, self.dtype))
        merged.insert(0, _merged(self.mergers[0], x, count, self.dtype))
        tokens = count // config.merge_size**2
        return np.stack([np.asarray(tiles).reshape(-1, config.output_size)[:tokens] for tiles in merged])
