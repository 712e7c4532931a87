"""What a layer is given beside its input: the batch, its part of the cache, and the hooks at its points."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
from jax import Array
from jaxtyping import Bool, Int32

from moejax.errors import MoejaxError
from moejax.kernels.formulas import XLA, Formulas
from moejax.nn.batch import Batch
from moejax.nn.cache import Mixer, MixerState
from moejax.nn.points import IN_EXPERTS, ROUTING

_SHOWN_TO_HOOKS = ("residual", "mlp_in", *ROUTING)


class _NotYetPassed(MoejaxError, AttributeError):
    pass


class At(SimpleNamespace):
    """Where an edit is. Once the layer has passed them, it also has `residual`, `mlp_in` and the routing points."""

    layer: Int32[Array, ""]
    ids: Int32[Array, "batch tokens"]
    positions: Int32[Array, "batch tokens"]  # from the start of the sequence, whatever RoPE is given
    mask: Bool[Array, "batch tokens"]  # false on padding
    modality: Int32[Array, "batch tokens"]

    def __getattr__(self, name: str) -> Any:
        raise _NotYetPassed(f"at this point `at` has no {name!r}, but only {', '.join(vars(self))}")


jax.tree_util.register_pytree_node(At, lambda at: ([vars(at)], None), lambda _, parts: At(**parts[0]))


class Hook(NamedTuple):
    """Changes the activation at a point."""

    point: str
    function: Callable[[Array, At], Array]


class Observer(NamedTuple):
    """Reads each layer's activations, inside the compiled program. What it gives, a pytree or None, is an output."""

    function: Callable[[dict[str, Array], Batch], Any]
    opens_experts: bool = False  # it reads what is inside them, so they must run unfused


NO_OBSERVER = Observer(lambda activations, batch: None)


@dataclass(frozen=True)
class _Recorder:
    points: tuple[str, ...]

    def __call__(self, activations: dict[str, Array], batch: Batch) -> dict[str, Array]:
        return {point: activations[point] for point in self.points if point in activations}


def recorder(points: tuple[str, ...]) -> Observer:
    return Observer(_Recorder(points), any(point in IN_EXPERTS for point in points)) if points else NO_OBSERVER


class Context:
    """For one layer and one batch. Pass it on to every block that takes one."""

    batch: Batch
    layer: Int32[Array, ""]  # traced, so that layers share their programs
    top_k: int  # how many experts to choose for each token. Tapping their ids leaves some tokens fewer

    def __init__(
        self,
        batch: Batch,
        layer: Int32[Array, ""],
        top_k: int = 0,
        hooks: Sequence[Hook] = (),
        state: MixerState | None = None,
        opens_experts: bool = False,
        formulas: Formulas = XLA,
    ) -> None:
        self.batch, self.layer, self.top_k = batch, layer, top_k
        self._hooks, self._formulas = hooks, formulas
        self._activations: dict[str, Array] = {}  # one that nothing reads costs nothing
        self._tapped: dict[str, Array] = {}  # as the hooks left them
        self._opens_experts = opens_experts or any(hook.point in IN_EXPERTS for hook in hooks)
        self._state = state  # None if there is no cache
        self._state_is_new = False

    def tap(self, point: str, value: Array) -> Array:
        """Lets traces read a value, and edits change it. Go on with what this returns."""
        for hook in self._hooks:
            if hook.point == point:
                value = hook.function(value, self._at())
        value = self._formulas.rounded(value)
        self._activations[point] = self._tapped[point] = value
        return value

    def _at(self) -> At:
        batch = self.batch
        passed = {point: self._activations[point] for point in _SHOWN_TO_HOOKS if point in self._activations}
        return At(
            layer=self.layer,
            ids=batch.ids,
            positions=batch.positions,
            mask=batch.mask,
            modality=batch.modality,
            **passed,
        )

    def _mix(self, mixer: Mixer, function: Callable[[Any], tuple[Array, Any]]) -> Array:
        """`function` takes the mixer's state, and gives its output and its new state."""
        if self._state is None:
            return function(mixer._empty_state(*self.batch.ordered_shape))[0]
        if self._state_is_new:
            raise MoejaxError("a layer attends twice, and a cache holds one state for each; it can score, not generate")
        output, self._state = function(self._state)
        self._state_is_new = True
        return output
