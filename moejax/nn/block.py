"""What all blocks share: how they hold weights, and how they reach the kernels."""

import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float32

from moejax.errors import MoejaxError
from moejax.kernels import Kernels
from moejax.kernels.formulas import Formulas
from moejax.nn.config import ModelConfig
from moejax.parallel import Partition
from moejax.quant import AdaptedWeight, AnyWeight, LowRank
from moejax.quant.packed import is_array
from moejax.roles import EXPERT_MAP

Hidden = Float32[Array, "batch tokens hidden"]
# The methods of moejax's own blocks, including inherited ones, from before anyone could patch them.
_STOCK_METHODS: dict[type, dict[str, object]] = {}


@dataclass(frozen=True)
class Runtime:
    """Where and how a model runs. All its blocks have the same one."""

    config: ModelConfig
    partition: Partition  # runs the heavy operations, on one device or on a mesh
    dtype: Any  # of the activations that enter a product. The residual stream, norms and routers are always float32
    cache_dtype: Any
    reads_from_disk: bool = False  # some of its experts

    @property
    def kernels(self) -> Kernels:
        return self.partition.kernels

    @property
    def formulas(self) -> Formulas:
        return self.partition.formulas


class Block(nnx.Module):
    """A Flax module whose constructor only declares its weights. `load`, `init` or `swap` gives them their values."""

    @cached_property
    def runtime(self) -> Runtime:
        """`load`, `init` or `swap` sets this together with the weights' values."""
        raise MoejaxError(f"this {type(self).__name__} has no weights yet; put a new block into a model with `lm.swap`")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if is_built_in(cls):
            methods = {name: value for name, value in vars(cls).items() if inspect.isfunction(value)}
            _STOCK_METHODS[cls] = _STOCK_METHODS.get(cls.__mro__[1], {}) | methods

    def _summary(self) -> Any:
        from moejax.nn.summary import Summary, weights_in  # which imports this file

        return Summary.of(self, weights_in(self))

    def __repr__(self) -> str:
        """Flax's own would list every layer, and count a packed weight's words as its parameters."""
        return str(self._summary().text())

    def __str__(self) -> str:
        return repr(self)

    def _repr_html_(self) -> str:
        return str(self._summary().html())

    @classmethod
    def from_module(cls, module: nnx.Module) -> Self:
        """Makes a block of this class with another's attributes, so that a subclass can replace a stock block."""
        block = object.__new__(cls)
        vars(block).update(vars(module))
        return block


def is_built_in(module_class: type) -> bool:
    """Whether moejax defines the class, though the user may have patched it since."""
    return module_class.__module__.startswith("moejax.")


def is_stock(module: nnx.Module) -> bool:
    """Whether it computes just what moejax's source says, so that a fused kernel may stand in for it."""
    methods = _STOCK_METHODS.get(type(module))
    if methods is None:
        return False
    return all(name not in vars(module) and getattr(type(module), name, None) is methods[name] for name in methods)


def declare_weight(*shape: int) -> nnx.Param:
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


class Packed(nnx.Variable):
    """Holds a packed or offloaded weight. It is not a `Param`, so gradients and optimizers leave it alone."""


class Adapted(nnx.Module):
    """Holds a weight with its LoRA adapter. The kernels add the update, so no block needs to know of it."""

    def __init__(self, role: str, weight: AdaptedWeight) -> None:
        self.base = hold(role, weight.base)
        self.a = nnx.LoRAParam(weight.update.a)
        self.b = nnx.LoRAParam(weight.update.b)
        self.scale = weight.update.scale

    @property
    def shape(self) -> tuple[int, ...]:
        return self.get_value().shape

    def get_value(self) -> AdaptedWeight:
        return AdaptedWeight(self.base.get_value(), LowRank(self.a.get_value(), self.b.get_value(), self.scale))


Holder = nnx.Variable | Adapted  # each gives its weight from `get_value`


def hold(role: str, weight: AnyWeight) -> Any:
    """A `Holder` that remembers the weight's role, wherever in its layer it may be moved."""
    if isinstance(weight, AdaptedWeight):
        return Adapted(role, weight)
    if not is_array(weight):
        return Packed(weight, role=role)
    if role in ("router_bias", EXPERT_MAP):  # which have no gradients
        return nnx.Variable(weight, role=role)
    return nnx.Param(weight, role=role)


def role_of(node: Any) -> str:
    """The weight's role, or an empty string for a custom parameter."""
    if isinstance(node, Adapted):
        return role_of(node.base)
    return node.get_metadata().get("role", "") if isinstance(node, nnx.Variable) else ""


def by_role(*holders: Holder) -> dict[str, AnyWeight]:
    """The weights by their roles, which is how a `Partition` takes them."""
    return {role_of(holder): holder.get_value() for holder in holders}
