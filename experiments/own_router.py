"""A router with parameters of its own goes into a packed model, is trained, saved and loaded again.

python experiments/own_router.py granite text.txt tuned --quantize Q8_0
"""

from pathlib import Path

import cyclopts
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import moejax
from moejax import nn

ROUTERS = r"layers\.\d+\.mlp\.gate$"


class CorrectedRouter(nnx.Module):
    """The stock router's logits, plus those of a small MLP that begins by adding nothing."""

    def __init__(self, stock: nn.Router, width: int = 16) -> None:
        expert_count, hidden_size = stock.weight.shape
        self.stock = stock
        self.down = nnx.Param(jax.random.normal(jax.random.key(0), (hidden_size, width)) / hidden_size**0.5)
        self.up = nnx.Param(jnp.zeros((width, expert_count)), expert_axis=1)  # so that `prune` can cut it

    def __call__(self, x: jax.Array, ctx: nn.Context) -> jax.Array:
        return self.stock(x, ctx) + jax.nn.gelu(x @ self.down[...]) @ self.up[...]


def main(model: str, text: Path, output: Path, quantize: str | None = None, steps: int = 30, length: int = 256) -> None:
    lm = moejax.load(model, quantize=quantize)
    ids = lm.tokenizer.encode(text.read_text("utf-8-sig"))
    held_out, training = ids[: 4 * length], ids[4 * length : (4 + steps) * length + 1]

    own = lm.swap(ROUTERS, CorrectedRouter)
    settings = {"steps": steps, "sequence_length": length, "learning_rate": 1e-3, "schedule": "constant"}
    tuned = moejax.finetune(own, training, targets=[], **settings)  # only the new parameters
    before, after = (moejax.compare(each, None, held_out, context=length).perplexity for each in (own, tuned))
    print(f"held-out perplexity: {before:.3f} before, and {after:.3f} after")

    tuned.save(output)
    loaded = moejax.load(output, swap={ROUTERS: CorrectedRouter})
    difference = np.abs(loaded.logits(held_out[:length]) - tuned.logits(held_out[:length])).max()
    print(f"the largest difference of a logit after loading: {difference:.9f}")


if __name__ == "__main__":
    cyclopts.run(main)
