"""Rotary position embedding, with YaRN and M-RoPE."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float32, Float64, Int, Real

from moejax.nn.block import Block
from moejax.nn.config import ModelConfig


class Rotation(NamedTuple):
    cos: Float32[Array, "batch tokens 1 pairs"]
    sin: Float32[Array, "batch tokens 1 pairs"]


class RotaryEmbedding(Block):
    """Turns positions into the `(cos, sin)` that all layers share, each [batch, tokens, 1, head_size / 2]."""

    def __init__(self, config: ModelConfig) -> None:
        self.size = config._rotary_size
        self.theta = config.rope_theta
        self.yarn = config.yarn
        self.sections = config.rope_sections

    def __call__(self, positions: Real[Array, "*axes batch tokens"]) -> tuple[Array, Array]:
        by_pair = positions[..., None] if positions.ndim == 2 else jnp.moveaxis(positions[self._axes()], 0, -1)
        angles = by_pair[..., None, :].astype(jnp.float32) * self._frequencies().astype(np.float32)
        amplitude = self.yarn._amplitude if self.yarn else 1.0
        # XLA would otherwise work out the sines again for every head of every layer.
        return lax.optimization_barrier((amplitude * jnp.cos(angles), amplitude * jnp.sin(angles)))

    def _frequencies(self) -> Float64[np.ndarray, " pairs"]:
        pairs = np.arange(self.size // 2)
        frequencies = float(self.theta) ** (-2 * pairs / self.size)
        if not (yarn := self.yarn):
            return frequencies

        def pair_that_turns(times: float) -> float:
            wavelength = yarn.original_positions / (2 * math.pi * times)
            return self.size * math.log(wavelength) / (2 * math.log(self.theta))

        low, high = pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow)
        if yarn.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, self.size - 1)
        stretched = np.clip((pairs - low) / (high - low or 1e-3), 0, 1)
        return frequencies * (1 - stretched + stretched / yarn.factor)

    def _axes(self) -> Int[np.ndarray, " pairs"]:
        """Interleaved M-RoPE: pairs follow time, height and width in turn, and time once a section is used up."""
        count, axis = np.divmod(np.arange(self.size // 2), 3)
        return np.where(count < np.array(self.sections)[axis], axis, 0)
