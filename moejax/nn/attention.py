"""Causal attention with grouped queries."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from moejax.kernels import KeysAndValues
from moejax.nn import attention_patterns
from moejax.nn.block import Hidden
from moejax.nn.cache import Mixer
from moejax.nn.config import ModelConfig
from moejax.nn.context import Context
from moejax.nn.linear import Linear, RMSNorm, apply_together
from moejax.parallel import Splits


class Attention(Mixer):
    """If it is `gated`, `q_proj` gives each head's query and then as many gates for that head's output."""

    _recurrent = False

    def __init__(self, config: ModelConfig, gated: bool = False) -> None:
        self.head_size = config.head_size
        self.key_head_count = config.key_head_count
        self.scale = config._score_scale
        self.gated = gated

        query_width = config.head_count * config.head_size
        key_width = config.key_head_count * config.head_size
        self.q_proj = Linear(config.hidden_size, 2 * query_width if gated else query_width)
        self.k_proj = Linear(config.hidden_size, key_width)
        self.v_proj = Linear(config.hidden_size, key_width)
        self.o_proj = Linear(query_width, config.hidden_size)
        self.q_norm = RMSNorm(config.head_size, config.norm_epsilon) if config.qk_norm else None
        self.k_norm = RMSNorm(config.head_size, config.norm_epsilon) if config.qk_norm else None

    @partial(jax.named_call, name="attention")
    def __call__(self, x: Hidden, ctx: Context) -> Hidden:
        tokens = x.shape[:-1]
        projected = apply_together(x, self.q_proj, self.k_proj, self.v_proj)
        queries, keys, values = (each.reshape(*tokens, -1, self.head_size) for each in projected)
        if self.gated:
            queries, gates = jnp.unstack(queries.reshape(*tokens, -1, 2, self.head_size), axis=-2)
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys = self.q_norm(queries), self.k_norm(keys)

        rotation = ctx.batch.rotation
        assert rotation
        queries = ctx.tap("queries", self.runtime.formulas.rotate(queries, *rotation))
        keys = ctx.tap("keys", self.runtime.formulas.rotate(keys, *rotation))
        heads = self.attend(queries, keys, ctx.tap("values", values), ctx)
        if self.gated:
            heads *= jax.nn.sigmoid(gates)

        heads = ctx.tap("heads", heads)
        return self.o_proj(ctx.tap("mixer_hidden", lax.collapse(heads, -2)))

    def attend(self, queries: Array, keys: Array, values: Array, ctx: Context) -> Array:
        """Adds the keys and values to the cache, and attends to all there. Arrays are [batch, tokens, heads, head]."""
        batch = ctx.batch

        def attend_to(cache: KeysAndValues) -> tuple[Array, KeysAndValues]:
            q, k, v = map(batch.padding_last, (queries, keys, values))
            return self.runtime.partition.attend(q, k, v, cache, self.scale, batch.cache_index)

        heads = batch.as_given(ctx._mix(self, attend_to))
        return self._with_patterns(heads, queries, keys, values, ctx) if ctx._opens_attention else heads

    def _with_patterns(self, heads: Array, queries: Array, keys: Array, values: Array, ctx: Context) -> Array:
        """Forms the patterns, for a trace or an edit. Only an edit replaces the `heads` that the kernel gave."""
        if isinstance(ctx._state, KeysAndValues):
            attended = attention_patterns.in_cache(ctx._state, ctx.batch)
        else:
            attended = attention_patterns.in_rows(keys, values, ctx.batch, self.runtime.cache_dtype)
        ctx._activations["key_positions"] = attended.positions
        patterns = ctx.tap("attention", attended.patterns(queries, self.scale))
        if not ctx._is_hooked("attention"):
            return heads
        patterns = ctx._activations["attention"] = attended.only_visible(patterns)
        return attended.mixed(patterns)

    def _state_shapes(self, splits: Splits, sequences: int, capacity: int, dtype: DTypeLike) -> KeysAndValues:
        shape = (sequences, splits.cached_heads(self.key_head_count), capacity, self.head_size)
        return KeysAndValues._make([jax.ShapeDtypeStruct(shape, dtype)] * 2)
