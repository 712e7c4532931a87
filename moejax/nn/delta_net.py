"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from moejax.errors import MoejaxError
from moejax.kernels import DeltaInputs, DeltaState, Heads
from moejax.nn.block import Hidden, declare_weight
from moejax.nn.cache import Mixer
from moejax.nn.config import ModelConfig
from moejax.nn.context import Context
from moejax.nn.linear import Linear, RMSNorm, apply_together
from moejax.nn.points import RECURRENT_INPUTS
from moejax.parallel import Splits
from moejax.parallel.partition import CacheIndex


class GatedDeltaNet(Mixer):
    """Each value head keeps a decaying matrix from keys to values, which each token corrects at its own key.

    Args:
        joined: One matrix, `in_proj_ba`, gives each key head's strengths of update (beta) and then its steps (dt).
        alternating: The value heads take the key heads in turn, and are not grouped by them.
    """

    _recurrent = True
    sigmoid_gate = False

    def __init__(self, config: ModelConfig, joined: bool = False, alternating: bool = False) -> None:
        if (delta := config.delta) is None:
            raise MoejaxError("a GatedDeltaNet needs a config with a `delta`")
        self.heads = Heads(delta.key_head_count, delta._group, delta.key_size, delta.value_size, alternating)
        self.conv_kernel_size = delta.taps
        self.joined = joined
        if delta.gate == "sigmoid":
            self.sigmoid_gate = True

        self.in_proj_qkv = Linear(config.hidden_size, delta._channels)
        self.in_proj_z = Linear(config.hidden_size, delta._value_width)
        if joined:
            self.in_proj_ba = Linear(config.hidden_size, 2 * delta.value_head_count)
        else:
            self.in_proj_b = Linear(config.hidden_size, delta.value_head_count)
            self.in_proj_a = Linear(config.hidden_size, delta.value_head_count)
        self.conv1d = declare_weight(delta._channels, delta.taps)
        self.decay_rate = declare_weight(delta.value_head_count)  # transformers' -exp(A_log)
        self.dt_bias = declare_weight(delta.value_head_count)
        self.norm = RMSNorm(delta.value_size, config.norm_epsilon)
        self.out_proj = Linear(delta._value_width, config.hidden_size)

    @partial(jax.named_call, name="delta_net")
    def __call__(self, x: Hidden, ctx: Context) -> Hidden:
        heads = self.heads
        channels, gates, beta, dt = self._project(x)
        log_decays = self.decay_rate.get_value() * jax.nn.softplus(dt + self.dt_bias.get_value())
        values = self._recur(DeltaInputs(channels, log_decays, jax.nn.sigmoid(beta)), ctx)

        by_head = *x.shape[:-1], -1, heads.value_size
        normed = self.norm(values.reshape(by_head)).reshape(gates.shape)
        hidden = jax.nn.sigmoid(gates) * normed if self.sigmoid_gate else self.runtime.formulas.swiglu(gates, normed)
        grouped = heads.parted(hidden, heads.count)  # users see the heads in transformers' order
        hidden = heads.joined(ctx.tap("heads", grouped.reshape(by_head)).reshape(grouped.shape))
        return self.out_proj(ctx.tap("mixer_hidden", hidden))

    def _project(self, x: Hidden) -> list[Array]:
        if not self.joined:
            return apply_together(x, self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a)
        channels, gates, both = apply_together(x, self.in_proj_qkv, self.in_proj_z, self.in_proj_ba)
        beta, dt = jnp.split(self.heads.parted(both, self.heads.count), 2, axis=-1)
        return [channels, gates, self.heads.joined(beta), self.heads.joined(dt)]

    def _recur(self, inputs: DeltaInputs, ctx: Context) -> Array:
        batch = ctx.batch
        inputs = ctx._activations[RECURRENT_INPUTS] = jax.tree.map(batch.padding_last, inputs)
        return batch.as_given(ctx._mix(self, lambda state: self._advance(state, inputs, batch.cache_index)))

    def _advance(self, state: DeltaState, inputs: DeltaInputs, index: CacheIndex) -> tuple[Array, DeltaState]:
        """The convolution, and then the delta rule."""
        filters = self.conv1d.get_value().T.astype(jnp.float32)
        return self.runtime.partition.recur(self.heads, inputs, filters, state, index)

    def _state_shapes(self, splits: Splits, sequences: int, capacity: int, dtype: DTypeLike) -> DeltaState:
        return DeltaState.shapes(self.heads, self.conv_kernel_size, sequences)
