"""Laying sequences out in rows, and rows in batches, of only a few lengths: each length is compiled."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float32, Int32

from moejax.kernels import NO_EXPERT
from moejax.nn.batch import Batch, Packing
from moejax.training.examples import Example

UNSCORED = -1
_LENGTH_UNIT = 32
_FEWEST_COLUMNS = 64  # each number of them is a program to compile

Group = Sequence[Example]  # which share a row, as the two replies of a preference do
Row = Sequence[Group]


class Examples(NamedTuple):
    """A batch, and what the loss needs at each of its `columns`: those that a scored token follows, and some spare."""

    batch: Batch
    columns: Int32[np.ndarray, "batch scored"] | None  # None is all of them
    targets: Int32[np.ndarray, "batch scored"]  # or `UNSCORED`
    groups: Int32[np.ndarray, "batch scored"]  # numbered from 0 in each row
    values: Mapping[str, Float32[np.ndarray, "batch scored"]]
    routes: Int32[np.ndarray, "layers batch tokens k"] | None


def fed_tokens(group: Group) -> int:
    return sum(len(example.ids) - 1 for example in group)


def _rounded_up(length: int) -> int:
    return length + -length % _LENGTH_UNIT


def row_lengths(usual: int, largest: int, context: int) -> list[int]:
    """Rows have the first of these. One with a larger group doubles until that fits."""
    lengths, most = [min(usual, _rounded_up(largest))], max(largest, min(context, _rounded_up(largest)))
    while lengths[-1] < largest:
        lengths.append(min(_rounded_up(2 * lengths[-1]), most))
    return lengths


def _length_for(size: int, lengths: Sequence[int]) -> int:
    return lengths[bisect_left(lengths, size)]


def best_fit(sizes: Sequence[int], lengths: Sequence[int], in_order: bool = False) -> list[list[int]]:
    """Each size's index goes into the fullest row that has room. Taking the largest first leaves the least padding."""
    rows: list[list[int]] = []
    rooms: list[int] = []  # the different amounts that rows have left, in rising order
    rows_by_room = defaultdict[int, list[list[int]]](list)
    for index in range(len(sizes)) if in_order else sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        if (place := bisect_left(rooms, sizes[index])) < len(rooms):
            room = rooms[place]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rooms[place]
        else:
            room, row = _length_for(sizes[index], lengths), []
            rows.append(row)
        row.append(index)
        if not rows_by_room[room := room - sizes[index]]:
            insort(rooms, room)
        rows_by_room[room].append(row)
    return rows


def tightest_length(sizes: Sequence[int], usual: int, in_order: bool) -> int:
    """The shortest that takes no more rows than `usual` does. With little data, that saves much padding."""
    total, largest = sum(sizes), max(sizes)
    if largest >= usual:
        return usual
    count = len(best_fit(sizes, [usual], in_order))
    for length in range(_rounded_up(max(largest, -(-total // count))), usual, _LENGTH_UNIT):
        if len(best_fit(sizes, [length], in_order)) <= count:
            return length
    return usual


def _narrowed(examples: Examples) -> Examples:
    """Halves the columns while the scored ones fit, so that the head is spared most of the prompts."""
    unscored = examples.targets == UNSCORED
    width, needed = unscored.shape[1], max(_FEWEST_COLUMNS, (~unscored).sum(axis=1).max())
    while width // 2 >= needed:
        width //= 2
    if width == unscored.shape[1]:
        return examples
    columns = np.argsort(unscored, axis=1, stable=True)[:, :width].astype(np.int32)
    by_column = examples.targets, examples.groups, examples.values
    targets, groups, values = jax.tree.map(lambda array: np.take_along_axis(array, columns, axis=1), by_column)
    return examples._replace(columns=columns, targets=targets, groups=groups, values=values)


def _batch_of(rows: Sequence[Row], height: int, lengths: Sequence[int], is_packed: bool) -> Examples:
    filled = np.zeros(height, np.int32)
    filled[: len(rows)] = [sum(map(fed_tokens, row)) for row in rows]
    shape, first = (height, _length_for(int(filled.max()), lengths)), rows[0][0][0]
    ids, firsts, groups = np.zeros((3, *shape), np.int32)
    targets, values = np.full(shape, UNSCORED, np.int32), {name: np.zeros(shape, np.float32) for name in first.values}
    routes: Any = None
    if first.routes is not None:
        routes = np.full((len(first.routes), *shape, first.routes.shape[-1]), NO_EXPERT, np.int32)

    for index, row in enumerate(rows):
        start = 0
        for number, example in ((number, example) for number, group in enumerate(row) for example in group):
            stop = start + len(example.ids) - 1
            place = index, slice(start, stop)
            ids[place], firsts[place], groups[place] = example.ids[:-1], start, number
            targets[place] = np.where(example.scored, example.ids, UNSCORED)[1:]
            for name, array in values.items():
                array[place] = example.values[name][1:]
            if routes is not None:
                routes[:, *place] = example.routes
            start = stop
        firsts[index, start:] = start

    real: Any = np.arange(shape[1]) < filled[:, None]
    batch = Batch.of(ids, filled, packing=Packing._make([real, None, None, firsts]) if is_packed else None)
    return _narrowed(Examples(batch, None, targets, groups, values, routes))


def batches_of(rows: Sequence[Row], height: int, lengths: Sequence[int], is_packed: bool) -> list[Examples]:
    """The last may have empty rows. `is_packed` says that a row may have several sequences."""
    return [_batch_of(rows[at : at + height], height, lengths, is_packed) for at in range(0, len(rows), height)]
