"""A router that prefers the experts a sequence used lately, as if only those were in fast memory.

python experiments/sticky_router.py granite.gguf text.txt
"""

from pathlib import Path
from typing import Any

import cyclopts
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

import moejax


def cached(ages: Array) -> Array:
    """The half of the experts that was used last."""
    return (ages.argsort().argsort() < ages.shape[-1] // 2) & jnp.isfinite(ages)


def aged(ages: Array, ids: Array) -> Array:
    return jnp.where(jax.nn.one_hot(ids, ages.shape[-1]).any(axis=-2), 0, ages + 1)


def prefer_recent(bonus: Array, ids: Array, at: Any, ages: Array) -> tuple[Array, Array]:
    """Only the choice is moved: the weights still come from the router's own logits."""
    ids = jax.lax.top_k(at.router_logits + bonus * cached(ages)[:, None], ids.shape[-1])[1]
    return ids, aged(ages, ids[:, 0])


def hit_rate(trace: moejax.Trace, never: Array) -> float:
    def step(ages: Array, ids: Array) -> tuple[Array, Array]:
        return aged(ages, ids), jnp.take_along_axis(cached(ages), ids, axis=-1)

    by_token = np.moveaxis(trace.expert_ids, -2, 0)
    return float(jax.lax.scan(step, jnp.tile(never, (*by_token.shape[1:-1], 1)), by_token)[1].mean())


def main(model: str, text: Path, chunks: int = 8, context: int = 512) -> None:
    lm = moejax.load(model)
    ids = np.reshape(lm.tokenizer.encode(text.read_text("utf-8-sig"))[: chunks * context], (chunks, context))
    never = jnp.full(lm.config.expert_count, jnp.inf)
    print("bonus  perplexity  hit rate")
    for bonus in (0.0, 0.1, 0.2, 0.4, 0.8, 1.6):
        trace = lm.edit("expert_ids", Partial(prefer_recent, bonus), state=never).trace(ids)
        print(f"{bonus:5.1f}  {np.exp(-trace.logprobs[:, 1:].mean()):10.3f}  {hit_rate(trace, never):8.3f}")


if __name__ == "__main__":
    cyclopts.run(main)
