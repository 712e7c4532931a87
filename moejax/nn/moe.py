"""The feed-forward blocks: a dense MLP, and a sparse mixture of experts."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float32

from moejax.errors import MoejaxError
from moejax.kernels import NO_EXPERT, ExpertChoice, Gating, matmul, pick_experts, weigh_experts
from moejax.kernels.shapes import require_shape
from moejax.nn.block import Block, Hidden, by_role, declare_weight
from moejax.nn.config import ModelConfig
from moejax.nn.config_parts import ClampedSwiGLU
from moejax.nn.context import Context
from moejax.nn.linear import Linear, apply_together, can_fuse
from moejax.roles import FEED_FORWARD

RouterLogits = Float32[Array, "batch tokens experts"]


class MLP(Block):
    """A SwiGLU feed-forward block."""

    def __init__(self, hidden_size: int, width: int) -> None:
        self.gate_proj = Linear(hidden_size, width)
        self.up_proj = Linear(hidden_size, width)
        self.down_proj = Linear(width, hidden_size)

    @partial(jax.named_call, name="mlp")
    def __call__(self, x: Hidden, ctx: Context) -> Hidden:
        if (weights := self._fusable_weights()) and not ctx._opens_experts:
            return self.runtime.partition.feed_forward(x.astype(self.runtime.dtype), weights, None)
        gates, ups = apply_together(x, self.gate_proj, self.up_proj)
        return self.down_proj(ctx.tap("dense_hidden", self.runtime.formulas.swiglu(gates, ups)))

    def _fusable_weights(self) -> dict[str, Any] | None:
        linears = self.gate_proj, self.up_proj, self.down_proj
        is_plain = can_fuse(*linears) and all(linear.bias is None for linear in linears)
        weights = by_role(*(linear.weight for linear in linears)) if is_plain else {}
        return weights if tuple(role.removeprefix("shared_") for role in weights) == FEED_FORWARD else None


class Router(Block):
    """Gives each expert's logit. Unlike `Linear` it never rounds its input, since a near tie decides a token's way."""

    bias: nnx.Param | None = None

    def __init__(self, hidden_size: int, expert_count: int, bias: bool = False) -> None:
        self.weight = declare_weight(expert_count, hidden_size)
        if bias:
            self.bias = declare_weight(expert_count)

    @partial(jax.named_call, name="router")
    def __call__(self, x: Hidden, ctx: Context) -> RouterLogits:
        product = partial(matmul, self.runtime.kernels)
        logits = self.runtime.partition.per_token(product, [x], [[self.weight.get_value()]])[0]
        return logits if self.bias is None else logits + self.bias.get_value()


class Experts(Block):
    """A stack of SwiGLU MLPs. Each token goes through those that it has chosen, and gets their weighted sum."""

    gate_proj_bias: nnx.Param | None = None  # if it has biases, up and down have theirs too
    swiglu: ClampedSwiGLU | None = None

    def __init__(
        self, expert_count: int, hidden_size: int, width: int, bias: bool = False, swiglu: ClampedSwiGLU | None = None
    ) -> None:
        self.gate_proj = declare_weight(expert_count, width, hidden_size)
        self.up_proj = declare_weight(expert_count, width, hidden_size)
        self.down_proj = declare_weight(expert_count, hidden_size, width)
        self.expert_map: Any = nnx.Variable(None)  # on a mesh, where each expert lies in the stacks
        if bias:
            self.gate_proj_bias = declare_weight(expert_count, width)
            self.up_proj_bias = declare_weight(expert_count, width)
            self.down_proj_bias = declare_weight(expert_count, hidden_size)
        if swiglu:
            self.swiglu = swiglu

    @property
    def expert_count(self) -> int:
        expert_map = self.expert_map.get_value()
        return self.gate_proj.shape[0] if expert_map is None else len(expert_map)

    @partial(jax.named_call, name="experts")
    def __call__(self, x: Hidden, choice: ExpertChoice, ctx: Context) -> Hidden:
        # The kernels trust their ids, and both the router and the stacks may be the user's.
        if (logits := ctx._activations.get("router_logits")) is not None:
            require_shape("what the router gives", logits, (*x.shape[:-1], self.expert_count))
        if "expert_ids" not in ctx._tapped:
            raise MoejaxError(
                "the chosen experts must go through ctx.tap('expert_ids', ids) first: that is where padding, `route` "
                "and a request's experts_per_token take effect"
            )
        are_checked = choice.ids is ctx._tapped["expert_ids"]  # by the hooks there
        ctx._activations.update(expert_ids=choice.ids, expert_weights=choice.weights)  # traces show what was used
        if are_checked:
            return self._apply(x, choice, ctx)
        valid = (choice.ids >= NO_EXPERT) & (choice.ids < self.expert_count)
        output = self._apply(x, choice._replace(ids=jnp.where(valid, choice.ids, NO_EXPERT)), ctx)
        return jnp.where(valid.all(axis=-1, keepdims=True), output, jnp.nan)

    def _apply(self, x: Hidden, choice: ExpertChoice, ctx: Context) -> Hidden:
        partition, dtype, expert_map = self.runtime.partition, self.runtime.dtype, self.expert_map.get_value()
        weights, gating = self._fusable_weights(), self._gating()
        if not ctx._opens_experts:
            return partition.feed_forward(x.astype(dtype), weights, choice, expert_map, gating)

        # The same in steps, for a trace or an edit of what is in between.
        down = {"down": weights.pop("down")}
        inner = partition.project_by_expert(x.astype(dtype), weights, choice.ids, expert_map)
        hidden = gating.hidden(partition.formulas, inner["gate"], inner["up"], choice.ids)
        hidden = ctx._tap_for_kernel("expert_hidden", hidden)
        outputs = gating.outputs(partition.project_by_expert(hidden, down, choice.ids, expert_map)["down"], choice.ids)
        return partition.formulas.weighted_sum(ctx._tap_for_kernel("expert_outputs", outputs), choice.weights)

    def _fusable_weights(self) -> dict[str, Any]:
        return {"gate": self.gate_proj.get_value(), "up": self.up_proj.get_value(), "down": self.down_proj.get_value()}

    def _gating(self) -> Gating:
        biases = () if self.gate_proj_bias is None else (self.gate_proj_bias, self.up_proj_bias, self.down_proj_bias)
        clamp = (self.swiglu.limit, self.swiglu.alpha) if self.swiglu else None
        return Gating(tuple(bias.get_value() for bias in biases), clamp)


class SparseMoE(Block):
    """A router and its experts, for the layer with this index; and a shared expert, if the config has one.

    Args:
        bias: The router and the experts have biases.
        shared_gate: A sigmoid of the token weighs the shared expert.
    """

    def __init__(self, config: ModelConfig, index: int, *, bias: bool = False, shared_gate: bool = True) -> None:
        expert_count = config._experts_in(index)
        self.gate = Router(config.hidden_size, expert_count, bias)
        self.router_config = config.router
        self.e_score_correction_bias = declare_weight(expert_count) if config.router.biased else None
        self.experts = Experts(expert_count, config.hidden_size, config.expert_width, bias, config.swiglu)
        self.shared_expert = MLP(config.hidden_size, config.shared_width) if config.shared_width else None
        self.shared_expert_gate = Router(config.hidden_size, 1) if config.shared_width and shared_gate else None

    def __call__(self, x: Hidden, ctx: Context) -> Hidden:
        logits = ctx.tap("router_logits", self.gate(x, ctx))
        ids, weights = self.select_experts(logits, ctx)
        output = self.experts(x, ExpertChoice(ids, ctx.tap("expert_weights", weights)), ctx)
        if self.shared_expert is not None:
            weight = 1 if self.shared_expert_gate is None else jax.nn.sigmoid(self.shared_expert_gate(x, ctx))
            output += ctx.tap("shared_out", weight * self.shared_expert(x, ctx))
        return output

    @partial(jax.named_call, name="router")
    def select_experts(self, logits: RouterLogits, ctx: Context) -> ExpertChoice:
        """Returns an `ExpertChoice` of each token's `ctx.top_k` best experts, whose ids it has tapped."""
        if not ctx.top_k:
            raise MoejaxError("this layer is dense in the model's config; `replace` can give it experts")
        per_token = self.runtime.partition.per_token
        bias = None if self.e_score_correction_bias is None else self.e_score_correction_bias.get_value()
        pick = partial(pick_experts, self.router_config, ctx.top_k, formulas=self.runtime.formulas)
        weigh = partial(weigh_experts, self.router_config, formulas=self.runtime.formulas)
        ids = ctx.tap("expert_ids", per_token(pick, [logits], [bias]))
        return ExpertChoice(ids, per_token(weigh, [logits, ids], []))
