"""About a dozen launches. Each kernel writes just what the next reads, since any slice or padding would be another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax import Array

from moejax.kernels.attention import CACHE_BLOCK, KeysAndValues
from moejax.kernels.decode_layer import ATTENTION_INPUTS, DELTA_INPUTS, SHARED_EXPERT, LayerSettings, Places
from moejax.kernels.delta_rule import DeltaState
from moejax.kernels.dispatch import Target
from moejax.kernels.experts import pallas as experts
from moejax.kernels.matmul import pallas as matmul
from moejax.kernels.matmul.reference import with_updates
from moejax.kernels.tiles import Tiling, TokenTiles, plan_tiles
from moejax.quant import AdaptedWeight, PackedWeight
from moejax.quant.adapted import base_of
from moejax.quant.packed import extras_of
from moejax.roles import FEED_FORWARD, MIXER_OUTPUTS

_MOST_ROWS = 32  # past this the experts take nearly all the time
_LARGE = (*ATTENTION_INPUTS, *DELTA_INPUTS[:2], *MIXER_OUTPUTS, *FEED_FORWARD, *SHARED_EXPERT)


def _takes_mixer(line: int, state: Any, places: Places, settings: LayerSettings) -> bool:
    if heads := settings.delta:
        return heads.key_size == heads.value_size == line
    page_tokens, head = state.keys.shape[2:]
    return head in (line, 2 * line) and page_tokens % CACHE_BLOCK == 0 and places.cos.shape[-1] % 2 == 0


def decline(
    target: Target, x: Array, weights: Mapping[str, Any], state: Any, places: Places, settings: LayerSettings
) -> str | None:
    line = target.pallas.LINE
    if len(x) > _MOST_ROWS or x.shape[1] % line or not _takes_mixer(line, state, places, settings):
        return f"it takes up to {_MOST_ROWS} rows, heads of {line} (or {2 * line}), and a hidden size that they divide"
    bases = {role: base_of(weight) for role, weight in weights.items()}
    large = [base for role, base in bases.items() if role in _LARGE]
    if not all(isinstance(base, PackedWeight) for base in large) or any(map(extras_of, bases.values())):
        return "it takes packed weights, with no scale for each matrix and no reordered columns"
    return target.pallas.unsupported(large)


@dataclass(frozen=True)
class _Step:
    target: Target
    tiling: Tiling
    tiles: TokenTiles
    weights: Mapping[str, Any]
    places: Places
    settings: LayerSettings

    @property
    def room(self) -> int:
        """The rows of whole tiles."""
        return self.tiles.assignments.size

    def times(self, rows: Array, roles: Sequence[str], inners: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """Each product is [splits, room, padded_rows]. Floats get their own launch, or none could use wgmma."""
        packed = [role for role in roles if isinstance(base_of(self.weights[role]), PackedWeight)]
        multiply = partial(self.target.pallas.partial_products, self.target, self.tiling, self.tiles.permute(rows))
        results: dict[str, Array] = {}
        for group in filter(None, (packed, [role for role in roles if role not in packed])):
            known = inners and [inners.get(role) for role in group]
            parts = multiply(self.tiles, [self.weights[role] for role in group], inners=known)
            results |= {role: part.reshape(len(part), self.room, -1) for role, part in zip(group, parts, strict=True)}
        return results

    def project(self, x: Array, roles: Sequence[str]) -> dict[str, Array]:
        """The mixer's norm, and then those of these matrices that the layer has."""
        own = {role: self.weights[role] for role in roles if role in self.weights}
        factors = {role: weight.update.a for role, weight in own.items() if isinstance(weight, AdaptedWeight)}
        scale, sizes = self.weights["mixer_norm"], (1, *self.tiles.assignments.shape, -1)
        normed = self.target.pallas.add_and_norm(
            self.target, x, None, scale, self.room, self.settings, [*factors.values()]
        )
        inners = {role: inner.reshape(sizes) for role, inner in zip(factors, normed.inners, strict=True)}
        return self.times(normed.tile, list(own), inners)

    def attend(self, x: Array, cache: KeysAndValues) -> tuple[Array, KeysAndValues]:
        gpu, target, places, parts = self.target.pallas, self.target, self.places, self.project(x, ATTENTION_INPUTS)
        norms = self.weights.get("query_norm"), self.weights.get("key_norm")
        in_order = [parts[role] for role in ATTENTION_INPUTS]
        queries, cache = gpu.prepare_heads(target, in_order, norms, cache, places, self.settings)
        group = self.weights["output"].shape[1] // self.weights["key"].shape[0]
        mixed = gpu.attend_in_parts(target, queries, cache, places.starts, places.stops, places.pages, group)
        heads = gpu.merge_parts(target, *mixed, group, self.room, parts["query"] if self.settings.gated else None)
        return self.times(heads.reshape(self.room, -1), ["output"])["output"], cache

    def recur(self, x: Array, state: DeltaState) -> tuple[Array, DeltaState]:
        gpu, target, weights, parts = self.target.pallas, self.target, self.weights, self.project(x, DELTA_INPUTS)
        channels, filters = parts["delta_channels"], weights["delta_filters"]
        cues, recent = gpu.convolve(target, self.settings.delta, channels, filters, state.recent, self.places)
        gating = gpu.Gating(
            parts["delta_gate"],
            parts["delta_strength" if "delta_strength" in parts else "delta_strength_step"],
            parts.get("delta_step"),
            *(weights[role] for role in ("delta_rate", "delta_step_bias", "delta_norm")),
        )
        hidden, memory = gpu.recur_once(target, cues, gating, state.memory, self.places, self.settings)
        return self.times(hidden, ["delta_output"])["delta_output"], DeltaState(memory, recent)


def run(
    target: Target, x: Array, weights: Mapping[str, Any], state: Any, places: Places, settings: LayerSettings
) -> tuple[Array, Any]:
    gpu, (tiles, tiling) = target.pallas, plan_tiles(target, len(x), None, [base_of(weights["gate"])])
    step = _Step(target, tiling, tiles, weights, places, settings)
    mixed, state = step.recur(x, state) if settings.delta else step.attend(x, state)
    x, exact, inputs, _ = gpu.add_and_norm(target, x, mixed, weights["feed_forward_norm"], step.room, settings)

    def logits(role: str) -> Array:
        return with_updates(partial(matmul.run, target), exact, [weights[role]], None)[0]

    def through(roles: Sequence[str], choice: Any) -> Array:
        return experts.run(target, inputs, tuple(weights[role] for role in roles), choice)[: len(x)]

    change = through(FEED_FORWARD, gpu.choose(target, logits("router"), places.limits, settings))
    if "shared_router" in weights:
        change += jax.nn.sigmoid(logits("shared_router")) * through(SHARED_EXPERT, None)
    return x + settings.residual_scale * change, state
