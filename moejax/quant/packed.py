"""A quantized matrix, or stack of matrices, as a pytree with an ordinary shape."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Float32, Int32, UInt8
from numpy.typing import DTypeLike

from moejax.quant.blocks import BlockFormat
from moejax.quant.formats import FORMATS
from moejax.quant.layouts import TileLayout, plane_shapes

Shape = tuple[int, ...]
FLOAT_TYPES = {"F32": jnp.dtype(jnp.float32), "F16": jnp.dtype(jnp.float16), "BF16": jnp.dtype(jnp.bfloat16)}
EXTRAS = {"multipliers": "F32", "column_order": "I32"}  # the arrays that a packed weight may have beside its planes


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedWeight:
    """Experts lead in every plane, so indexing the leaves indexes the experts.

    With no layout there is one plane, the file's bytes: uint8 [*experts, rows, row bytes].
    With one they hold the codes and the other fields: see `layouts.plane_shapes`.
    """

    planes: tuple[Array, ...]
    format: BlockFormat = field(metadata={"static": True})
    rows: int = field(metadata={"static": True})
    columns: int = field(metadata={"static": True})
    layout: TileLayout | None = field(default=None, metadata={"static": True})
    multipliers: Float32[Array, "*experts"] | None = None  # of whole matrices, as NVFP4 has
    column_order: Int32[Array, "*experts columns"] | None = None  # which of the matrix's each packed column is

    @classmethod
    def from_bytes(cls, data: UInt8[Array, "*experts rows bytes"], block_format: BlockFormat) -> "PackedWeight":
        columns = data.shape[-1] // block_format.block_bytes * block_format.block_size
        return cls((data,), block_format, data.shape[-2], columns)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.planes[-1].shape[: -4 if self.layout else -2], self.rows, self.columns)

    @property
    def ndim(self) -> int:
        return len(self.shape)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OffloadedWeight:
    """Stands for a stack of experts that is not on the device. Its `store` has them, packed or as floats.

    As in a `PackedWeight`, indexing the leaves indexes the experts.
    """

    numbers: Int32[Array, " experts"]  # by which the store knows them
    store: Any = field(metadata={"static": True})  # an `ExpertStore`
    role: str = field(metadata={"static": True})
    type_name: str = field(metadata={"static": True})
    rows: int = field(metadata={"static": True})
    columns: int = field(metadata={"static": True})
    multipliers: Float32[Array, " experts"] | None = None
    column_order: Int32[Array, "experts columns"] | None = None

    ndim: ClassVar[int] = 3

    def __post_init__(self) -> None:
        if isinstance(self.numbers, Array) and not isinstance(self.numbers, jax.core.Tracer):
            self.store.keep_for(self.numbers)

    @property
    def shape(self) -> Shape:
        return self.numbers.shape[0], self.rows, self.columns


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DiskTable:
    """Stands for a table that stays in its file. Its `source` gives the bytes of any rows, as the file has them."""

    source: Any = field(metadata={"static": True})  # a `TableSource`
    type_name: str = field(metadata={"static": True})
    shape: Shape = field(metadata={"static": True})
    ndim: ClassVar[int] = 2


def needs_the_host(tree: Any) -> bool:
    """Whether running it calls back into Python, for offloaded experts or for a table's rows."""
    kinds = OffloadedWeight | DiskTable
    return any(isinstance(node, kinds) for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kinds)))


def offloaded_in(tree: Any) -> list[OffloadedWeight]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, OffloadedWeight))
    return [node for node in nodes if isinstance(node, OffloadedWeight)]


def share_a_store(weights: Sequence[Any]) -> bool:
    """Whether the weights are all in one store, or all on the device. Only then can one kernel take them."""
    return len({getattr(weight, "store", None) for weight in weights}) == 1


# In a model's tree an `OffloadedWeight` may take the place of a stack. No device's kernel is ever given one.
Weight: TypeAlias = PackedWeight | Float[Array, "*experts rows columns"]


def type_name(weight: Weight) -> str:
    """The weight's type, as GGUF names it."""
    if isinstance(weight, PackedWeight):
        return weight.format.name
    if isinstance(weight, OffloadedWeight | DiskTable):
        return weight.type_name
    return weight.dtype.name.replace("bfloat", "BF").replace("float", "F")


def is_array(weight: Weight) -> bool:
    """Whether the weight is a plain array of floats. Only such a weight has a gradient."""
    return not isinstance(weight, PackedWeight | OffloadedWeight | DiskTable)


def extras_of(weight: Weight) -> dict[str, Array]:
    return {name: array for name in EXTRAS if (array := getattr(weight, name, None)) is not None}


def described(type_name: str, extras: Iterable[str]) -> str:
    words = {"multipliers": "a scale for each matrix", "column_order": "reordered columns"}
    return " with ".join([type_name, *(words[name] for name in extras)])


def without_extras(weight: Weight) -> Weight:
    """The weight as kernels take it, with no multipliers and no order of columns."""
    return weight if is_array(weight) else replace(weight, multipliers=None, column_order=None)  # type: ignore[type-var]


def in_matrix_order(values: Float[Array, "*experts rows columns"], order: Int32[Array, "*experts columns"]) -> Array:
    return jnp.take_along_axis(values, jnp.argsort(order)[..., None, :], axis=-1)


def stored_bytes(type_name: str, shape: Sequence[int], layout: TileLayout | None = None) -> int:
    if type_name in FLOAT_TYPES:
        return math.prod(shape) * FLOAT_TYPES[type_name].itemsize
    block_format = FORMATS[type_name]
    if layout is None:
        return math.prod(shape[:-1]) * -(-shape[-1] // block_format.block_size) * block_format.block_bytes
    return 4 * math.prod(shape[:-2]) * sum(map(math.prod, plane_shapes(block_format, layout, *shape[-2:])))


def weight_of(type_name: str, shape: Shape, layout: TileLayout | None, make: Callable[[Shape, Any], Any]) -> Weight:
    """Builds a weight whose arrays are each `make(shape, dtype)`."""
    if type_name in FLOAT_TYPES:
        return make(shape, FLOAT_TYPES[type_name])
    block_format = FORMATS[type_name]
    if layout is None:
        planes = [make((*shape[:-1], stored_bytes(type_name, shape[-1:])), np.uint8)]
    else:
        planes = [make(shape[:-2] + plane, np.uint32) for plane in plane_shapes(block_format, layout, *shape[-2:])]
    return PackedWeight(tuple(planes), block_format, shape[-2], shape[-1], layout)


def wrong_layout(weights: Sequence[Weight], layout: TileLayout) -> str | None:
    """A backend's reason to decline weights that were loaded for another."""
    for weight in weights:
        if isinstance(weight, PackedWeight) and weight.layout != layout:
            return f"a {weight.format.name} weight is not in the {layout.name} layout"
    return None


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike, boundary: int = 64) -> np.ndarray:
    """Allocates aligned host memory. JAX on a CPU adopts an array aligned to 64 bytes without copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + boundary, np.uint8)
    start = -memory.ctypes.data % boundary
    return memory[start : start + size].view(dtype).reshape(shape)
