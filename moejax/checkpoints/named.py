"""A loaded model's weights by GGUF's names."""

import math
import re
from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

from jax import Array

from moejax.checkpoints.gguf.names import label_of
from moejax.checkpoints.live import spec_and_slots
from moejax.checkpoints.tensors.published import from_published
from moejax.errors import MoejaxError, require_integer, require_known
from moejax.model import Decoder, ModelConfig, weight_shapes
from moejax.model.config import MAX_LAYERS
from moejax.model.inputs import is_traced
from moejax.model.weights import FEED_FORWARD, OUTSIDE_LAYERS, ROLES, WeightName, axes_of, is_matrix
from moejax.quant import AdaptedWeight, AnyWeight
from moejax.quant.adapted import base_of
from moejax.quant.packed import type_name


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
    for name, shape in weight_shapes(model.config).items():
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


def matching(pattern: str, names: Iterable[str], what: str = "tensor") -> list[str]:
    """Those in which a regular expression is found."""
    names = list(names)
    try:
        found = [name for name in names if re.search(pattern, name)]
    except (re.error, TypeError) as error:
        raise MoejaxError(f"the pattern {pattern!r:.80} is not a regular expression: {error}") from None
    if not found:
        raise MoejaxError(f"the pattern {pattern!r:.80} matches no {what}; they have names like {names[-1]}")
    return found


def decoded_tensors(model: Decoder, pattern: str) -> dict[str, Array]:
    """New float32 arrays, as transformers has them, with experts in their own order on any mesh."""
    weights, partition, tensors = model.weights(), model.setup.partition, named_tensors(model)
    chosen, shapes = {label: tensors[label] for label in matching(pattern, tensors)}, weight_shapes(model.config)
    if not is_traced(list(weights.values())):
        size = 4 * sum(math.prod(tensor.shape) for tensor in chosen.values())
        partition.require_memory(size, f"decoding {len(chosen)} tensors", "match fewer at a time")

    def decoded(tensor: Named) -> Array:
        spec, slots = spec_and_slots(weights, tensor.weight, shapes[tensor.weight])
        held = partition.decoded(spec, held_array(weights[tensor.weight], tensor.factor), slots, tensor.factor)
        return from_published(model.config, spec.role).inverse.of_array(held, tensor.factor)

    return {label: decoded(tensor) for label, tensor in chosen.items()}
