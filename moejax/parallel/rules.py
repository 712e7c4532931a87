"""The sharding rules: what is split over which axis, and how. Nothing here needs a device."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from moejax.quant import FORMATS, TileLayout
from moejax.quant.layouts import SPAN

ROWS, COLUMNS = 0, 1
_AXES = {
    "embedding": ROWS, "head": ROWS,
    "query": ROWS, "key": ROWS, "value": ROWS, "output": COLUMNS,
    "delta_channels": ROWS, "delta_gate": ROWS, "delta_output": COLUMNS,
    "gate": ROWS, "up": ROWS, "down": COLUMNS,
}  # fmt: skip
_VOCABULARY = ("embedding", "head")
FEWEST_TOKENS_TO_EXCHANGE = 32  # in a sequence. Below this, a sum costs less than two trips


def sequences_per_device(batch: int, data: int) -> int:
    """A batch that the `data` axis does not divide is replicated."""
    return batch if batch % data else batch // data


class WeightSpec(NamedTuple):
    role: str
    type_name: str
    shape: tuple[int, ...]


class Part(NamedTuple):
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
        cls, devices: int, heads: int, key_heads: int, weights: Iterable[WeightSpec], layout: TileLayout | None
    ) -> "Splits":
        rules = cls(devices, frozenset(_AXES), layout.tile_rows if layout else 1)
        uneven = {weight.role for weight in weights if len(weight.shape) == 2 and not rules._divides(weight)}
        # A device's query heads must use whole key heads, or else share one.
        if heads % devices or (key_heads % devices and devices % key_heads) or uneven & {"query", "output"}:
            uneven |= {"query", "key", "output"}
        if key_heads % devices or uneven & {"key", "value"}:
            uneven |= {"key", "value"}
        if uneven & {"gate", "up", "down"}:
            uneven |= {"gate", "up", "down"}
        return cls(devices, rules.roles - uneven, rules.tile_rows)

    def _unit(self, weight: WeightSpec, axis: int) -> int:
        """Packed matrices part between tiles and between spans, and so never inside a block."""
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

    def parts(self, weight: WeightSpec, slots: Int[np.ndarray, " experts"] | None) -> list[Part] | None:
        """For each device in turn, or None if the weight is replicated."""
        if (axis := self.axis(weight.role, len(weight.shape))) is None:
            return None
        held, each = np.full(self.devices * self.share(weight)[axis], -1), np.arange(weight.shape[axis])
        held[each if slots is None else slots] = each
        return [Part(axis, indices) for indices in np.split(held, self.devices)]

    @property
    def heads(self) -> bool:
        return "query" in self.roles

    def splits_state(self, recurrent: bool) -> bool:
        return self.recurrent_heads if recurrent else self.heads

    def cached_heads(self, key_heads: int) -> int:
        """On all devices together. With more devices than key heads, each caches a copy of the one that it uses."""
        return max(key_heads, self.devices) if self.heads else key_heads
