"""A model with some tensors changed, added or removed. It shares all the others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Int

from moejax.checkpoints import Checkpoint
from moejax.checkpoints.gguf.names import label_of
from moejax.checkpoints.live import Named, factor_shapes, held_array, in_memory, live_tensors, named_tensors, parsed
from moejax.checkpoints.tensors.published import from_published
from moejax.compress.on_load import read_as
from moejax.compress.recipe import fitted
from moejax.decoder import Decoder, Routing
from moejax.decoder.building import rebuilt, runtime_for
from moejax.decoder.decoder import layer_at
from moejax.decoder.inputs import is_traced
from moejax.errors import MoejaxError, require_integer, require_known
from moejax.kernels.shapes import require_shape
from moejax.models.family import Outline, family_for, family_of, quirks_of, weight_shapes
from moejax.nn.config import ModelConfig
from moejax.nn.config_parts import DeltaNet
from moejax.nn.points import checked_layers
from moejax.nn.tree import value_of
from moejax.parallel import MeshPartition, Partition, WeightSpec
from moejax.parallel.mesh import expert_maps, occupants
from moejax.quant import AdaptedWeight, AnyWeight, LowRank
from moejax.quant.encode import type_named
from moejax.quant.packed import type_name
from moejax.roles import EXPERT_MAP, TABLE, Shape, WeightName, axes_of, axis_name, is_packable

# The config that some weights' shapes imply.

Shapes = Mapping[WeightName, tuple[int, ...]]
Naming = Callable[[WeightName, tuple[int, ...]], str]


def _sizes(config: ModelConfig, shapes: Shapes, label: Naming) -> dict[tuple[str, int | None], int]:
    """The size of each named axis, and the number of experts in each layer. The first weight with an axis decides."""
    sizes: dict[tuple[str, int | None], tuple[int, WeightName]] = {}
    for name, shape in shapes.items():
        axes = quirks_of(config).axes.get(name[1]) or axes_of(name[1], len(shape) == 3)
        for axis, size in zip(axes, shape, strict=True):
            wanted, source = sizes.setdefault((axis, name[0] if axis == "expert_count" else None), (size, name))
            if size != wanted:
                raise MoejaxError(
                    f"{label(name, shape)} has shape {shape}, so its {axis_name(axis)} is {size}, "
                    f"and that of {label(source, shapes[source])} is {wanted}"
                )
    return {axis: size for axis, (size, _) in sizes.items()}


def _delta(old: DeltaNet, shapes: Shapes, sizes: Mapping[tuple[str, int | None], int]) -> DeltaNet:
    """The DeltaNet settings that the shapes imply. No shape shows the size of a key, so that stays as it was."""
    layers = sorted({layer for layer, role in shapes if layer is not None and role == "delta_output"})
    heads, size = (
        sizes.get(("value_head_count", None), old.value_head_count),
        sizes.get(("value_size", None), old.value_size),
    )
    cues = sizes.get(("channel_count", None), old._channels) - heads * size
    return replace(
        old,
        layers=tuple(layers),
        key_head_count=max(1, cues // (2 * old.key_size)),
        value_head_count=heads,
        value_size=size,
        taps=sizes.get(("tap_count", None), old.taps),
    )


def _implied(config: ModelConfig, shapes: Shapes, label: Naming, experts_per_token: int | None) -> ModelConfig:
    sizes, roles = _sizes(config, shapes, label), {role for _, role in shapes}
    layers = range(1 + max((layer or 0 for layer, _ in shapes), default=0))
    counts = {layer: count for layer in layers if (count := sizes.get(("expert_count", layer)))}
    if counts and experts_per_token is None and not config.experts_per_token:
        raise MoejaxError("the model gains experts, so `replace` needs experts_per_token")
    if experts_per_token is None:
        experts_per_token = config.experts_per_token
    plain = "vocabulary_size", "hidden_size", "head_size", "expert_width", "dense_width"
    found: dict[str, Any] = {axis: sizes.get((axis, None), getattr(config, axis)) for axis in plain}
    for axis, width in {"head_count": "query_width", "key_head_count": "key_width"}.items():
        found[axis] = max(1, sizes.get((width, None), getattr(config, axis) * config.head_size) // found["head_size"])
    return replace(
        config,
        **found,
        family=family_for(family_of(config), bool(counts)).name,
        delta=config.delta and _delta(config.delta, shapes, sizes),
        window=config.window and replace(config.window, layers=tuple({*config.window.layers} & {*layers})),
        ngrams=config.ngrams if TABLE in roles else None,
        shared_width=sizes.get(("shared_width", None), 0),
        layer_count=len(layers),
        expert_count=max(counts.values(), default=0),
        expert_counts=tuple(counts.values()) if len(set(counts.values())) > 1 else (),
        experts_per_token=experts_per_token if counts else 0,
        dense_layers=tuple(layer for layer in layers if counts and layer not in counts),
        router=replace(config.router, biased="router_bias" in roles),
        qk_norm="query_norm" in roles if "query" in roles else config.qk_norm,
        tied_embeddings="head" not in roles,
    )


def config_following(config: ModelConfig, shapes: Shapes, label: Naming, experts_per_token: int | None) -> ModelConfig:
    """All that shapes cannot say stays as in `config`. Where two disagree, the later one is blamed."""
    implied = _implied(config, shapes, label, experts_per_token)
    if experts_per_token is not None:
        implied._check_experts_per_token(experts_per_token)
    needed = weight_shapes(implied)
    for name, shape in needed.items():
        if name not in shapes:
            raise MoejaxError(f"{label(name, shape)} is missing: the other tensors call for one of shape {shape}")
        if shapes[name] != shape:
            raise MoejaxError(
                f"{label(name, shapes[name])} has shape {shapes[name]}, "
                f"where the other tensors call for {label(name, shape)} of shape {shape}"
            )
    for name in shapes.keys() - needed.keys():
        raise MoejaxError(f"{label(name, shapes[name])} has no place beside the other tensors")
    return implied


_NUMPY_KINDS = np.ndarray | np.generic | int | float


class Picked(NamedTuple):
    """In place of new values: these experts of the present tensor, whose packed words are copied."""

    experts: Int[np.ndarray, " count"]


def _floats(label: str, given: Any) -> Any:
    """Checks an array and copies it as floats, since its owner may go on to change or donate it."""
    values = given if isinstance(given, jax.Array) else np.asarray(given if isinstance(given, _NUMPY_KINDS) else None)
    if not jnp.issubdtype(values.dtype, jnp.floating) and values.dtype.kind not in "biu":
        raise MoejaxError(f"{label} takes an array of numbers, or None to remove it, not {given!r:.60}")
    if not is_traced(values) and not (np if isinstance(values, np.ndarray) else jnp).isfinite(values).all():
        raise MoejaxError(f"{label} has NaN or infinite values")
    dtype = jnp.bfloat16 if values.dtype == jnp.bfloat16 and values.ndim > 1 and "lora_" not in label else jnp.float32
    return jnp.array(values, dtype) if isinstance(values, jax.Array) else values.astype(dtype)


def _after(config: ModelConfig, before: Mapping[str, Named], changes: Mapping[str, Any]) -> dict[str, Named]:
    """The tensors after the changes, with the unchanged ones first. Removing a weight removes its adapter too."""
    removed = [label for label, value in changes.items() if value is None]
    for label in removed:
        require_known("the tensor to remove", label, before)
    after = {label: tensor for label, tensor in before.items() if label not in changes and tensor.base not in removed}
    for label, value in changes.items():
        if isinstance(value, Picked):
            after[label] = before[label]._replace(shape=(len(value.experts), *before[label].shape[1:]))
        elif value is not None:
            after[label] = parsed(config, label, value.shape, type_name(value))
    return after


def _shapes(config: ModelConfig, tensors: Mapping[str, Named]) -> dict[WeightName, tuple[int, ...]]:
    shapes: dict[WeightName, tuple[int, ...]] = {}
    for label, tensor in tensors.items():
        if tensor.factor:
            continue
        if (other := shapes.setdefault(tensor.weight, tensor.shape)) != tensor.shape:
            raise MoejaxError(
                f"{label} takes the place of {label_of(config, tensor.weight, other)}; remove that with None"
            )
    return shapes


def _require_fitting_adapters(tensors: Mapping[str, Named]) -> None:
    for label, tensor in tensors.items():
        if not tensor.factor:
            continue
        base = tensor.base
        if missing := [each for each in (base, f"{base}.lora_a", f"{base}.lora_b") if each not in tensors]:
            raise MoejaxError(f"{missing[0]} is missing, and {label} needs it")
        wanted = factor_shapes(tensors[base].shape, tensors[f"{base}.lora_a"].shape[-2])[tensor.factor]
        if tensor.shape != wanted:
            raise MoejaxError(f"{label} has shape {tensor.shape}, where {base} and its lora_a call for {wanted}")


def _packed_types(config: ModelConfig, given: Mapping[WeightName, Any], quantize: str) -> dict[WeightName, str]:
    """Norms and routers stay float."""
    if is_traced(list(given.values())):
        raise MoejaxError("`replace` cannot quantize under jit or grad; `moejax.rounded` gives the same values there")
    matrices = {name: values for name, values in given.items() if is_packable(name[1])}
    tensors = {name: in_memory(label_of(config, name, values.shape), values) for name, values in matrices.items()}
    return fitted(Checkpoint(Path(), config, tensors, frozenset(), None), dict.fromkeys(tensors, type_named(quantize)))


def _partition_for(old: Partition, outline: Outline) -> Partition:
    """On a mesh, matrices and states that no longer divide are replicated."""
    possible = outline.splits(old.kernels.backend, old.splits.devices)
    roles, heads = old.splits.roles & (possible.roles | {"embedding", "head"}), old.splits.recurrent_heads
    return replace(old, splits=replace(old.splits, roles=roles, recurrent_heads=heads and possible.recurrent_heads))


@dataclass(frozen=True)
class _Placing:
    model: Decoder
    old: Mapping[WeightName, Any]
    changes: Mapping[str, Any]
    partition: Partition

    def _picked(self, held: Any, layer: int | None, experts: np.ndarray, expert_map: Any) -> Any:
        if held.ndim < 3:
            return self.partition.replicate(np.asarray(held)[experts])
        if expert_map is not None:
            experts = occupants(
                np.asarray(expert_map), self.partition.splits.devices, np.asarray(self.old[layer, EXPERT_MAP])[experts]
            )
        return jax.tree.map(lambda stack: self.partition.take_experts(stack, experts), held)

    def _kept(self, tensor: Named, spec: WeightSpec) -> Any:
        before, held = self.model.runtime.partition.splits, held_array(self.old[tensor.weight], tensor.factor)
        moves = before.axis(spec.role, len(spec.shape)) != self.partition.splits.axis(spec.role, len(spec.shape))
        if tensor.factor and len(spec.shape) == 2 and (moves or tensor.base in self.changes):
            return self.partition.arrange(spec, held[: tensor.shape[0]], None, tensor.factor)  # its padding may differ
        if moves and is_traced(held):
            raise MoejaxError(f"the new shapes change how the mesh splits {tensor.label}; replace outside jit")
        return self.partition.place(spec, live_tensors(self.model)[tensor.weight].read, None) if moves else held

    def __call__(self, tensor: Named, spec: WeightSpec, expert_map: Any) -> Any:
        if (values := self.changes.get(tensor.label)) is None:
            return self._kept(tensor, spec)
        if isinstance(values, Picked):
            return self._picked(
                held_array(self.old[tensor.weight], tensor.factor), tensor.weight[0], *values, expert_map
            )
        if tensor.factor or spec.type_name == tensor.type_name:
            return self.partition.arrange(spec, values, expert_map, tensor.factor)
        source = in_memory(tensor.label, self.partition.to_host(values) if isinstance(values, jax.Array) else values)
        return self.partition.place(spec, partial(read_as, source, spec.type_name), expert_map)


def _expert_maps(model: Decoder, old: Mapping[WeightName, Any], config: ModelConfig) -> dict[int | None, Any]:
    """A layer keeps its placement while it keeps its number of experts."""
    partition = model.runtime.partition
    if not isinstance(partition, MeshPartition):
        return {}

    def of_layer(layer: int) -> Any:
        if model.config._experts_in(layer) == config._experts_in(layer) and (layer, EXPERT_MAP) in old:
            return old[layer, EXPERT_MAP]
        return partition.replicate(expert_maps(None, 1, config._experts_in(layer), partition.splits.devices)[0])

    return {layer: of_layer(layer) for layer in config.sparse_layers}


def _routing(model: Decoder, config: ModelConfig, experts_per_token: int | None) -> Routing:
    routing = model.routing if experts_per_token is None else replace(model.routing, experts_per_token=None)
    if config.experts_by_layer != model.config.experts_by_layer and not routing.is_one_count:
        raise MoejaxError("this view's routing names experts or layers that the new shapes change; replace, then route")
    routing.require_enough_experts(config)
    return routing


def _dropped_shapes(model: Decoder, shapes: Shapes, expert_counts: Mapping[int, int]) -> dict[WeightName, Shape]:
    """The shapes of weights that swapped modules have dropped but the config calls for, in the layers that remain."""
    held = model.weight_shapes()
    removed = {layer for layer, _ in held} - {layer for layer, _ in shapes}  # the layers that lose their last weights
    counts: dict[Any, int] = dict(expert_counts)
    counts |= {name[0]: shape[0] for name, shape in shapes.items() if len(shape) == 3}

    def following(name: WeightName, shape: Shape) -> Shape:
        by_expert = axes_of(name[1], len(shape) == 3)[0] == "expert_count"
        return (counts.get(name[0], shape[0]), *shape[1:]) if by_expert else shape

    declared = weight_shapes(model.config).items()
    return {name: following(name, shape) for name, shape in declared if name not in held and name[0] not in removed}


def expert_axis_of(node: Any) -> int | None:
    """As a custom parameter declares it: `nnx.Param(values, expert_axis=0)`."""
    return node.get_metadata().get("expert_axis") if isinstance(node, nnx.Variable) else None


def shape_following(node: Any, config: ModelConfig, path: str) -> Shape:
    """The shape that a custom parameter must have in a model of this config."""
    shape, axis, layer = list(value_of(node).shape), expert_axis_of(node), layer_at(path)
    if axis is not None and layer is not None:
        require_integer(f"the expert_axis of {path}", axis, -len(shape), len(shape) - 1)
        shape[axis] = config._experts_in(layer)
    return tuple(shape)


def _custom_values(model: Decoder, config: ModelConfig, given: Mapping[str, Any]) -> dict[str, Any]:
    """Checks new values of custom parameters, and that the others still fit their layers' numbers of experts."""
    values = {}
    for path, node in model.custom_variables().items():
        old, layer = value_of(node), layer_at(path)
        if layer is not None and layer >= config.layer_count:
            continue
        count = 0 if layer is None else model.config._experts_in(layer)
        is_declared = isinstance(node, nnx.Variable) and "expert_axis" in node.get_metadata()
        if count and count in old.shape and not is_declared and count != config._experts_in(layer or 0):
            raise MoejaxError(
                f"{path} has an axis as long as its layer has experts, and their number changes; say which axis "
                "follows them, as in nnx.Param(values, expert_axis=0), or expert_axis=None if none does"
            )
        new = given.get(path, old)
        if path in given and jnp.issubdtype(old.dtype, jnp.floating):
            new = jnp.asarray(_floats(path, new), old.dtype)
        require_shape(path, new, shape_following(node, config, path))
        if path in given:
            values[path] = new
    return model.runtime.partition.replicate(values)


def replaced(
    model: Decoder,
    changes: Mapping[str, Any],
    quantize: str | None = None,
    experts_per_token: int | None = None,
    expert_counts: Mapping[int, int] | None = None,
) -> Decoder:
    """`changes` are arrays, `Picked` or None, by GGUF's names. An adapter keeps its scale, and a new one has 1.

    `expert_counts` are by layer, for any in which custom modules have dropped the weights that would show them.
    """
    if not isinstance(changes, Mapping):
        raise MoejaxError(f"`replace` takes a dict from tensors' names to arrays, not {changes!r:.60}")
    variables, old = model.custom_variables(), model.weights()
    custom = {path: changes[path] for path in variables if path in changes}
    changes = {
        k: v if v is None or isinstance(v, Picked) else _floats(k, v) for k, v in changes.items() if k not in custom
    }
    tensors = _after(model.config, named_tensors(model), changes)
    shapes = _shapes(model.config, tensors)
    shapes = _dropped_shapes(model, shapes, expert_counts or {}) | shapes
    config = config_following(model.config, shapes, partial(label_of, model.config), experts_per_token)
    _require_fitting_adapters(tensors)
    for label, tensor in tensors.items():
        if label in changes and not isinstance(changes[label], Picked):
            changes[label] = from_published(config, tensor.weight[1]).of_array(changes[label], tensor.factor)
    routing, bases = _routing(model, config, experts_per_token), [t for t in tensors.values() if not t.factor]
    types = {tensor.weight: tensor.type_name for tensor in bases}
    if quantize is not None:
        types |= _packed_types(config, {t.weight: changes[t.label] for t in bases if t.label in changes}, quantize)
    outline, expert_map = Outline(config, types), _expert_maps(model, old, config)
    place = _Placing(model, old, changes, _partition_for(model.runtime.partition, outline))

    def placed(tensor: Named) -> Any:
        return place(
            tensor, outline.specs[tensor.weight], expert_map.get(tensor.weight[0]) if len(tensor.shape) == 3 else None
        )

    weights: dict[WeightName, AnyWeight] = {(layer, EXPERT_MAP): row for layer, row in expert_map.items()}
    for tensor in bases:
        weights[tensor.weight] = weight = placed(tensor)
        if f"{tensor.label}.lora_a" in tensors:
            a, b = (placed(tensors[f"{tensor.label}.lora_{factor}"]) for factor in "ab")
            was = old.get(tensor.weight)
            scale = was.update.scale if isinstance(was, AdaptedWeight) else 1.0
            weights[tensor.weight] = AdaptedWeight(weight, LowRank(a, b, scale))
    new = rebuilt(model, runtime_for(config, weights, place.partition, model.runtime.dtype), weights)
    new = new.with_weights({}, _custom_values(model, config, custom)).with_routing(routing)
    for name in weights.keys() - new.weights().keys():
        if name[1] != EXPERT_MAP:
            raise MoejaxError(f"{label_of(config, name, shapes[name])} has no place: a swapped module has dropped it")
    for edit in new.edits:
        checked_layers(config, edit.point, edit.layers)  # which fails now, and not later, if a layer has lost the point
    return new
