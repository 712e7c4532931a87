"""The vision and audio encoders, as Flax modules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Float32, Float64, Int32, Shaped

from moejax.jax_settings import numpy_rules
from moejax.kernels import Kernels, KeysAndValues, attention
from moejax.kernels.attention.cpu import takes_heads_of
from moejax.kernels.formulas import XLA
from moejax.media.config import CONVOLUTIONS, AudioConfig, EncoderConfig, VisionConfig
from moejax.media.patches import normalised, patch_places

# The transformer block that both encoders are made of.
#
# Rows come in tiles, of which only the first so many are live. That count is data, so one program serves every size up
# to its own, and does no work for the rest.

Weights = Mapping[str, Array]  # by the names in `config.shapes`
Tiles = Float32[Array, "tiles rows width"]


@dataclass(frozen=True)
class Numerics:
    kernels: Kernels  # for attention
    dtype: Any  # of what enters a product

    @classmethod
    def beside(cls, kernels: Kernels, dtype: Any, config: EncoderConfig) -> Self:
        """Derives them from the decoder's. Accelerators use the reference, since their kernels suit only decoders."""
        if kernels.backend == "cpu" and takes_heads_of(config.width // config.head_count):
            return cls(kernels, dtype)
        kernels.record("encoder_attention", "reference")
        return cls(Kernels("reference", kernels.target), dtype)


def product(subscripts: str, left: Array, right: Array) -> Float32[Array, "..."]:
    """An einsum in the type of `left`. Float32 gets full precision, which an accelerator would not give by default."""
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
        """Casts the matrices to the activations' type, so that a loop over tiles does not convert them each time."""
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
    kernels: Kernels, queries: Float[Array, "rows heads head"], cache: KeysAndValues, count: Int32[Array, ""]
) -> tuple[Float32[Array, "rows heads head"], KeysAndValues]:
    """Attends to the first `count` keys. All rows are passed as the heads of the last of those tokens."""
    (rows, heads, head), last = queries.shape, jnp.reshape(count - 1, 1)
    keys, values = (part[:, None, :, last[0]] for part in cache)  # written again where they are
    firsts = jnp.zeros((1, 1), jnp.int32)  # without which a CPU would share out the keys, as for decoding
    grouped = queries.swapaxes(0, 1).reshape(1, 1, -1, head)
    result, cache = attention(kernels, grouped, keys, values, cache, last, last + 1, head**-0.5, firsts=firsts)
    return result.reshape(heads, rows, head).swapaxes(0, 1), cache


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
            queries, keys = XLA.rotate(queries, *rotation), XLA.rotate(keys, *rotation)
        return [part.astype(self.numerics.dtype) for part in (queries, keys, values)]

    @jax.jit
    @numpy_rules()
    def __call__(self, x: Tiles, count: Int32[Array, ""], rotation: tuple[Array, Array] | None = None) -> Tiles:
        """Each of the first `count` rows sees all of those."""
        own = self.cast(self.numerics.dtype)
        queries, *others = over_live_tiles(own._heads, count, x, rotation)

        def finish(cache: KeysAndValues, x: Array, queries: Array) -> tuple[KeysAndValues, Array]:
            mixed, cache = _attend(self.numerics.kernels, queries, cache, count)
            x += own.output(mixed.reshape(x.shape))
            return cache, x + own.mlp(x)

        cache = KeysAndValues._make(lax.collapse(part, 0, 2).swapaxes(0, 1)[None] for part in others)
        return through_live_tiles(finish, cache, count, x, queries)


# The vision encoder of Qwen3-VL, Qwen3-Omni and Qwen3.5. It takes one picture at a time: an image, or two frames.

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
        """Pads the rows, and cuts them into a number of tiles that is a power of two."""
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


# Whisper's log-mel spectrogram, of a whole clip.

SAMPLING_RATE, WINDOW, HOP = 16_000, 400, 160
_DECADES = 8  # that are kept below the loudest
_FRAMES_AT_ONCE = 4096


def _triangles(bins: int) -> Float64[np.ndarray, "bins frequencies"]:
    """Mel filters of equal area on Slaney's scale, which is linear up to 15 at 1 kHz, then adds 27 per factor 6.4."""
    mels = np.linspace(0, 15 + 27 * np.log(SAMPLING_RATE / 2000) / np.log(6.4), bins + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz, corners = np.fft.rfftfreq(WINDOW, 1 / SAMPLING_RATE), np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.stack([np.interp(hertz, each, [0, 2 / (each[2] - each[0]), 0]) for each in corners])


def log_mel(samples: Float32[np.ndarray, " samples"], bins: int) -> Float32[np.ndarray, "bins frames"]:
    padded, filters, hann = np.pad(samples, WINDOW // 2, mode="reflect"), _triangles(bins), np.hanning(WINDOW + 1)[:-1]
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[::HOP][: len(samples) // HOP]
    result = np.empty((bins, len(frames)), np.float32)
    for run in (slice(start, start + _FRAMES_AT_ONCE) for start in range(0, len(frames), _FRAMES_AT_ONCE)):
        result[:, run] = np.log10(np.maximum(filters @ np.square(np.abs(np.fft.rfft(frames[run] * hann))).T, 1e-10))
    return (np.maximum(result, result.max() - _DECADES) + 4) / 4


# The audio encoder of Qwen3-Omni. Its windows do not see each other, so one program takes each in turn.


def sinusoids(count: int, width: int) -> Float64[np.ndarray, "count width"]:
    angles = np.arange(count)[:, None] * 10_000 ** -np.linspace(0, 1, width // 2)
    return np.hstack([np.sin(angles), np.cos(angles)])


class Convolutions(Castable):
    def __init__(self, weights: Weights, dtype: Any) -> None:
        self.kernels = nnx.List([nnx.Param(weights[f"a.conv2d.{number}.weight"]) for number in CONVOLUTIONS])
        self.biases = nnx.List([nnx.Param(weights[f"a.conv2d.{number}.bias"]) for number in CONVOLUTIONS])
        self.output, self.dtype = nnx.Param(weights["a.conv_out.weight"]), dtype

    @jax.jit
    @numpy_rules()
    def __call__(self, chunks: Float32[Array, "chunks bins frames"], frames: Array) -> Tiles:
        """`frames` are the whole clip's. One shorter than a chunk ends there, as it does alone in transformers."""
        own, x = self.cast(self.dtype), chunks[..., None]
        for kernel, bias in zip(own.kernels, own.biases, strict=True):
            x = lax.conv_general_dilated(
                x.astype(self.dtype),
                kernel.get_value(),
                (2, 2),
                [(1, 1), (1, 1)],
                dimension_numbers=("NHWC", "OIHW", "NHWC"),
                precision="highest",
                preferred_element_type=jnp.float32,
            )
            x, frames = jax.nn.gelu(x + bias.get_value(), approximate=False), (frames + 1) // 2
            x = jnp.where(jnp.arange(x.shape[2])[:, None] < frames, x, 0)
        rows = lax.collapse(x.transpose(0, 2, 3, 1), 2)
        x = product("ntc,oc->nto", rows.astype(self.dtype), own.output.get_value())
        return lax.collapse(x + np.float32(sinusoids(*x.shape[1:])), 0, 2)[None]


@jax.jit(static_argnums=2)
@numpy_rules()
def _projected(head: MLP, x: Tiles, dtype: Any) -> Array:
    return head.cast(dtype)(x[0])


class AudioEncoder(nnx.Module):
    def __init__(self, config: AudioConfig, weights: Weights, numerics: Numerics) -> None:
        self.config, self.dtype = config, numerics.dtype
        self.convolutions = Convolutions(weights, self.dtype)
        names = (f"a.blk.{layer}" for layer in range(config.layer_count))
        self.blocks = nnx.List([Block(config, weights, name, numerics, tanh_gelu=False) for name in names])
        self.head = MLP(weights, ("a.post_ln", "mm.a.mlp.1", "mm.a.mlp.2"), config.norm_epsilon)

    def __call__(self, spectrogram: Float32[np.ndarray, "bins frames"]) -> Float32[np.ndarray, "1 tokens hidden"]:
        config, (bins, frames), rows = self.config, spectrogram.shape, []
        span = config.window_chunks * config.chunk_frames
        for window in (spectrogram[:, start : start + span] for start in range(0, frames, span)):
            chunks = np.pad(window, ((0, 0), (0, span - window.shape[1]))).reshape(bins, config.window_chunks, -1)
            x = self.convolutions(chunks.swapaxes(0, 1), np.int32(frames))
            count = np.int32(config.tokens_for(window.shape[1]))
            for block in self.blocks:
                x = block(x, count)
            rows.append(np.asarray(_projected(self.head, x, self.dtype))[:count])
        return np.concatenate(rows)[None]
