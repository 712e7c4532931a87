"""Global and shared memory. Threads are emulated in step, which hides every race, so races are found by bookkeeping.

An access is `count` elements of `size` bytes at each of some addresses. Books are kept for each two bytes.
"""

import numpy as np

from tests.support.ptx.host import THREADS
from tests.support.ptx.program import Fault

WARP = 32  # threads
SHARED_START = 1024  # what lies below is the system's
_GAP = 1 << 16  # between arrays, so that an overrun of one does not land in the next
_SEVERAL = 7  # in place of the number of a warp


def _spans(addresses, size, count):
    """The numbers of the elements."""
    return (addresses // size)[:, None] + np.arange(count)


def _halfwords(addresses, size, count):
    return _spans(addresses, 2, max(1, size * count // 2))


def _require_aligned(addresses, size):
    if (addresses % size).any():
        raise Fault(f"an access of {size} bytes is misaligned")


class GlobalMemory:
    """Blocks run in any order, so none may touch what another writes."""

    def __init__(self, arrays, writable):
        sizes = np.array([array.nbytes for array in arrays])
        self.starts = _GAP + np.cumsum([0, *(sizes + _GAP + -sizes % 256)])
        self._ends, self._writable, self._arrays = self.starts[:-1] + sizes, np.array(writable), arrays
        self._bytes = np.zeros(self.starts[-1], np.uint8)
        self._writer, self._reader = np.zeros((2, self.starts[-1] // 2), np.int32)  # a block + 1; -1 for several
        for array, start, end in zip(arrays, self.starts, self._ends, strict=False):
            self._bytes[start:end] = np.frombuffer(array.tobytes(), np.uint8)

    def array(self, index):
        like = self._arrays[index]
        return self._bytes[self.starts[index] : self._ends[index]].view(like.dtype).reshape(like.shape).copy()

    def _in_results(self, addresses, size):
        _require_aligned(addresses, size)
        owners = np.searchsorted(self.starts[:-1], addresses, side="right") - 1
        if ((owners < 0) | (addresses + size > self._ends[owners])).any():
            raise Fault("an access to global memory is out of bounds")
        return self._writable[owners]

    def _require_own(self, others, blocks):
        if ((others != 0) & (others != blocks)).any():
            raise Fault("a race: one block touches global memory that another writes")

    def load(self, blocks, addresses, size, count):
        if self._in_results(addresses, size * count).any():
            places, own = _halfwords(addresses, size, count), blocks[:, None] + 1
            self._require_own(self._writer[places], own)
            earlier = self._reader[places]
            self._reader[places] = own
            self._reader[places[(self._reader[places] != own) | (earlier != 0) & (earlier != own)]] = -1
        return self._bytes.view(f"u{size}")[_spans(addresses, size, count)]

    def store(self, blocks, addresses, values):
        size, count, own = values.itemsize, values.shape[1], blocks[:, None] + 1
        if not self._in_results(addresses, size * count).all():
            raise Fault("a store to one of the kernel's inputs")
        places = _halfwords(addresses, size, count)
        self._require_own(self._reader[places], own)
        self._require_own(self._writer[places], own)
        self._writer[places] = own
        self._require_own(self._writer[places], own)  # among those that store now
        self._bytes.view(values.dtype)[_spans(addresses, size, count)] = values


class SharedMemory:
    """Of some blocks. Between two barriers, no warp may touch what another writes. It starts out as NaN."""

    def __init__(self, blocks, size):
        self._end = SHARED_START + size
        self._stride = self._end + -self._end % 16
        self._bytes = np.full(blocks * self._stride, 0xFF, np.uint8)
        halfwords = len(self._bytes) // 2
        # A stamp is 8 times the number of a block's barriers so far, plus a warp's number.
        self._barriers, self._fences, self._fences_at_barrier = np.ones((3, blocks), np.int32)
        self._written, self._read, self._fences_when_written = np.zeros((3, halfwords), np.int32)
        self._arriving = np.zeros(halfwords, bool)  # a copy that nobody has waited for yet
        self._held = np.zeros(halfwords, np.int16)  # by so many wgmma that nobody has waited for yet

    def barrier(self, blocks):
        self._barriers[blocks] += 1
        self._fences_at_barrier[blocks] = self._fences[blocks]

    def fence(self, blocks):
        """Makes ordinary stores visible to the copy engine and to wgmma."""
        self._fences[blocks] += 1

    def _located(self, threads, addresses, size, count):
        _require_aligned(addresses, size * count)
        if addresses.min() < SHARED_START or addresses.max() + size * count > self._end:
            raise Fault("an access to shared memory is out of bounds")
        addresses = addresses + threads // THREADS * self._stride
        places = _halfwords(addresses, size, count)
        if self._arriving[places].any():
            raise Fault("a race: shared memory is touched before the wait for a copy into it")
        return _spans(addresses, size, count), places

    def _stamps(self, threads):
        return (8 * self._barriers[threads // THREADS] + threads % THREADS // WARP).astype(np.int32)[:, None]

    def _by_others(self, earlier, stamps):
        return (earlier >> 3 == stamps >> 3) & (earlier != stamps)

    def _require_barrier(self, books, places, stamps, what):
        if self._by_others(books[places], stamps).any():
            raise Fault(f"a race: with no barrier in between, a warp {what}")

    def load(self, threads, addresses, size, count):
        elements, places = self._located(threads, addresses, size, count)
        stamps, earlier = self._stamps(threads), self._read[places]
        self._require_barrier(self._written, places, stamps, "reads shared memory that another has written")
        self._read[places] = stamps
        self._read[places[self._by_others(earlier, stamps) | (self._read[places] != stamps)]] |= _SEVERAL
        return self._bytes.view(f"u{size}")[elements]

    def store(self, threads, addresses, values):
        """Gives the places that it wrote."""
        elements, places = self._located(threads, addresses, values.itemsize, values.shape[1])
        stamps = self._stamps(threads)
        self._require_barrier(self._read, places, stamps, "writes shared memory that another has read")
        self._require_barrier(self._written, places, stamps, "writes shared memory that another has written")
        if self._held[places].any():
            raise Fault("a race: shared memory is written before the wait for a wgmma that reads it")
        self._written[places], self._fences_when_written[places] = stamps, self._fences[threads // THREADS, None]
        self._bytes.view(values.dtype)[elements] = values
        return places

    def start_copy(self, threads, addresses, values):
        places = self.store(threads, addresses, values)
        self._arriving[places] = True
        return places

    def finish_copy(self, threads, places):
        """Only these threads' warps know that it has arrived; or, for None, all of them."""
        self._arriving[places] = False
        self._written[places] = 0 if threads is None else self._stamps(threads)
        if threads is None:
            self._fences_when_written[places] = 0

    def hold(self, threads, addresses):
        """For wgmma: all warps start to read 8 elements of 2 bytes at each address. Gives those, and their places."""
        elements, places = self._located(threads, addresses, 2, 8)
        self._require_barrier(self._written, places, self._stamps(threads) | _SEVERAL, "multiplies what another wrote")
        if (self._fences_when_written[places] >= self._fences_at_barrier[threads // THREADS, None]).any():
            raise Fault(
                "a race: wgmma reads shared memory that was written with no fence.proxy.async and barrier since"
            )
        self._held[places] += 1
        return self._bytes.view(np.uint16)[elements], places

    def release(self, threads, places):
        self._held[places] -= 1
        self._read[places] = self._stamps(threads) | _SEVERAL

    def require_quiet(self):
        if self._arriving.any() or self._held.any():
            raise Fault("a block ends with a copy or a wgmma in flight")
