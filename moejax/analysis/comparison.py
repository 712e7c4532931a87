"""Perplexity, and how far a model is from a reference, token by token."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Float32, Int, Int32

from moejax.display.plots import data_frame, panels_for, whole_ticks
from moejax.errors import MoejaxError, counted
from moejax.inference.runner import Logits, Runner
from moejax.inference.trace import stack_layers
from moejax.kernels import NO_EXPERT
from moejax.nn.context import NO_OBSERVER, Observer
from moejax.progress import progress

# A model's predictions for a chunk, by llama.cpp's method: only the second half is scored.

_CHOICES = Observer(lambda activations, batch: activations.get("expert_ids"))


class Predictions(NamedTuple):
    blocks: Iterable[Float[np.ndarray, "rows vocabulary"]]  # log-probabilities, a few rows at a time
    expert_ids: Int32[np.ndarray, "layers tokens k"] | None


def scored_tokens(chunk: Int[np.ndarray, " tokens"]) -> Int[np.ndarray, " scored"]:
    return chunk[len(chunk) // 2 + 1 :]


def predict(runner: Runner, chunk: Int[np.ndarray, " tokens"], with_routing: bool) -> Predictions:
    hidden, ids = runner.record(runner.check_ids(chunk, "a chunk")[:-1], _CHOICES if with_routing else NO_OBSERVER)
    blocks = map(Logits.log_probabilities, runner.logits(hidden[len(chunk) // 2 :]))
    all_route = ids and len(ids) == len(runner.model.config.sparse_layers)  # a swapped module may not
    return Predictions(blocks, stack_layers(ids, NO_EXPERT) if all_route else None)


# Which of a reference's experts are which of a model's, where pruning has numbered them anew.

Matches = list[Int[np.ndarray, " experts"]]  # by sparse layer, the model's id for each of the reference's, or -1
Router = Float32[np.ndarray, "experts hidden"]
# In squared distance over squared length. Unrelated rows give about 2, and rounding to bfloat16 3e-6.
_SAME, _RELATED = 0.01, 0.5


def _within(distance: float, theirs: Router, own: Router) -> Bool[np.ndarray, "theirs own"]:
    theirs, own = np.asarray(theirs, float), np.asarray(own, float)
    lengths = np.square(theirs).sum(axis=1)[:, None] + np.square(own).sum(axis=1)
    return lengths - 2 * theirs @ own.T <= distance * lengths / 2


def matched_by_routers(own: Sequence[Router], theirs: Sequence[Router]) -> Matches | None:
    """Matches experts by their rows of the router, which survive pruning, quantizing and saving.

    None if the rows do not tell, as when they were trained or some are copies of others.
    """
    if not own or [router.shape[1] for router in own] != [router.shape[1] for router in theirs]:
        return None
    matches = []
    for their_rows, own_rows in zip(theirs, own, strict=True):
        same = _within(_SAME, their_rows, own_rows)
        if same.sum(axis=0).max() != 1 or same.sum(axis=1).max() != 1:
            return None
        if _within(_RELATED, their_rows[~same.any(axis=1)], own_rows[~same.any(axis=0)]).any():
            return None
        matches.append(np.where(same.any(axis=1), same.argmax(axis=1), NO_EXPERT))
    return matches


def contradicted(matches: Matches, own: Sequence[Router], theirs: Sequence[Router]) -> bool:
    """Whether some expert's row, trained or not, resembles another of the model's rows and not its match's."""
    for places, own_rows, their_rows in zip(matches, own, theirs, strict=False):
        if own_rows.shape[1] == their_rows.shape[1]:
            related, matched = _within(_RELATED, their_rows, own_rows), np.flatnonzero(places != NO_EXPERT)
            if (related[matched].any(axis=1) & ~related[matched, places[matched]]).any():
                return True
    return False


def matched_by_counts(
    own: Sequence[int], theirs: Sequence[int], prunings: Sequence[Sequence[np.ndarray]]
) -> Matches | None:
    """Matches experts if each layer of the reference has as many as the model, now or before one of its prunings."""
    for kept in ([np.ones(count, bool) for count in own], *prunings):
        if list(map(len, kept)) == list(theirs):
            return [np.where(row, row.cumsum() - 1, NO_EXPERT) for row in kept if len(row)] or None
    return None


_LABELS = {
    "perplexity": "perplexity",
    "reference_perplexity": "reference",
    "perplexity_ratio": "ratio",
    "kl": "KL",
    "top1": "top-1",
    "routing_changes": "rerouted",
}


@dataclass(frozen=True, repr=False, kw_only=True)
class Comparison:
    """How a model scores on a text. Each `_error` is a standard error that treats tokens as independent.

    Attributes:
        perplexity, perplexity_error: The model's own. All the other measures need a reference.
        reference_perplexity, reference_perplexity_error: The reference's.
        perplexity_ratio, perplexity_ratio_error: The first over the second, token for token.
        kl, kl_error: The KL divergence from the reference, in nats.
        top1, top1_error: The share of tokens for which both models predict the same.
        routing_changes, routing_changes_error, routing_changes_by_layer: The share of tokens that take another set of
            experts. It is None if the two models' experts cannot be matched, or if they take different numbers of them.
        chunks, scored_tokens: How much was scored.
        by_chunk: Each chunk's mean losses and KL divergence.
    """

    chunks: int
    scored_tokens: int
    perplexity: float
    perplexity_error: float
    reference_perplexity: float | None = None
    reference_perplexity_error: float | None = None
    perplexity_ratio: float | None = None
    perplexity_ratio_error: float | None = None
    kl: float | None = None
    kl_error: float | None = None
    top1: float | None = None
    top1_error: float | None = None
    routing_changes: float | None = None
    routing_changes_error: float | None = None
    routing_changes_by_layer: dict[int, float] = field(default_factory=dict)
    by_chunk: dict[str, list[float]] = field(default_factory=dict)

    def _measures(self) -> list[tuple[str, float, float]]:
        values = asdict(self)
        return [(name, values[name], values[f"{name}_error"]) for name in _LABELS if values[name] is not None]

    def __repr__(self) -> str:
        forms = defaultdict(lambda: ".4f", kl=".5f", top1=".2%", routing_changes=".2%")
        lines = [f"{_LABELS[n]:<12}{value:{forms[n]}} +/- {error:{forms[n]}}" for n, value, error in self._measures()]
        return "\n".join([*lines, f"{'scored':<12}{self.scored_tokens:,} tokens in {counted(self.chunks, 'chunk')}"])

    def to_pandas(self) -> Any:
        """Returns a row for each measure."""
        rows = [{"measure": name, "value": value, "error": error} for name, value, error in self._measures()]
        return data_frame(rows).set_index("measure")

    def plot(self, ax: Any = None) -> Any:
        """Draws each chunk's perplexity, and any changes in routing."""
        changes = self.routing_changes_by_layer
        figure, (by_chunk, *by_layer) = panels_for(ax, 2 if any(changes.values()) else 1)
        for name, label in [("loss", "model"), ("reference_loss", "reference")]:
            if name in self.by_chunk:
                by_chunk.plot(np.exp(self.by_chunk[name]), marker="o", markersize=3, label=label)
        by_chunk.set(xlabel="chunk", title="Perplexity")
        by_chunk.legend()
        for panel in by_layer:
            panel.bar(list(changes), list(changes.values()))
            panel.set(xlabel="layer", title="Share of tokens with other experts")
        whole_ticks(*(panel.xaxis for panel in (by_chunk, *by_layer)))
        return figure


class Reference(NamedTuple):
    predict: Callable[[np.ndarray], Predictions]
    same_experts: Matches | None  # None if they do not correspond


def _translated(ids: np.ndarray, same_experts: Sequence[np.ndarray]) -> np.ndarray:
    return np.stack([np.append(table, NO_EXPERT)[row] for table, row in zip(same_experts, ids, strict=True)])


def _changed(own: np.ndarray, theirs: np.ndarray, same_experts: Sequence[np.ndarray]) -> np.ndarray:
    """Whether each token chose other experts than the reference did, by token and layer."""
    in_theirs = (own[..., None] == _translated(theirs, same_experts)[..., None, :]).any(axis=-1)
    shared = (in_theirs & (own >= 0)).sum(axis=-1)
    most = np.maximum((own >= 0).sum(axis=-1), (theirs >= 0).sum(axis=-1))
    return (shared < most).T


def _score(runner: Runner, chunk: np.ndarray, reference: Reference | None, replay: bool) -> dict[str, np.ndarray]:
    base, same = (reference.predict(chunk), reference.same_experts) if reference else (None, None)
    recorded: Any = base and base.expert_ids
    if replay and recorded is None:
        raise MoejaxError("replay needs a reference whose layers all choose experts")
    if replay and same:
        ids, real = _translated(recorded, same), np.ones(recorded.shape[1], bool)
        runner = runner.rerouted(runner.model.routing.replaying(runner.model.config, ids, real))
    own: Any = predict(runner, chunk, with_routing=bool(same))
    targets, scores = scored_tokens(chunk), defaultdict(list)
    for log_q, log_p in zip(own.blocks, base.blocks if base else repeat(None), strict=False):
        wanted = np.arange(len(log_q)), targets[: len(log_q)]
        targets = targets[len(log_q) :]
        scores["loss"].append(-log_q[wanted])
        if log_p is not None:
            scores["reference_loss"].append(-log_p[wanted])
            scores["kl"].append((np.exp(log_p) * (log_p - log_q)).sum(axis=1))
            scores["top1"].append(log_q.argmax(axis=1) == log_p.argmax(axis=1))
    joined = {name: np.concatenate(parts, dtype=np.float64) for name, parts in scores.items()}
    if not all(np.isfinite(values).all() for values in joined.values()):
        raise MoejaxError("the model's logits are not finite; its weights may be damaged")
    # With another k every token has another set of experts, which says nothing.
    if same and recorded is not None and own.expert_ids is not None and own.expert_ids.shape == recorded.shape:
        joined["changed"] = _changed(own.expert_ids, recorded, same)
    return joined


def _estimate(name: str, values: np.ndarray, exponentiated: bool = False) -> dict[str, Any]:
    mean, error = float(values.mean()), float(values.std()) / math.sqrt(max(1, len(values) - 1))
    if exponentiated:
        mean, error = float(np.exp(mean)), float(np.exp(mean)) * error
    return {name: mean, f"{name}_error": error}


def compare_on(runner: Runner, chunks: list[np.ndarray], reference: Reference | None, replay: bool) -> Comparison:
    bar = progress(chunks, desc="Scoring", unit="chunk")
    each = [_score(runner, chunk, reference, replay) for chunk in bar]
    scores = {name: np.concatenate([found[name] for found in each]) for name in each[0]}
    curves = [name for name in ("loss", "reference_loss", "kl") if name in scores]
    fields = _estimate("perplexity", scores["loss"], exponentiated=True)
    fields["by_chunk"] = {name: [float(found[name].mean()) for found in each] for name in curves}
    if reference:
        fields |= _estimate("reference_perplexity", scores["reference_loss"], exponentiated=True)
        fields |= _estimate("perplexity_ratio", scores["loss"] - scores["reference_loss"], exponentiated=True)
        fields |= _estimate("kl", scores["kl"]) | _estimate("top1", scores["top1"])
    if "changed" in scores:
        by_layer = zip(runner.model.config.sparse_layers, scores["changed"].mean(axis=0).tolist(), strict=True)
        fields |= _estimate("routing_changes", scores["changed"].mean(axis=1))
        fields["routing_changes_by_layer"] = dict(by_layer)
    return Comparison(chunks=len(chunks), scored_tokens=len(scores["loss"]), **fields)
