"""Which pages of the KV cache each slot has. Slots that begin alike share pages, until one of them would write there.

On a mesh whose `data` axis splits the slots, each row of devices has a pool of pages for its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

from moejax.kernels.attention import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class PageCopy(NamedTuple):
    source: int
    target: int


class PageTable:
    """Pages are numbered through all pools, of which each has `pool_size`. No sequence needs more than `longest`."""

    def __init__(self, slots: int, pools: int, pool_size: int, longest: int) -> None:
        self.pools, self._longest = pools, longest
        self._pages: list[list[int]] = [[] for _ in range(slots)]
        self._users = np.zeros((pools, pool_size), np.int32)  # how many slots have each page

    @property
    def pool_size(self) -> int:
        return self._users.shape[1]

    @property
    def width(self) -> int:
        """The most pages that a slot can have."""
        return min(self._longest, self.pool_size)

    @property
    def in_use(self) -> int:
        return int(np.count_nonzero(self._users))

    def pool_of(self, slot: int) -> int:
        return slot * self.pools // len(self._pages)

    def room(self, slot: int) -> int:
        """How many tokens the slot's pages hold."""
        return len(self._pages[slot]) * PAGE_TOKENS

    def of_rows(self, slots: Sequence[int], height: int) -> Int32[np.ndarray, "height width"]:
        """The pages of each row's slot, padded with zeros that are never read."""
        table = np.zeros((height, self.width), np.int32)
        for line, slot in zip(table, slots, strict=False):
            line[: len(self._pages[slot])] = self._pages[slot]
        return table

    def share(self, source: int, target: int, tokens: int) -> None:
        """The target keeps nothing but the source's first tokens. The two may be one slot."""
        shared = self._pages[source][: pages_for(tokens)]
        self._users.flat[shared] += 1
        self._users.flat[self._pages[target]] -= 1
        self._pages[target] = shared

    def _unwritable(self, slot: int, start: int, stop: int) -> list[int]:
        """The places in a slot's list of pages that need a new page, before these positions can be written."""
        own = self._pages[slot]
        if own and own[0] // self.pool_size != self.pool_of(slot):  # they are another pool's, so all must be copied
            return list(range(max(len(own), pages_for(stop))))
        places = range(min(len(own), start // PAGE_TOKENS), pages_for(stop))
        return [place for place in places if place >= len(own) or self._users.flat[own[place]] > 1]

    def shortage(self, slot: int, start: int, stop: int) -> int:
        """How many more pages the slot's pool would need for `claim`."""
        needed = len(self._unwritable(slot, start, stop))
        return needed and max(0, needed - int((self._users[self.pool_of(slot)] == 0).sum()))

    def claim(self, slot: int, start: int, stop: int) -> list[PageCopy]:
        """Gives the slot pages of its own for these positions. The caller must make the copies."""
        own, pool, copies = self._pages[slot], self.pool_of(slot), []
        if places := self._unwritable(slot, start, stop):
            free = pool * self.pool_size + np.flatnonzero(self._users[pool] == 0)
            for place, page in zip(places, free[: len(places)].tolist(), strict=True):
                if place < len(own):
                    copies.append(PageCopy(own[place], page))
                    self._users.flat[own[place]] -= 1
                own[place : place + 1] = [page]
                self._users.flat[page] = 1
        return copies

    def grow(self, pool_size: int) -> None:
        """Each pool gets more pages after those that it has."""
        old, added = self.pool_size, pool_size - self.pool_size
        self._pages = [[page + page // old * added for page in own] for own in self._pages]
        self._users = np.pad(self._users, ((0, 0), (0, added)))
