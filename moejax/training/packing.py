"""Which sequences share a row, and how long rows are. They have only a few lengths, since each is compiled."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence

_LENGTH_UNIT = 32


def rounded_up(length: int) -> int:
    return length + -length % _LENGTH_UNIT


def row_lengths(usual: int, largest: int, context: int) -> list[int]:
    """Rows have the first of these. One with a larger group doubles until that fits."""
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
    """The shortest that takes no more rows than `usual` does. With little data, that saves much padding."""
    total, largest = sum(sizes), max(sizes)
    if largest >= usual:
        return usual
    count = len(best_fit(sizes, [usual], in_order))
    for length in range(rounded_up(max(largest, -(-total // count))), usual, _LENGTH_UNIT):
        if len(best_fit(sizes, [length], in_order)) <= count:
            return length
    return usual
