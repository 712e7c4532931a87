"""The logit lens: the residual stream of each layer, read through the model's final norm and head."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float32, Int

from moejax.display import plots, tables
from moejax.display.tokens import label
from moejax.inference.runner import Runner
from moejax.inference.trace import Trace
from moejax.text import Tokenizer

MOST_PREDICTIONS = 100
_SHOWN_TOKENS = 128  # the last ones
_PRINTED_LAYERS = 8


@dataclass(frozen=True, eq=False, repr=False)
class LogitLens:
    """The likeliest tokens to follow each of the `tokens`, as read from the input of each of the `layers`.

    Attributes:
        ids, predictions, probabilities: Their ids, texts and probabilities, each as [layers, tokens, top].
    """

    tokens: list[str]
    layers: tuple[int, ...]
    predictions: list[list[list[str]]]
    ids: Int[np.ndarray, "layers tokens top"]
    probabilities: Float32[np.ndarray, "layers tokens top"]

    def __repr__(self) -> str:
        lines = [f"After {label(self.tokens[-1])!r}, the last of {len(self.tokens):,} tokens"]
        for row in np.unique(np.linspace(len(self.layers) - 1, 0, _PRINTED_LAYERS).round().astype(int)):
            likeliest = zip(self.predictions[row][-1][:5], self.probabilities[row, -1], strict=False)
            lines.append(f"  layer {self.layers[row]:<4}" + "  ".join(f"{text!r} {p:.2f}" for text, p in likeliest))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        last = slice(-_SHOWN_TOKENS, None)
        note = f"These are the last {_SHOWN_TOKENS} tokens." if len(self.tokens) > _SHOWN_TOKENS else ""
        predictions = [of_layer[last] for of_layer in self.predictions]
        return tables.lens(self.tokens[last], self.layers, predictions, self.probabilities[:, last], note).html

    def to_pandas(self) -> Any:
        """Returns a row for each layer, token and prediction."""
        row, token, rank = np.indices(self.ids.shape).reshape(3, -1)
        place = {"layer": np.array(self.layers)[row], "token": token, "text": np.array(self.tokens, object)[token]}
        found = {"rank": rank, "id": self.ids.ravel(), "prediction": np.array(self.predictions, object).ravel()}
        return plots.data_frame(place | found | {"probability": self.probabilities.ravel()})

    def plot(self, ax: Any = None) -> Any:
        """Draws the likeliest token, by layer and position."""
        likeliest = [[texts[0] for texts in of_layer] for of_layer in self.predictions]
        return plots.predictions(ax, likeliest, self.probabilities[..., 0], self.layers, self.tokens)


def read_through_head(runner: Runner, trace: Trace, top: int, tokenizer: Tokenizer) -> LogitLens:
    """The trace is of one sequence. Only a few tokens' logits exist at a time."""
    residuals, ids, probabilities = trace["residual"], [], []
    for block in runner.logits(residuals.reshape(-1, residuals.shape[-1])):
        best = np.argpartition(block.values, -top)[:, -top:]
        order = np.argsort(-np.take_along_axis(block.values, best, axis=1), kind="stable")
        ids.append(np.take_along_axis(best, order, axis=1))
        probabilities.append(np.exp(np.take_along_axis(block.values, ids[-1], axis=1) - block.log_totals[:, None]))
    all_ids, chances = (np.concatenate(blocks).reshape(*residuals.shape[:2], top) for blocks in (ids, probabilities))
    texts = {id_: tokenizer._text_alone(id_) for id_ in np.unique(all_ids).tolist()}
    predictions = [[[texts[id_] for id_ in own] for own in of_layer] for of_layer in all_ids.tolist()]
    return LogitLens(trace.tokens, trace._layers_of("residual"), predictions, all_ids, chances)
