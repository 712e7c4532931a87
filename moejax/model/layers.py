"""The parts of one decoder layer. The residual stream, norms and router are float32 whatever `dtype` is."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Float32, Int32

from moejax.kernels import ExpertChoice, Kernels, expert_path, matmul, pick_experts, weigh_experts
from moejax.kernels.formulas import rms_norm
from moejax.kernels.shapes import require_shape
from moejax.model.activations import Activations
from moejax.model.cache import MixerState
from moejax.model.config import ModelConfig
from moejax.model.trip import Trip
from moejax.model.variables import Holder, hold, values_of
from moejax.model.weights import SLOTS
from moejax.parallel import Partition
from moejax.quant import AnyWeight

Hidden = Float32[Array, "batch tokens hidden"]
Weights = Mapping[str, AnyWeight]  # by role. A module takes its own from these, and `weights()` gives them back


@dataclass(frozen=True)
class Setup:
    """The static part of a model, which all its modules share."""

    config: ModelConfig
    partition: Partition
    dtype: Any  # of the activations that enter a product
    cache_dtype: Any

    @property
    def kernels(self) -> Kernels:
        return self.partition.kernels


class RMSNorm(nnx.Module):
    def __init__(self, setup: Setup, weights: Weights, role: str) -> None:
        self.epsilon, self.role = setup.config.norm_epsilon, role
        self.scale = hold(weights[role])

    def weights(self) -> dict[str, AnyWeight]:
        return {self.role: self.scale.get_value()}

    def __call__(self, x: Float32[Array, "*tokens width"]) -> Float32[Array, "*tokens width"]:
        return rms_norm(x, self.scale.get_value(), self.epsilon)


def project(setup: Setup, x: Float[Array, "*tokens columns"], **weights: Holder) -> list[Array]:
    """The weights are named by their roles."""
    results = setup.partition.project(x.astype(setup.dtype), values_of(**weights))
    return [results[role] for role in weights]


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

    def __call__(self, x: Hidden, state: MixerState, trip: Trip, seen: Activations) -> tuple[Hidden, MixerState]:
        config = self.setup.config
        queries, keys, values = (
            heads.reshape(*x.shape[:-1], -1, config.head_size)
            for heads in project(self.setup, x, query=self.query, key=self.key, value=self.value)
        )
        if config.qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        queries, keys = seen("queries", trip.rotation.apply(queries)), seen("keys", trip.rotation.apply(keys))
        queries, keys, values = map(trip.padding_last, (queries, keys, seen("values", values)))
        heads, state = self.setup.partition.attend(
            queries, keys, values, state, trip.starts, trip.stops, config.score_scale, trip.slots, trip.firsts
        )
        return project(self.setup, lax.collapse(seen("heads", trip.as_given(heads)), -2), output=self.output)[0], state


class Router(nnx.Module):
    def __init__(self, setup: Setup, weights: Weights) -> None:
        self.setup = setup
        self.weight = hold(weights["router"])
        # Only the choice depends on it, so it has no gradient and is no `Param`.
        self.bias = nnx.Variable(weights["router_bias"]) if setup.config.router.biased else None

    def weights(self) -> dict[str, AnyWeight]:
        return values_of(router=self.weight, router_bias=self.bias)

    def __call__(self, x: Hidden, count: int, seen: Activations) -> ExpertChoice:
        config, per_token, own = self.setup.config.router, self.setup.partition.per_token, self.weights()
        logits = seen("router_logits", per_token(partial(matmul, self.setup.kernels), [x], [[own["router"]]])[0])
        ids = seen("expert_ids", per_token(partial(pick_experts, config, count), [logits], [own.get("router_bias")]))
        return ExpertChoice(ids, seen("expert_weights", per_token(partial(weigh_experts, config), [logits, ids], [])))


class SwitchGLU(nnx.Module):
    """The feed-forward part of every layer: a stack of experts, or with no choice a single dense one."""

    def __init__(self, setup: Setup, weights: Weights) -> None:
        self.setup = setup
        self.gate, self.up, self.down = hold(weights["gate"]), hold(weights["up"]), hold(weights["down"])
        # On a mesh, where each expert lies in the stacks.
        self.slots = nnx.Variable(weights[SLOTS]) if SLOTS in weights else None

    def weights(self) -> dict[str, AnyWeight]:
        return values_of(gate=self.gate, up=self.up, down=self.down, slots=self.slots)

    @property
    def expert_count(self) -> int:
        return (self.gate if self.slots is None else self.slots).get_value().shape[0]

    @property
    def path(self) -> str:
        return expert_path(self.setup.kernels, [holder.get_value() for holder in (self.gate, self.up, self.down)])

    def _slots(self) -> Any:
        return None if self.slots is None else self.slots.get_value()

    def _project(self, x: Array, ids: Int32[Array, "batch tokens k"] | None, **weights: Holder) -> list[Array]:
        if ids is None:
            return project(self.setup, x, **weights)
        x = x.astype(self.setup.dtype)
        results = self.setup.partition.project_by_expert(x, values_of(**weights), ids, self._slots())
        return [results[role] for role in weights]

    def __call__(self, x: Hidden, choice: ExpertChoice | None, seen: Activations) -> Hidden:
        if not seen.opens_experts:
            weights = values_of(gate=self.gate, up=self.up, down=self.down)
            return self.setup.partition.feed_forward(x.astype(self.setup.dtype), weights, choice, self._slots())
        ids = choice.ids if choice else None
        gates, ups = self._project(x, ids, gate=self.gate, up=self.up)
        hidden = seen("expert_hidden" if choice else "dense_hidden", jax.nn.silu(gates) * ups)
        (outputs,) = self._project(hidden, ids, down=self.down)
        return (seen("expert_outputs", outputs) * choice.weights[..., None]).sum(axis=-2) if choice else outputs


class Layer(nnx.Module):
    def __init__(self, setup: Setup, weights: Weights) -> None:
        self.setup = setup
        self.mixer_norm = RMSNorm(setup, weights, "mixer_norm")
        self.mixer = Attention(setup, weights)
        self.feed_forward_norm = RMSNorm(setup, weights, "feed_forward_norm")
        self.router = Router(setup, weights) if "router" in weights else None
        self.feed_forward = SwitchGLU(setup, weights)

    def weights(self) -> dict[str, AnyWeight]:
        parts = self.mixer_norm, self.mixer, self.feed_forward_norm, self.router, self.feed_forward
        return {role: weight for part in parts if part for role, weight in part.weights().items()}

    def __call__(
        self, x: Hidden, state: MixerState, trip: Trip, experts_per_token: int, seen: Activations
    ) -> tuple[Hidden, MixerState]:
        scale, x = self.setup.config.residual_scale, seen("residual", x)
        mixed, state = self.mixer(seen("mixer_in", self.mixer_norm(x)), state, trip, seen)
        x += scale * seen("mixer_out", mixed)
        normed, choice = seen("mlp_in", self.feed_forward_norm(x)), None
        if self.router:
            require_shape("the router", self.router.weight.get_value(), (self.feed_forward.expert_count, x.shape[-1]))
            choice = self.router(normed, experts_per_token, seen)
        return x + scale * seen("mlp_out", self.feed_forward(normed, choice, seen)), state
