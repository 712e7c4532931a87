"""The one step that prefill, decoding and scoring all take: some rows of tokens, each at its place in a sequence."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32, Int32

from moejax.inference.programs import compile_program
from moejax.media.layout import Media
from moejax.model.cache import LayerState
from moejax.model.ends import Ends
from moejax.model.inputs import Overlay
from moejax.model.stages import Passed, Stage, joined, through_layers
from moejax.model.steering import Stray
from moejax.model.trip import Trip

SAMPLED = -1  # an id that stands for the slot's latest token, which need not have left the device
_FIELDS = 5  # of a row's line in the table, before its ids
# Between two programs a CPU changes threads, which for every layer would cost a tenth of a small model's decoding.
_LAYERS_DECODED_TOGETHER = 6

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


def _finish(ends: Ends, x: Array, trip: Trip) -> tuple[Array, Array]:
    return x, ends.logits(x[jnp.arange(len(x)), jnp.maximum(trip.stops - trip.starts - 1, 0)])


def _finish_without_logits(ends: Ends, x: Array, trip: Trip) -> tuple[Array, None]:
    return x, None


def _in_turn(begin: Any, runs: Sequence[tuple[slice, Any]], finish: Any, states: States, *operands: Any) -> Step:
    """Each of the `runs` takes some layers."""
    x, trip = begin(*operands)
    passed: Any = Passed(x, (), [], [])
    for layers, run in runs:
        passed = joined(passed, run(passed.x, states[layers], trip))
    hidden, logits = finish(passed.x, trip)
    return Step(passed.states, hidden, logits, passed.observations, passed.strays)


def whole_step(
    model: tuple[Ends, Sequence[Stage]], states: States, table: Table, latest: Array, overlay: Overlay | None = None
) -> Step:
    ends, stages = model
    runs = [(slice(None), partial(through_layers, stages))]
    return _in_turn(partial(_begin, ends), runs, partial(_finish, ends), states, table, latest, overlay)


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
    compile_, everywhere = partial(compile_program, partition), partition.replicated
    if tokens == 1 and partition.device.platform != "cpu":
        # An accelerator decodes faster than the host launches programs, so this is a single one.
        shardings: Any = Step._make([partition.shardings_of(states), *[everywhere] * 4])
        return compile_(whole_step, (ends, stages), states, table, latest, overlay, shardings=shardings, donated=(0,))
    spread, count = partition.hidden_sharding(rows, tokens), _LAYERS_DECODED_TOGETHER if tokens == 1 else 1
    begin = compile_(_begin, ends, table, latest, overlay, shardings=(spread, everywhere))
    (x, trip), runs = begin.results, []
    for layers in (slice(first, first + count) for first in range(0, len(stages), count)):
        operands = x, states[layers], trip
        shardings = Passed._make([spread, partition.shardings_of(states[layers]), everywhere, everywhere])
        runs.append((layers, compile_(through_layers, stages[layers], *operands, shardings=shardings, donated=(1,))))
    return partial(_in_turn, begin, runs, compile_(_finish if logits else _finish_without_logits, ends, x, trip))
