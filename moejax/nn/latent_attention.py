"""Multi-head latent attention, as in DeepSeek-V2 and V3."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from moejax.errors import MoejaxError
from moejax.kernels import KeysAndValues, matmul
from moejax.kernels.attention.options import PLAIN
from moejax.kernels.chunks import pad_to
from moejax.nn.attention import Attending
from moejax.nn.block import Hidden
from moejax.nn.config import ModelConfig
from moejax.nn.context import Context
from moejax.nn.linear import Linear, RMSNorm, apply_together, can_fuse
from moejax.parallel import Splits
from moejax.quant import AdaptedWeight

_EPSILON = 1e-6  # of the two inner norms, in transformers whatever the config says


class LatentAttention(Attending):
    """A token leaves one latent and one rotary key, which all heads share. They are the whole cache.

    `kv_b_proj` makes each head's key and value from the latent. At the points `keys` and `values` are the rotary key
    and the latent.
    """

    def __init__(self, config: ModelConfig) -> None:
        if (latents := config.latents) is None:
            raise MoejaxError("a LatentAttention needs a config with `latents`")
        self.head_count = config.head_count
        self.rotary_size = config._rotary_size
        self.unrotated_size = config.head_size - config._rotary_size
        self.latent_size = latents.size
        self.value_size = latents.value_size
        self.scale = config._score_scale

        hidden, rank, query_width = config.hidden_size, latents.query_rank, config.head_count * config.head_size
        self.q_proj = None if rank else Linear(hidden, query_width)
        self.q_a_proj = Linear(hidden, rank) if rank else None
        self.q_a_layernorm = RMSNorm(rank, _EPSILON) if rank else None
        self.q_b_proj = Linear(rank, query_width) if rank else None
        self.kv_a_proj_with_mqa = Linear(hidden, latents.size + self.rotary_size)
        self.kv_a_layernorm = RMSNorm(latents.size, _EPSILON)
        self.kv_b_proj = Linear(latents.size, config.head_count * (self.unrotated_size + latents.value_size))
        self.o_proj = Linear(config.head_count * latents.value_size, hidden)

    @partial(jax.named_call, name="attention")
    def __call__(self, x: Hidden, ctx: Context) -> Hidden:
        first = self.q_a_proj if self.q_proj is None else self.q_proj
        assert first is not None
        queries, compressed = apply_together(x, first, self.kv_a_proj_with_mqa)
        if self.q_a_layernorm is not None and self.q_b_proj is not None:
            ctx._note_input(narrow := self.q_a_layernorm(queries), self.q_b_proj)
            queries = self.q_b_proj(narrow)

        unrotated, rotary = jnp.split(queries.reshape(*x.shape[:-1], self.head_count, -1), [self.unrotated_size], -1)
        queries = ctx.tap("queries", jnp.concatenate([unrotated, self._rotated(rotary, ctx)], axis=-1))
        latents, keys = jnp.split(compressed[:, :, None], [self.latent_size], axis=-1)
        keys, latents = ctx.tap("keys", self._rotated(keys, ctx)), ctx.tap("values", self.kv_a_layernorm(latents))

        attend = self._attend_expanded if ctx._state is None else self._attend_absorbed
        heads = ctx.tap("heads", attend(queries, keys, latents, ctx))
        return self.o_proj(ctx.tap("mixer_hidden", lax.collapse(heads, -2)))

    def _rotated(self, x: Array, ctx: Context) -> Array:
        """This RoPE pairs neighbouring elements. The result has all pairs' first members, then their second ones."""
        assert ctx.batch.rotation
        return self.runtime.formulas.rotate(jnp.concatenate([x[..., 0::2], x[..., 1::2]], axis=-1), *ctx.batch.rotation)

    def _attend_expanded(self, queries: Array, rotary_keys: Array, latents: Array, ctx: Context) -> Array:
        """Without a cache, plain attention over each head's own keys and values is the least work."""
        expanded = self.kv_b_proj(latents[:, :, 0]).reshape(*queries.shape[:3], -1)
        keys, values = jnp.split(expanded, [self.unrotated_size], axis=-1)
        keys = jnp.concatenate([keys, rotary_keys.repeat(self.head_count, axis=2)], axis=-1)
        width = max(queries.shape[-1], self.value_size)  # the kernels have one for all three
        queries, keys, values = (pad_to(each, width) for each in (queries, keys, values))
        return self._attend(queries, keys, values, ctx, PLAIN)[..., : self.value_size]

    def _attend_absorbed(self, queries: Array, rotary_keys: Array, latents: Array, ctx: Context) -> Array:
        """`kv_b_proj` is applied to the queries and the results, so that no latent in the cache is ever expanded."""
        if not can_fuse(self.kv_b_proj):
            raise MoejaxError("with a cache, latent attention reads the weight of kv_b_proj, so that cannot be swapped")
        formulas, weight = self.runtime.formulas, self.kv_b_proj.weight.get_value()
        update = weight.update if isinstance(weight, AdaptedWeight) else None
        by_head = self.head_count, self.unrotated_size + self.value_size, -1
        stack = (weight.base if update else weight).reshape(by_head)

        unrotated, rotary = jnp.split(queries, [self.unrotated_size], axis=-1)
        absorbed = formulas.back_by_head(unrotated, stack)
        if update:
            narrow = formulas.back_by_head(unrotated, update.b.reshape(by_head))
            absorbed += self._times(update.scale * narrow, update.a.T)
        mixed = self._attend(jnp.concatenate([absorbed, rotary], axis=-1), rotary_keys, latents, ctx, PLAIN)
        heads = formulas.by_head(mixed, stack, self.value_size)
        if update:
            narrow = update.scale * self._times(mixed, update.a)
            heads += formulas.by_head(narrow, update.b.reshape(by_head), self.value_size)
        return heads

    def _times(self, x: Array, matrix: Array) -> Array:
        """Computes `x @ matrix.T` with the same matrix for every head."""
        product = partial(matmul, self.runtime.kernels)
        return self.runtime.partition.per_token(product, [x], [[matrix]])[0]

    def _state_shapes(self, splits: Splits, sequences: int, capacity: int, dtype: DTypeLike) -> KeysAndValues:
        places = sequences, splits.cached_heads(1), capacity
        return KeysAndValues._make(
            jax.ShapeDtypeStruct((*places, n), dtype) for n in (self.rotary_size, self.latent_size)
        )
