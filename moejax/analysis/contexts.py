"""What each expert of a layer is for, in a corpus's own words. Memory does not grow with the corpus."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float32, Int32

from moejax.display import tables
from moejax.display.plots import data_frame
from moejax.display.tables import Context, Profile
from moejax.display.tokens import label, visible
from moejax.errors import require_integer
from moejax.inference.trace import Trace
from moejax.kernels import NO_EXPERT
from moejax.nn.config import ModelConfig
from moejax.text import Tokenizer

MOST_CONTEXTS = 1000
_BEFORE, _AFTER = 10, 5  # tokens around the one that was found
_FAVOURITES = 5


@dataclass(frozen=True, eq=False, repr=False)
class ExpertContexts:
    """What each expert of a `layer` favours, among so many `tokens`. `contexts[3, 7]` keeps only those experts.

    An expert favours a token by how many standard errors that token's mean weight lies above its usual one.
    """

    layer: int
    tokens: int  # that were read
    _profiles: Mapping[int, Profile]
    _expert_count: int

    def __getitem__(self, experts: int | Iterable[int]) -> "ExpertContexts":
        chosen: Any = list(experts) if isinstance(experts, Iterable) else [experts]
        for expert in chosen:
            require_integer(f"in layer {self.layer}, an expert", expert, 0, self._expert_count - 1)
        return replace(self, _profiles={int(each): self._profiles[each] for each in chosen if each in self._profiles})

    __iter__ = None  # or Python would take `__getitem__` for a sequence's

    @property
    def _heading(self) -> str:
        return f"Layer {self.layer}, over {self.tokens:,} tokens."

    def __repr__(self) -> str:
        """A line for each expert, and for a few of them their contexts too."""
        lines = [self._heading]
        for expert, profile in self._profiles.items():
            favourites = "  ".join(label(token) for token, _ in profile.tokens)
            lines.append(f"expert {expert:<4}{profile.frequency:6.1%} of tokens:  {favourites}")
            for context in profile.contexts if len(self._profiles) <= 4 else ():
                before, token, after = (part and visible(part) for part in context.parts)
                lines.append(f"  {context.weights[context.place]:.2f} {before[-40:]:>40}[{token}]{after}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return tables.contexts(self._profiles, self._heading).html

    def to_pandas(self) -> Any:
        """Returns a row for each context."""
        return data_frame(
            [
                {"expert": expert, "weight": context.weights[context.place]}
                | dict(zip(("before", "text", "after"), context.parts, strict=True))
                for expert, profile in self._profiles.items()
                for context in profile.contexts
            ]
        )


class _Window(NamedTuple):
    weight: float
    ids: list[int]
    weights: list[float]
    place: int


def _keep_best(
    best: dict[int, _Window], ids: Int32[np.ndarray, " tokens"], weights: Float32[np.ndarray, " tokens"], count: int
) -> dict[int, _Window]:
    """Updates one expert's best windows, which are keyed by token id and sorted from the heaviest."""
    threshold = min(window.weight for window in best.values()) if len(best) == count else 0
    places = np.flatnonzero(weights > threshold)
    places = places[np.argsort(-weights[places], kind="stable")]
    _, firsts = np.unique(ids[places], return_index=True)
    for place in places[np.sort(firsts)[:count]].tolist():
        token, around = int(ids[place]), slice(max(0, place - _BEFORE), place + 1 + _AFTER)
        if token not in best or weights[place] > best[token].weight:
            found = _Window(float(weights[place]), ids[around].tolist(), weights[around].tolist(), place - around.start)
            best = best | {token: found}
    return dict(sorted(best.items(), key=lambda item: -item[1].weight)[:count])


def find_contexts(
    traces: Iterable[Trace], config: ModelConfig, layer: int, count: int, tokenizer: Tokenizer
) -> ExpertContexts:
    """Each trace is a batch of one sequence."""
    experts, tokens = config._experts_in(layer), 0
    best: list[dict[int, _Window]] = [{} for _ in range(experts)]
    by_token, loads = np.zeros((experts, config.vocabulary_size), np.float32), np.zeros(experts, int)
    occurrences = np.zeros(config.vocabulary_size, int)
    for trace in traces:
        (ids,), (chosen,), (weights,) = trace.ids, trace["expert_ids", layer], trace["expert_weights", layer]
        places, _ = where = np.nonzero(chosen != NO_EXPERT)
        by_place = np.zeros((experts, len(ids)), np.float32)
        np.add.at(by_place, (chosen[where], places), weights[where])
        np.add.at(by_token, (chosen[where], ids[places]), weights[where])
        loads += np.bincount(chosen[where], minlength=experts)
        best = [_keep_best(own, ids, row, count) for own, row in zip(best, by_place, strict=True)]
        np.add.at(occurrences, ids, 1)
        tokens += len(ids)

    def profile(expert: int) -> Profile:
        """A token is favoured by how many standard errors its mean weight lies above the expert's usual one."""
        seen = np.flatnonzero(by_token[expert] > 0)
        means = by_token[expert, seen] / occurrences[seen]
        excess = (means - by_token[expert].sum() / tokens) * np.sqrt(occurrences[seen])
        ranked = np.argsort(-excess, kind="stable")[:_FAVOURITES]
        favourites = [(tokenizer._text_alone(int(seen[at])), float(means[at])) for at in ranked]
        contexts = [Context(tokenizer._texts(each.ids), each.weights, each.place) for each in best[expert].values()]
        return Profile(float(loads[expert] / tokens), favourites, contexts)

    return ExpertContexts(layer, tokens, {expert: profile(expert) for expert in range(experts)}, experts)
