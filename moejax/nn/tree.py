"""Walks and maps over a tree of modules. Each keeps whatever it does not know, and none changes its argument."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from moejax.errors import MoejaxError
from moejax.nn.block import Adapted, Block, Holder, Runtime, hold, is_stock, role_of
from moejax.quant import AnyWeight
from moejax.roles import ROLE_AT_PATH

Module = TypeVar("Module", bound=nnx.Module)
_NO_SETTINGS = ("_pytree__", "runtime", "_view", "_swap_id")  # Flax's bookkeeping, and ours


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def _dotted(keys: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator=".")


def _is_holder(node: Any) -> bool:
    return isinstance(node, Holder)


def _is_module(node: Any) -> bool:
    return isinstance(node, nnx.Module) and not isinstance(node, Adapted)


def named_modules(module: nnx.Module, path: str = "") -> Iterator[tuple[str, nnx.Module]]:
    """The module and all those within it, by their dotted paths."""
    yield path, module
    for name, value in vars(module).items():
        if name.startswith(_NO_SETTINGS):
            continue
        if _is_module(value):
            yield from named_modules(value, joined(path, name))
        elif isinstance(value, list | tuple | dict):
            for keys, child in jax.tree.leaves_with_path(value, is_leaf=_is_module):
                if _is_module(child):
                    yield from named_modules(child, joined(path, f"{name}.{_dotted(keys)}"))


def has_custom_code(module: nnx.Module) -> bool:
    """Whether any part of the module is the user's own class or has a patched method."""
    return not all(is_stock(each) or type(each) is nnx.List for _, each in named_modules(module))


def with_attributes(module: Module, **attributes: Any) -> Module:
    """A shallow copy. Assigning to one would not do: under `grad`, Flax takes that for a change to the original."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **attributes)
    return copy


def map_modules(function: Callable[[str, Any], Any], module: Any, path: str = "") -> Any:
    """Each module becomes `function(path, module)`, after those within it have."""

    def visit(keys: tuple[Any, ...], node: Any) -> Any:
        return map_modules(function, node, joined(path, _dotted(keys))) if _is_module(node) else node

    rebuilt = jax.tree.map_with_path(visit, module, is_leaf=lambda n: n is not module and isinstance(n, nnx.Module))
    return function(path, rebuilt)


def bound(module: Module, runtime: Runtime) -> Module:
    """Returns a copy with this runtime in every block."""
    copy = jax.tree.map(lambda array: array, module)
    for _, block in named_modules(copy):
        if isinstance(block, Block):
            vars(block)["runtime"] = runtime
    return copy


def named_variables(module: nnx.Module | nnx.Variable) -> dict[str, Any]:
    """Each `Holder` or bare array, by its path."""
    return {_dotted(keys): node for keys, node in jax.tree.leaves_with_path(module, is_leaf=_is_holder)}


def map_variables(function: Callable[[str, Any], Any], module: Module) -> Module:
    """Each `Holder` or bare array becomes `function(path, node)`."""
    return jax.tree.map_with_path(lambda keys, node: function(_dotted(keys), node), module, is_leaf=_is_holder)


def value_of(node: Any) -> Any:
    return node.get_value() if _is_holder(node) else node


def weights_of(module: nnx.Module) -> dict[str, AnyWeight]:
    """The weights by role, of one layer or of the model without its layers."""
    weights = {}
    for node in jax.tree.leaves(module, is_leaf=_is_holder):
        if (role := role_of(node)) and node.get_value() is not None:
            if role in weights:
                raise MoejaxError(f"a layer holds its {role} weight twice; hold a stock module once, and call it twice")
            weights[role] = node.get_value()
    return weights


def custom_variables(module: nnx.Module) -> dict[str, Any]:
    """The variables and bare arrays that have no role, by their paths."""
    return {path: node for path, node in named_variables(module).items() if not role_of(node)}


def with_values(module: Module, weights: Mapping[str, AnyWeight], custom: Mapping[str, Any]) -> Module:
    """Returns a copy with these weights (by role) and custom parameters (by path). It shares no variables."""

    def updated(path: str, node: Any) -> Any:
        role = role_of(node)
        if role in weights:
            return hold(role, weights[role])
        if path in custom:
            return jax.tree.map(lambda _: custom[path], node)
        return jax.tree.map(lambda array: array, node)

    return map_variables(updated, module)


def with_roles(module: Module) -> Module:
    """For a new layer, or a model without its layers: each weight gets the role that belongs to its path."""

    def named(path: str, node: Any) -> Any:
        return hold(ROLE_AT_PATH[path], value_of(node)) if path in ROLE_AT_PATH else node

    return map_variables(named, module)


def settings_of(module: nnx.Module) -> dict[str, Any]:
    """The module's attributes, with placeholders for its submodules and arrays."""

    def described(value: Any) -> Any:
        if isinstance(value, Holder | jax.Array | np.ndarray):
            return "variable", role_of(value)
        if inspect.isfunction(value):  # a lambda is a new object each time that its module is made
            return value.__code__
        return ("module",) if _is_module(value) else value

    attributes = vars(module).items()
    return {name: described(value) for name, value in attributes if not name.startswith(_NO_SETTINGS)}


def structure_of(module: nnx.Module) -> dict[str, tuple[type, dict[str, Any]]]:
    """Each module's class and settings, by path. Trees with equal structures and values compute the same."""
    return {path: (type(each), settings_of(each)) for path, each in named_modules(module)}
