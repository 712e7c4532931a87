"""The two ways in which a layer lets tokens see earlier ones."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from moejax.kernels import DeltaInputs, DeltaState, KeysAndValues
from moejax.model.activations import Activations
from moejax.model.parts import Hidden, RMSNorm, Setup, Weights, project
from moejax.model.trip import Trip
from moejax.model.variables import hold, values_of
from moejax.model.weights import DELTA_INPUTS, DELTA_ROLES
from moejax.quant import AnyWeight


class Attention(nnx.Module):
    def __init__(self, setup: Setup, weights: Weights) -> None:
        self.setup = setup
        self.query, self.key, self.value = hold(weights["query"]), hold(weights["key"]), hold(weights["value"])
        self.output = hold(weights["output"])
        if setup.config.qk_norm:
            self.query_norm, self.key_norm = RMSNorm(setup, weights, "query_norm"), RMSNorm(setup, weights, "key_norm")

    def weights(self) -> dict[str, AnyWeight]:
        norms = self.query_norm.weights() | self.key_norm.weights() if self.setup.config.qk_norm else {}
        return values_of(query=self.query, key=self.key, value=self.value, output=self.output) | norms

    def __call__(self, x: Hidden, state: KeysAndValues, trip: Trip, seen: Activations) -> tuple[Hidden, KeysAndValues]:
        config, gates = self.setup.config, None
        queries, keys, values = (
            heads.reshape(*x.shape[:-1], -1, config.head_size)
            for heads in project(self.setup, x, query=self.query, key=self.key, value=self.value)
        )
        if config._attention_gate:
            queries, gates = jnp.unstack(queries.reshape(*x.shape[:-1], -1, 2, config.head_size), axis=-2)
        if config.qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        queries, keys = seen("queries", trip.rotation.apply(queries)), seen("keys", trip.rotation.apply(keys))
        queries, keys, values = map(trip.padding_last, (queries, keys, seen("values", values)))
        heads, state = self.setup.partition.attend(queries, keys, values, state, config._score_scale, trip.places)
        heads = seen("heads", trip.as_given(heads) if gates is None else trip.as_given(heads) * jax.nn.sigmoid(gates))
        return project(self.setup, seen("mixer_hidden", lax.collapse(heads, -2)), output=self.output)[0], state


class GatedDeltaNet(nnx.Module):
    """Each value head keeps a decaying matrix from keys to values, which each token corrects at its own key."""

    def __init__(self, setup: Setup, weights: Weights) -> None:
        self.setup = setup
        self.norm = RMSNorm(setup, weights, "delta_norm")
        roles = (role for role in DELTA_ROLES if role in weights and role != "delta_norm")
        self.held = nnx.Dict({role: hold(weights[role]) for role in roles})

    def weights(self) -> dict[str, AnyWeight]:
        return values_of(**self.held) | self.norm.weights()

    def _inputs(self, channels: Array, *by_head: Array) -> DeltaInputs:
        heads = self.setup.config._delta_heads
        if len(by_head) == 1:  # for each key head, its strengths and then its steps
            by_head = tuple(map(heads.joined, jnp.split(heads.parted(by_head[0], heads.count), 2, axis=-1)))
        strengths, steps = by_head
        rate, bias = self.held["delta_rate"].get_value(), self.held["delta_step_bias"].get_value()
        return DeltaInputs(channels, rate * jax.nn.softplus(steps + bias), jax.nn.sigmoid(strengths))

    def __call__(self, x: Hidden, state: DeltaState, trip: Trip, seen: Activations) -> tuple[Hidden, DeltaState]:
        heads, held = self.setup.config._delta_heads, self.held
        inward = {role: held[role] for role in DELTA_INPUTS if role in held}
        channels, gates, *by_head = project(self.setup, x, **inward)
        inputs = jax.tree.map(trip.padding_last, self._inputs(channels, *by_head))
        filters = held["delta_filters"].get_value().T.astype(jnp.float32)
        found, state = self.setup.partition.recur(heads, inputs, filters, state, trip.places)
        each_head = *x.shape[:-1], -1, heads.value_size
        hidden = self.norm(trip.as_given(found).reshape(each_head)).reshape(gates.shape) * jax.nn.silu(gates)
        parted = heads.parted(hidden, heads.count)  # users see the heads in transformers' order
        hidden = heads.joined(seen("heads", parted.reshape(each_head)).reshape(parted.shape))
        return project(self.setup, seen("mixer_hidden", hidden), delta_output=held["delta_output"])[0], state
