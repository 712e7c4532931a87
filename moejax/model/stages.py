"""The trip through the layers, as one function for each.

What tells layers apart is data here, so those with the same types are one program. The stages may be traced into a
larger program, or be compiled alone, which takes no longer for a deep model than for a shallow one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int32

from moejax.errors import MoejaxError
from moejax.model.activations import NOTHING, Activations, Change, Observer
from moejax.model.cache import LayerState, MixerState, empty_state
from moejax.model.edits import Edit, Editing
from moejax.model.fusion import decode_fused
from moejax.model.layers import Layer
from moejax.model.parts import Hidden
from moejax.model.points import IN_EXPERTS
from moejax.model.routing import Routing
from moejax.model.steering import Stray, Strays, routed
from moejax.model.trip import Trip


@dataclass(frozen=True)
class Label:
    """A layer's number for messages. All labels are equal, so that layers still share their programs."""

    number: int = field(compare=False)


class Passed(NamedTuple):
    """What some layers made of some tokens."""

    x: Hidden
    states: tuple[LayerState | None, ...]
    observations: list[Any]  # those that are not None
    strays: list[Stray]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stage:
    layer: Layer
    number: Any  # among all layers. This and the next are int32 scalars
    sparse_index: Any
    routing: Routing
    edits: tuple[Edit, ...]
    closing_edits: tuple[Edit, ...]  # of what leaves the last layer
    usual_experts: int = field(metadata={"static": True})  # for a token; 0 in a dense layer
    most_experts: int = field(metadata={"static": True})  # that a row may ask for
    observer: Observer = field(metadata={"static": True})
    label: Label = field(metadata={"static": True})

    @property
    def expert_path(self) -> str:
        opened = any(edit.point in IN_EXPERTS for edit in self.edits)
        return "unfused: it is edited inside" if opened else self.layer.feed_forward.path

    def first_edit_states(self, sequences: int) -> tuple[Any, ...]:
        edits = *self.edits, *self.closing_edits
        return tuple(edit.states_for(sequences) for edit in edits if edit.first_state is not None)

    def _editings(self, states: tuple[Any, ...], slots: Array | None) -> list[Editing]:
        kept, wanted = (jax.tree.map(lambda a: (a.shape[1:], a.dtype), s) for s in (states, self.first_edit_states(1)))
        if kept != wanted:
            raise MoejaxError(f"in layer {self.label.number}, the cache holds the state of another view's edits")
        unused = iter(states)
        return [
            Editing(edit, self.label.number + closing, None if edit.first_state is None else next(unused), slots)
            for closing, edits in enumerate((self.edits, self.closing_edits))
            for edit in edits
        ]

    def _limits(self, trip: Trip) -> Int32[Array, "batch tokens"]:
        """Padding takes no experts."""
        wanted = jnp.zeros_like(trip.starts) if trip.experts_per_token is None else trip.experts_per_token
        return jnp.where(wanted > 0, wanted, self.usual_experts)[:, None] * trip.real

    def _through_layer(
        self, x: Hidden, state: MixerState, trip: Trip, changes: list[Change], strays: Strays
    ) -> tuple[Hidden, MixerState, Any]:
        layer, limits = self.layer, self._limits(trip)
        untouched = self.observer == NOTHING and not changes and not jax.tree.leaves(self.routing)
        if untouched and (fused := decode_fused(layer, x, state, trip, self.most_experts, limits)):
            return *fused, None
        if self.usual_experts:
            own = self.routing.of_layer(self.sparse_index, layer.feed_forward.expert_count, trip)
            changes = routed(changes, layer.setup.config.router, *own, limits, strays)
        seen = Activations(self.number, trip, changes, self.observer.opens_experts)
        return *layer(x, state, trip, self.most_experts, seen), self.observer.function(seen)

    def run(self, x: Hidden, state: LayerState | None, trip: Trip) -> Passed:
        """With no state, the sequences begin here and none is kept."""
        setup, strays, own = self.layer.setup, Strays(), len(self.edits)
        before = state or LayerState(
            empty_state(setup.config, self.layer.recurrent, setup.partition, len(x), x.shape[1], setup.cache_dtype),
            self.first_edit_states(len(x)),
        )
        editings = self._editings(before.edits, trip.slots)
        changes: list[Change] = [(editing.point, editing) for editing in editings]
        x, mixer, observed = self._through_layer(x, before.mixer, trip, changes[:own], strays)
        if trip.deepstack is not None and len(trip.deepstack):
            x += trip.deepstack.at[self.number].get(mode="fill", fill_value=0)
        x = Activations(self.number + 1, trip, changes[own:], False)("residual", x)
        if strays.tokens is not None:
            x = jnp.where(strays.tokens[..., None], jnp.nan, x)
        after = LayerState(mixer, tuple(editing.state for editing in editings if editing.state is not None))
        observations = [] if observed is None else [observed]
        return Passed(x, (state and after,), observations, [] if strays.example is None else [strays.example])


@lru_cache(maxsize=32)
def _jitted(functions: tuple[Any, ...], recomputed: bool) -> Callable[..., Passed]:
    """One for each set of edits' functions, so that the programs of old ones are freed.

    A CPU's program takes a hundred memory maps, and Linux gives a process 65,530.
    """

    def run(*operands: Any) -> Passed:
        return Stage.run(*operands)

    return jax.jit(jax.checkpoint(run) if recomputed else run)


def through_layers(stages: Sequence[Stage], x: Hidden, states: Sequence[LayerState | None], trip: Trip) -> Passed:
    """Without states, a gradient keeps only each layer's input."""
    passed = Passed(x, (), [], [])
    for stage, state in zip(stages, states, strict=True):
        run = _jitted(tuple(edit.function for edit in (*stage.edits, *stage.closing_edits)), state is None)
        x, after, observations, strays = run(stage, passed.x, state, trip)
        passed = Passed(x, passed.states + after, passed.observations + observations, passed.strays + strays)
    return passed
