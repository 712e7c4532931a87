"""How evenly a step used the experts, and evening that out by the routers' selection biases."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int32

from moejax.checkpoints.gguf.names import label_of
from moejax.compress.replacing import replaced
from moejax.decoder import Decoder
from moejax.decoder.losses import RouterSums
from moejax.errors import MoejaxError
from moejax.nn.config import ModelConfig
from moejax.training.parameters import ModelParameters, part_name

Loads = Int32[np.ndarray, "sparse_layers experts"]
_BIAS = "router_bias"


def health(config: ModelConfig, routers: Sequence[RouterSums]) -> tuple[Loads, dict[str, float]]:
    """The experts' loads and how even they are, from each layer's sums in turn, for any number of batches."""
    on_host: Any = jax.tree.map(lambda *sums: np.array(sums), *jax.device_get(routers))
    shape = len(routers) // config.layer_count, config.layer_count, config.expert_count
    by_layer = on_host.loads.reshape(shape).sum(axis=0)
    loads = by_layer[list(config.sparse_layers)].astype(np.int32)
    used = [row[: config._experts_in(layer)] for layer, row in zip(config.sparse_layers, loads, strict=True)]
    if not (used := [row for row in used if row.any()]):  # a swapped module may have no router
        return loads, {}
    return loads, {
        "imbalance": float(np.mean([row.max() / row.mean() for row in used])),
        "dead_experts": sum(int((row == 0).sum()) for row in used),
        "router_entropy": float(on_host.entropies.sum() / on_host.decisions.sum()),
    }


def with_biases(model: Decoder) -> Decoder:
    """Routers that have none get zeros, which change nothing."""
    config = model.config
    if not config.sparse_layers:
        raise MoejaxError("there is nothing to balance: this model has no experts")
    if config.router.biased:
        return model
    zeros = {layer: np.zeros(config._experts_in(layer), np.float32) for layer in config.sparse_layers}
    return replaced(model, {label_of(config, (layer, _BIAS), row.shape): row for layer, row in zeros.items()})


def biases_of(model: Decoder) -> ModelParameters:
    weights: Any = model.weights()
    return {
        part_name(layer): {role: weight.astype(np.float32)}
        for (layer, role), weight in weights.items()
        if role == _BIAS
    }


def rebalanced(model: Decoder, biases: ModelParameters, loads: Loads, rate: float) -> ModelParameters:
    """DeepSeek's rule (Wang et al., 2024): a busy expert's bias falls by the rate, and an idle one's rises."""
    moved = {}
    for layer, row in zip(model.config.sparse_layers, loads, strict=True):
        if (name := part_name(layer)) in biases:
            bias = np.asarray(biases[name][_BIAS])
            row = row[: len(bias)]
            moved[name] = {_BIAS: bias + np.float32(rate) * np.sign(row.mean() - row).astype(np.float32)}
    return model.runtime.partition.replicate(moved)
