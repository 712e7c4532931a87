"""What the routers chose for each token of one sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float32, Int, Int32

from moejax.analysis.display import data_frame, heat_map, new_figure
from moejax.inference.runner import Runner
from moejax.kernels import NO_EXPERT
from moejax.kernels.memory import require_memory
from moejax.model.observation import ROUTING, Observer

_WITH_STATES = Observer(lambda seen: (seen.routed, seen.output))


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """The first axis counts the sparse `layers`. A place that a token left empty has id -1 and weight 0."""

    layers: tuple[int, ...]
    expert_ids: Int32[np.ndarray, "layers tokens k"]
    weights: Float32[np.ndarray, "layers tokens k"]
    logits: Float32[np.ndarray, "layers tokens experts"]  # the routers' own, before any steering
    hidden_states: Float32[np.ndarray, "all_layers tokens hidden"] | None = None  # every layer's output

    def __repr__(self) -> str:
        layers, tokens, k = self.expert_ids.shape
        return f"<moejax trace: {layers} sparse layers, {tokens:,} tokens, {k} of {self.logits.shape[-1]} experts>"

    @property
    def loads(self) -> Int[np.ndarray, "layers experts"]:
        """How many tokens chose each expert."""
        experts = self.logits.shape[-1]
        return np.array([np.bincount(ids[ids != NO_EXPERT], minlength=experts) for ids in self.expert_ids])

    def to_pandas(self) -> Any:
        """A row for each layer, token and chosen expert."""
        where = index, token, rank = np.nonzero(self.expert_ids != NO_EXPERT)
        expert, layer = self.expert_ids[where], np.array(self.layers)[index]
        found = {"expert": expert, "weight": self.weights[where], "logit": self.logits[index, token, expert]}
        return data_frame({"layer": layer, "token": token, "rank": rank} | found)

    def plot(self) -> Any:
        """A matplotlib figure."""
        figure, (loads, weights) = new_figure(2)
        heat_map(loads, self.loads, self.layers, "expert", "Tokens routed")
        heat_map(weights, self.weights.max(axis=-1), self.layers, "token", "Largest routing weight")
        return figure


def stack_layers(arrays: Sequence[np.ndarray], filler: float) -> np.ndarray:
    """Layers may differ in their experts, and in how many a token takes."""
    largest = np.max([array.shape for array in arrays], axis=0)
    gaps = [[(0, gap) for gap in (0, *(largest - array.shape))] for array in arrays]
    return np.concatenate([np.pad(a[None], to, constant_values=filler) for a, to in zip(arrays, gaps, strict=True)])


def record_trace(runner: Runner, ids: Int[np.ndarray, " tokens"], hidden_states: bool) -> Trace:
    config = runner.model.config
    width = config.expert_count + config.hidden_size * hidden_states
    require_memory(runner.device, 12 * len(ids) * config.layer_count * width, "the trace", "pass fewer tokens")
    routed, states = runner.record(ids, _WITH_STATES if hidden_states else ROUTING)[1], None
    if hidden_states:
        routed, states = [each for each, _ in routed if each], np.stack([state for _, state in routed])
    expert_ids, weights, logits = map(stack_layers, zip(*routed, strict=True), (NO_EXPERT, 0, -np.inf))
    return Trace(config.sparse_layers, expert_ids, weights, logits, states)
