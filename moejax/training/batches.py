"""From rows of sequences to the arrays of a batch.

The replies to one prompt begin alike, and a token depends only on those before it. So a row may hold such tokens once,
and only attention and the delta rule, which look along a sequence, see each sequence whole.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float32, Int32

from moejax.kernels import NO_EXPERT
from moejax.nn.batch import Batch, Packing
from moejax.training.examples import Example
from moejax.training.packing import length_for, rounded_up

UNSCORED = -1
_FEWEST_COLUMNS = 64  # each number of them is a program to compile
_LEAST_STRETCH, _MOST_STRETCH = 1.15, 4  # below the first, sharing saves less than its copying costs

Group = Sequence[Example]  # which the loss takes together, as it does the two replies of a preference
Row = Sequence[Group]


class Examples(NamedTuple):
    """A batch, and what the loss needs at each of its `columns`: those that a scored token follows, and some spare."""

    batch: Batch
    columns: Int32[np.ndarray, "batch scored"] | None  # None is all of them
    targets: Int32[np.ndarray, "batch scored"]  # or `UNSCORED`
    groups: Int32[np.ndarray, "batch scored"]  # numbered from 0 in each row
    values: Mapping[str, Float32[np.ndarray, "batch scored"]]
    routes: Int32[np.ndarray, "layers batch places k"] | None


def scored_tokens(batches: Sequence[Examples]) -> int:
    return sum(int((examples.targets != UNSCORED).sum()) for examples in batches)


def real_tokens(batches: Sequence[Examples]) -> int:
    """Counts the tokens that are not padding."""
    rows = (examples.batch for examples in batches)
    return sum(int((each.packing.mask if each.packing else each.stops).sum()) for each in rows)


def fed_tokens(examples: Sequence[Example]) -> int:
    return sum(len(example.ids) - 1 for example in examples)


def _in_common(first: Example, second: Example) -> int:
    """How many of their fed tokens are the same, from the start."""
    count = min(len(first.ids), len(second.ids)) - 1
    return int(np.append(first.ids[:count] != second.ids[:count], True).argmax())


def distinct_tokens(examples: Sequence[Example]) -> int:
    """Counts the tokens in a row if each example shares its common prefix with the one before."""
    return fed_tokens(examples) - sum(_in_common(*neighbours) for neighbours in pairwise(examples))


def stretch_for(fed: int, distinct: int) -> float:
    """The `Layout.stretch` for data with about so many fed and distinct tokens, with room for rows that share more."""
    return 1 if fed < _LEAST_STRETCH * distinct else min(_MOST_STRETCH, 1.2 * fed / distinct)


def _side_by_side(rows: Sequence[Row], shape: tuple[int, int], is_packed: bool) -> Examples:
    """Lays each row's sequences end to end, with no tokens shared."""
    ids, firsts, groups = np.zeros((3, *shape), np.int32)
    first, filled = rows[0][0][0], np.zeros(shape[0], np.int32)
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
        filled[index] = firsts[index, start:] = start

    real = np.arange(shape[1]) < filled[:, None]
    batch = Batch.of(ids, filled, packing=Packing._make([real, None, None, firsts]) if is_packed else None)
    return Examples(batch, None, targets, groups, values, routes)


def _with_shared_tokens(whole: Examples, rows: Sequence[Sequence[Example]], length: int) -> Examples:
    batch: Any = whole.batch
    order, ranks = np.zeros_like(batch.ids), np.zeros((len(batch.ids), length), np.int32)
    real = np.zeros(ranks.shape, bool)
    for index, examples in enumerate(rows):
        held = start = previous = 0  # columns in use; and the places of this sequence and of the one before
        for number, example in enumerate(examples):
            shared = _in_common(examples[number - 1], example) if number else 0
            stop = start + len(example.ids) - 1
            own = np.arange(start + shared, stop)
            order[index, start : start + shared] = order[index, previous : previous + shared]
            order[index, own], ranks[index, held : held + len(own)] = held + np.arange(len(own)), own
            held, previous, start = held + len(own), start, stop
        real[index, :held] = True
    ids = np.take_along_axis(batch.ids, ranks, axis=1) * real
    packing = Packing._make([real, order, ranks, batch.packing.firsts])
    return whole._replace(batch=batch._replace(ids=ids, packing=packing), columns=order)


def _narrowed(examples: Examples) -> Examples:
    """Halves the columns while the scored ones fit, so that the head is spared most of the prompts."""
    unscored = examples.targets == UNSCORED
    width, needed = unscored.shape[1], max(_FEWEST_COLUMNS, (~unscored).sum(axis=1).max())
    while width // 2 >= needed:
        width //= 2
    if width == unscored.shape[1]:
        return examples
    kept = np.argsort(unscored, axis=1, stable=True)[:, :width].astype(np.int32)
    by_place = examples.columns, examples.targets, examples.groups, examples.values
    columns, targets, groups, values = jax.tree.map(lambda array: np.take_along_axis(array, kept, axis=1), by_place)
    return Examples(examples.batch, kept if columns is None else columns, targets, groups, values, examples.routes)


@dataclass(frozen=True)
class Layout:
    height: int  # rows in a batch
    lengths: Sequence[int]
    is_packed: bool  # a row may have several sequences
    stretch: float = 1  # how many times longer than a row its sequences may be, by sharing tokens. At 1 they share none
    data_size: int = 1  # empty rows fill a batch up to a multiple of this, or every device would work on all its rows

    def size_of(self, examples: Sequence[Example]) -> int:
        """How many of a row's tokens the examples take."""
        fed = fed_tokens(examples)
        return fed if self.stretch == 1 else max(distinct_tokens(examples), math.ceil(fed / self.stretch))

    def _batch(self, rows: Sequence[Row]) -> Examples:
        flat = [[example for group in row for example in group] for row in rows]
        length = length_for(max(map(self.size_of, flat)), self.lengths)
        height = self.height + -self.height % self.data_size
        if self.stretch == 1:
            return _narrowed(_side_by_side(rows, (height, length), self.is_packed))
        whole = _side_by_side(rows, (height, rounded_up(math.ceil(length * self.stretch))), is_packed=True)
        return _narrowed(_with_shared_tokens(whole, flat, length))

    def batches(self, rows: Sequence[Row]) -> list[Examples]:
        """Groups rows into batches. The last may have empty rows."""
        return [self._batch(rows[start : start + self.height]) for start in range(0, len(rows), self.height)]
