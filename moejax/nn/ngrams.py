"""Hashed n-gram embeddings, which one layer of Qwen4 adds to its streams."""

import math
from collections.abc import Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float32, Int32, UInt32

from moejax.errors import MoejaxError
from moejax.nn.block import Block, declare_weight
from moejax.nn.config import ModelConfig
from moejax.nn.config_parts import NGrams
from moejax.nn.context import Context
from moejax.nn.history import History
from moejax.nn.linear import Linear, RMSNorm, apply_together
from moejax.nn.streams import Streams

# A hash has 64 bits, and JAX's integers 32. So it is worked out in hexadecimal digits.
_DIGITS, _BASE = 16, 16


def _product_digits(ids: UInt32[Array, "*tokens length"], multipliers: Sequence[int]) -> UInt32[Array, "digits ..."]:
    """The hexadecimal digits of each id times its multiplier, lowest first."""
    digits = np.array([[each // _BASE**place % _BASE for each in multipliers] for place in range(_DIGITS)], np.uint32)
    return lax.scan(lambda carry, digit: jnp.divmod(carry + ids * digit, _BASE), jnp.zeros_like(ids), digits)[1]


def table_rows(ngrams: NGrams, ids: Int32[Array, "*tokens length"]) -> Int32[Array, "*tokens heads"]:
    """Hashes n-grams to rows of the table. The last axis of `ids` has a token's own id, then the earlier ones."""
    products = jnp.unstack(_product_digits(ids.astype(jnp.uint32), ngrams.multipliers), axis=-1)
    by_length = [reduce(jnp.bitwise_xor, products[:length]) for length in range(2, len(products) + 1)]
    hashes = jnp.stack(by_length, axis=-1).repeat(ngrams._heads_per_length, axis=-1)
    head_rows = np.array(ngrams.head_rows, np.uint32)

    def add_digit(remainder: Array, digit: Array) -> tuple[Array, None]:
        return (remainder * _BASE + digit) % head_rows, None

    remainders, _ = lax.scan(add_digit, jnp.zeros_like(hashes[0]), hashes, reverse=True)
    return remainders.astype(jnp.int32) + np.array(ngrams._offsets, np.int32)


class NGramTable(Block):
    """The n-gram embeddings. A checkpoint's table stays in its file, and only the requested rows are read."""

    def __init__(self, rows: int, row_size: int) -> None:
        self.weight = declare_weight(rows, row_size)

    def __call__(self, rows: Int32[Array, "batch tokens heads"]) -> Float32[Array, "batch tokens width"]:
        return self.runtime.partition.look_up(self.weight.get_value(), rows)


class NGramEmbedding(Block):
    """Joins one row of the table for each head."""

    def __init__(self, ngrams: NGrams) -> None:
        self.ngrams = ngrams
        self.history = History("ngram_ids", range(1, len(ngrams.multipliers)), 1, "int32")
        self.ngram_embedding = NGramTable(ngrams._rows, ngrams.row_size)

    def __call__(self, ctx: Context) -> Float32[Array, "batch tokens width"]:
        end_id, ids = self.ngrams.end_id, [jnp.asarray(ctx.batch.ids)[..., None]]
        has_ended: Array | bool = False
        for earlier in self.history(ids[0], ctx, before_start=end_id):
            has_ended |= earlier == end_id
            ids.append(jnp.where(has_ended, end_id, earlier))
        rows = table_rows(self.ngrams, jnp.concatenate(ids, axis=-1))
        return self.ngram_embedding(jnp.where(ctx.batch.mask[..., None], rows, 0))


class NGramInjection(Block):
    """Returns what Qwen4's streams gain from each token's n-gram embeddings, after a gate and a convolution."""

    def __init__(self, config: ModelConfig) -> None:
        if config.ngrams is None or config.streams is None:
            raise MoejaxError("an NGramInjection needs a config with `ngrams` and `streams`")
        ngrams, width, self.count = config.ngrams, config._residual_width, config.streams.count
        self.ple_embedding = NGramEmbedding(ngrams)
        self.key_proj = Linear(ngrams._width, width)
        self.value_proj = Linear(ngrams._width, config.hidden_size)
        self.norm_key = RMSNorm(width, config.norm_epsilon, self.count)
        self.norm_query = RMSNorm(width, config.norm_epsilon, self.count)
        self.norm_conv = RMSNorm(width, config.norm_epsilon, self.count)
        self.conv1d = declare_weight(width, ngrams.taps)
        dilation = len(ngrams.multipliers)
        self.history = History("ngram_values", range((ngrams.taps - 1) * dilation, 0, -dilation), width, "float32")

    @partial(jax.named_call, name="ngrams")
    def __call__(self, streams: Streams, ctx: Context) -> Streams:
        formulas, by_stream = self.runtime.formulas, (*streams.shape[:-1], self.count, -1)
        ctx._note_input(embedded := self.ple_embedding(ctx), self.key_proj, self.value_proj)
        keys, values = apply_together(embedded, self.key_proj, self.value_proj)

        keys, queries = self.norm_key(keys).reshape(by_stream), self.norm_query(streams).reshape(by_stream)
        scores = formulas.dot(keys, queries) / math.sqrt(values.shape[-1])
        gates = jax.nn.sigmoid(jnp.sign(scores) * jnp.sqrt(jnp.maximum(jnp.abs(scores), 1e-6)))
        gated = formulas.rounded(lax.collapse(gates[..., None] * values[..., None, :], -2))

        normed, filters = self.norm_conv(gated), self.conv1d.get_value().astype(jnp.float32).T
        taps = zip([*self.history(normed, ctx), normed], filters, strict=True)
        convolved = reduce(jnp.add, (formulas.rounded(each * weights) for each, weights in taps))
        return gated + formulas.rounded(jax.nn.silu(convolved))
