"""Giving a tree of modules its values, and putting the user's own modules into it."""

import itertools
import zlib
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Float32

from moejax.decoder.decoder import Decoder, declared_model, path_of
from moejax.errors import MoejaxError, matching
from moejax.nn.block import Runtime, role_of
from moejax.nn.cache import cache_dtype
from moejax.nn.config import ModelConfig
from moejax.nn.moe import Experts
from moejax.nn.tree import (
    bound,
    custom_variables,
    map_modules,
    named_modules,
    named_variables,
    settings_of,
    structure_of,
    value_of,
    with_attributes,
)
from moejax.parallel import Part, Partition
from moejax.quant import AnyWeight, PackedWeight
from moejax.quant.adapted import base_of
from moejax.roles import Shape, WeightName

Weights = Mapping[WeightName, AnyWeight]
Make = Callable[[Any], nnx.Module]
_swap_ids = itertools.count(1)


def first_values(name: str, length: int) -> Float32[np.ndarray, " length"]:
    """Of a weight with one axis, by its role or path. The delta rule's heads remember from one token to hundreds."""
    if name.endswith("rate"):
        return -np.geomspace(0.004, 4, length, dtype=np.float32)
    return np.full(length, not name.endswith("bias"), np.float32)


def random_weight(seed: int, name: WeightName, shape: Shape, part: Part | None = None) -> Float32[np.ndarray, "..."]:
    """Matrices are normal with deviation 0.02, as in transformers."""
    if len(shape) == 1:
        return first_values(name[1], *shape)

    def matrix(index: int) -> np.ndarray:
        rng = np.random.default_rng([seed, zlib.crc32(repr(name).encode()), index])
        return 0.02 * rng.standard_normal(shape[-2:], np.float32)

    if len(shape) == 2:
        return matrix(0).take(part.indices, part.axis) if part else matrix(0)
    experts = part.indices if part else range(shape[0])
    return np.stack([matrix(expert) if expert >= 0 else np.zeros(shape[1:], np.float32) for expert in experts])


def runtime_for(config: ModelConfig, weights: Weights, partition: Partition, dtype: DTypeLike) -> Runtime:
    packed = any(isinstance(base_of(weight), PackedWeight) for weight in weights.values())
    return Runtime(config, partition, jnp.dtype(dtype), cache_dtype(partition.kernels.backend, packed, dtype))


def _with_custom_values(model: Decoder, runtime: Runtime, seed: int) -> Decoder:
    """Custom parameters go to the devices, and those that are only declared are drawn at random."""
    values = {}
    for path, node in model.custom_variables().items():
        value = value_of(node)
        if isinstance(value, jax.ShapeDtypeStruct):
            value = random_weight(seed, (None, path), value.shape)
        if not isinstance(value, jax.Array | np.ndarray | np.generic | Number):
            raise MoejaxError(f"{path} must be an array, not {value!r:.60}")
        values[path] = jnp.array(value, jnp.asarray(value).dtype)  # a copy, and never of a weak type
    return bound(model.with_weights({}, runtime.partition.replicate(values)), runtime)


def _require_named_experts(model: Decoder) -> None:
    for path, module in named_modules(model):
        if isinstance(module, Experts) and not all(map(role_of, (module.gate_proj, module.up_proj, module.down_proj))):
            raise MoejaxError(
                f"{path} has experts of its own. A family's must be at mlp.experts; `replace` adds or changes experts"
            )


def build(kind: type[Decoder], runtime: Runtime, weights: Weights, seed: int = 0) -> Decoder:
    """A family's tree, filled with these weights."""
    declared = declared_model(kind, runtime.config)
    _require_named_experts(declared)
    return _with_custom_values(declared.with_weights(weights), runtime, seed)


def _described(module: nnx.Module) -> str:
    settings = {} if type(module).__module__.startswith("flax.") else settings_of(module)
    plain = [f"{name}={value!r}" for name, value in sorted(settings.items()) if isinstance(value, Number | str)]
    return type(module).__name__ + (f"({', '.join(plain)})" if plain else "")


def custom_modules(model: Decoder) -> dict[str, str]:
    """By path, the class and the plain settings of each module that is not as the family makes it."""
    declared, found = structure_of(declared_model(type(model), model.config)), {}
    for path, module in named_modules(model):
        if path in declared:
            is_custom = (type(module), settings_of(module)) != declared[path]
        else:  # a stock block that has only been wrapped is none
            is_custom = not type(module).__module__.startswith("moejax.")
        if is_custom:
            found[path] = _described(module)
    return found


def listed(modules: Mapping[str, str]) -> str:
    """For a message."""
    shown = [f"{description} at {path or 'the top'}" for path, description in list(modules.items())[:3]]
    return ", ".join(shown) + (f" and {len(modules) - 3} more" if len(modules) > 3 else "")


def rebuilt(model: Decoder, runtime: Runtime, weights: Weights) -> Decoder:
    """For another config or other weights. A part keeps its custom modules, if the family's own would be as before."""
    old, new = (declared_model(type(model), config).parts() for config in (model.config, runtime.config))
    parts, stock = model.parts(), dict(new)
    for index in new.keys() & old.keys():
        if new[index] is old[index] or structure_of(new[index]) == structure_of(old[index]):
            stock[index] = parts[index]
        elif structure_of(parts[index]) != structure_of(old[index]) or custom_variables(old[index]):
            raise MoejaxError(
                f"the new tensors change how {path_of(index) or 'the model'} is built, and it has modules or "
                "parameters of your own; replace first, and then swap"
            )
    return _with_custom_values(model.with_parts(stock).with_weights(weights), runtime, seed=0)


def _require_no_shared_parameters(model: Decoder) -> None:
    """In a pytree each place has its own copy, so training would pull them apart."""
    first_paths: dict[int, str] = {}
    for path, node in named_variables(model).items():
        if isinstance(node, nnx.Param) and (first := first_paths.setdefault(id(node), path)) != path:
            raise MoejaxError(f"{first} and {path} are one parameter; give each module its own, as `nnx.clone` does")


def swapped(model: Decoder, pattern: str, make: Make) -> Decoder:
    """Each module whose path matches becomes `make(module)`. Those within it have been swapped by then."""
    if not callable(make):
        raise MoejaxError(f"`swap` takes a function or class that makes a module from the old one, not {make!r:.60}")
    paths = [path for path, module in named_modules(model) if path and type(module) is not nnx.List]
    chosen = set(matching(pattern, paths, "module"))

    def swap(path: str, module: nnx.Module) -> nnx.Module:
        new = make(module) if path in chosen else module
        if not isinstance(new, nnx.Module):
            raise MoejaxError(f"what takes the place of {path} must be an nnx.Module, not {new!r:.60}")
        return new

    new = map_modules(swap, model.with_weights({}))  # a copy, which `make` is free to change
    _require_no_shared_parameters(new)
    _require_named_experts(new)
    before = model.weights()
    for (layer, role), weight in new.weights().items():
        if (layer, role) not in before or weight.shape != before[layer, role].shape:
            raise MoejaxError(f"in {path_of(layer) or 'the model'}, `swap` cannot add or reshape the {role} weight")
    return with_attributes(_with_custom_values(new, model.runtime, seed=0), _swap_id=next(_swap_ids))
