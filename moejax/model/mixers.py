"""The two ways in which a layer lets tokens see earlier ones."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float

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
        if config.attention_gate:
            queries, gates = jnp.unstack(queries.reshape(*x.shape[:-1], -1, 2, config.head_size), axis=-2)
        if config.qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        queries, keys = seen("queries", trip.rotation.apply(queries)), seen("keys", trip.rotation.apply(keys))
        queries, keys, values = map(trip.padding_last, (queries, keys, seen("values", values)))
        heads, state = self.setup.partition.attend(queries, keys, values, state, config.score_scale, trip.places)
        heads = seen("heads", trip.as_given(heads) if gates is None else trip.as_given(heads) * jax.nn.sigmoid(gates))
        return project(self.setup, seen("mixer_hidden", lax.collapse(heads, -2)), output=self.output)[0], state


class GatedDeltaNet(nnx.Module):
    """Each value head keeps a decaying matrix from keys to values, which each token corrects at its own key."""

    def __init__(self, setup: Setup, weights: Weights) -> None:
        assert setup.config.delta
        self.setup, self.sizes, self.alternates = setup, setup.config.delta, setup.config.traits.alternates_heads
        self.norm = RMSNorm(setup, weights, "delta_norm")
        self.held = nnx.Dict(
            {role: hold(weights[role]) for role in DELTA_ROLES if role in weights and role != "delta_norm"}
        )

    def weights(self) -> dict[str, AnyWeight]:
        return values_of(**self.held) | self.norm.weights()

    def _grouped(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens key_heads group size"]:
        """From all value heads in a row, in the order of the weights."""
        heads = self.sizes.key_head_count, self.sizes.group
        if self.alternates:
            return x.reshape(*x.shape[:-1], *heads[::-1], -1).swapaxes(-2, -3)
        return x.reshape(*x.shape[:-1], *heads, -1)

    def _in_a_row(self, x: Float[Array, "*tokens key_heads group size"]) -> Float[Array, "*tokens width"]:
        return lax.collapse(x.swapaxes(-2, -3) if self.alternates else x, -3)

    def _by_key_head(self, channels: Float[Array, "*tokens channels"]) -> Float[Array, "*tokens key_heads own"]:
        *cues, values = jnp.split(channels, [self.sizes.key_width, 2 * self.sizes.key_width], axis=-1)
        cues = [cue.reshape(*cue.shape[:-1], -1, self.sizes.key_size) for cue in cues]
        return jnp.concatenate([*cues, lax.collapse(self._grouped(values), -2)], axis=-1)

    def __call__(self, x: Hidden, state: DeltaState, trip: Trip, seen: Activations) -> tuple[Hidden, DeltaState]:
        sizes, held = self.sizes, self.held
        inward = {role: held[role] for role in DELTA_INPUTS if role in held}
        channels, gates, *by_head = project(self.setup, x, **inward)
        if len(by_head) == 1:
            strengths, steps = jnp.unstack(by_head[0].reshape(*x.shape[:-1], -1, 2, sizes.group), axis=-2)
        else:
            strengths, steps = (self._grouped(each)[..., 0] for each in by_head)
        rates, biases = (self._grouped(held[role].get_value())[..., 0] for role in ("delta_rate", "delta_step_bias"))
        inputs = DeltaInputs(
            self._by_key_head(channels), rates * jax.nn.softplus(steps + biases), jax.nn.sigmoid(strengths)
        )
        filters = self._by_key_head(held["delta_filters"].get_value().astype(jnp.float32).T).swapaxes(0, 1)
        heads, state = self.setup.partition.recur(jax.tree.map(trip.padding_last, inputs), filters, state, trip.places)
        heads = self.norm(trip.as_given(heads)) * jax.nn.silu(self._grouped(gates))
        hidden = seen("mixer_hidden", self._in_a_row(seen("heads", lax.collapse(heads, 2, 4)).reshape(heads.shape)))
        return project(self.setup, hidden, delta_output=held["delta_output"])[0], state
