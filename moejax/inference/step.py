"""The one step that prefill, decoding and scoring all take: some rows of tokens, each at its place in a sequence."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32, Int32

from moejax.inference.programs import compile_program
from moejax.model.cache import LayerState
from moejax.model.ends import Ends
from moejax.model.stages import Passed, Stage, joined, through_layers
from moejax.model.steering import Stray
from moejax.model.trip import Trip

SAMPLED = -1  # an id that stands for the slot's latest token, which need not have left the device
_FIELDS = 4  # of a row's line in the table, before its ids
# Between two programs a CPU changes threads, which for every layer would cost a tenth of a small model's decoding.
_LAYERS_DECODED_TOGETHER = 6

States = tuple[LayerState, ...]
Table = Int32[np.ndarray, "rows fields_and_tokens"]


class Row(NamedTuple):
    slot: int
    start: int
    ids: Sequence[int] | Int32[np.ndarray, " tokens"]
    experts_per_token: int = 0  # 0 is the routing's own


def as_table(rows: Sequence[Row], height: int, tokens: int) -> Table:
    """One array, since each costs a transfer."""
    table = np.zeros((height, _FIELDS + tokens), np.int32)
    for line, row in zip(table, rows, strict=False):
        line[: _FIELDS + len(row.ids)] = row.slot, row.start, len(row.ids), row.experts_per_token, *row.ids
    return table


class Step(NamedTuple):
    """Every process can read all but the states."""

    states: States
    hidden: Float32[Array, "rows tokens hidden"]
    logits: Float32[Array, "rows vocabulary"]  # after each row's last token, if they were asked for
    observations: list[Any]
    strays: list[Stray]


def _begin(ends: Ends, table: Array, latest: Array) -> tuple[Array, Trip]:
    (slots, starts, counts, experts), ids = table[:, :_FIELDS].T, table[:, _FIELDS:]
    trip = Trip.of(ends.setup.config, jnp.where(ids == SAMPLED, latest[slots, None], ids), starts, starts + counts)
    return ends.enter(ends.embed(trip.ids)), trip._replace(slots=slots, experts_per_token=experts)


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


def whole_step(model: tuple[Ends, Sequence[Stage]], states: States, table: Table, latest: Array) -> Step:
    ends, stages = model
    runs = [(slice(None), partial(through_layers, stages))]
    return _in_turn(partial(_begin, ends), runs, partial(_finish, ends), states, table, latest)


def compile_step(
    ends: Ends, stages: Sequence[Stage], states: States, table: Table, latest: Array, logits: bool = True
) -> Callable[[States, Table, Array], Step]:
    """For operands like these. The step uses up the states that it is given."""
    partition, rows, tokens = ends.setup.partition, len(table), table.shape[1] - _FIELDS
    compile_, everywhere = partial(compile_program, partition), partition.replicated
    if tokens == 1 and partition.device.platform != "cpu":
        # An accelerator decodes faster than the host launches programs, so this is a single one.
        shardings: Any = Step._make([partition.shardings_of(states), *[everywhere] * 4])
        return compile_(whole_step, (ends, stages), states, table, latest, shardings=shardings, donated=(0,))
    spread, count = partition.hidden_sharding(rows, tokens), _LAYERS_DECODED_TOGETHER if tokens == 1 else 1
    begin = compile_(_begin, ends, table, latest, shardings=(spread, everywhere))
    (x, trip), runs = begin.results, []
    for layers in (slice(first, first + count) for first in range(0, len(stages), count)):
        operands = x, states[layers], trip
        shardings = Passed._make([spread, partition.shardings_of(states[layers]), everywhere, everywhere])
        runs.append((layers, compile_(through_layers, stages[layers], *operands, shardings=shardings, donated=(1,))))
    return partial(_in_turn, begin, runs, compile_(_finish if logits else _finish_without_logits, ends, x, trip))
