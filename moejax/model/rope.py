"""Rotary position embedding, with YaRN."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Float32, Float64, Int, Real

from moejax.kernels.formulas import rotate
from moejax.model.config import ModelConfig


def _frequencies(config: ModelConfig) -> Float64[np.ndarray, " pairs"]:
    pairs = np.arange(config._turned_size // 2)
    frequencies = float(config.rope_theta) ** (-2 * pairs / config._turned_size)
    if not (yarn := config.yarn):
        return frequencies

    def pair_that_turns(times: float) -> float:
        wavelength = yarn.original_positions / (2 * math.pi * times)
        return config._turned_size * math.log(wavelength) / (2 * math.log(config.rope_theta))

    low = max(math.floor(pair_that_turns(yarn.beta_fast)), 0)
    high = min(math.ceil(pair_that_turns(yarn.beta_slow)), config._turned_size - 1)
    stretched = np.clip((pairs - low) / (high - low or 1e-3), 0, 1)
    return frequencies * (1 - stretched + stretched / yarn.factor)


def _axes(config: ModelConfig) -> Int[np.ndarray, " pairs"]:
    """Interleaved M-RoPE: pairs follow time, height and width in turn, and time once a section is used up."""
    turn, axis = np.divmod(np.arange(config._turned_size // 2), 3)
    return np.where(turn < np.array(config.rope_sections)[axis], axis, 0)


class Rotation(NamedTuple):
    cos: Float32[Array, "batch tokens 1 pairs"]
    sin: Float32[Array, "batch tokens 1 pairs"]

    @classmethod
    def at(cls, config: ModelConfig, positions: Real[Array, "*axes batch tokens"]) -> "Rotation":
        of_pairs = positions[..., None] if positions.ndim == 2 else jnp.moveaxis(positions[_axes(config)], 0, -1)
        angles = of_pairs[..., None, :].astype(jnp.float32) * _frequencies(config).astype(np.float32)
        size = config.yarn._amplitude if config.yarn else 1.0
        # XLA would otherwise work out the sines again for every head of every layer.
        return lax.optimization_barrier(cls(size * jnp.cos(angles), size * jnp.sin(angles)))

    def apply(self, x: Float[Array, "batch tokens heads head"]) -> Float32[Array, "batch tokens heads head"]:
        return rotate(x, self.cos, self.sin)
