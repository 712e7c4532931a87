"""A decoder layer, and its feed-forward part."""

from functools import partial
from typing import Any

import jax
from flax import nnx
from jax import Array
from jaxtyping import Float32, Int32

from moejax.kernels import ExpertChoice, expert_path, matmul, pick_experts, weigh_experts
from moejax.kernels.shapes import require_shape
from moejax.model.activations import Activations
from moejax.model.cache import MixerState
from moejax.model.mixers import Attention, GatedDeltaNet
from moejax.model.parts import Hidden, RMSNorm, Setup, Weights, project
from moejax.model.trip import Trip
from moejax.model.variables import Holder, hold, values_of
from moejax.model.weights import FEED_FORWARD, SLOTS
from moejax.quant import AnyWeight


def _logits(setup: Setup, x: Hidden, router: Holder) -> Float32[Array, "batch tokens rows"]:
    """Unlike other products, this does not round its input to `dtype`."""
    return setup.partition.per_token(partial(matmul, setup.kernels), [x], [[router.get_value()]])[0]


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
        logits = seen("router_logits", _logits(self.setup, x, self.weight))
        ids = seen("expert_ids", per_token(partial(pick_experts, config, count), [logits], [own.get("router_bias")]))
        return ExpertChoice(ids, seen("expert_weights", per_token(partial(weigh_experts, config), [logits, ids], [])))


class SwitchGLU(nnx.Module):
    """The feed-forward part of every layer: a stack of experts, or with no choice a single dense one."""

    def __init__(self, setup: Setup, weights: Weights, shared: bool = False) -> None:
        self.setup, self.prefix = setup, "shared_" if shared else ""  # of its roles
        self.gate, self.up, self.down = (hold(weights[self.prefix + role]) for role in FEED_FORWARD)
        # On a mesh, where each expert lies in the stacks.
        self.slots = nnx.Variable(weights[SLOTS]) if SLOTS in weights and not shared else None

    def _holders(self, *roles: str) -> dict[str, Holder]:
        return {self.prefix + role: getattr(self, role) for role in roles}

    def weights(self) -> dict[str, AnyWeight]:
        return values_of(**self._holders(*FEED_FORWARD), slots=self.slots)

    @property
    def expert_count(self) -> int:
        return (self.gate if self.slots is None else self.slots).get_value().shape[0]

    @property
    def path(self) -> str:
        return expert_path(self.setup.kernels, [holder.get_value() for holder in (self.gate, self.up, self.down)])

    def _slots(self) -> Any:
        return None if self.slots is None else self.slots.get_value()

    def _project(self, x: Array, ids: Int32[Array, "batch tokens k"] | None, *roles: str) -> list[Array]:
        weights = self._holders(*roles)
        if ids is None:
            return project(self.setup, x, **weights)
        x = x.astype(self.setup.dtype)
        results = self.setup.partition.project_by_expert(x, values_of(**weights), ids, self._slots())
        return [results[role] for role in weights]

    def __call__(self, x: Hidden, choice: ExpertChoice | None, seen: Activations) -> Hidden:
        if not seen.opens_experts:
            weights = values_of(**self._holders(*FEED_FORWARD))
            return self.setup.partition.feed_forward(x.astype(self.setup.dtype), weights, choice, self._slots())
        ids = choice.ids if choice else None
        gates, ups = self._project(x, ids, "gate", "up")
        hidden = seen("expert_hidden" if choice else "dense_hidden", jax.nn.silu(gates) * ups)
        (outputs,) = self._project(hidden, ids, "down")
        return (seen("expert_outputs", outputs) * choice.weights[..., None]).sum(axis=-2) if choice else outputs


class SharedExpert(nnx.Module):
    """Every token takes it, with a weight of its own that the routing has no part in."""

    def __init__(self, setup: Setup, weights: Weights) -> None:
        self.setup = setup
        self.router, self.feed_forward = hold(weights["shared_router"]), SwitchGLU(setup, weights, shared=True)

    def weights(self) -> dict[str, AnyWeight]:
        return values_of(shared_router=self.router) | self.feed_forward.weights()

    def __call__(self, x: Hidden, seen: Activations) -> Hidden:
        weight = jax.nn.sigmoid(_logits(self.setup, x, self.router))
        return seen("shared_out", weight * self.feed_forward(x, None, seen))


class Layer(nnx.Module):
    def __init__(self, setup: Setup, weights: Weights) -> None:
        self.setup, self.recurrent = setup, "delta_output" in weights
        self.mixer_norm = RMSNorm(setup, weights, "mixer_norm")
        self.mixer: Any = (GatedDeltaNet if self.recurrent else Attention)(setup, weights)
        self.feed_forward_norm = RMSNorm(setup, weights, "feed_forward_norm")
        self.router = Router(setup, weights) if "router" in weights else None
        self.feed_forward = SwitchGLU(setup, weights)
        self.shared = SharedExpert(setup, weights) if "shared_router" in weights else None

    def weights(self) -> dict[str, AnyWeight]:
        parts = self.mixer_norm, self.mixer, self.feed_forward_norm, self.router, self.feed_forward, self.shared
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
        fed = self.feed_forward(normed, choice, seen)
        return x + scale * seen("mlp_out", fed + self.shared(normed, seen) if self.shared else fed), state
