"""The audio encoder of Qwen3-Omni. Its windows do not see each other, so one program takes each in turn."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jaxtyping import Float32, Float64

from moejax.jax_settings import numpy_rules
from moejax.media.blocks import MLP, Block, Castable, Numerics, Tiles, Weights, product
from moejax.media.config import CONVOLUTIONS, AudioConfig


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
