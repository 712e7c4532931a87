"""Removing experts. Every layout leads with them, so their packed words are copied and never decoded."""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from moejax.checkpoints.live import named_tensors
from moejax.compress.replacing import Picked, expert_axis_of, replaced
from moejax.decoder import Decoder, Routing
from moejax.decoder.decoder import layer_at
from moejax.errors import MoejaxError
from moejax.nn.config import ModelConfig
from moejax.nn.tree import value_of
from moejax.roles import ROLES

Kept = list[Int[np.ndarray, " experts"]]  # by sparse layer


def kept_experts(config: ModelConfig, removed: Bool[np.ndarray, "layers experts"]) -> Kept:
    kept = []
    for layer, row in zip(config.sparse_layers, removed, strict=True):
        by_group = ~row[: config._experts_in(layer)].reshape(config.router.groups, -1)
        if np.ptp(by_group.sum(axis=1)):
            raise MoejaxError(
                f"this router chooses by groups, so each group of layer {layer} must lose as many experts"
            )
        if (left := by_group.sum()) < config.experts_per_token:
            raise MoejaxError(
                f"pruning would leave layer {layer} {left} experts, and each token takes {config.experts_per_token}"
            )
        kept.append(np.flatnonzero(by_group))
    return kept


def pruned_model(model: Decoder, experts_per_token: int, kept: Kept) -> Decoder:
    partition, of_layer = model.runtime.partition, dict(zip(model.config.sparse_layers, kept, strict=True))
    routing = _pruned_routing(model.routing, kept)
    stacks = jax.tree.leaves([weight for weight in model.weights().values() if weight.ndim == 3])
    experts_on_a_device = math.ceil(max(map(len, kept)) / partition.splits.devices)
    size = experts_on_a_device * sum(stack.nbytes // len(stack) for stack in stacks)
    partition.require_memory(size, "a pruned copy of the experts", "try them with `route(mask=...)`, which copies none")
    changes: dict[str, Any] = {
        label: Picked(of_layer[layer])
        for label, ((layer, role), factor, shape, *_) in named_tensors(model).items()
        if layer is not None and (len(shape) == 3 or (ROLES[role].axes[0] == "expert_count" and factor != "a"))
    }
    for path, node in model.custom_variables().items():
        if (axis := expert_axis_of(node)) is not None and (layer := layer_at(path)) in of_layer:
            changes[path] = partition.to_host(value_of(node)).take(of_layer[layer], axis)
    counts = {layer: len(experts) for layer, experts in of_layer.items()}
    pruned = replaced(model.with_routing(Routing()), changes, None, experts_per_token, counts)
    routing.require_enough_experts(pruned.config)
    return pruned.with_routing(routing)


def _pruned_routing(routing: Routing, kept: Kept) -> Routing:
    if routing.replay is not None:
        raise MoejaxError("a recording names experts by ids that pruning changes; prune first, and then replay")
    width = max(map(len, kept))

    def cut(table: Any) -> Any:
        if table.ndim == 1:
            return table
        return np.stack([np.pad(row[own], (0, width - len(own))) for row, own in zip(table, kept, strict=True)])

    steering = jax.tree.map(cut, routing.steering)
    if steering and (steering.top_p == 1).all() and not any(map(np.any, (steering.bias, steering.mask, steering.zero))):
        steering = None  # it named only experts that are gone, and the model can be saved
    return replace(routing, steering=steering)


def descent(config: ModelConfig, earlier: tuple[list[np.ndarray], ...], kept: Kept) -> tuple[list[np.ndarray], ...]:
    """Which experts survive in each layer, for the model of this config and for each one that it was pruned from."""
    survivors = dict(zip(config.sparse_layers, kept, strict=True))

    def left(layer: int, before: np.ndarray) -> np.ndarray:
        return np.isin(np.arange(len(before)), np.flatnonzero(before)[survivors.get(layer, [])])

    own = [np.ones(count, bool) for count in config.experts_by_layer]
    return tuple([left(layer, row) for layer, row in enumerate(rows)] for rows in (own, *earlier))
