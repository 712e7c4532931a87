"""How well a model predicts its tokens, and the routers' two auxiliary losses."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from moejax.decoder.decoder import Decoder
from moejax.kernels import RouterConfig
from moejax.kernels.chunks import pad_to
from moejax.kernels.router import log_scores_of
from moejax.nn.block import Hidden
from moejax.nn.config import ModelConfig
from moejax.parallel import Splits

_HEAD_ROWS = 256  # on a device, logits take no more than those of this many tokens


def head_tokens(config: ModelConfig, splits: Splits) -> int:
    """How many tokens the head takes at once. A split head takes more, since a trained one is gathered each time."""
    is_split = ("embedding" if config.tied_embeddings else "head") in splits.roles
    return _HEAD_ROWS * (splits.devices if is_split else 1)


def in_runs(model: Decoder, function: Callable[..., Array], *operands: Any) -> Float32[Array, "batch tokens"]:
    """Maps `function` over chunks of tokens, and gives a number for each. The backward pass recomputes the logits."""
    batch, tokens = operands[0].shape[:2]
    partition = model.runtime.partition
    run = min(tokens, max(1, head_tokens(model.config, partition.splits) // partition.own_sequences(batch)))
    padded = (pad_to(array, run, *[1] * (array.ndim - 2)) for array in operands)
    runs: Any = [array.reshape(batch, -1, run, *array.shape[2:]).swapaxes(0, 1) for array in padded]
    results = lax.map(jax.checkpoint(lambda operands: function(*operands)), runs)
    return results.swapaxes(0, 1).reshape(batch, -1)[:, :tokens]


def log_probabilities(
    model: Decoder, hidden: Hidden, targets: Int32[Array, "batch tokens"]
) -> Float32[Array, "batch tokens"]:
    def of_run(hidden: Array, wanted: Array) -> Array:
        logits = model.logits(hidden)
        own = jnp.where(wanted[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(axis=-1)
        return own - model.runtime.formulas.logsumexp(logits)

    return in_runs(model, of_run, hidden, targets)


class RouterSums(NamedTuple):
    """Routing statistics, summed over layers and over the tokens that are not padding."""

    loads: Float32[Array, " experts"]
    odds: Float32[Array, " experts"]
    squares: Float32[Array, ""]
    entropies: Float32[Array, ""]
    decisions: Float32[Array, ""]

    @classmethod
    def zeros(cls, experts: int) -> "RouterSums":
        return cls._make(np.zeros(shape, np.float32) for shape in (experts, experts, (), (), ()))

    @classmethod
    def of(
        cls,
        router: RouterConfig,
        experts: int,
        logits: Float32[Array, "*tokens _"],
        ids: Int32[Array, "*tokens k"],
        real: Bool[Array, "*tokens"],
    ) -> "RouterSums":
        """The sums of one layer, padded to `experts` if the layer has fewer."""
        tokens = tuple(range(real.ndim))
        chosen = (ids[..., None] == jnp.arange(experts)) & real[..., None, None]
        shares = jax.nn.softmax(log_scores_of(logits, router))
        return cls(
            chosen.sum(axis=(*tokens, real.ndim), dtype=jnp.float32),
            pad_to(shares.sum(axis=tokens, where=real[..., None]), experts),
            jnp.square(jax.nn.logsumexp(logits, axis=-1)).sum(where=real),
            jax.scipy.special.entr(lax.stop_gradient(shares)).sum(where=real[..., None]),
            real.sum(dtype=jnp.float32),
        )

    def losses(self) -> tuple[Float32[Array, ""], Float32[Array, ""]]:
        """Switch Transformer's balance loss, pooled over the layers as in transformers, and ST-MoE's z loss."""
        decisions = jnp.maximum(self.decisions, 1)
        return len(self.loads) * (self.loads / decisions * self.odds / decisions).sum(), self.squares / decisions
