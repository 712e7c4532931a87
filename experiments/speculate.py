"""Speculative decoding, with the model's own weights at two experts per token as the draft.

python experiments/speculate.py granite.gguf
"""

from typing import Any

import cyclopts
import jax
import numpy as np
from jax import Array

import moejax

PROMPTS = ["The history of the printing press begins", "def quicksort(items):\n", "To bake bread, you first"]


@jax.jit
def feed(lm: moejax.LanguageModel, ids: Array, count: Array, cache: Any) -> tuple[Array, Any]:
    """The first `count` ids, and the likeliest token after each. The cache that it is given stays as it was."""
    result = lm.model(ids, cache=cache, segments=jax.numpy.arange(len(ids)) < count)
    return result.logits.argmax(axis=-1), result.cache


def speculate(lm: moejax.LanguageModel, prompt: list[int], length: int, ahead: int) -> tuple[list[int], float]:
    """The new tokens, and the share of the drafted ones that was accepted."""
    draft, tokens, accepted = lm.route(experts_per_token=2), list(prompt), []
    cache = lm.model(prompt[:-1], cache=lm.cache(1, len(prompt) + length + ahead)).cache
    while len(tokens) < len(prompt) + length:
        guesses, drafted = np.full(ahead + 1, tokens[-1]), cache
        for place in range(ahead):
            (guesses[place + 1],), drafted = feed(draft, guesses[place : place + 1], 1, drafted)
        truth, whole = feed(lm, guesses, ahead + 1, cache)
        accepted.append(good := int(np.append(truth[:-1] != guesses[1:], True).argmax()))
        cache = whole if good == ahead else feed(lm, guesses, good + 1, cache)[1]  # from the older one
        tokens += truth[: good + 1].tolist()
    return tokens[len(prompt) :][:length], sum(accepted) / sum(min(good + 1, ahead) for good in accepted)


def main(model: str, length: int = 64, ahead: int = 3, backend: str = "auto") -> None:
    lm = moejax.load(model, backend=backend)
    print("same tokens  accepted  prompt")
    for prompt in PROMPTS:
        want = lm.generate(prompt, max_tokens=length, temperature=0)
        got, rate = speculate(lm, want.prompt_ids, len(want.token_ids), ahead)
        same = np.append(np.not_equal(got, want.token_ids), True).argmax()
        print(f"{same:5} of {len(got):2}  {rate:8.0%}  {prompt!r}")


if __name__ == "__main__":
    cyclopts.run(main)
