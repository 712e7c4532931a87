from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from moejax.kernels.attention import KeysAndValues
from moejax.kernels.attention import reference as attention
from moejax.kernels.decode_layer import ATTENTION_INPUTS, SHARED_EXPERT, LayerSettings, Places
from moejax.kernels.delta_rule import DeltaInputs, DeltaState
from moejax.kernels.delta_rule import reference as delta_rule
from moejax.kernels.experts import reference as experts
from moejax.kernels.formulas import XLA
from moejax.kernels.matmul import reference as matmul
from moejax.kernels.router import ExpertChoice, RouterConfig, pick_experts, weigh_experts
from moejax.kernels.tiles import NO_EXPERT
from moejax.roles import FEED_FORWARD


def choose(logits: Array, limits: Array, settings: LayerSettings) -> ExpertChoice:
    router = RouterConfig(scale=settings.router_scale)
    ids = pick_experts(router, settings.experts_per_token, logits)
    ids = jnp.where(jnp.arange(ids.shape[1]) < jnp.expand_dims(limits, 1), ids, NO_EXPERT)
    return ExpertChoice(ids, weigh_experts(router, logits, ids))


@dataclass(frozen=True)
class _Layer:
    weights: Mapping[str, Any]
    places: Places
    settings: LayerSettings

    def normed(self, x: Array, role: str) -> Array:
        return XLA.rms_norm(x, self.weights[role], self.settings.norm_epsilon) if role in self.weights else x

    def times(self, x: Array, role: str) -> Array:
        return matmul.with_updates(matmul.run, x, [self.weights[role]], None)[0]

    def through(self, x: Array, roles: Sequence[str], choice: ExpertChoice | None) -> Array:
        return experts.run(x, tuple(self.weights[role] for role in roles), choice)

    def attend(self, x: Array, cache: KeysAndValues) -> tuple[Array, KeysAndValues]:
        cos, sin, starts, stops, _, pages, _ = self.places
        size, gates = cache.keys.shape[-1], jnp.ones(())
        queries, keys, values = (self.times(x, role).reshape(len(x), -1, size) for role in ATTENTION_INPUTS)
        if self.settings.gated:
            queries, gates = queries[:, ::2], jax.nn.sigmoid(queries[:, 1::2])
        queries = XLA.rotate(self.normed(queries, "query_norm"), cos, sin)
        keys = XLA.rotate(self.normed(keys, "key_norm"), cos, sin)
        fresh = queries[:, None], keys[:, None], values[:, None]
        mixed, cache = attention.run(*fresh, cache, starts, stops, pages, self.settings.attention_scale)
        return self.times(lax.collapse(mixed[:, 0] * gates, 1), "output"), cache

    def recur(self, x: Array, state: DeltaState) -> tuple[Array, DeltaState]:
        heads, weights, (_, _, starts, stops, slots, *_) = self.settings.delta, self.weights, self.places
        assert heads
        if "delta_strength_step" in weights:
            both = self.times(x, "delta_strength_step").reshape(len(x), heads.count, 2, heads.group)
            strengths, steps = (lax.collapse(half, 1) for half in jnp.unstack(both, axis=2))
        else:
            strengths, steps = self.times(x, "delta_strength"), self.times(x, "delta_step")
        log_decays = weights["delta_rate"] * jax.nn.softplus(steps + weights["delta_step_bias"])
        inputs = self.times(x, "delta_channels"), log_decays, jax.nn.sigmoid(strengths)
        operands = DeltaInputs._make(array[:, None] for array in inputs), weights["delta_filters"].T, state
        values, state = delta_rule.run(heads, *operands, starts, stops, slots, None)
        hidden = lax.collapse(self.normed(values.reshape(len(x), -1, heads.value_size), "delta_norm"), 1)
        return self.times(hidden * jax.nn.silu(self.times(x, "delta_gate")), "delta_output"), state


def run(x: Array, weights: Mapping[str, Any], state: Any, places: Places, settings: LayerSettings) -> tuple[Array, Any]:
    layer = _Layer(weights, places, settings)
    inputs = layer.normed(x, "mixer_norm")
    mixed, state = layer.recur(inputs, state) if settings.delta else layer.attend(inputs, state)
    x += settings.residual_scale * mixed
    inputs = layer.normed(x, "feed_forward_norm")
    change = layer.through(inputs, FEED_FORWARD, choose(layer.times(inputs, "router"), places.limits, settings))
    if "shared_router" in weights:
        change += jax.nn.sigmoid(layer.times(inputs, "shared_router")) * layer.through(inputs, SHARED_EXPERT, None)
    return x + settings.residual_scale * change, state
