"""The indexer of sparse attention, as in Qwen4."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float32

from moejax.errors import MoejaxError
from moejax.kernels import AttentionOptions, IndexCache, Indexing
from moejax.kernels.attention.options import PLAIN
from moejax.nn.block import Hidden
from moejax.nn.cache import Auxiliary
from moejax.nn.config import ModelConfig
from moejax.nn.context import Context
from moejax.nn.linear import Linear, RMSNorm, apply_together
from moejax.parallel import Splits


class BlockIndexer(Auxiliary):
    """Chooses the blocks of a few tokens that each token attends to, by a small attention with one key for each block.

    A choice has no gradient, so training leaves these weights alone.
    """

    _recurrent = False
    name = "indexer"

    def __init__(self, config: ModelConfig) -> None:
        if (indexer := config.indexer) is None:
            raise MoejaxError("a BlockIndexer needs a config with an `indexer`")
        self.head_size = indexer.head_size
        self.rotary_size = config._rotary_size
        self.budget = indexer.budget
        self.block_size = indexer.block_size

        self.q_proj = Linear(config.hidden_size, indexer.head_count * indexer.head_size)
        self.k_proj = Linear(config.hidden_size, indexer.head_size)
        self.q_layernorm = RMSNorm(indexer.head_size, config.norm_epsilon)
        self.k_layernorm = RMSNorm(indexer.head_size, config.norm_epsilon)

    @partial(jax.named_call, name="indexer")
    def __call__(self, x: Hidden, ctx: Context) -> AttentionOptions:
        batch, rotation = ctx.batch, ctx.batch.rotation
        assert rotation
        queries, keys = apply_together(x, self.q_proj, self.k_proj)
        queries = self.q_layernorm(queries.reshape(*x.shape[:-1], -1, self.head_size))
        queries = self.runtime.formulas.rotate(queries, *rotation)
        angles = (jnp.broadcast_to(each[..., 0, :], (*x.shape[:-1], each.shape[-1])) for each in rotation)
        queries, entries = batch.padding_last(queries), batch.padding_last(jnp.concatenate([keys, *angles], axis=-1))
        indexing = Indexing(self.block_size, self.budget // self.block_size, self._block_key)

        def choose(cache: IndexCache | None) -> tuple[Array, IndexCache]:
            cache = self._empty_state(*batch.ordered_shape) if cache is None else cache
            return self.runtime.partition.choose_blocks(indexing, queries, entries, cache, batch.cache_index)

        blocks = ctx._recall(self, choose)
        if ctx._state is None and batch.ordered_shape[1] < self.budget + self.block_size:
            return PLAIN  # every token sees all the others, and XLA drops the work above
        return AttentionOptions(blocks=batch.as_given(blocks), block_size=self.block_size)

    def _block_key(self, entries: Float32[Array, "batch tokens block entry"]) -> Float32[Array, "batch tokens head"]:
        """A block's key is the normed mean of its tokens' keys, rotated for the position of its first token."""
        keys, cos, sin = jnp.split(entries, [self.head_size, self.head_size + self.rotary_size // 2], axis=-1)
        total = reduce(jnp.add, jnp.unstack(keys, axis=2))  # one by one, for the same bits in any batch
        mean = total / self.block_size
        return self.runtime.formulas.rotate(self.k_layernorm(mean)[:, :, None], cos[:, :, :1], sin[:, :, :1])[:, :, 0]

    def _state_shapes(self, splits: Splits, sequences: int, capacity: int, dtype: DTypeLike) -> IndexCache:
        shapes = (capacity, self.head_size + self.rotary_size), (-(-capacity // self.block_size), self.head_size)
        return IndexCache._make(
            jax.ShapeDtypeStruct((sequences, splits.cached_heads(1), *own), jnp.float32) for own in shapes
        )
