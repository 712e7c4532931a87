"""Which offloaded experts are in the host's memory, and reading the others.

Experts are numbered through all the store's layers. Each has a score: the share of recent tokens that chose it. The
lowest makes way when a place is needed. Going by the latest use instead would fail once the model is larger than the
memory, since the expert that has waited longest belongs to the very next layer.
"""

import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, Int32

from moejax.kernels.memory import CACHES, free_host_bytes
from moejax.kernels.offloading.pool import VACANT, Pool, Sources, expert_bytes
from moejax.kernels.tiles import NO_EXPERT

_MEMORY_TOKENS = 32  # a token's part in the scores falls by a factor of e in so many more
_READ_AHEAD = 8  # experts
_READERS = 12  # threads. A disk needs several requests at once to reach its rate
_LEFT_FREE = 1 << 30  # bytes of the host's memory, at which the pools stop filling
_OF_THIS_LAYER = 2  # added to scores, so that a long prompt's next step finds the layer's experts still there

Numbers = Int[np.ndarray, " count"]
ByLayer = Mapping[int, Sources]


class _Layer(NamedTuple):
    number: int  # in the model
    first: int  # the number of its expert 0
    size: int  # in experts
    sources: Sources
    kind: Any  # layers of one kind share a pool

    @property
    def numbers(self) -> slice:
        return slice(self.first, self.first + self.size)


class _Reading(NamedTuple):
    number: int
    place: int
    matrices: list[Future[None]]


def _new_readers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_READERS, "moejax-experts")


class ExpertStore:
    """It keeps up to `budget` bytes of experts, or one of each kind if that is more.

    `opened` gives the `sources` with their files held open, which they stay for as long as a model uses the store.
    All the processes of a job are told the same of `reads_from_disk`, since it decides the order of their programs.
    """

    def __init__(self, sources: ByLayer, opened: Callable[[], ByLayer], budget: int, reads_from_disk: bool) -> None:
        self._opened = cache(opened)
        self._opened()
        self._layers: dict[int, _Layer] = {}
        total = 0
        for index, own in sources.items():
            kind = tuple((role, source.type_name, source.shape[1:]) for role, source in own.items())
            self._layers[index] = _Layer(index, total, next(iter(own.values())).shape[0], own, kind)
            total += self._layers[index].size
        self._layer_of = np.repeat(list(self._layers), [layer.size for layer in self._layers.values()])
        self._is_own = np.zeros(total, bool)  # in a job, other processes hold the rest
        self._scores = np.zeros(total, np.float32)
        self._places = np.full(total, VACANT, np.int32)
        self._pools: dict[Any, Pool] = {}
        self._lock = threading.Lock()
        self._readers = _new_readers()
        self._users: dict[int, Any] = {}
        self.budget, self.reads_from_disk = budget, reads_from_disk
        self.hits = self.misses = self.bytes_read = 0
        if reads_from_disk:
            CACHES.add(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ExpertStore":
        return self

    # What the weights need.

    def numbers_of(self, layer: int, experts: Numbers) -> Int32[np.ndarray, " count"]:
        """Marks experts as this process's, and returns their numbers. A mesh's spare places, -1, are never chosen."""
        first = self._layers[layer].first
        self._is_own[first + experts[experts >= 0]] = True
        return np.int32(first + np.maximum(experts, 0))  # type: ignore[return-value]

    def source_of(self, role: str, numbers: Numbers) -> tuple[Any, Numbers]:
        """The stack in a file that these come from, and where they lie in it."""
        layer = self._layers[self._layer_of[numbers[0]]]
        return self._opened()[layer.number][role], numbers - layer.first

    def keep_for(self, array: Any) -> None:
        """Keeps the store's memory and files for as long as this array lives.

        They cannot go with the store itself, since compiled programs refer to it and outlive the model.
        """
        if (key := id(array)) not in self._users:
            self._users[key] = weakref.finalize(array, self._forget, key)
            self._users[key].atexit = False

    def _forget(self, key: int) -> None:
        del self._users[key]
        self._empty_if_unused()

    def _empty_if_unused(self) -> None:
        if not self._users:
            self.give_up_memory()
            self._opened.cache_clear()

    def give_up_memory(self) -> None:
        """Frees the pools, unless they are in use. Any thread may collect garbage, so this must never wait."""
        if self._lock.acquire(blocking=False):
            self._pools, self._places[:] = {}, VACANT
            self._readers = _new_readers()  # the old threads end, and their buffers go with them
            self._lock.release()

    def vacate(self) -> None:
        """Forgets every expert, but keeps the memory."""
        with self._lock:
            self._places[:] = VACANT
            for pool in self._pools.values():
                pool.occupants[:] = VACANT

    # Its size.

    def _own_count(self, layer: _Layer) -> int:
        return int(self._is_own[layer.numbers].sum())

    @property
    def own_bytes(self) -> int:
        return sum(self._own_count(layer) * expert_bytes(layer.sources) for layer in self._layers.values())

    @property
    def held_bytes(self) -> int:
        pools = list(self._pools.values())
        return sum(pool.expert_bytes * int((pool.occupants != VACANT).sum()) for pool in pools)

    def own_numbers(self) -> list[Numbers]:
        """The numbers of this process's experts, for each layer."""
        return [layer.first + np.flatnonzero(self._is_own[layer.numbers]) for layer in self._layers.values()]

    def _places_by_kind(self) -> dict[Any, int]:
        """Each kind gets room for a layer, if all can, and then for the same share of its other experts."""
        sizes = {layer.kind: expert_bytes(layer.sources) for layer in self._layers.values()}
        counts, least = Counter[Any](), Counter[Any]()
        for layer in self._layers.values():
            counts[layer.kind] += self._own_count(layer)
            least[layer.kind] = max(least[layer.kind], self._own_count(layer))
        if sum(least[kind] * size for kind, size in sizes.items()) > self.budget:
            least = Counter(list(sizes))
        taken = sum(least[kind] * size for kind, size in sizes.items())
        share = 1 if self.budget >= self.own_bytes else max(0, self.budget - taken) / max(1, self.own_bytes - taken)
        return {kind: least[kind] + int(share * (counts[kind] - least[kind])) for kind in sizes}

    def _pool_of(self, layer: _Layer) -> Pool:
        if layer.kind not in self._pools:
            self._pools[layer.kind] = Pool(layer.sources, max(1, self._places_by_kind()[layer.kind]))
        return self._pools[layer.kind]

    # Using it.

    def apply(self, chosen: Int[np.ndarray, "tokens k"], work: Callable[[Pool, np.ndarray], None]) -> None:
        """Calls `work` for some of a layer's `chosen` experts at a time, while the next are being read.

        It is given each assignment's place in the pool, or `NO_EXPERT` if that expert's turn is another.
        """
        is_live = chosen != NO_EXPERT
        if not is_live.any():
            return
        layer = self._layers[self._layer_of[chosen.max()]]
        experts = np.where(is_live, chosen - layer.first, layer.size)
        counts = np.bincount(experts.ravel(), minlength=layer.size)[: layer.size]
        tokens = np.count_nonzero(is_live.any(axis=1))
        with self._lock:
            scores, kept = self._scores[layer.numbers], np.exp(-tokens / _MEMORY_TOKENS)
            scores[:] = kept * scores + (1 - kept) * counts / tokens
            with closing(self._in_turn(layer, layer.first + np.flatnonzero(counts))) as turns:  # type: ignore[type-var]
                for numbers in turns:
                    places = np.full(layer.size + 1, NO_EXPERT, np.int32)
                    places[numbers - layer.first] = self._places[numbers]
                    work(self._pools[layer.kind], places[experts])
        self._empty_if_unused()

    def _in_turn(self, layer: _Layer, wanted: Numbers) -> Iterator[Numbers]:
        """Yields all the wanted experts, some at a time. They stay in their places until the next are asked for."""
        pool, is_there = self._pool_of(layer), self._places[wanted] != VACANT
        ready, waiting, readings = wanted[is_there], deque(wanted[~is_there].tolist()), deque[_Reading]()
        self.hits += len(ready)
        self.misses += len(waiting)
        if not waiting:
            yield ready
            return
        worth = self._worth_of_places(layer, pool, len(waiting))
        worth[self._places[ready]] = np.inf
        try:
            while len(ready) or waiting or readings:
                while waiting and len(readings) < _READ_AHEAD and worth[place := int(worth.argmin())] < np.inf:
                    worth[place] = np.inf
                    readings.append(self._start_reading(layer, pool, waiting.popleft(), place))
                if len(ready):
                    yield ready
                    worth[self._places[ready]] = self._scores[ready] + _OF_THIS_LAYER
                ready = self._finish_readings(pool, readings)
        finally:  # after an error, none may go on writing to a place that looks vacant
            wait([matrix for reading in readings for matrix in reading.matrices])

    def _worth_of_places(self, layer: _Layer, pool: Pool, needed: int) -> np.ndarray:
        """The place of least worth is filled first. Vacant places are left unused if the host is short of memory."""
        occupants, is_vacant = pool.occupants, pool.occupants == VACANT
        is_of_layer = (occupants >= layer.first) & (occupants < layer.first + layer.size)
        worth = self._scores[occupants] + np.float32(_OF_THIS_LAYER) * is_of_layer
        if is_vacant.any():
            may_grow = is_vacant.all() or free_host_bytes() > _LEFT_FREE + needed * pool.expert_bytes
            worth[is_vacant] = -1 if may_grow else np.inf
        return worth

    def _start_reading(self, layer: _Layer, pool: Pool, number: int, place: int) -> _Reading:
        if (occupant := pool.occupants[place]) != VACANT:
            self._places[occupant] = pool.occupants[place] = VACANT
        expert = np.array([number - layer.first])
        matrices = [
            self._readers.submit(source.fill_tiles, pool.values[role][place : place + 1], expert)
            for role, source in self._opened()[layer.number].items()
        ]
        return _Reading(number, place, matrices)

    def _finish_readings(self, pool: Pool, readings: deque[_Reading]) -> Numbers:
        """Waits for the first, and takes along those after it that are done too."""
        finished: list[int] = []
        while readings and (not finished or all(matrix.done() for matrix in readings[0].matrices)):
            for matrix in readings[0].matrices:
                matrix.result()
            number, place, _ = readings.popleft()
            self._places[number], pool.occupants[place] = place, number
            self.bytes_read += pool.expert_bytes
            finished.append(number)
        return np.array(finished, int)
