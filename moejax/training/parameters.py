"""Which of a model's arrays are trained. The others only ever enter a step as arguments."""

from collections import defaultdict
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from moejax.errors import MoejaxError
from moejax.model import Decoder, ModelConfig, weight_shapes
from moejax.model.ends import Ends
from moejax.model.layers import Layer
from moejax.model.weights import MIXER_ROLES, WeightName, is_matrix
from moejax.quant import AdaptedWeight, AnyWeight, PackedWeight
from moejax.training.settings import Training

Own = dict[str, Array]  # of a layer or the ends: by role, and for an adapter's factors by "role.a" and "role.b"
Parameters = dict[str, Own]  # by `owner`, for those that have any
Part = TypeVar("Part", Ends, Layer)
_TARGETS = {"router": "router", "embedding": "vocabulary", "head": "vocabulary"}
_TARGETS |= {role: "attention" for role in MIXER_ROLES if not role.endswith("norm")}
_TOO_THIN_FOR_LORA = ("shared_router", "delta_strength", "delta_step", "delta_strength_step")
_LOG_RATE = "delta_rate.log"  # trained in place of the rate itself, which must stay negative


def targeted(config: ModelConfig, settings: Training) -> dict[WeightName, tuple[int, ...]]:
    def target(role: str, shape: tuple[int, ...]) -> str:
        return _TARGETS.get(role) or {1: "norms", 2: "dense", 3: "experts"}[len(shape)]

    def allowed(role: str) -> bool:
        if settings.lora_rank:
            return is_matrix(role) and role not in _TOO_THIN_FOR_LORA
        return role != "router_bias"  # which has no gradient

    shapes = {name: shape for name, shape in weight_shapes(config).items() if allowed(name[1])}
    if not (chosen := {name: shape for name, shape in shapes.items() if target(name[1], shape) in settings.trained}):
        raise MoejaxError(f"this model has none of the targets {list(settings.trained)}")
    return chosen


def owner(layer: int | None) -> str:
    return "model" if layer is None else str(layer)


def trainable(model: Decoder, settings: Training) -> Parameters:
    """The model's own arrays, which a step must not be given to use up."""
    weights, parameters = model.weights(), defaultdict[str, Own](dict)
    for layer, role in targeted(model.config, settings):
        weight, own = weights[layer, role], parameters[owner(layer)]
        if settings.lora_rank and isinstance(weight, AdaptedWeight):
            own[f"{role}.a"] = weight.update.a
            if role != "router" or weight.update.rank < weight.shape[0]:
                own[f"{role}.b"] = weight.update.b
        elif isinstance(weight, AdaptedWeight):
            raise MoejaxError("full training cannot go on beneath an adapter; `merge_adapter` first")
        elif isinstance(weight, PackedWeight):
            raise MoejaxError(
                f"full training needs float weights, and {owner(layer)}.{role} is {weight.format.name}; "
                "give a lora_rank, or targets that are floats, such as router and norms"
            )
        elif role == "delta_rate":
            own[_LOG_RATE] = jnp.log(-weight)
        else:
            own[role] = weight
    return dict(parameters)


def own_shapes(model: Decoder, parameters: Parameters) -> dict[str, dict[str, jax.ShapeDtypeStruct]]:
    """As on one device: without the spare places for experts that a mesh may have."""

    def shape(name: str, array: Array) -> tuple[int, ...]:
        return (model.config._experts_in(int(name)), *array.shape[1:]) if array.ndim == 3 else array.shape

    return {
        name: {key: jax.ShapeDtypeStruct(shape(name, array), jnp.float32) for key, array in own.items()}
        for name, own in parameters.items()
    }


def _filled(role: str, weight: AnyWeight, own: Own) -> AnyWeight:
    if role == "delta_rate" and _LOG_RATE in own:
        return -jnp.exp(own[_LOG_RATE])
    if not isinstance(weight, AdaptedWeight):
        return own.get(role, weight)
    factors: Any = {factor: own[f"{role}.{factor}"] for factor in "ab" if f"{role}.{factor}" in own}
    return replace(weight, update=replace(weight.update, **factors))


def with_own(part: Part, own: Own) -> Part:
    return type(part)(part.setup, {role: _filled(role, weight, own) for role, weight in part.weights().items()})


def with_parameters(model: Decoder, parameters: Parameters) -> Decoder:
    weights = model.weights().items()
    return model.with_weights({name: _filled(name[1], w, parameters.get(owner(name[0]), {})) for name, w in weights})
