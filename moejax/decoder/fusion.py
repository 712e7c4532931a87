"""Decoding a whole layer as one operation on a GPU, where that changes nothing but the rounding.

A layer must claim this, by a method `plain_form`, and then be exactly the layer that this builds. So a new
setting, a subclass, a swapped part or a patched method is never skipped: that layer runs as it is written.
"""

from dataclasses import replace
from typing import Any

from jax import Array
from jaxtyping import Int32

from moejax.kernels import RouterConfig, expert_path
from moejax.kernels.decode_layer import OPERATION, SHARED_EXPERT, LayerSettings, Places
from moejax.kernels.experts import FUSED
from moejax.nn.batch import Batch
from moejax.nn.block import Hidden, Runtime
from moejax.nn.cache import MixerState, mixer_of
from moejax.nn.config import ModelConfig
from moejax.nn.tree import has_custom_code, structure_of, weights_of, with_roles
from moejax.parallel import Partition
from moejax.roles import FEED_FORWARD

_HONOURED_FIELDS = (
    "vocabulary_size", "hidden_size", "head_count", "key_head_count", "head_size", "max_positions", "expert_count",
    "experts_per_token", "expert_width", "qk_norm", "norm_epsilon", "attention_scale", "residual_scale",
    "shared_width", "rotary_size",
)  # fmt: skip


def _is_plain(layer: Any, config: ModelConfig) -> bool:
    if not hasattr(layer, "plain_form") or has_custom_code(layer):
        return False
    honoured = {name: getattr(config, name) for name in _HONOURED_FIELDS}
    delta = config.delta and replace(config.delta, layers=(0,), gate="silu")
    plain = ModelConfig(**honoured, layer_count=1, router=RouterConfig(scale=config.router.scale), delta=delta)
    return structure_of(layer) == structure_of(with_roles(layer.plain_form(plain)))


def decode_fused(
    layer: Any,
    runtime: Runtime,
    x: Hidden,
    state: MixerState | None,
    batch: Batch,
    top_k: int,
    limits: Int32[Array, "batch tokens"],
) -> tuple[Hidden, MixerState] | None:
    """Runs the layer as one operation, or returns None if it must run as it is written."""
    config, kernels = runtime.config, runtime.kernels
    on_one_gpu = kernels.backend == "gpu" and type(runtime.partition) is Partition
    if not on_one_gpu or x.shape[1] != 1 or batch.slots is None or batch.pages is None:
        return None  # only the engine has slots and pages, and it takes no gradient
    if not top_k or batch.rotation is None or not _is_plain(layer, config):
        return None
    weights = weights_of(layer)
    cos, sin = (each[:, 0] for each in batch.rotation)
    feed_forwards = [
        [weights[role] for role in roles] for roles in (FEED_FORWARD, SHARED_EXPERT) if roles[0] in weights
    ]
    if any(expert_path(kernels, each) != FUSED for each in feed_forwards):
        return None

    places = Places(cos, sin, batch.starts, batch.stops, batch.slots, batch.pages, limits.ravel())
    scales = config._score_scale, config.residual_scale, config.router.scale
    mixer = mixer_of(layer)
    gated, delta = getattr(mixer, "gated", False), getattr(mixer, "heads", None)
    operands = x[:, 0], weights, state, places, LayerSettings(config.norm_epsilon, *scales, top_k, gated, delta)
    if not kernels.offers(OPERATION, *operands):
        return None
    hidden, new_state = kernels.run(OPERATION, *operands)
    return hidden[:, None], new_state
