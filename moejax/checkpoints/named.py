"""A loaded model's weights by GGUF's names, and its custom parameters by their paths."""

import math
import re
from itertools import product
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from moejax.checkpoints.gguf.names import label_of
from moejax.checkpoints.live import custom_arrays, spec_and_expert_map
from moejax.checkpoints.tensors.published import from_published
from moejax.decoder import Decoder
from moejax.decoder.inputs import is_traced
from moejax.errors import MoejaxError, matching, require_integer, require_known
from moejax.models.family import weight_shapes
from moejax.nn.config import MAX_LAYERS, ModelConfig
from moejax.quant import AdaptedWeight, AnyWeight
from moejax.quant.adapted import base_of
from moejax.quant.packed import type_name
from moejax.roles import FEED_FORWARD, OUTSIDE_LAYERS, ROLES, WeightName, axes_of, is_matrix


class Named(NamedTuple):
    weight: WeightName
    factor: str  # "a" or "b" of the weight's adapter, or "" for the weight itself
    shape: tuple[int, ...]
    type_name: str
    base: str  # the weight's own label

    @property
    def label(self) -> str:
        return f"{self.base}.lora_{self.factor}" if self.factor else self.base


def held_array(weight: AnyWeight, factor: str) -> Any:
    return getattr(weight.update, factor) if factor and isinstance(weight, AdaptedWeight) else base_of(weight)


def named_tensors(model: Decoder) -> dict[str, Named]:
    weights, found = model.weights(), []
    for name, shape in model.weight_shapes().items():
        shapes, base = {"": shape}, label_of(model.config, name, shape)
        if isinstance(weight := weights[name], AdaptedWeight):
            shapes |= factor_shapes(shape, weight.update.rank)
        found += [Named(name, part, size, type_name(held_array(weight, part)), base) for part, size in shapes.items()]
    return {tensor.label: tensor for tensor in found}


def factor_shapes(shape: tuple[int, ...], rank: int) -> dict[str, tuple[int, ...]]:
    return {"a": (*shape[:-2], rank, shape[-1]), "b": (*shape[:-1], rank)}


def parsed(config: ModelConfig, label: str, shape: tuple[int, ...], type_name: str) -> Named:
    """For a tensor that a model may not have yet."""
    match = re.match(r"blk\.(\d{1,9})\.", str(label))
    layer = int(match[1]) if match else 0
    require_integer(f"in {label}, the layer", layer, 0, MAX_LAYERS - 1)
    known: dict[str, Named] = {}
    for role, stacked in [*product(ROLES, [False]), *product(FEED_FORWARD, [True])]:
        name, axes = (None if role in OUTSIDE_LAYERS else layer, role), (0,) * len(axes_of(role, stacked))
        for factor in ("", "a", "b") if is_matrix(role) else ("",):
            tensor = Named(name, factor, axes, type_name, label_of(config, name, axes))
            known[tensor.label] = tensor
    require_known("the tensor", label, known)
    if len(shape) != (ndim := len(known[label].shape)) or not math.prod(shape):
        raise MoejaxError(f"{label} has shape {shape}, where {ndim} axes belong, and none empty")
    return known[label]._replace(shape=shape)


def custom_floats(model: Decoder) -> dict[str, Array]:
    """Its custom parameters by path, but for counters and random keys."""
    return {path: array for path, array in custom_arrays(model).items() if jnp.issubdtype(array.dtype, jnp.floating)}


def decoded_tensors(model: Decoder, pattern: str) -> dict[str, Array]:
    """New float32 arrays, as transformers has them, with experts in their own order on any mesh."""
    weights, partition, tensors = model.weights(), model.runtime.partition, named_tensors(model)
    custom, shapes = custom_floats(model), weight_shapes(model.config)
    labels = matching(pattern, [*custom, *tensors])
    chosen = {label: tensors[label] for label in labels if label in tensors}
    if not is_traced(list(weights.values())):
        size = 4 * sum(math.prod(tensor.shape) for tensor in chosen.values())
        partition.require_memory(size, f"decoding {len(chosen)} tensors", "match fewer at a time")

    def decoded(tensor: Named) -> Array:
        spec, expert_map = spec_and_expert_map(weights, tensor.weight, shapes[tensor.weight])
        held = partition.decoded(spec, held_array(weights[tensor.weight], tensor.factor), expert_map, tensor.factor)
        return from_published(model.config, spec.role).inverse.of_array(held, tensor.factor)

    copies = {path: jnp.array(custom[path], jnp.float32) for path in labels if path in custom}
    return {label: decoded(tensor) for label, tensor in chosen.items()} | copies
