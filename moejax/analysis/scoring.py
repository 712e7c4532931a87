"""A model's predictions for a chunk, by llama.cpp's method: only the second half is scored."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Int32

from moejax.inference.reply import log_softmax
from moejax.inference.runner import Runner
from moejax.inference.trace import stack_layers
from moejax.kernels import NO_EXPERT
from moejax.model.activations import NOTHING, Observer

_CHOICES = Observer(lambda seen: seen.get("expert_ids"))


class Predictions(NamedTuple):
    blocks: Iterable[Float[np.ndarray, "rows vocabulary"]]  # log-probabilities, a few rows at a time
    expert_ids: Int32[np.ndarray, "layers tokens k"] | None


def scored_tokens(chunk: Int[np.ndarray, " tokens"]) -> Int[np.ndarray, " scored"]:
    return chunk[len(chunk) // 2 + 1 :]


def predict(runner: Runner, chunk: Int[np.ndarray, " tokens"], with_routing: bool) -> Predictions:
    hidden, ids = runner.record(runner.check_ids(chunk, "a chunk")[:-1], _CHOICES if with_routing else NOTHING)
    blocks = map(log_softmax, runner.logits(hidden[len(chunk) // 2 :]))
    return Predictions(blocks, stack_layers(ids, NO_EXPERT) if ids else None)
