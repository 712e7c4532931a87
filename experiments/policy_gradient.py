"""Policy-gradient steps that reward digits. Training replays the routes of generation, so both see one policy.

python experiments/policy_gradient.py granite.gguf
"""

from typing import Any

import cyclopts
import jax
import numpy as np
import optax
from jax import Array

import moejax

PROMPTS = ["The answer is", "Here is what I know about the town:", "Next comes", "In the end, there were"]


def padded(arrays: list[Any], length: int, filler: int = 0, axis: int = 0) -> np.ndarray:
    rows = (np.insert(a, [np.shape(a)[axis]] * (length - np.shape(a)[axis]), filler, axis) for a in arrays)
    return np.stack(list(rows), axis)


def loss(lora: Any, lm: moejax.LanguageModel, ids: Array, real: Array, routes: Array, credit: Array) -> Any:
    logprobs = lm.replace(lora).route(replay=routes).trace(ids, segments=real).logprobs
    return -(credit * logprobs).sum() / len(ids), logprobs


def main(model: str, steps: int = 12, samples: int = 4, tokens: int = 12, backend: str = "auto") -> None:
    lm = moejax.load(model, backend=backend).lora(rank=8, match="attn_")
    lora, optimizer = lm.tensors("lora_"), optax.adam(1e-3)
    state, prompts = optimizer.init(lora), PROMPTS * samples
    length = max(len(lm.tokenizer.encode(prompt)) for prompt in prompts) + tokens
    print("step  reward  largest gap between generation's and training's log-probabilities")
    for step in range(steps):
        seeds = [{"seed": step * len(prompts) + index} for index in range(len(prompts))]
        settings = {"max_tokens": tokens, "temperature": 1, "top_k": 0, "top_p": 1, "record": ["expert_ids"]}
        replies = lm.replace(lora).generate_batch(prompts, each=seeds, **settings)
        rewards = np.array([sum(map(str.isdigit, reply.text)) / tokens for reply in replies])
        ids = padded([reply.prompt_ids + reply.token_ids for reply in replies], length, -1)
        new = padded([[0] * len(reply.prompt_ids) + [1] * len(reply.token_ids) for reply in replies], length)
        routes = padded([reply.trace.expert_ids for reply in replies], length, -1, axis=1)
        credit = new * (rewards - rewards.mean())[:, None]
        gradients, logprobs = jax.grad(loss, has_aux=True)(lora, lm, ids, ids >= 0, routes, credit)
        updates, state = optimizer.update(gradients, state)
        lora = optax.apply_updates(lora, updates)
        gap = abs(logprobs[new > 0] - np.concatenate([reply.logprobs for reply in replies])).max()
        print(f"{step:4}  {rewards.mean():6.3f}  {gap:.1e}", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
