"""What passes through a layer, by name, inside the compiled step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
from jax import Array
from jaxtyping import Bool, Int32

from moejax.errors import MoejaxError
from moejax.model.points import IN_EXPERTS, ROUTING
from moejax.model.trip import Trip

_KEPT_IN_SIGHT = ("residual", "mlp_in", *ROUTING)


class _OutOfSight(MoejaxError, AttributeError):
    pass


class At(SimpleNamespace):
    """Where an edit is. Once the layer has passed them, it also has `residual`, `mlp_in` and the routing points."""

    layer: Int32[Array, ""]
    ids: Int32[Array, "batch tokens"]
    positions: Int32[Array, "batch tokens"]  # from the start of the sequence, whatever RoPE is given
    mask: Bool[Array, "batch tokens"]  # false on padding
    modality: Int32[Array, "batch tokens"]

    def __getattr__(self, name: str) -> Any:
        raise _OutOfSight(f"at this point `at` has no {name!r}, but only {', '.join(vars(self))}")


jax.tree_util.register_pytree_node(At, lambda at: ([vars(at)], None), lambda _, parts: At(**parts[0]))
Change = tuple[str, Callable[[Array, At], Array]]  # a point, and what is done there


class Observer(NamedTuple):
    function: Callable[["Activations"], Any]  # called after each layer; gives any pytree, or None
    opens_experts: bool = False  # which then run unfused


NOTHING = Observer(lambda seen: None)


class Activations(dict[str, Array]):
    """Of one layer, at the `POINTS`, and at the other inputs of matrices. One that nothing reads costs nothing."""

    def __init__(self, layer: Int32[Array, ""], trip: Trip, changes: Sequence[Change], opens_experts: bool) -> None:
        self._layer, self._trip, self._changes = layer, trip, changes
        self.real, self.modalities = trip.real, trip.modalities
        self.opens_experts = opens_experts or any(point in IN_EXPERTS for point, _ in changes)

    def _at(self) -> At:
        trip, passed = self._trip, {point: self[point] for point in _KEPT_IN_SIGHT if point in self}
        return At(
            layer=self._layer, ids=trip.ids, positions=trip.positions, mask=self.real, modality=trip.modality, **passed
        )

    def __call__(self, point: str, value: Array) -> Array:
        """A layer goes on with what this returns, and never with what it gave."""
        for change in (change for own, change in self._changes if own == point):
            value = change(value, self._at())
        self[point] = value
        return value


@dataclass(frozen=True)
class _Recording:
    points: tuple[str, ...]

    def __call__(self, seen: Activations) -> dict[str, Array]:
        return {point: seen[point] for point in self.points if point in seen}


def recording(points: tuple[str, ...]) -> Observer:
    return Observer(_Recording(points), any(point in IN_EXPERTS for point in points)) if points else NOTHING
