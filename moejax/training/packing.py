"""Laying sequences out in rows, and rows in batches, of only a few lengths: each length is compiled."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float32, Int32

from moejax.kernels import NO_EXPERT
from moejax.nn.batch import Batch
from moejax.training.examples import Example

UNSCORED = -1
_LENGTH_UNIT = 32

Group = Sequence[Example]  # which share a row, as the two replies of a preference do
Row = Sequence[Group]


class Examples(NamedTuple):
    """A batch, and for each of its tokens what the loss needs to know of the next one."""

    batch: Batch
    targets: Int32[np.ndarray, "batch tokens"]  # or `UNSCORED`
    groups: Int32[np.ndarray, "batch tokens"]  # numbered from 0 in each row
    values: Mapping[str, Float32[np.ndarray, "batch tokens"]]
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


def _batch_of(rows: Sequence[Row], height: int, lengths: Sequence[int], has_segments: bool) -> Examples:
    filled = np.zeros(height, np.int32)
    filled[: len(rows)] = [sum(map(fed_tokens, row)) for row in rows]
    shape, first = (height, _length_for(int(filled.max()), lengths)), rows[0][0][0]
    ids, segments, groups = np.zeros((3, *shape), np.int32)
    targets, values = np.full(shape, UNSCORED, np.int32), {name: np.zeros(shape, np.float32) for name in first.values}
    routes: Any = None
    if first.routes is not None:
        routes = np.full((len(first.routes), *shape, first.routes.shape[-1]), NO_EXPERT, np.int32)

    for index, row in enumerate(rows):
        start, members = 0, [(number, example) for number, group in enumerate(row) for example in group]
        for segment, (number, example) in enumerate(members, 1):
            place = index, slice(start, start := start + len(example.ids) - 1)
            ids[place], segments[place], groups[place] = example.ids[:-1], segment, number
            targets[place] = np.where(example.scored, example.ids, UNSCORED)[1:]
            for name, array in values.items():
                array[place] = example.values[name][1:]
            if routes is not None:
                routes[:, *place] = example.routes
    batch = Batch.of(ids, segments=segments) if has_segments else Batch.of(ids, filled)
    return Examples(batch, targets, groups, values, routes)


def batches_of(rows: Sequence[Row], height: int, lengths: Sequence[int], has_segments: bool) -> list[Examples]:
    """The last may have empty rows. Unless some row has several sequences, segments would only cost time."""
    return [_batch_of(rows[at : at + height], height, lengths, has_segments) for at in range(0, len(rows), height)]
