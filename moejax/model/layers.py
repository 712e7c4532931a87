"""The parts of one decoder layer. The residual stream, norms and router are float32 whatever `dtype` is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Float32, Int32

from moejax.kernels import ExpertChoice, Kernels, KeysAndValues, choose_experts, expert_path, matmul
from moejax.kernels.shapes import require_shape
from moejax.model.config import ModelConfig
from moejax.model.observation import Activations, Observer, Routed
from moejax.model.rope import Rotation
from moejax.model.routing import LayerRouting
from moejax.model.variables import Holder, hold
from moejax.model.weights import SLOTS
from moejax.parallel import Inside, Partition
from moejax.quant import AnyWeight

Hidden = Float32[Array, "batch tokens hidden"]


@dataclass(frozen=True)
class Setup:
    """The static part of a model, which all its modules share."""

    config: ModelConfig
    partition: Partition
    dtype: Any  # of the activations that enter a product

    @property
    def kernels(self) -> Kernels:
        return self.partition.kernels


class Positions(NamedTuple):
    """Where the new tokens stand in their sequences."""

    rotation: Rotation
    starts: Int32[Array, " batch"]
    stops: Int32[Array, " batch"]
    slots: Int32[Array, " batch"] | None = None  # in the cache, unless each row has its own


class RMSNorm(nnx.Module):
    def __init__(self, setup: Setup, scale: AnyWeight) -> None:
        self.epsilon = setup.config.norm_epsilon
        self.scale = hold(scale)

    def __call__(self, x: Float32[Array, "*tokens width"]) -> Float32[Array, "*tokens width"]:
        return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon) * self.scale.get_value()


def project(setup: Setup, x: Float[Array, "*tokens columns"], **weights: Holder) -> list[Array]:
    """The weights are named by their roles."""
    results = setup.partition.project(x.astype(setup.dtype), {role: w.get_value() for role, w in weights.items()})
    return [results[role] for role in weights]


class Attention(nnx.Module):
    def __init__(self, setup: Setup, weights: Mapping[str, AnyWeight]) -> None:
        self.setup = setup
        self.query, self.key, self.value = hold(weights["query"]), hold(weights["key"]), hold(weights["value"])
        self.output = hold(weights["output"])
        if setup.config.qk_norm:
            self.query_norm = RMSNorm(setup, weights["query_norm"])
            self.key_norm = RMSNorm(setup, weights["key_norm"])

    def __call__(self, x: Hidden, positions: Positions, cache: KeysAndValues) -> tuple[Hidden, KeysAndValues]:
        heads, cache = self.mix(x, positions, cache)
        return self.merge(heads), cache

    def merge(self, heads: Float[Array, "batch tokens all_heads"]) -> Hidden:
        return project(self.setup, heads, output=self.output)[0]

    def mix(
        self, x: Hidden, positions: Positions, cache: KeysAndValues
    ) -> tuple[Float[Array, "batch tokens all_heads"], KeysAndValues]:
        config = self.setup.config
        queries, keys, values = (
            heads.reshape(*x.shape[:-1], -1, config.head_size)
            for heads in project(self.setup, x, query=self.query, key=self.key, value=self.value)
        )
        if config.qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        queries, keys = positions.rotation.apply(queries), positions.rotation.apply(keys)
        scale = config.attention_scale or config.head_size**-0.5
        mixed, cache = self.setup.partition.attend(
            queries, keys, values, cache, positions.starts, positions.stops, scale, positions.slots
        )
        return lax.collapse(mixed, -2), cache


class Router(nnx.Module):
    def __init__(self, setup: Setup, weights: Mapping[str, AnyWeight]) -> None:
        self.setup = setup
        self.weight = hold(weights["router"])
        # Only the choice depends on it, so it has no gradient and is no `Param`.
        self.bias = nnx.Variable(weights["router_bias"]) if setup.config.router.biased else None

    def __call__(self, x: Hidden, count: int, routing: LayerRouting = LayerRouting()) -> Routed:  # noqa: B008
        def route(x: Array, replay: Any, limits: Any, weight: AnyWeight, bias: Any, steering: Any) -> Routed:
            (logits,) = matmul(self.setup.kernels, x, [weight])
            choice = choose_experts(logits, count, self.setup.config.router, bias, steering, replay, limits)
            return Routed(*choice, logits)

        bias = None if self.bias is None else self.bias.get_value()
        return self.setup.partition.per_token(
            route, (x, routing.replay, routing.limits), (self.weight.get_value(), bias, routing.steering)
        )


class SwitchGLU(nnx.Module):
    """The feed-forward part of every layer: a stack of experts, or with no choice a single dense one."""

    def __init__(self, setup: Setup, weights: Mapping[str, AnyWeight]) -> None:
        self.setup = setup
        self.gate, self.up, self.down = hold(weights["gate"]), hold(weights["up"]), hold(weights["down"])
        # On a mesh, where each expert lies in the stacks.
        self.slots = nnx.Variable(weights[SLOTS]) if SLOTS in weights else None

    def _weights(self) -> dict[str, AnyWeight]:
        return {"gate": self.gate.get_value(), "up": self.up.get_value(), "down": self.down.get_value()}

    @property
    def expert_count(self) -> int:
        return (self.gate if self.slots is None else self.slots).get_value().shape[0]

    @property
    def path(self) -> str:
        return expert_path(self.setup.kernels, list(self._weights().values()))

    def _slots(self) -> Any:
        return None if self.slots is None else self.slots.get_value()

    def look_inside(self, x: Hidden, choice: ExpertChoice | None) -> Inside:
        return self.setup.partition.look_inside(x.astype(self.setup.dtype), self._weights(), choice, self._slots())

    def __call__(self, x: Hidden, choice: ExpertChoice | None) -> Hidden:
        return self.setup.partition.feed_forward(x.astype(self.setup.dtype), self._weights(), choice, self._slots())


class Layer(nnx.Module):
    def __init__(self, setup: Setup, weights: Mapping[str, AnyWeight]) -> None:
        self.residual_scale = setup.config.residual_scale
        self.attention_norm = RMSNorm(setup, weights["attention_norm"])
        self.attention = Attention(setup, weights)
        self.feed_forward_norm = RMSNorm(setup, weights["feed_forward_norm"])
        self.router = Router(setup, weights) if "router" in weights else None
        self.feed_forward = SwitchGLU(setup, weights)

    def __call__(
        self,
        x: Hidden,
        positions: Positions,
        cache: KeysAndValues,
        routing: LayerRouting,
        experts_per_token: int,
        observer: Observer,
    ) -> tuple[Hidden, KeysAndValues, Any]:
        attention_input = self.attention_norm(x)
        heads, cache = self.attention.mix(attention_input, positions, cache)
        x += self.residual_scale * self.attention.merge(heads)
        normed = self.feed_forward_norm(x)
        routed = choice = None
        if self.router:
            require_shape("the router", self.router.weight.get_value(), (self.feed_forward.expert_count, x.shape[-1]))
            routed = self.router(normed, experts_per_token, routing)
            choice = ExpertChoice(routed.expert_ids, routed.weights)
        inside = self.feed_forward.look_inside(normed, choice) if observer.looks_inside else None
        x += self.residual_scale * (inside.output if inside else self.feed_forward(normed, choice))
        real = jnp.arange(x.shape[1]) < (positions.stops - positions.starts)[:, None]
        return x, cache, observer.function(Activations(real, attention_input, heads, normed, routed, inside, x))
