"""The one step that prefill, decoding and scoring all take: some rows of tokens, each at its place in a sequence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32, Int32

from moejax.inference.programs import Program, compile_program
from moejax.media.layout import Media
from moejax.model.cache import LayerState
from moejax.model.ends import Ends
from moejax.model.inputs import Overlay
from moejax.model.stages import Stage, through_layers
from moejax.model.steering import Stray
from moejax.model.trip import Trip

SAMPLED = -1  # an id that stands for the slot's latest token, which need not have left the device
_FIELDS = 5  # of a row's line in the table, before its ids
# Between two programs a CPU changes threads, which for every layer would cost a tenth of a small model's decoding.
_LAYERS_DECODED_TOGETHER = 12

States = tuple[LayerState, ...]
Table = Int32[np.ndarray, "rows fields_and_tokens"]


class Row(NamedTuple):
    slot: int
    start: int
    ids: Sequence[int] | Int32[np.ndarray, " tokens"]
    experts_per_token: int = 0  # 0 is the routing's own
    shift: float = 0  # of its text's positions from their indices, which images and video bring about
    overlay: Overlay | None = None  # if it is not all text


def as_table(rows: Sequence[Row], height: int, tokens: int) -> Table:
    """One array, since each costs a transfer."""
    table = np.zeros((height, _FIELDS + tokens), np.int32)
    for line, row in zip(table, rows, strict=False):
        fields: Any = row.slot, row.start, len(row.ids), row.experts_per_token, np.float32(row.shift).view(np.int32)
        line[: _FIELDS + len(row.ids)] = *fields, *row.ids
    return table


def depths_of(rows: Sequence[Row]) -> int:
    """Of their overlays' features. Each number has its own programs."""
    return max((len(row.overlay.features) for row in rows if row.overlay), default=0)


def as_overlay(rows: Sequence[Row], height: int, tokens: int, depths: int, hidden: int) -> Overlay | None:
    if not depths:
        return None
    modality, turns = np.zeros((height, tokens), np.int32), np.zeros((3, height, tokens), np.float32)
    features = np.zeros((depths, height, tokens, hidden), np.float32)
    for index, row in enumerate(rows):
        turns[:, index] = row.start + row.shift + np.arange(tokens)
        if row.overlay:
            own = row.overlay.padded(tokens, depths)
            modality[index], features[:, index], turns[:, index] = own.modality[0], own.features[:, 0], own.turns[:, 0]
    return Overlay._make([modality, features, turns])


def row_at(slot: int, start: int, ids: Any, experts_per_token: int = 0, media: Media | None = None) -> Row:
    """`media` are those of the sequence's prompt. Whatever of them this row needs is encoded now."""
    row = Row(slot, start, ids, experts_per_token)
    return row._replace(shift=media.shift_at(start), overlay=media.overlay(start, start + len(ids))) if media else row


class Step(NamedTuple):
    """Every process can read all but the states."""

    states: States
    hidden: Float32[Array, "rows tokens hidden"]
    logits: Float32[Array, "rows vocabulary"]  # after each row's last token, if they were asked for
    observations: list[Any]
    strays: list[Stray]


CompiledStep = Callable[[States, Table, Array, Overlay | None], Step]


def _begin(ends: Ends, table: Array, latest: Array, overlay: Overlay | None) -> tuple[Array, Trip]:
    (slots, starts, counts, experts, shifts), ids = table[:, :_FIELDS].T, table[:, _FIELDS:]
    ids, indices = jnp.where(ids == SAMPLED, latest[slots, None], ids), starts[:, None] + jnp.arange(ids.shape[1])
    turns = indices.astype(jnp.float32) + shifts.view(jnp.float32)[:, None]
    trip = Trip.of(ends.setup.config, ids, starts, starts + counts, None, turns, overlay)
    return ends.enter(ends.embed(ids), overlay), trip._replace(slots=slots, experts_per_token=experts)


@dataclass(frozen=True)
class _Leg:
    """What one program does of a step: some layers, with or without what comes before them all and after."""

    opens: bool
    closes: bool
    logits: bool = True

    def __call__(self, parts: tuple[Any, Sequence[Stage]], states: States, *operands: Any) -> tuple[Step, Trip | None]:
        """It takes `_begin`'s operands if it opens, and then gives the trip too. Otherwise it takes x and the trip."""
        ends, stages = parts
        x, trip = _begin(ends, *operands) if self.opens else operands
        passed: Any = through_layers(stages, x, states, trip)
        logits: Any = None
        if self.closes and self.logits:
            logits = ends.logits(passed.x[jnp.arange(len(x)), jnp.maximum(trip.stops - trip.starts - 1, 0)])
        step = Step(passed.states, passed.x, logits, passed.observations, passed.strays)
        return step, trip if self.opens and not self.closes else None


def whole_step(
    model: tuple[Ends, Sequence[Stage]], states: States, table: Table, latest: Array, overlay: Overlay | None = None
) -> Step:
    return _Leg(opens=True, closes=True)(model, states, table, latest, overlay)[0]


def _layers_by_leg(count: int, tokens: int, platform: str) -> list[slice]:
    if tokens > 1:  # a program for each mix of types, and two for the ends
        return [slice(0), *(slice(layer, layer + 1) for layer in range(count)), slice(0)]
    together = _LAYERS_DECODED_TOGETHER if platform == "cpu" else count  # an accelerator would outrun its host
    return [slice(first, first + together) for first in range(0, count, together)]


def _in_turn(legs: Sequence[tuple[slice, Program]], states: States, *operands: Any) -> Step:
    (layers, first), *rest = legs
    whole, trip = first(states[layers], *operands)
    for layers, program in rest:
        step, _ = program(states[layers], whole.hidden, trip)
        whole = step._replace(
            states=whole.states + step.states,
            observations=whole.observations + step.observations,
            strays=whole.strays + step.strays,
        )
    return whole


def compile_step(
    ends: Ends,
    stages: Sequence[Stage],
    states: States,
    table: Table,
    latest: Array,
    overlay: Overlay | None = None,
    logits: bool = True,
) -> CompiledStep:
    """For operands like these. The step uses up the states that it is given."""
    partition, rows, tokens = ends.setup.partition, len(table), table.shape[1] - _FIELDS
    everywhere, spread = partition.replicated, partition.hidden_sharding(rows, tokens)
    by_leg, legs = _layers_by_leg(len(stages), tokens, partition.device.platform), []
    operands: Any = table, latest, overlay
    for index, layers in enumerate(by_leg):
        opens, closes = index == 0, index == len(by_leg) - 1
        leg, parts = _Leg(opens, closes, closes and logits), (ends if opens or closes else None, stages[layers])
        wanted = [partition.shardings_of(states[layers]), everywhere if closes else spread, *[everywhere] * 3]
        program = compile_program(
            partition, leg, parts, states[layers], *operands, shardings=(Step._make(wanted), everywhere), donated=(0,)
        )
        legs.append((layers, program))
        if opens:
            operands = program.results[0].hidden, program.results[1]
    return partial(_in_turn, legs)
