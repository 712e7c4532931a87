"""What each expert does over a text: measured as running sums, and shown as arrays, a table and plots."""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float64, Int

from moejax.display.plots import data_frame, heat_map, panels_for, ratio_map, whole_ticks
from moejax.errors import MoejaxError, require_number, require_one_of
from moejax.inference.runner import Runner
from moejax.inference.trace import stack_layers
from moejax.kernels.router import RouterConfig, log_scores_of
from moejax.media.layout import Media
from moejax.nn.batch import MODALITIES, Batch
from moejax.nn.config import ModelConfig
from moejax.nn.context import Observer
from moejax.nn.points import ROUTING
from moejax.nn.summary import in_runs

_MEASURES = ("reap", "frequency", "mean_weight", "largest_output")


def lowest_in_each_layer(
    scores: Float64[np.ndarray, "layers experts"], layers: Iterable[int], fraction: float
) -> list[tuple[int, int]]:
    """Picks the same number of lowest-scoring experts from each layer. NaN marks an expert that is not there."""
    require_number("the fraction of experts", fraction, 0, 1)
    count = math.floor(fraction * (~np.isnan(scores)).sum(axis=1).min() + 0.5)
    if fraction and not count:
        warnings.warn(f"a fraction of {fraction:g} rounds to none of a layer's experts", stacklevel=3)
    chosen = np.sort(np.argsort(scores, kind="stable")[:, :count]).tolist()
    return [(layer, expert) for layer, experts in zip(layers, chosen, strict=True) for expert in experts]


@dataclass(frozen=True, eq=False, repr=False)
class ExpertStats:
    """What each expert did on some data.

    Arrays are [layers, experts]. An expert that saw no token has zeros, and one that was pruned away has NaN.

    Attributes:
        layers: The sparse layers, in the order of the first axis.
        tokens: How many tokens were read.
        load: How many of them were routed to the expert.
        mean_weight: Its mean routing weight over those.
        reap: REAP's saliency: over those, the mean of its weight times the norm of its output.
        largest_output: The largest magnitude in its output, before weighting.
        coactivation: For each pair of experts, how many tokens were routed to both.
        entropy: For each layer, the mean entropy of the router's distribution, in nats.
        by_modality: The same statistics for each of "text", "image", "video" and "audio" that occurs.
    """

    layers: tuple[int, ...]
    tokens: int
    load: Int[np.ndarray, "layers experts"]
    mean_weight: Float64[np.ndarray, "layers experts"]
    reap: Float64[np.ndarray, "layers experts"]
    largest_output: Float64[np.ndarray, "layers experts"]
    coactivation: Int[np.ndarray, "layers experts experts"]
    entropy: Float64[np.ndarray, " layers"]
    by_modality: "dict[str, ExpertStats]" = field(default_factory=dict)

    @property
    def frequency(self) -> Float64[np.ndarray, "layers experts"]:
        """The share of tokens that were routed to the expert."""
        return np.where(np.isnan(self.reap), np.nan, self.load / self.tokens)

    def lowest(self, by: str, fraction: float) -> list[tuple[int, int]]:
        """Returns (layer, expert) pairs for this fraction of each layer's experts, for `prune` or `route`.

        `by` is "reap", "frequency", "mean_weight" or "largest_output".
        """
        by = "frequency" if by == "load" else by
        require_one_of("the measure", by, _MEASURES)
        return lowest_in_each_layer(getattr(self, by), self.layers, fraction)

    def summary(self) -> dict[str, Any]:
        """Returns a short table as text."""
        index, expert = np.unravel_index(np.nanargmax(self.largest_output), self.load.shape)
        return {
            "tokens": self.tokens,
            "unused_experts": int((self.frequency == 0).sum()),
            "imbalance": float((np.nanmax(self.frequency, axis=1) / np.nanmean(self.frequency, axis=1)).mean()),
            "entropy": float(self.entropy.mean()),
            "largest_output": float(self.largest_output[index, expert]),
            "largest_output_layer": self.layers[index],
            "largest_output_expert": int(expert),
        }

    def __repr__(self) -> str:
        return (
            "Statistics of {shape[0]} layers of {shape[1]} experts, over {tokens:,} tokens\n"
            "  busiest expert  {imbalance:.2f} times the mean load, on average over the layers\n"
            "  unused experts  {unused_experts}\n"
            "  router entropy  {entropy:.3f} nats\n"
            "  largest output  {largest_output:,.6g}, "
            "from expert {largest_output_expert} of layer {largest_output_layer}"
        ).format(shape=self.load.shape, **self.summary())

    def to_pandas(self) -> Any:
        """Returns a row for each expert."""
        where = index, expert = np.nonzero(~np.isnan(self.reap))
        measures = {name: getattr(self, name)[where] for name in ("load", *_MEASURES)}
        places = {"layer": np.array(self.layers)[index], "expert": expert}
        return data_frame(places | measures | {"layer_entropy": self.entropy[index]})

    def plot(self, ax: Any = None, *, layers: Iterable[int] | int | None = None) -> Any:
        """Draws the load, the saliency, the largest outputs and the entropy."""
        shown = self.layers if layers is None else sorted(set(layers)) if isinstance(layers, Iterable) else [layers]
        if not shown or not set(shown) <= set(self.layers):
            raise MoejaxError(f"layers must be some of the sparse ones, {in_runs(self.layers)}, not {layers!r:.60}")
        rows = [self.layers.index(layer) for layer in shown]
        load, reap = self.frequency[rows], self.reap[rows]
        load = load / np.nanmean(load, axis=1, keepdims=True)
        reap = reap / np.maximum(np.nanmedian(reap, axis=1, keepdims=True), 1e-30)

        def entropy(panel: Any) -> None:
            panel.plot(shown, np.exp(self.entropy[rows]), marker=".")
            panel.set(
                xlabel="layer", ylabel="exp(entropy)", title="Experts that a router wavers between", ylim=(0, None)
            )
            whole_ticks(panel.xaxis)

        drawings: list[Callable[[Any], None]] = [
            lambda panel: ratio_map(panel, load, shown, "Load, over its layer's mean"),
            lambda panel: ratio_map(panel, reap, shown, "REAP saliency, over its layer's median"),
            lambda panel: heat_map(panel, self.largest_output[rows], shown, "Largest output", norm="log"),
            entropy,
        ]
        figure, panels = panels_for(ax, len(drawings))
        for panel, draw in zip(panels, drawings, strict=False):
            draw(panel)
        return figure


# Measuring what each expert does over a text. Only running sums are kept.


class _Sums(NamedTuple):
    weight: Any
    saliency: Any
    together: Any
    entropy: Any
    peak: Any  # not a sum


@dataclass(frozen=True)
class _Summing:
    router: RouterConfig

    def __call__(self, activations: dict[str, Array], batch: Batch) -> _Sums | None:
        """Each sum has a leading axis for the modalities, of which text comes first."""
        if not {*ROUTING, "expert_outputs"} <= activations.keys():
            return None
        if batch.modalities is None:
            return jax.tree.map(lambda array: array[None], self._sums(activations, batch.mask))
        return jax.vmap(lambda own: self._sums(activations, batch.mask & (batch.modalities == own)))(
            jnp.arange(len(MODALITIES))
        )

    def _sums(self, activations: dict[str, Array], counted: Array) -> _Sums:
        ids, weights, logits = activations["expert_ids"], activations["expert_weights"], activations["router_logits"]
        chosen = (ids[..., None] == jnp.arange(logits.shape[-1])) & counted[..., None, None]

        def by_expert(values: Array) -> Array:
            return jnp.where(chosen, values[..., None], 0).reshape(-1, chosen.shape[-1])

        used = chosen.any(axis=2).astype(jnp.float32)
        entropies = jax.scipy.special.entr(jax.nn.softmax(log_scores_of(logits, self.router))).sum(axis=-1)
        return _Sums(
            by_expert(weights).sum(axis=0),
            by_expert(weights * jnp.linalg.norm(activations["expert_outputs"], axis=-1)).sum(axis=0),
            jnp.einsum("bte,btf->ef", used, used, precision="highest"),
            entropies.sum(where=counted),
            by_expert(jnp.abs(activations["expert_outputs"]).max(axis=-1)).max(axis=0),
        )


def _added(totals: _Sums, fresh: _Sums) -> _Sums:
    return _Sums._make(map(np.add, totals, fresh))._replace(peak=np.maximum(totals.peak, fresh.peak))


def _by_modality(of_layers: list[_Sums]) -> list[_Sums]:
    """Copies the sums to the host and stacks the layers. A layer with fewer experts is padded with NaN."""
    stacked = [stack_layers(field, np.nan).astype(float) for field in zip(*jax.device_get(of_layers), strict=True)]
    return [_Sums._make(field[:, modality] for field in stacked) for modality in range(stacked[0].shape[1])]


def _from_totals(config: ModelConfig, totals: _Sums, tokens: int) -> ExpertStats:
    if np.isfinite(totals.saliency).sum() < sum(map(config._experts_in, config.sparse_layers)):
        raise MoejaxError("the experts' outputs are not finite; the model's weights may be damaged")
    together = np.nan_to_num(totals.together).astype(int)
    load = together.diagonal(axis1=1, axis2=2).copy()
    return ExpertStats(
        layers=config.sparse_layers,
        tokens=tokens,
        load=load,
        mean_weight=totals.weight / np.maximum(load, 1),
        reap=totals.saliency / np.maximum(load, 1),
        largest_output=totals.peak,
        coactivation=together,
        entropy=totals.entropy / tokens,
    )


def measure_experts(runner: Runner, chunks: Iterable[tuple[Int[np.ndarray, " tokens"], Media | None]]) -> ExpertStats:
    config, totals, counts = runner.model.config, dict[int, _Sums](), np.zeros(len(MODALITIES), int)
    observer = Observer(_Summing(config.router), opens_experts=True)
    for ids, media in chunks:
        counts += np.bincount(media.modality if media else np.zeros(len(ids), int), minlength=len(counts))
        for step in runner.observe(runner.check_ids(ids, "a chunk"), observer, media):
            if len(step.observations) < len(config.sparse_layers):
                raise MoejaxError("some layer's modules never reach the routing points or the experts' outputs")
            for modality, fresh in enumerate(_by_modality(step.observations)):
                totals[modality] = _added(totals[modality], fresh) if modality in totals else fresh
    each = {MODALITIES[at]: _from_totals(config, totals[at], int(counts[at])) for at in totals if counts[at]}
    return replace(_from_totals(config, reduce(_added, totals.values()), int(counts.sum())), by_modality=each)
