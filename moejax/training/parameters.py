"""Which of a model's arrays are trained. The others only ever enter a step as arguments."""

import math
import zlib
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array

from moejax.errors import MoejaxError
from moejax.model import Decoder, ModelConfig, weight_shapes
from moejax.model.weights import WeightName
from moejax.quant import AdaptedWeight, AnyWeight, LowRank, PackedWeight
from moejax.training.settings import Training

Parameters = dict[str, Array]  # by "layer.role", and for an adapter's factors "layer.role.a" and "layer.role.b"
_TARGETS = {"router": "router", "embedding": "vocabulary", "head": "vocabulary"}
_TARGETS |= dict.fromkeys(("query", "key", "value", "output"), "attention")


def _targeted(config: ModelConfig, settings: Training) -> dict[WeightName, tuple[int, ...]]:
    def target(role: str, shape: tuple[int, ...]) -> str:
        return _TARGETS.get(role) or {1: "norms", 2: "dense", 3: "experts"}[len(shape)]

    shapes = {name: shape for name, shape in weight_shapes(config).items() if name[1] != "router_bias"}
    if not (chosen := {name: shape for name, shape in shapes.items() if target(name[1], shape) in settings.trained}):
        raise MoejaxError(f"this model has none of the targets {list(settings.trained)}")
    return chosen


def new_adapter(model: Decoder, settings: Training) -> dict[WeightName, LowRank]:
    """Updates that change nothing yet, for the targets that have none.

    A router's is of full rank, with `b` fixed as the identity: all of it is trained, and still fits in an adapter.
    """
    weights, rank, adapter = model.weights(), settings.lora_rank or 0, {}
    for name, (*experts, rows, columns) in _targeted(model.config, settings).items() if rank else ():
        if isinstance(weights[name], AdaptedWeight):
            continue
        a: Any = np.zeros((rows, columns), np.float32)
        b: Any = np.eye(rows, dtype=np.float32)
        if name[1] != "router":
            rng = np.random.default_rng([settings.seed, zlib.crc32(repr(name).encode())])
            a = (2 * rng.random((*experts, rank, columns), np.float32) - 1) / math.sqrt(columns)  # as PEFT's
            b = np.zeros((*experts, rows, rank), np.float32)
        adapter[name] = LowRank(a, b, 1.0 if name[1] == "router" else (settings.lora_alpha or 2 * rank) / rank)
    return adapter


def _key(name: WeightName) -> str:
    return f"{'model' if name[0] is None else name[0]}.{name[1]}"


def trainable(model: Decoder, settings: Training) -> Parameters:
    """The model's own arrays, which a step must not be given to use up."""
    weights, parameters = model.weights(), {}
    for name in _targeted(model.config, settings):
        weight = weights[name]
        if settings.lora_rank and isinstance(weight, AdaptedWeight):
            parameters[f"{_key(name)}.a"] = weight.update.a
            if name[1] != "router" or weight.update.rank < weight.shape[0]:
                parameters[f"{_key(name)}.b"] = weight.update.b
        elif isinstance(weight, AdaptedWeight):
            raise MoejaxError("full training cannot go on beneath an adapter; `merge_adapter` first")
        elif isinstance(weight, PackedWeight):
            raise MoejaxError(
                f"full training needs float weights, and {_key(name)} is {weight.format.name}; "
                "give a lora_rank, or targets that are floats, such as router and norms"
            )
        else:
            parameters[_key(name)] = weight
    return parameters


def with_parameters(model: Decoder, parameters: Parameters) -> Decoder:
    def filled(key: str, weight: AnyWeight) -> AnyWeight:
        if not isinstance(weight, AdaptedWeight):
            return parameters.get(key, weight)
        factors: Any = {factor: parameters[f"{key}.{factor}"] for factor in "ab" if f"{key}.{factor}" in parameters}
        return replace(weight, update=replace(weight.update, **factors))

    return model.with_weights({name: filled(_key(name), weight) for name, weight in model.weights().items()})
