"""Which of a model's arrays are trained, and the adapters that are added to be. The rest are only ever read."""

import math
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from moejax.checkpoints.live import factor_shapes, named_tensors
from moejax.decoder import Decoder
from moejax.decoder.backward import CUSTOM, LOG_RATE, Parameters, with_parameters
from moejax.errors import MoejaxError, matching, require_integer, require_number
from moejax.nn.tree import custom_variables
from moejax.quant import AdaptedWeight, LowRank, PackedWeight
from moejax.quant.packed import offloaded_in
from moejax.roles import MIXER_ROLES, TABLE, Shape, WeightName, is_matrix
from moejax.training.settings import MAX_RANK, Training

ModelParameters = dict[str, Parameters]  # by `part_name`, for the parts that have any
_TARGETS = {"router": "router", "embedding": "vocabulary", "head": "vocabulary"}
_TARGETS |= {role: "attention" for role in MIXER_ROLES if not role.endswith("norm")}
_TARGETS |= {"router_logit_bias": "router"} | dict.fromkeys(("gate_bias", "up_bias", "down_bias"), "experts")
_TOO_THIN_FOR_LORA = (
    "shared_router", "delta_strength", "delta_step", "delta_strength_step",
    "mixer_streams_inject", "mlp_streams_inject",
)  # fmt: skip
# A choice has no gradient, and the table of n-grams stays on disk.
_NEVER_TRAINED = ("router_bias", TABLE, *(role for role in MIXER_ROLES if role.startswith("index_")))


def part_name(layer: int | None) -> str:
    return "model" if layer is None else str(layer)


def _is_trained(node: Any) -> bool:
    return isinstance(node, nnx.Param) and jnp.issubdtype(node.get_value().dtype, jnp.floating)


def targeted_among(shapes: Mapping[WeightName, Shape], settings: Training) -> dict[WeightName, Shape]:
    def target(role: str, shape: Shape) -> str:
        return _TARGETS.get(role) or {1: "norms", 2: "dense", 3: "experts"}[len(shape)]

    def allowed(role: str) -> bool:
        can_have_lora = is_matrix(role) and role not in _TOO_THIN_FOR_LORA
        return role not in _NEVER_TRAINED and (can_have_lora or not settings.lora_rank)

    possible = {name: shape for name, shape in shapes.items() if allowed(name[1])}
    return {name: shape for name, shape in possible.items() if target(name[1], shape) in settings.trained}


def targeted(model: Decoder, settings: Training) -> dict[WeightName, Shape]:
    chosen = targeted_among(model.weight_shapes(), settings)
    if not chosen and (settings.trained or not any(map(_is_trained, model.custom_variables().values()))):
        raise MoejaxError(f"this model has none of the targets {list(settings.trained)}")
    return chosen


def trainable(model: Decoder, settings: Training) -> ModelParameters:
    """The targets, and every custom `Param`. They are the model's own arrays, so no step may donate them."""
    weights, parameters = model.weights(), defaultdict[str, Parameters](dict)
    for layer, role in targeted(model, settings):
        weight, of_part = weights[layer, role], parameters[part_name(layer)]
        if settings.lora_rank and isinstance(weight, AdaptedWeight):
            of_part[f"{role}.a"] = weight.update.a
            if role != "router" or weight.update.rank < weight.shape[0]:
                of_part[f"{role}.b"] = weight.update.b
        elif isinstance(weight, AdaptedWeight):
            raise MoejaxError("full training cannot go on beneath an adapter; `merge_adapter` first")
        elif offloaded_in(weight):
            raise MoejaxError(
                f"full training needs its weights on the device, and {part_name(layer)}.{role} is offloaded; "
                "give a lora_rank, or other targets, such as router and norms"
            )
        elif isinstance(weight, PackedWeight):
            raise MoejaxError(
                f"full training needs float weights, and {part_name(layer)}.{role} is {weight.format.name}; "
                "give a lora_rank, or targets that are floats, such as router and norms"
            )
        elif role == "delta_rate":
            of_part[LOG_RATE] = jnp.log(-weight)
        else:
            of_part[role] = weight
    for layer, part in model.parts().items():
        for path, node in custom_variables(part).items():
            if _is_trained(node):
                parameters[part_name(layer)][CUSTOM + path] = node.get_value()
    return dict(parameters)


def with_trained(model: Decoder, parameters: ModelParameters) -> Decoder:
    parts = model.parts().items()
    return model.with_parts(
        {layer: with_parameters(part, parameters.get(part_name(layer), {})) for layer, part in parts}
    )


def gathered(model: Decoder) -> Decoder:
    """Gathers what training has split over `data`, or generating would gather it again for every token."""
    return model.runtime.partition.gathered(model)


def is_by_expert(key: str, array: Any) -> bool:
    """Whether a parameter is a stack, which a mesh holds in its own order."""
    return array.ndim == 3 and not key.startswith(CUSTOM)


def unpadded_shapes(model: Decoder, parameters: ModelParameters) -> dict[str, dict[str, jax.ShapeDtypeStruct]]:
    """The parameters' shapes as on one device, without the spare places for experts that a mesh may have."""

    def shape(name: str, key: str, array: Any) -> Shape:
        return (model.config._experts_in(int(name)), *array.shape[1:]) if is_by_expert(key, array) else array.shape

    return {
        name: {key: jax.ShapeDtypeStruct(shape(name, key, array), jnp.float32) for key, array in of_part.items()}
        for name, of_part in parameters.items()
    }


def _low_rank(name: WeightName, shape: Shape, rank: int, alpha: float, seed: int) -> LowRank:
    """A new adapter, initialized as in PEFT: `a` is uniform and `b` is zero."""
    shapes, rng = factor_shapes(shape, rank), np.random.default_rng([seed, zlib.crc32(repr(name).encode())])
    a: Any = (2 * rng.random(shapes["a"], np.float32) - 1) / math.sqrt(shape[-1])
    b: Any = np.zeros(shapes["b"], np.float32)
    return LowRank(a, b, alpha / rank)


def new_adapter(model: Decoder, settings: Training) -> dict[WeightName, LowRank]:
    """Adapters for the targets that have none. They change nothing until they are trained.

    A router's is of full rank, with `b` fixed as the identity: all of it is trained, and still fits in an adapter.
    """
    if not (rank := settings.lora_rank):
        return {}
    weights, adapter = model.weights(), {}
    for name, shape in targeted(model, settings).items():
        if isinstance(weights[name], AdaptedWeight):
            continue
        if name[1] == "router":
            factors: Any = np.zeros(shape, np.float32), np.eye(shape[0], dtype=np.float32)
            adapter[name] = LowRank(factors[0], factors[1], 1.0)
        else:
            adapter[name] = _low_rank(name, shape, rank, settings.lora_alpha or 2 * rank, settings.seed)
    return adapter


def matched_adapter(model: Decoder, pattern: str, rank: int, alpha: float, seed: int) -> dict[WeightName, LowRank]:
    """Adapters for the matrices whose names match and that have none."""
    require_integer("the rank", rank, 1, MAX_RANK)
    require_number("alpha", alpha, 1e-6, 1e6)
    require_integer("seed", seed, 0, 2**31 - 1)
    tensors = named_tensors(model)
    matrices = [label for label, tensor in tensors.items() if is_matrix(tensor.weight[1]) and not tensor.factor]
    bare = [tensors[label] for label in matching(pattern, matrices, "matrix") if f"{label}.lora_a" not in tensors]
    return {tensor.weight: _low_rank(tensor.weight, tensor.shape, rank, alpha, seed) for tensor in bare}
