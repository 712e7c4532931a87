from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array, lax

from moejax.kernels.attention import KeysAndValues
from moejax.kernels.attention import reference as attention
from moejax.kernels.decode_layer import LayerSettings, Places
from moejax.kernels.experts import reference as experts
from moejax.kernels.formulas import rms_norm, rotate
from moejax.kernels.matmul import reference as matmul
from moejax.kernels.router import ExpertChoice, RouterConfig, pick_experts, weigh_experts
from moejax.kernels.tiles import NO_EXPERT


def choose(logits: Array, limits: Array, settings: LayerSettings) -> ExpertChoice:
    router = RouterConfig(scale=settings.router_scale)
    ids = pick_experts(router, settings.experts_per_token, logits)
    ids = jnp.where(jnp.arange(ids.shape[1]) < jnp.expand_dims(limits, 1), ids, NO_EXPERT)
    return ExpertChoice(ids, weigh_experts(router, logits, ids))


def run(
    x: Array, weights: Mapping[str, Array], cache: KeysAndValues, places: Places, settings: LayerSettings
) -> tuple[Array, KeysAndValues]:
    def normed(x: Array, role: str) -> Array:
        return rms_norm(x, weights[role], settings.norm_epsilon) if role in weights else x

    def times(x: Array, role: str) -> Array:
        return matmul.run(x, (weights[role],), None)[0]

    def heads(role: str) -> Array:
        split = times(normed(x, "mixer_norm"), role).reshape(len(x), -1, cache.keys.shape[-1])
        return (split if role == "value" else rotate(normed(split, f"{role}_norm"), places.cos, places.sin))[:, None]

    queries, keys, values = map(heads, ("query", "key", "value"))
    edges = places.starts, places.stops, places.slots
    mixed, cache = attention.run(queries, keys, values, cache, *edges, settings.attention_scale)
    x += settings.residual_scale * times(lax.collapse(mixed, 1), "output")
    inputs = normed(x, "feed_forward_norm")
    choice = choose(times(inputs, "router"), places.limits, settings)
    return x + settings.residual_scale * experts.run(
        inputs, (weights["gate"], weights["up"], weights["down"]), choice
    ), cache
