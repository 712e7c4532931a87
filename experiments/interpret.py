"""Where is a fact looked up? A logit lens, activation patching, and its estimate from one gradient."""

from typing import Any

import cyclopts
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from matplotlib import pyplot

import moejax


def patch(rows: Array, position: Array, x: Array, at: Any) -> Array:
    return jnp.where((at.positions == position)[..., None], rows[at.positions], x)


def nudge(nudges: Array, x: Array, at: Any) -> Array:
    return x + nudges[at.layer, at.positions]


def measure(lm: moejax.LanguageModel, clean: list[int], corrupt: list[int]) -> dict[str, np.ndarray]:
    """Each by layer and token: how far the clean prompt's answer leads the corrupt one's."""
    good, bad = (lm.trace(ids, record=["residual"])["residual"] for ids in (clean, corrupt))
    answer, other = (jax.nn.one_hot(lm.unembed(x[-1, -1]).argmax(), lm.config.vocabulary_size) for x in (good, bad))
    lead = answer - other

    def after(view: moejax.LanguageModel) -> Array:
        return view.logits(corrupt)[-1] @ lead

    patched = np.zeros(good.shape[:2])
    for layer, token in np.ndindex(patched.shape):
        patched[layer, token] = after(lm.edit("residual", Partial(patch, good[layer], token), layer))
    slopes = jax.grad(lambda nudges: after(lm.edit("residual", Partial(nudge, nudges))))(np.zeros_like(good))
    estimated = (slopes * (good - bad)).sum(axis=-1)
    return {"Lens": lm.unembed(good) @ lead, "Patching": patched - after(lm), "Gradient": estimated}


def main(
    model: str = "granite", *, clean: str = "The capital of France is", corrupt: str = "The capital of China is"
) -> None:
    lm = moejax.load(model, backend="reference", dtype="float32")
    ids, others = lm.tokenizer.encode(clean), lm.tokenizer.encode(corrupt)
    if len(ids) != len(others):
        raise SystemExit(f"the prompts must be equally long, and have {len(ids)} and {len(others)} tokens")
    figure, panels = pyplot.subplots(1, 3, figsize=(12, 5), layout="constrained")
    for panel, (title, values) in zip(panels, measure(lm, ids, others).items(), strict=True):
        figure.colorbar(panel.imshow(values, aspect="auto", origin="lower"))
        panel.set(title=title, ylabel="layer", xticks=range(len(ids)))
        panel.set_xticklabels([lm.tokenizer.decode([id_]) for id_ in ids], rotation=45, parse_math=False)
    figure.savefig("interpret.png")


if __name__ == "__main__":
    cyclopts.run(main)
