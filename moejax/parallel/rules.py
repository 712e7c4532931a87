"""The sharding rules: what is split over which axis, and how. Nothing here needs a device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from moejax.quant import FORMATS, TileLayout
from moejax.quant.layouts import SPAN
from moejax.roles import ROLES, is_matrix

ROWS, COLUMNS = 0, 1
# The one table from a matrix's logical axes to the mesh: these are split over `expert`.
_SPLIT = (
    "vocabulary_size",
    "gated_query_width",
    "query_width",
    "key_width",
    "expanded_width",
    "channel_count",
    "delta_width",
    "dense_width",
)
_AXES = {
    name: index
    for name, role in ROLES.items()
    for index, axis in enumerate(role.axes)
    if is_matrix(name) and axis in _SPLIT
}
_BY_QUERY_HEAD = {"query", "query_up", "latent_up", "output"}
_VOCABULARY = ("embedding", "head")
FEWEST_TOKENS_TO_EXCHANGE = 32  # in a sequence. Below this, a sum costs less than two exchanges


def sequences_per_device(batch: int, data: int) -> int:
    """A batch that the `data` axis does not divide is replicated."""
    return batch if batch % data else batch // data


def data_axis(share: Sequence[int], data: int) -> int | None:
    """The axis along which training splits a device's share of a parameter over `data`. Vectors are not split."""
    even = [axis for axis, size in enumerate(share) if size % data == 0]
    return max(even, key=share.__getitem__) if even and len(share) > 1 and data > 1 else None


class WeightSpec(NamedTuple):
    role: str
    type_name: str
    shape: tuple[int, ...]


class Shard(NamedTuple):
    """What one device holds of a weight."""

    axis: int
    indices: Int[np.ndarray, " share"]  # -1 stands for zeros


@dataclass(frozen=True)
class Splits:
    """Experts are always split. Matrices are if their role is named here, and all else is replicated."""

    devices: int = 1
    roles: frozenset[str] = frozenset()
    tile_rows: int = 1
    recurrent_heads: bool = False  # whether the delta rule's key heads are split, whatever its matrices are

    @classmethod
    def choose(
        cls,
        devices: int,
        heads: int,
        key_heads: int,
        recurrent_heads: int | None,
        weights: Iterable[WeightSpec],
        layout: TileLayout | None,
    ) -> "Splits":
        rules = cls(devices, frozenset(_AXES), layout.tile_rows if layout else 1)
        uneven = {weight.role for weight in weights if len(weight.shape) == 2 and not rules._divides(weight)}
        # A device's query heads must use whole key heads, or else share one.
        if heads % devices or (key_heads % devices and devices % key_heads) or uneven & _BY_QUERY_HEAD:
            uneven |= {"key", *_BY_QUERY_HEAD}
        if key_heads % devices or uneven & {"key", "value"}:
            uneven |= {"key", "value"}
        if uneven & {"gate", "up", "down"}:
            uneven |= {"gate", "up", "down"}
        return cls(
            devices, rules.roles - uneven, rules.tile_rows, bool(recurrent_heads and recurrent_heads % devices == 0)
        )

    def _unit(self, weight: WeightSpec, axis: int) -> int:
        """A packed matrix is split only between tiles or between spans, and so never inside a block."""
        return (self.tile_rows, SPAN)[axis] if weight.type_name in FORMATS and len(weight.shape) == 2 else 1

    def _divides(self, weight: WeightSpec) -> bool:
        """A packed vocabulary is padded to fit. A float one is trained, so it keeps its shape."""
        axis = self.axis(weight.role, len(weight.shape))
        if axis is None or (weight.role in _VOCABULARY and weight.type_name in FORMATS):
            return True
        return weight.shape[axis] % (self.devices * self._unit(weight, axis)) == 0

    def axis(self, role: str, ndim: int) -> int | None:
        if ndim == 3:
            return 0
        return _AXES[role] if role in self.roles else None

    def share(self, weight: WeightSpec) -> tuple[int, ...]:
        """The shape on one device."""
        shape = list(weight.shape)
        if (axis := self.axis(weight.role, len(shape))) is not None:
            unit = self._unit(weight, axis)
            shape[axis] = -(-shape[axis] // (self.devices * unit)) * unit
        return tuple(shape)

    def parts(self, weight: WeightSpec, expert_map: Int[np.ndarray, " experts"] | None) -> list[Shard] | None:
        """Each device's shard, in order, or None if the weight is replicated."""
        if (axis := self.axis(weight.role, len(weight.shape))) is None:
            return None
        held, each = np.full(self.devices * self.share(weight)[axis], -1), np.arange(weight.shape[axis])
        held[each if expert_map is None else expert_map] = each
        return [Shard(axis, indices) for indices in np.split(held, self.devices)]

    @property
    def heads(self) -> bool:
        return "query" in self.roles

    def splits_state(self, recurrent: bool) -> bool:
        return self.recurrent_heads if recurrent else self.heads

    def cached_heads(self, key_heads: int) -> int:
        """The key heads cached on all devices together. If devices outnumber them, each caches the one that it uses."""
        return max(key_heads, self.devices) if self.heads else key_heads
