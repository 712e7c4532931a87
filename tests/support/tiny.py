"""The smallest model that routes, for tests of what happens around the arithmetic."""

import jax.numpy as jnp
from flax import nnx

import moejax

TINY = moejax.ModelConfig(
    vocabulary_size=259, hidden_size=32, layer_count=1, head_count=2, key_head_count=1, head_size=16,
    max_positions=2048, expert_count=8, experts_per_token=2, expert_width=32,
)  # fmt: skip
TEXT = "Experts stay packed, whatever is done to the model. " * 4


class Gained(nnx.Module):
    """Wraps any block."""

    def __init__(self, inner):
        self.inner, self.gain = inner, nnx.Param(jnp.full((), 2.0))

    def __call__(self, x, *context):
        return self.gain[...] * self.inner(x, *context)
