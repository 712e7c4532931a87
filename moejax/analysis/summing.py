"""Measuring what each expert does over a text. Only running sums are kept."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from moejax.analysis.stats import ExpertStats
from moejax.errors import MoejaxError
from moejax.inference.runner import Runner
from moejax.inference.trace import stack_layers
from moejax.kernels.router import RouterConfig, log_scores_of
from moejax.media.layout import Media
from moejax.nn.batch import MODALITIES, Batch
from moejax.nn.config import ModelConfig
from moejax.nn.context import Observer
from moejax.nn.points import ROUTING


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
        """With a leading axis for the modalities, of which text comes first."""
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
    """On the host, with the layers stacked. NaN pads one that has fewer experts."""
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
