"""Giving a tree of modules its values, and putting the user's own modules into it."""

import inspect
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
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
from moejax.kernels import Kernels
from moejax.nn.block import Runtime, is_built_in, is_stock, role_of
from moejax.nn.cache import cache_dtype
from moejax.nn.config import ModelConfig
from moejax.nn.moe import Experts
from moejax.nn.tree import (
    bound,
    custom_variables,
    joined,
    map_modules,
    named_modules,
    named_variables,
    settings_of,
    structure_of,
    value_of,
    with_attributes,
    with_values,
)
from moejax.parallel import Partition, Shard
from moejax.quant import FORMATS, AnyWeight
from moejax.quant.adapted import base_of
from moejax.quant.packed import offloaded_in, type_name
from moejax.roles import Shape, WeightName

Weights = Mapping[WeightName, AnyWeight]
Make = Callable[[Any], nnx.Module]
_swap_ids = itertools.count(1)


def first_values(name: str, length: int) -> Float32[np.ndarray, " length"]:
    """Initial values for a vector, by its role or path. The delta rule's heads remember 1 to hundreds of tokens."""
    if name.endswith("rate"):
        return -np.geomspace(0.004, 4, length, dtype=np.float32)
    return np.full(length, not name.endswith("bias"), np.float32)


def initial_values(seed: int, name: WeightName, shape: Shape, part: Shard | None = None) -> Float32[np.ndarray, "..."]:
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


def default_dtype(kernels: Kernels) -> DTypeLike:
    return jnp.float32 if kernels.target.device.platform == "cpu" else jnp.bfloat16


def has_packed(weights: Weights) -> bool:
    return any(type_name(base_of(weight)) in FORMATS for weight in weights.values())


def runtime_for(config: ModelConfig, weights: Weights, partition: Partition, dtype: DTypeLike) -> Runtime:
    packed = has_packed(weights)
    from_disk = any(
        store.reads_from_disk for store in {weight.store for weight in offloaded_in(list(weights.values()))}
    )
    return Runtime(
        config, partition, jnp.dtype(dtype), cache_dtype(partition.kernels.backend, packed, dtype), from_disk
    )


def _with_custom_values(model: Decoder, runtime: Runtime, seed: int) -> Decoder:
    """Custom parameters go to the devices, and those that are only declared are drawn at random."""
    values = {}
    for path, node in model.custom_variables().items():
        value = value_of(node)
        if isinstance(value, jax.ShapeDtypeStruct):
            value = initial_values(seed, (None, path), value.shape)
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


def build(
    model_class: type[Decoder],
    runtime: Runtime,
    weights: Weights,
    seed: int = 0,
    custom: Mapping[str, Any] | None = None,
) -> Decoder:
    """A family's tree, filled with these weights and custom parameters."""
    declared = declared_model(model_class, runtime.config)
    _require_named_experts(declared)
    return _with_custom_values(declared.with_weights(weights, custom), runtime, seed)


def _described(module: nnx.Module) -> str:
    """Flax's own whole numbers are sizes, which the parameters show, and which pruning may change."""
    plain_types = float | bool | str if type(module).__module__.startswith("flax.") else Number | str
    plain = [
        f"{name}={value!r}" for name, value in sorted(settings_of(module).items()) if isinstance(value, plain_types)
    ]
    return type(module).__name__ + (f"({', '.join(plain)})" if plain else "")


def custom_modules(model: Decoder) -> dict[str, str]:
    """By path, the class and the plain settings of each module that is not as the family makes it."""
    declared_parts, found = declared_model(type(model), model.config).parts(), {}
    for index, part in model.parts().items():
        declared = structure_of(declared_parts[index]) if index in declared_parts else {}
        for path, module in named_modules(part):
            own = type(module), settings_of(module)
            is_as_declared = own == declared[path] if path in declared else own in declared.values()  # it is wrapped
            if is_built_in(type(module)) and not is_stock(module):
                found[joined(path_of(index), path)] = f"a patched {_described(module)}"
            elif not is_as_declared:
                found[joined(path_of(index), path)] = _described(module)
    return found


def listed(modules: Mapping[str, str]) -> str:
    """Describes the first few of these modules, for an error message."""
    shown = [f"{description} at {path or 'the top'}" for path, description in list(modules.items())[:3]]
    return ", ".join(shown) + (f" and {len(modules) - 3} more" if len(modules) > 3 else "")


def rebuilt(model: Decoder, runtime: Runtime, weights: Weights) -> Decoder:
    """Rebuilds the model for a new config or weights. A part keeps its custom modules if its stock ones stay alike."""
    old, new = (declared_model(type(model), config).parts() for config in (model.config, runtime.config))
    parts, chosen = model.parts(), dict(new)
    for index in new.keys() & old.keys():
        own, before = parts[index], structure_of(old[index])
        values = {path: value_of(node) for path, node in custom_variables(own).items()}
        if structure_of(own) == before and values.keys() == custom_variables(new[index]).keys():
            chosen[index] = with_values(new[index], {}, values)
        elif structure_of(new[index]) == before:
            chosen[index] = own
        else:
            raise MoejaxError(
                f"the new tensors change how {path_of(index) or 'the model'} is built, and it has modules or "
                "parameters of your own; replace first, and then swap"
            )
    return _with_custom_values(model.with_parts(chosen).with_weights(weights), runtime, seed=0)


def _closed_over(value: Any, depth: int = 4) -> Iterator[Any]:
    """A static attribute or a method, and all that it keeps hold of."""
    yield value
    held: list[Any] = []
    if inspect.ismethod(value):
        held = [value.__self__]
    elif inspect.isfunction(value):
        held = list(value.__defaults__ or ())
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # the name has no value yet
                held.append(cell.cell_contents)
    elif isinstance(value, partial):
        held = [value.func, *value.args, *value.keywords.values()]
    for each in held if depth else ():
        yield from _closed_over(each, depth - 1)


def _require_no_hidden_weights(model: Decoder) -> None:
    """What a function closes over is no part of the tree, and would stay behind as the model is trained or saved."""
    in_tree = set(map(id, named_variables(model).values()))
    for path, module in named_modules(model):
        if is_stock(module):
            continue
        methods = (method for name, method in vars(type(module)).items() if name != "__init__")
        functions = filter(callable, [*vars(module).values(), *methods])
        for function in (each for each in functions if not isinstance(each, nnx.Module | nnx.Variable | type)):
            for held in _closed_over(function):
                variables = named_variables(held).values() if isinstance(held, nnx.Module | nnx.Variable) else ()
                if any(role_of(variable) or id(variable) in in_tree for variable in variables):
                    raise MoejaxError(
                        f"a function in {path} keeps hold of a {type(held).__name__}, whose weights would then be "
                        "neither trained nor saved; make that an attribute, and reach it through `self` as it runs"
                    )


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
    _require_no_hidden_weights(new)
    _require_named_experts(new)
    before = model.weights()
    for (layer, role), weight in new.weights().items():
        if (layer, role) not in before or weight.shape != before[layer, role].shape:
            raise MoejaxError(f"in {path_of(layer) or 'the model'}, `swap` cannot add or reshape the {role} weight")
    return with_attributes(_with_custom_values(new, model.runtime, seed=0), _swap_id=next(_swap_ids))
