"""A loaded model's weights as they are now: in the shape of a checkpoint's, and by their names."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from moejax.checkpoints.gguf.names import label_of
from moejax.checkpoints.tensors.published import from_published
from moejax.checkpoints.tensors.stored import StoredTensor, extra_shape
from moejax.checkpoints.tensors.views import Chosen
from moejax.decoder import Decoder
from moejax.decoder.inputs import is_traced
from moejax.errors import MoejaxError, matching, require_integer, require_known
from moejax.models.family import weight_shapes
from moejax.nn.config import ModelConfig
from moejax.nn.config_parts import MAX_LAYERS
from moejax.nn.tree import value_of
from moejax.parallel import Partition, WeightSpec
from moejax.quant import AdaptedWeight, AnyWeight, LowRank, PackedWeight, Weight
from moejax.quant.adapted import base_of
from moejax.quant.converting import dequantize_by_expert
from moejax.quant.packed import EXTRAS, FLOAT_TYPES, DiskTable, OffloadedWeight, extras_of, needs_the_host, type_name
from moejax.roles import (
    EXPERT_MAP,
    FEED_FORWARD,
    OUTSIDE_LAYERS,
    ROLES,
    TABLE,
    WeightName,
    axes_of,
    is_matrix,
    is_packable,
)


@dataclass(frozen=True)
class LiveTensor(StoredTensor):
    fetch: Callable[[], np.ndarray]

    @property
    def files(self) -> set[Path]:
        return set()

    def require_whole(self) -> None:
        """It is in memory."""

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        data = np.ascontiguousarray(self.fetch()).view(np.uint8)
        matrices = np.array(data, copy=None, ndmin=3)
        out[:] = matrices[matrix, row : row + len(out), byte : byte + out.shape[1]]


def spec_and_expert_map(
    weights: dict[WeightName, AnyWeight], name: WeightName, shape: tuple[int, ...]
) -> tuple[WeightSpec, Any]:
    expert_map = weights.get((name[0], EXPERT_MAP)) if len(shape) == 3 else None
    return WeightSpec(name[1], type_name(base_of(weights[name])), shape), expert_map


def offloaded_tensor(partition: Partition, weight: OffloadedWeight, expert_map: Any) -> StoredTensor:
    """Returns offloaded experts as their file stores them, in their original order."""
    if is_traced(weight):
        raise MoejaxError("under jit or grad, offloaded experts can be run but not read")
    numbers = partition.to_host(weight.numbers)
    return Chosen.of(
        *weight.store.source_of(weight.role, numbers if expert_map is None else numbers[np.asarray(expert_map)])
    )


def unplaced(model: Decoder, weights: dict[WeightName, AnyWeight], name: WeightName, shape: tuple[int, ...]) -> Weight:
    """Returns a weight as a file would store it: unsharded, without adapter, and with its experts in order."""
    spec, expert_map = spec_and_expert_map(weights, name, shape)
    partition, base = model.runtime.partition, base_of(weights[name])
    if isinstance(base, OffloadedWeight):
        return offloaded_tensor(partition, base, expert_map).read()
    if isinstance(base, DiskTable):
        return base.source.tensor.read()
    return partition.unplace(spec, base, expert_map)


def stored_arrays(weight: Weight) -> dict[str, jax.Array]:
    """Splits an unplaced weight into its values or bytes, under "", and its extras in their stored shapes."""
    extras = {name: array.reshape(extra_shape(name, weight.shape)) for name, array in extras_of(weight).items()}
    return {"": weight.planes[0] if isinstance(weight, PackedWeight) else weight, **extras}


def is_random_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def custom_arrays(model: Decoder) -> dict[str, jax.Array]:
    """Returns the custom parameters by path, as files hold them. A random key becomes its raw data."""
    values = {path: value_of(node) for path, node in model.custom_variables().items()}
    return {path: jax.random.key_data(array) if is_random_key(array) else array for path, array in values.items()}


def live_adapter(model: Decoder) -> dict[WeightName, LowRank]:
    weights, partition, adapter = model.weights(), model.runtime.partition, {}
    for name, shape in model.weight_shapes().items():
        if isinstance(weight := weights[name], AdaptedWeight):
            spec, expert_map = spec_and_expert_map(weights, name, shape)
            a, b = (partition.to_host(partition.decoded(spec, getattr(weight.update, f), expert_map, f)) for f in "ab")
            adapter[name] = replace(weight.update, a=a, b=b)  # type: ignore[arg-type]
    return adapter


def with_adapter(model: Decoder, adapter: Mapping[WeightName, LowRank]) -> Decoder:
    """The inverse of `live_adapter`."""
    weights, shapes, partition, adapted = model.weights(), model.weight_shapes(), model.runtime.partition, {}
    size = sum(factor.nbytes for factor in jax.tree.leaves(list(adapter.values())))
    partition.require_memory(size // partition.splits.devices, "the adapter", "lower its rank")
    for name, update in adapter.items():
        spec, expert_map = spec_and_expert_map(weights, name, shapes[name])
        a, b = (partition.arrange(spec, getattr(update, factor), expert_map, factor) for factor in "ab")
        adapted[name] = AdaptedWeight(base_of(weights[name]), replace(update, a=a, b=b))
    return model.with_weights(adapted)


def _first_rows(weight: Weight, count: int) -> Weight:
    """Keeps at least the first `count` rows of each matrix. A stack stays on the devices that hold its experts."""
    layout = weight.layout if isinstance(weight, PackedWeight) else None
    kept = -(-count // layout.tile_rows) if layout else count

    def cut(plane: Any) -> Any:
        index = (*[slice(None)] * (weight.ndim - 2), slice(kept))
        if not plane.size:  # which XLA cannot take when it is sharded
            return jnp.zeros(np.empty(plane.shape)[index].shape, plane.dtype, device=plane.sharding)
        return jax.device_put(plane[index], plane.sharding) if isinstance(plane, jax.Array) else plane[index]

    if not isinstance(weight, PackedWeight):
        return cut(weight)
    rows = min(weight.rows, kept * (layout.tile_rows if layout else 1))
    return replace(weight, planes=tuple(map(cut, weight.planes)), rows=rows)


def live_tensors(model: Decoder, first_rows: int | None = None) -> dict[WeightName, StoredTensor]:
    """Two at a time are copied to the host. In a job, every process must read them in the same order.

    With `first_rows`, a packable matrix may have no more rows than those, which is far quicker.
    """
    weights, shapes, partition = model.weights(), model.weight_shapes(), model.runtime.partition
    for name, shape in shapes.items():
        may_be_cut = is_packable(name[1]) and not needs_the_host(weights[name])
        if first_rows and may_be_cut and (len(shape) == 3 or partition.splits.axis(name[1], 2) is None):
            weights[name] = cut = _first_rows(base_of(weights[name]), first_rows)
            shapes[name] = (*shape[:-2], *cut.shape[-2:])

    @lru_cache(maxsize=2)  # a file may have two weights in one tensor
    def on_host(name: WeightName) -> dict[str, np.ndarray]:
        arrays = stored_arrays(unplaced(model, weights, name, shapes[name]))
        return {extra: partition.to_host(array) for extra, array in arrays.items()}

    def part(name: WeightName, extra: str) -> np.ndarray:
        return on_host(name)[extra]

    def tensor(name: WeightName) -> StoredTensor:
        label = name[1] if name[0] is None else f"{name[1]} of layer {name[0]}"
        weight, shape = base_of(weights[name]), shapes[name]
        if isinstance(weight, OffloadedWeight):
            return offloaded_tensor(partition, weight, weights.get((name[0], EXPERT_MAP)))
        if isinstance(weight, DiskTable):
            return weight.source.tensor
        extras = {
            extra: LiveTensor(label, EXTRAS[extra], extra_shape(extra, shape), partial(part, name, extra))
            for extra in extras_of(weight)
        }
        return LiveTensor(label, type_name(weight), shape, partial(part, name, ""), extras=extras)

    return {name: tensor(name) for name in shapes}


def in_memory(name: str, floats: Any) -> StoredTensor:
    return LiveTensor(name, type_name(floats), floats.shape, lambda: floats)


# A loaded model's weights by GGUF's names, and its custom parameters by their paths.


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
    """Finds the weight that a GGUF name stands for, even if the model does not have it yet."""
    match = re.match(r"blk\.(\d{1,9})\.", str(label))
    layer = int(match[1]) if match else 0
    require_integer(f"in {label}, the layer", layer, 0, MAX_LAYERS - 1)
    known: dict[str, Named] = {}
    for role, stacked in [*product(ROLES, [False]), *product(FEED_FORWARD, [True])]:
        own_layer = config.ngrams.layer if role == TABLE and config.ngrams else layer
        name, axes = (None if role in OUTSIDE_LAYERS else own_layer, role), (0,) * len(axes_of(role, stacked))
        for factor in ("", "a", "b") if is_matrix(role) else ("",):
            tensor = Named(name, factor, axes, type_name, label_of(config, name, axes))
            known[tensor.label] = tensor
    # A name without its ending is nearer in spelling to the bias, but means the weight.
    require_known("the tensor", label, [f"{label}.weight"] if f"{label}.weight" in known else known)
    if len(shape) != (ndim := len(known[label].shape)) or not math.prod(shape):
        raise MoejaxError(f"{label} has shape {shape}, where {ndim} axes belong, and none empty")
    return known[label]._replace(shape=shape)


def custom_floats(model: Decoder) -> dict[str, Array]:
    """Returns the custom parameters by path, without counters and random keys."""
    return {path: array for path, array in custom_arrays(model).items() if jnp.issubdtype(array.dtype, jnp.floating)}


def tensor_types(model: Decoder) -> dict[str, str]:
    float_names = {dtype: name for name, dtype in FLOAT_TYPES.items()}
    custom = {path: float_names.get(array.dtype, array.dtype.name) for path, array in custom_floats(model).items()}
    return {label: tensor.type_name for label, tensor in named_tensors(model).items()} | custom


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
        if isinstance(array := held_array(weights[tensor.weight], tensor.factor), OffloadedWeight):
            held = dequantize_by_expert(partition.replicate(offloaded_tensor(partition, array, expert_map).read()))
        elif isinstance(array, DiskTable):
            held = dequantize_by_expert(partition.replicate(array.source.tensor.read()))
        else:
            held = partition.decoded(spec, array, expert_map, tensor.factor)
        return from_published(model.config, spec.role).inverse.of_array(held, tensor.factor)

    copies = {path: jnp.array(custom[path], jnp.float32) for path in labels if path in custom}
    return {label: decoded(tensor) for label, tensor in chosen.items()} | copies
