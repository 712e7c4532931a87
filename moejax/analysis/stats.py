"""What each expert did over a text, as arrays, a table and plots."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float64, Int

from moejax.display import data_frame, heat_map, new_figure
from moejax.errors import require_number, require_one_of

_MEASURES = ("reap", "frequency", "mean_weight", "largest_output")


def lowest_in_each_layer(
    scores: Float64[np.ndarray, "layers experts"], layers: Iterable[int], fraction: float
) -> list[tuple[int, int]]:
    """The same number from each, rounded to the nearest. NaN marks an expert that is not there."""
    require_number("the fraction of experts", fraction, 0, 1)
    count = math.floor(fraction * (~np.isnan(scores)).sum(axis=1).min() + 0.5)
    if fraction and not count:
        warnings.warn(f"a fraction of {fraction:g} rounds to none of a layer's experts", stacklevel=3)
    chosen = np.sort(np.argsort(scores, kind="stable")[:, :count]).tolist()
    return [(layer, expert) for layer, experts in zip(layers, chosen, strict=True) for expert in experts]


@dataclass(frozen=True, eq=False, repr=False)
class ExpertStats:
    """The first axis counts the sparse `layers`. An expert that saw no token has zeros, and one pruned away NaN."""

    layers: tuple[int, ...]
    tokens: int
    load: Int[np.ndarray, "layers experts"]  # the tokens routed to it
    mean_weight: Float64[np.ndarray, "layers experts"]  # over those tokens
    reap: Float64[np.ndarray, "layers experts"]  # over those, the mean of its weight times its output's norm
    largest_output: Float64[np.ndarray, "layers experts"]  # in magnitude, before it is weighted
    coactivation: Int[np.ndarray, "layers experts experts"]  # the tokens routed to both
    entropy: Float64[np.ndarray, " layers"]  # of the router's distribution for a token, in nats: the mean
    by_modality: "dict[str, ExpertStats]" = field(default_factory=dict)  # of each that occurs, such as "image"

    @property
    def frequency(self) -> Float64[np.ndarray, "layers experts"]:
        """The share of tokens routed to it."""
        return np.where(np.isnan(self.reap), np.nan, self.load / self.tokens)

    def lowest(self, by: str, fraction: float) -> list[tuple[int, int]]:
        """For `prune` or `route`: (layer, expert) for this fraction of each layer's experts."""
        by = "frequency" if by == "load" else by
        require_one_of("the measure", by, _MEASURES)
        return lowest_in_each_layer(getattr(self, by), self.layers, fraction)

    def summary(self) -> dict[str, Any]:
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
        """A row for each expert."""
        where = index, expert = np.nonzero(~np.isnan(self.reap))
        measures = {name: getattr(self, name)[where] for name in ("load", *_MEASURES)}
        places = {"layer": np.array(self.layers)[index], "expert": expert}
        return data_frame(places | measures | {"layer_entropy": self.entropy[index]})

    def plot(self) -> Any:
        """A matplotlib figure."""
        figure, (load, reap, largest, company) = new_figure(4)
        relative = self.reap / np.maximum(np.nanmedian(self.reap, axis=1, keepdims=True), 1e-30)
        heat_map(load, self.frequency, self.layers, "expert", "Share of tokens")
        heat_map(reap, relative, self.layers, "expert", "REAP saliency over its layer's median", vmin=0, vmax=3)
        heat_map(largest, self.largest_output, self.layers, "expert", "Largest output", norm="log")
        heat_map(company, self._company(), self.layers, "expert", "Share of its tokens with its closest partner")
        return figure

    def _company(self) -> np.ndarray:
        others = self.coactivation * ~np.eye(self.load.shape[1], dtype=bool)
        return np.where(self.load > 0, others.max(axis=-1) / np.maximum(self.load, 1), np.nan)
