"""A model's predictions for a chunk, by llama.cpp's method: only the second half is scored."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Int32

from moejax.inference.reply import log_softmax
from moejax.inference.runner import Runner
from moejax.inference.trace import stack_layers
from moejax.kernels import NO_EXPERT
from moejax.nn.context import NO_OBSERVER, Observer

_CHOICES = Observer(lambda activations, batch: activations.get("expert_ids"))


class Predictions(NamedTuple):
    blocks: Iterable[Float[np.ndarray, "rows vocabulary"]]  # log-probabilities, a few rows at a time
    expert_ids: Int32[np.ndarray, "layers tokens k"] | None


def scored_tokens(chunk: Int[np.ndarray, " tokens"]) -> Int[np.ndarray, " scored"]:
    return chunk[len(chunk) // 2 + 1 :]


def predict(runner: Runner, chunk: Int[np.ndarray, " tokens"], with_routing: bool) -> Predictions:
    hidden, ids = runner.record(runner.check_ids(chunk, "a chunk")[:-1], _CHOICES if with_routing else NO_OBSERVER)
    blocks = map(log_softmax, runner.logits(hidden[len(chunk) // 2 :]))
    all_route = ids and len(ids) == len(runner.model.config.sparse_layers)  # a swapped module may not
    return Predictions(blocks, stack_layers(ids, NO_EXPERT) if all_route else None)
