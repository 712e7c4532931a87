"""Hyper-connections: a residual of several streams, which blocks read and write through learnt gates."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32

from moejax.errors import MoejaxError
from moejax.nn.block import Block
from moejax.nn.config import ModelConfig
from moejax.nn.context import Context
from moejax.nn.linear import Linear, RMSNorm, apply_together

Streams = Float32[Array, "*tokens streams_times_hidden"]  # one stream after another


class HyperConnection(Block):
    """Reads a block's input from Qwen4's residual streams, where other models have a norm.

    It also returns the gains with which `inject(streams, gains, output)` adds the block's output back. A model's last
    one only reads, and is made with `writes=False`.
    """

    def __init__(self, config: ModelConfig, writes: bool = True) -> None:
        if (streams := config.streams) is None:
            raise MoejaxError("a HyperConnection needs a config with `streams`")
        self.count, width = streams.count, config._residual_width
        self.hc_norm = RMSNorm(width, config.norm_epsilon, groups=streams.count)
        self.input_mix_weight_down = Linear(width, streams.rank)
        self.input_mix_weight_up = Linear(streams.rank, width)
        self.block_inject_weight = Linear(width, streams.count) if writes else None

    @partial(jax.named_call, name="hyper_connection")
    def __call__(self, streams: Streams, ctx: Context | None = None) -> tuple[Array, Array | None]:
        """Returns a block's input, and the gain with which each stream takes that block's output."""
        normed = self.hc_norm(streams)
        linears = [each for each in (self.input_mix_weight_down, self.block_inject_weight) if each is not None]
        narrow, *injection = (product / self.count for product in apply_together(normed, *linears))
        narrow = jax.nn.silu(narrow)
        if ctx is not None:
            ctx._note_input(normed, *linears)
            ctx._note_input(narrow, self.input_mix_weight_up)

        gated = self.runtime.formulas.rounded(jax.nn.sigmoid(self.input_mix_weight_up(narrow)) * normed)
        mean = reduce(jnp.add, jnp.split(gated, self.count, axis=-1)) / self.count
        return mean, 2 * jax.nn.sigmoid(injection[0]) if injection else None

    def inject(self, streams: Streams, gains: Float32[Array, "*tokens streams"] | None, output: Array) -> Streams:
        """Adds the block's output to each stream, times that stream's gain."""
        assert gains is not None
        return streams + self.runtime.formulas.rounded(lax.collapse(gains[..., None] * output[..., None, :], -2))
