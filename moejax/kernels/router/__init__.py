"""From router logits to experts."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32, Int32

from moejax.errors import MoejaxError, require_integer, require_number, require_one_of
from moejax.kernels.formulas import XLA, Formulas
from moejax.kernels.tiles import NO_EXPERT
from moejax.plain import make_plain

_NEVER = -1e30  # a logit. Infinity would give NaN where a token is left no expert at all
_MOST_KEYS_TO_RANK = 64 * 128  # past this a sort's launches hardly count, and ptxas takes minutes over the ranking
# As logarithms, so that renormalising stays exact where the scores themselves would underflow.
_LOG_SCORES = {
    "softmax": lambda z, formulas: formulas.log_softmax(z),
    "sigmoid": lambda z, _: jax.nn.log_sigmoid(z),
    "sqrt_softplus": lambda z, _: jnp.where(z < -20, z, jnp.log(jax.nn.softplus(jnp.maximum(z, -20)))) / 2,
}


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    """How experts are chosen. The default is Qwen3's router, and ties go to the lower id.

    Attributes:
        scoring: "softmax", "sigmoid" or "sqrt_softplus".
        renormalise: Whether the chosen weights are made to sum to 1.
        biased: Whether a bias is added to the scores for choosing, though not for weighting.
        scale: Multiplies the weights.
        groups, groups_per_token: Experts are chosen only within the best few groups of consecutive experts.
        group_ranked_by: A group is ranked by the sum of this many of its best scores.
    """

    scoring: str = "softmax"
    renormalise: bool = True
    biased: bool = False
    scale: float = 1.0
    groups: int = 1
    groups_per_token: int = 1
    group_ranked_by: int = 2

    def __post_init__(self) -> None:
        make_plain(self)
        require_one_of("the router's scoring", self.scoring, _LOG_SCORES)
        require_number("the router's scale", self.scale, 1e-6, 1e6)
        require_integer("the router's groups", self.groups, 1, 4096)
        require_integer(f"with {self.groups} groups, groups per token", self.groups_per_token, 1, self.groups)
        require_integer("the scores that rank a group", self.group_ranked_by, 1, 4096)

    def _reachable(self, expert_count: int) -> int:
        """How many experts a token chooses among."""
        size, spare = divmod(expert_count, self.groups)
        if spare or (self.groups > 1 and size < self.group_ranked_by):
            raise MoejaxError(
                f"{expert_count} experts cannot form {self.groups} equal groups of at least {self.group_ranked_by}"
            )
        return size * self.groups_per_token


class ExpertChoice(NamedTuple):
    """The chosen experts' `ids` and `weights`, each [batch, tokens, k]. Id -1 means no expert."""

    ids: Int32[Array, "*tokens k"]
    weights: Float32[Array, "*tokens k"]


def _top_by_rank(keys: Array, count: int) -> Array:
    """`lax.top_k` without its sort, which on a GPU takes longer than a token's experts do."""
    experts = jnp.arange(keys.shape[-1])
    own, other = keys[..., :, None], keys[..., None, :]
    ranks = ((other > own) | ((other == own) & (experts < experts[:, None]))).sum(axis=-1)
    return jnp.where(ranks[..., None, :] == jnp.arange(count)[:, None], experts, 0).sum(axis=-1, dtype=jnp.int32)


def _top_by_sort(keys: Array, count: int) -> Array:
    return lax.top_k(keys, count)[1]


def _top(keys: Array, count: int) -> Array:
    keys = jnp.where(jnp.isnan(keys), jnp.inf, jnp.where(keys == 0, 0, keys))  # a sort puts 0 above -0
    if keys.size > _MOST_KEYS_TO_RANK:
        return _top_by_sort(keys, count)
    return lax.platform_dependent(
        keys, cuda=partial(_top_by_rank, count=count), default=partial(_top_by_sort, count=count)
    )


def _kept_groups(scores: Array, config: RouterConfig, formulas: Formulas) -> Array:
    grouped = scores.reshape(*scores.shape[:-1], config.groups, -1)
    best = jnp.take_along_axis(grouped, _top(grouped, config.group_ranked_by), axis=-1)
    merit = formulas.weighted_sum(best[..., None], jnp.ones_like(best))[..., 0]
    group_of = jnp.arange(scores.shape[-1]) // grouped.shape[-1]
    return (_top(merit, config.groups_per_token)[..., None] == group_of).any(axis=-2)


def log_scores_of(
    logits: Float32[Array, "*tokens experts"], config: RouterConfig, formulas: Formulas = XLA
) -> Float32[Array, "*tokens experts"]:
    return _LOG_SCORES[config.scoring](jnp.maximum(logits, _NEVER), formulas)


def log_weights_of(
    logits: Float32[Array, "*tokens experts"],
    ids: Int32[Array, "*tokens k"],
    config: RouterConfig,
    formulas: Formulas = XLA,
) -> Float32[Array, "*tokens k"]:
    """The chosen experts' log weights, before any renormalising. That would cancel a softmax's denominator."""
    scores = logits if config.renormalise and config.scoring == "softmax" else log_scores_of(logits, config, formulas)
    chosen = jnp.take_along_axis(scores, ids, axis=-1, mode="promise_in_bounds")
    return jnp.where(ids == NO_EXPERT, _NEVER, jnp.maximum(chosen, _NEVER))


def pick_experts(
    config: RouterConfig,
    count: int,
    logits: Float32[Array, "*tokens experts"],
    bias: Float32[Array, " experts"] | None = None,
    formulas: Formulas = XLA,
) -> Int32[Array, "*tokens k"]:
    """Best first. Ties go to the lower id. An expert whose logit is -inf comes last, whatever its bias or group."""
    logits = lax.stop_gradient(logits)
    if bias is None and config.groups_per_token == config.groups:
        return _top(logits, count)
    barred = logits == -jnp.inf
    scores = formulas.rounded(jnp.exp(log_scores_of(logits, config, formulas)))
    scores += 0 if bias is None else lax.stop_gradient(bias)
    keys = logits if bias is None else scores  # every scoring keeps the logits' order, but may round them together
    if config.groups_per_token < config.groups:
        keys = jnp.where(_kept_groups(jnp.where(barred, _NEVER, scores), config, formulas), keys, _NEVER)
    return _top(jnp.where(barred, -jnp.inf, keys), count)


def weigh_experts(
    config: RouterConfig,
    logits: Float32[Array, "*tokens experts"],
    ids: Int32[Array, "*tokens k"],
    formulas: Formulas = XLA,
) -> Float32[Array, "*tokens k"]:
    """An empty place has weight 0, and is left out of renormalising."""
    chosen = log_weights_of(logits, ids, config, formulas)
    weights = config.scale * (formulas.softmax(chosen) if config.renormalise else jnp.exp(chosen))
    return jnp.where(ids == NO_EXPERT, 0, weights)


def choose_experts(
    logits: Float32[Array, "*tokens experts"],
    count: int,
    config: RouterConfig,
    bias: Float32[Array, " experts"] | None = None,
) -> ExpertChoice:
    """Picks and weighs experts in one call, for a router with no hooks."""
    ids = pick_experts(config, count, logits, bias=bias)
    return ExpertChoice(ids, weigh_experts(config, logits, ids))
