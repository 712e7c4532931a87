"""Each router as its formula reads, with a full sort."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from moejax.kernels.router import ExpertChoice, RouterConfig

_SCORES: dict[str, Any] = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrt_softplus": lambda logits: jnp.sqrt(jax.nn.softplus(logits)),
}


def run(logits: Array, count: int, config: RouterConfig, bias: Array | None = None) -> ExpertChoice:
    scores = _SCORES[config.scoring](logits)
    keys = (scores if bias is None else scores + bias).reshape(*scores.shape[:-1], config.groups, -1)
    merit = jnp.sort(keys)[..., -config.group_ranked_by :].sum(axis=-1)
    kept = jnp.argsort(jnp.argsort(-merit)) < config.groups_per_token
    ids = jnp.argsort(jnp.where(kept[..., None], -keys, jnp.inf).reshape(scores.shape))[..., :count]
    weights = jnp.take_along_axis(scores, ids, axis=-1)
    total = weights.sum(axis=-1, keepdims=True) if config.renormalise else 1
    return ExpertChoice(ids, config.scale * weights / total)
