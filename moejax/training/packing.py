"""Which sequences share a row, and how long rows are. They have only a few lengths, since each is compiled."""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

_LENGTH_UNIT = 32
_FULL_ENOUGH = 0.95


def rounded_up(length: int) -> int:
    return length + -length % _LENGTH_UNIT


def row_lengths(usual: int, largest: int, context: int) -> list[int]:
    """The lengths that rows may have. The first is the usual one, and it doubles until the largest group fits."""
    lengths, most = [min(usual, rounded_up(largest))], max(largest, min(context, rounded_up(largest)))
    while lengths[-1] < largest:
        lengths.append(min(rounded_up(2 * lengths[-1]), most))
    return lengths


def length_for(size: int, lengths: Sequence[int]) -> int:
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
            room, row = length_for(sizes[index], lengths), []
            rows.append(row)
        row.append(index)
        if not rows_by_room[room := room - sizes[index]]:
            insort(rooms, room)
        rows_by_room[room].append(row)
    return rows


def tightest_length(sizes: Sequence[int], usual: int, in_order: bool) -> int:
    """Rows somewhat shorter than `usual` may leave less padding, if records are few or much alike in size."""

    @cache
    def row_count(length: int) -> int:
        return len(best_fit(sizes, [length], in_order))

    total, largest = sum(sizes), max(sizes)
    if largest >= usual or total >= _FULL_ENOUGH * usual * row_count(usual):
        return usual
    shortest = rounded_up(max(largest, min(math.ceil(total / row_count(usual)), usual * 3 // 4)))
    lengths = [usual, *range(shortest, usual, rounded_up(usual // 16 or 1))]
    return min(lengths, key=lambda length: length * row_count(length))
