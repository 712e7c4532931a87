"""Perplexity, and how far a model is from a reference, token by token."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from moejax.analysis.matching import Matches
from moejax.analysis.scoring import Predictions, predict, scored_tokens
from moejax.display import data_frame, new_figure, whole_ticks
from moejax.errors import MoejaxError
from moejax.inference.runner import Runner
from moejax.kernels import NO_EXPERT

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
    """Errors are standard errors over tokens. All but the model's own perplexity need a reference, and are paired."""

    chunks: int
    scored_tokens: int
    perplexity: float
    perplexity_error: float
    reference_perplexity: float | None = None
    reference_perplexity_error: float | None = None
    perplexity_ratio: float | None = None
    perplexity_ratio_error: float | None = None
    kl: float | None = None  # from the reference, in nats
    kl_error: float | None = None
    top1: float | None = None  # the share of tokens for which both predict the same
    top1_error: float | None = None
    routing_changes: float | None = None  # the share of tokens and layers with another set of experts
    routing_changes_error: float | None = None
    routing_changes_by_layer: dict[int, float] = field(default_factory=dict)
    by_chunk: dict[str, list[float]] = field(default_factory=dict)  # mean losses, and KL

    def _measures(self) -> list[tuple[str, float, float]]:
        values = asdict(self)
        return [(name, values[name], values[f"{name}_error"]) for name in _LABELS if values[name] is not None]

    def __repr__(self) -> str:
        forms = defaultdict(lambda: ".4f", kl=".5f", top1=".2%", routing_changes=".2%")
        lines = [f"{_LABELS[n]:<12}{value:{forms[n]}} +/- {error:{forms[n]}}" for n, value, error in self._measures()]
        return "\n".join([*lines, f"{'scored':<12}{self.scored_tokens:,} tokens in {self.chunks} chunks"])

    def to_pandas(self) -> Any:
        """A row for each measure."""
        rows = [{"measure": name, "value": value, "error": error} for name, value, error in self._measures()]
        return data_frame(rows).set_index("measure")

    def plot(self) -> Any:
        """A matplotlib figure."""
        figure, panels = new_figure(2 if self.routing_changes_by_layer else 1)
        for name, label in [("loss", "model"), ("reference_loss", "reference")]:
            if name in self.by_chunk:
                panels[0].plot(np.exp(self.by_chunk[name]), marker="o", markersize=3, label=label)
        panels[0].set(xlabel="chunk", title="Perplexity")
        panels[0].legend()
        if changes := self.routing_changes_by_layer:
            panels[1].bar(list(changes), list(changes.values()))
            panels[1].set(xlabel="layer", title="Share of tokens with other experts", ylim=(0, 1))
        whole_ticks(*(panel.xaxis for panel in panels))
        return figure


class Reference(NamedTuple):
    predict: Callable[[np.ndarray], Predictions]
    same_experts: Matches | None  # None if they do not correspond


def _translated(ids: np.ndarray, same_experts: Sequence[np.ndarray]) -> np.ndarray:
    return np.stack([np.append(table, NO_EXPERT)[row] for table, row in zip(same_experts, ids, strict=True)])


def _changed(own: np.ndarray, theirs: np.ndarray, same_experts: Sequence[np.ndarray]) -> np.ndarray:
    """For each token and layer."""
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
    if same and recorded is not None and own.expert_ids is not None:
        joined["changed"] = _changed(own.expert_ids, recorded, same)
    return joined


def _estimate(name: str, values: np.ndarray, exponentiated: bool = False) -> dict[str, Any]:
    mean, error = float(values.mean()), float(values.std()) / math.sqrt(max(1, len(values) - 1))
    if exponentiated:
        mean, error = float(np.exp(mean)), float(np.exp(mean)) * error
    return {name: mean, f"{name}_error": error}


def compare_on(runner: Runner, chunks: list[np.ndarray], reference: Reference | None, replay: bool) -> Comparison:
    bar = tqdm(chunks, desc="Scoring", unit="chunk", leave=False, disable=None)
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
