"""Causal attention with grouped queries."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from moejax.errors import MoejaxError
from moejax.kernels import AttentionOptions, KeysAndValues
from moejax.kernels.attention import has_latents
from moejax.nn import attention_patterns
from moejax.nn.block import Hidden, declare_weight
from moejax.nn.cache import Mixer
from moejax.nn.config import ModelConfig
from moejax.nn.context import Context
from moejax.nn.indexer import BlockIndexer
from moejax.nn.linear import Linear, RMSNorm, apply_together
from moejax.parallel import Splits


class Attending(Mixer):
    """What all kinds of attention share: the kernel, and its patterns for those who read or edit them."""

    _recurrent = False
    scale: float

    def _attend(self, queries: Array, keys: Array, values: Array, ctx: Context, options: AttentionOptions) -> Array:
        batch, runtime = ctx.batch, self.runtime
        q, k, v = map(batch.padding_last, (queries, keys, values))
        in_order = options if options.blocks is None else replace(options, blocks=batch.padding_last(options.blocks))

        def attend_to(cache: KeysAndValues) -> tuple[Array, KeysAndValues]:
            return runtime.partition.attend(q, k, v, cache, self.scale, batch.cache_index, in_order)

        if ctx._state is None:
            shape = len(k), runtime.partition.splits.cached_heads(k.shape[2]), k.shape[1], k.shape[3]
            heads, _ = attend_to(
                self._zeros(KeysAndValues._make([jax.ShapeDtypeStruct(shape, runtime.cache_dtype)] * 2))
            )
        else:
            heads = ctx._mix(self, attend_to)
        if not ctx._opens_attention:
            return batch.as_given(heads)

        # The patterns are formed beside the kernel. Only an edit replaces the heads that the kernel gave.
        if isinstance(ctx._state, KeysAndValues):
            attended = attention_patterns.in_cache(ctx._state, batch, has_latents(queries, ctx._state))
        else:
            attended = attention_patterns.in_rows(keys, values, batch, runtime.cache_dtype)
        attended = attended.limited(options, batch)
        ctx._activations["key_positions"] = attended.positions
        patterns = ctx.tap("attention", attended.patterns(queries, self.scale, options.sinks))
        if not ctx._is_hooked("attention"):
            return batch.as_given(heads)
        patterns = ctx._activations["attention"] = attended.only_visible(patterns)
        return attended.mixed(patterns)


class Attention(Attending):
    """Grouped-query attention, which is sparse if the config has an `indexer`.

    Args:
        gated: `q_proj` gives each head's query, and then as many gates for that head's output.
        bias, output_bias: Whether queries, keys and values have biases, and whether the output has.
        window: If it is not 0, a token sees only so many tokens.
        sinks: Each head has a learnt score that joins its softmax, and brings no value.
    """

    window = 0
    sinks: nnx.Param | None = None
    indexer: BlockIndexer | None = None

    def __init__(
        self,
        config: ModelConfig,
        gated: bool = False,
        *,
        bias: bool = False,
        output_bias: bool = False,
        window: int = 0,
        sinks: bool = False,
    ) -> None:
        self.head_size = config.head_size
        self.key_head_count = config.key_head_count
        self.scale = config._score_scale
        self.gated = gated

        query_width = config.head_count * config.head_size
        key_width = config.key_head_count * config.head_size
        self.q_proj = Linear(config.hidden_size, 2 * query_width if gated else query_width, bias)
        self.k_proj = Linear(config.hidden_size, key_width, bias)
        self.v_proj = Linear(config.hidden_size, key_width, bias)
        self.o_proj = Linear(query_width, config.hidden_size, output_bias)
        self.q_norm = RMSNorm(config.head_size, config.norm_epsilon) if config.qk_norm else None
        self.k_norm = RMSNorm(config.head_size, config.norm_epsilon) if config.qk_norm else None
        if window and config.indexer:
            raise MoejaxError("attention can have a window or an indexer, and not both")
        if window:
            self.window = window
        if sinks:
            self.sinks = declare_weight(config.head_count)
        if config.indexer:
            self.indexer = BlockIndexer(config)

    @partial(jax.named_call, name="attention")
    def __call__(self, x: Hidden, ctx: Context) -> Hidden:
        tokens = x.shape[:-1]
        projected = apply_together(x, self.q_proj, self.k_proj, self.v_proj)
        queries, keys, values = (each.reshape(*tokens, -1, self.head_size) for each in projected)
        if self.gated:
            queries, gates = jnp.unstack(queries.reshape(*tokens, -1, 2, self.head_size), axis=-2)
        queries, keys, values = self._normed(queries, keys, values)

        rotation = ctx.batch.rotation
        assert rotation
        queries = ctx.tap("queries", self.runtime.formulas.rotate(queries, *rotation))
        keys = ctx.tap("keys", self.runtime.formulas.rotate(keys, *rotation))
        if self.indexer is not None:
            ctx._chosen = self.indexer(x, ctx)
        heads = self.attend(queries, keys, ctx.tap("values", values), ctx)
        if self.gated:
            heads *= jax.nn.sigmoid(gates)

        heads = ctx.tap("heads", heads)
        return self.o_proj(ctx.tap("mixer_hidden", lax.collapse(heads, -2)))

    def _normed(self, queries: Array, keys: Array, values: Array) -> tuple[Array, Array, Array]:
        if self.q_norm is None or self.k_norm is None:
            return queries, keys, values
        return self.q_norm(queries), self.k_norm(keys), values

    def attend(self, queries: Array, keys: Array, values: Array, ctx: Context) -> Array:
        """Adds the keys and values to the cache, and attends to all there. Arrays are [batch, tokens, heads, head]."""
        sinks = None if self.sinks is None else self.sinks.get_value()
        return self._attend(queries, keys, values, ctx, replace(ctx._chosen, window=self.window, sinks=sinks))

    def _state_shapes(self, splits: Splits, sequences: int, capacity: int, dtype: DTypeLike) -> KeysAndValues:
        shape = (sequences, splits.cached_heads(self.key_head_count), capacity, self.head_size)
        return KeysAndValues._make([jax.ShapeDtypeStruct(shape, dtype)] * 2)
