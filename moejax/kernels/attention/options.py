"""How attention may differ from plain causal attention: a sliding window, sinks, or a sparse choice of keys."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float32, Int32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionOptions:
    """
    Args:
        window: if not 0, a token sees only so many keys, the last of which is its own.
        sinks: for each head, a score that joins the softmax and has no value.
        blocks: the blocks of its sequence that each token sees, in order, beside the one that is not finished. A token
            that has finished no more than this holds sees them all, and its entries mean nothing.
    """

    window: int = field(default=0, metadata={"static": True})
    sinks: Float32[Array, " heads"] | None = None
    blocks: Int32[Array, "batch tokens count"] | None = None
    block_size: int = field(default=0, metadata={"static": True})

    @property
    def most_keys(self) -> int:
        """The most keys that a token sees, with `blocks`. A sequence no longer than this has plain attention."""
        assert self.blocks is not None
        return (self.blocks.shape[-1] + 1) * self.block_size - 1

    def allows(self, queries: Int32[Array, "*tokens"], keys: Int32[Array, "*tokens keys"]) -> Bool[Array, "..."]:
        """Which keys each token may see, if they do not follow it. Both are positions in their sequence."""
        allowed = queries[..., None] - keys < self.window if self.window else jnp.ones(keys.shape, bool)
        if self.blocks is None:
            return allowed
        own, finished = keys // self.block_size, (queries[..., None] + 1) // self.block_size
        ranks = jnp.vectorize(jnp.searchsorted, signature="(n),(k)->(k)")(self.blocks, own)
        is_chosen = jnp.take_along_axis(self.blocks, ranks, axis=-1, mode="clip") == own
        return allowed & (is_chosen | (own >= finished) | (finished <= self.blocks.shape[-1]))


PLAIN = AttentionOptions()


def with_sinks(
    results: Float32[Array, "*rows head"], log_totals: Float32[Array, "*rows"], sinks: Float32[Array, "..."]
) -> tuple[Array, Array]:
    """A kernel's results and the logarithms of its softmaxes' divisors, had the sinks been among the scores.

    A kernel of the backward pass then needs nothing else to give the right gradients.
    """
    joined = jnp.logaddexp(log_totals, sinks)
    return results * jnp.exp(log_totals - joined)[..., None], joined


def sink_gradients(
    sinks: Float32[Array, "..."], log_totals: Float32[Array, "*rows"], deltas: Float32[Array, "*rows"]
) -> Float32[Array, "*rows"]:
    """Each row's part of its sink's gradient. A row's delta is its result times that result's gradient."""
    return -jnp.exp(sinks - log_totals) * deltas
