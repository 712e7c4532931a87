"""The next-token loss, and the routers' two auxiliary ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from moejax.kernels.chunks import pad_to
from moejax.kernels.router import log_scores_of
from moejax.model import Decoder, KVCache, ModelConfig, Routing
from moejax.model.observation import ROUTING, Routed
from moejax.training.data import UNSCORED, Batch

_HEAD_ROWS = 256  # on a device, logits exist for this many tokens at a time


class Losses(NamedTuple):
    loss: Float32[Array, ""]  # summed over the scored tokens
    balance_loss: Float32[Array, ""]
    z_loss: Float32[Array, ""]


def cross_entropy(
    model: Decoder, hidden: Float32[Array, "batch tokens hidden"], targets: Int32[Array, "batch tokens"]
) -> Float32[Array, ""]:
    batch, tokens = targets.shape
    run = min(tokens, max(1, _HEAD_ROWS // model.setup.partition.own_sequences(batch)))

    @jax.checkpoint
    def of_run(operands: tuple[Array, Array]) -> Array:
        logits, wanted = model.logits(operands[0]), operands[1]
        own = jnp.where(wanted[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(axis=-1)
        return jnp.where(wanted == UNSCORED, 0, jax.nn.logsumexp(logits, axis=-1) - own).sum()

    padded = pad_to(hidden, run, 1), pad_to(targets - UNSCORED, run) + UNSCORED
    runs: Any = tuple(array.reshape(batch, -1, run, *array.shape[2:]).swapaxes(0, 1) for array in padded)
    return lax.map(of_run, runs).sum()


def router_losses(
    config: ModelConfig, layers: Sequence[Routed], real: Bool[Array, "batch tokens"]
) -> tuple[Float32[Array, ""], Float32[Array, ""]]:
    """Switch Transformer's balance loss, pooled over the layers as in transformers, and ST-MoE's z loss."""
    decisions, experts = max(1, len(layers)) * real.sum(), max(1, config.expert_count)
    loads, odds, squares = jnp.zeros(experts), jnp.zeros(experts), jnp.zeros(())
    for ids, _, logits in layers:
        loads += ((ids[..., None] == jnp.arange(experts)) & real[..., None, None]).sum(axis=(0, 1, 2))
        shares = jax.nn.softmax(log_scores_of(logits, config.router))
        odds += pad_to(shares.sum(axis=(0, 1), where=real[..., None]), experts)
        squares += jnp.square(jax.nn.logsumexp(logits, axis=-1)).sum(where=real)
    return experts * (loads / decisions * odds / decisions).sum(), squares / decisions


def batch_losses(model: Decoder, routing: Routing, batch: Batch, rematerialise: bool) -> Losses:
    ids, targets, lengths = map(jnp.asarray, batch)
    cache = KVCache.empty(model.config, model.setup.partition, len(ids), ids.shape[1], model.cache_dtype)
    hidden, _, layers = model.hidden_states(
        model.embed(ids), cache, routing=routing, real_tokens=lengths, observer=ROUTING, rematerialise=rematerialise
    )
    real = jnp.arange(ids.shape[1]) < lengths[:, None]
    return Losses(cross_entropy(model, hidden, targets), *router_losses(model.config, layers, real))
