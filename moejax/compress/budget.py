"""Choosing types so that a file of a given size loses least."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from moejax.checkpoints import Checkpoint
from moejax.checkpoints.gguf.writer import padded_bytes
from moejax.compress.recipe import fits
from moejax.errors import MoejaxError
from moejax.quant import FORMATS
from moejax.quant.encode import ENCODED_TYPES
from moejax.quant.mixes import NEED_IMPORTANCE
from moejax.roles import OUTSIDE_LAYERS, WeightName, is_packable

Types = Mapping[WeightName, str]
_OUTDONE = ("Q4_0", "Q4_1")  # by IQ4_NL, and by Q5_0 for its half bit more
_BUCKETS = 4096
_FILLED = 0.99


def candidates(checkpoint: Checkpoint) -> dict[WeightName, list[str]]:
    """For each tensor, from the smallest. A vocabulary goes no lower than llama-quantize takes it."""
    by_size = sorted(ENCODED_TYPES, key=lambda name: FORMATS[name].block_bytes / FORMATS[name].block_size)

    def of_matrix(role: str, columns: int) -> list[str]:
        barred = {*_OUTDONE, *(NEED_IMPORTANCE if role in OUTSIDE_LAYERS else ())}
        return [name for name in by_size if name not in barred and fits(name, columns)] or ["F16"]

    return {
        name: of_matrix(name[1], tensor.shape[-1]) if is_packable(name[1]) else ["F32"]
        for name, tensor in checkpoint.tensors.items()
    }


def cheapest(sizes: Sequence[Sequence[int]], costs: Sequence[Sequence[float]], least: int, most: int) -> list[int]:
    """An option for each item, within `most` in all, and if possible no lower than `least`. Each one's first is 0.

    A knapsack, solved by keeping the cheapest way so far to each small range of sizes.
    """
    width = most // _BUCKETS + 1
    spent, paid, ways = np.zeros(1, np.int64), np.zeros(1), []
    for own_sizes, own_costs in zip(sizes, costs, strict=True):
        spent, paid = np.add.outer(spent, own_sizes).ravel(), np.add.outer(paid, own_costs).ravel()
        fitting = np.flatnonzero(spent <= most)
        fitting = fitting[np.argsort(paid[fitting], kind="stable")]
        _, first_in_bucket = np.unique(-(-spent[fitting] // width), return_index=True)
        best = fitting[first_in_bucket]
        ways.append(best)
        spent, paid = spent[best], paid[best]
    shortfall = np.maximum(least - spent, 0)
    way, choices = int(np.lexsort((paid, shortfall))[0]), []  # the cheapest of those that fall least short
    for best, own_sizes in zip(reversed(ways), reversed(sizes), strict=True):
        way, choice = divmod(int(best[way]), len(own_sizes))
        choices.append(choice)
    return choices[::-1]


@dataclass(frozen=True)
class Budget:
    checkpoint: Checkpoint
    size: int
    smallest: Types
    pinned: Collection[WeightName]
    file_bytes: Callable[[Types], int]

    def __post_init__(self) -> None:
        if self.size < self._least:
            condition = ", with the types that were set" if self.pinned else ""
            raise MoejaxError(
                f"this model does not fit in {self.size:,} bytes: its smallest file is {self._least:,} bytes "
                f"({math.ceil(self._least / 1e5) / 10:,} MB){condition}"
            )

    @cached_property
    def _least(self) -> int:
        return self.file_bytes(self.smallest)

    @cached_property
    def options(self) -> dict[WeightName, list[str]]:
        return candidates(self.checkpoint) | {name: [self.smallest[name]] for name in self.pinned}

    def spent_on(self, costs: Mapping[WeightName, Mapping[str, float]]) -> Types:
        """`costs` are of the `options`."""
        tensors, options, room = self.checkpoint.tensors, self.options, self.size - self._least
        sizes = [np.array([padded_bytes(kind, tensors[name].shape) for kind in options[name]]) for name in options]
        extras = [(own - own[0]).tolist() for own in sizes]
        prices = [[costs[name][kind] for kind in options[name]] for name in options]
        room = min(room, largest := sum(own[-1] for own in extras))
        while True:
            least = room - (0 if room == largest else int((1 - _FILLED) * self.size))
            types = {
                name: options[name][at] for name, at in zip(options, cheapest(extras, prices, least, room), strict=True)
            }
            # Larger tensors may need more parts, each with a header.
            if (excess := self.file_bytes(types) - self.size) <= 0:
                return types
            room = max(0, room - excess)
