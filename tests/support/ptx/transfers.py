"""Loads, stores, asynchronous copies, and the barriers that order them."""

from dataclasses import dataclass, field

import numpy as np

from tests.support.ptx.host import THREADS
from tests.support.ptx.machine import dtype_of
from tests.support.ptx.program import Fault, instruction

_SHARED_WINDOW = 1 << 48  # where shared memory lies among generic addresses
_SHARED = r"shared(?:::cta|::cluster)?"
_ACCESS = rf"(?:\.(?P<space>global|{_SHARED}))?(?:\.nc)?(?:\.v[24])?\.(?P<kind>[bsuf](?:8|16|32|64))"


def swizzled(addresses, width):
    """Within lines of `width` bytes, pieces of 16 change places, so that a column lies in several banks."""
    return addresses ^ (addresses >> 7) % (width // 16) << 4


def shared_address(machine, operand):
    return machine.address(operand) % 2**32


def _memory_at(machine, operand, space):
    """The memory, who is at work as that memory counts them, and the addresses."""
    addresses = machine.address(operand)
    if space == "global" or (space is None and (addresses < _SHARED_WINDOW).all()):
        return machine.memory, machine.blocks[machine.threads // THREADS], addresses
    return machine.shared, machine.threads, addresses % 2**32 if space else addresses - _SHARED_WINDOW


def _vector(operand):
    return operand if isinstance(operand, tuple) else (operand,)


@instruction(r"cvta\.(?P<space>to\.global|global|param|shared|to\.shared)\.u64")
def convert_address(machine, result, address, space):
    offset = {"shared": _SHARED_WINDOW, "to.shared": -_SHARED_WINDOW}.get(space, 0)
    machine.write(result, "s64", machine.read(address, "s64") + offset)


@instruction(r"ld\.param(?:::entry)?\.[bu]64")
def load_parameter(machine, result, name):
    machine.write(result, "b64", machine.read(name[0], "b64"))


@instruction(rf"ld{_ACCESS}")
def load(machine, results, address, space, kind):
    memory, *where = _memory_at(machine, address, space)
    values = memory.load(*where, dtype_of(kind).itemsize, len(_vector(results))).view(dtype_of(kind))
    for register, column in zip(_vector(results), values.T, strict=True):
        machine.write(register, kind, column)


@instruction(rf"st{_ACCESS}")
def store(machine, address, sources, space, kind):
    memory, *where = _memory_at(machine, address, space)
    memory.store(*where, np.column_stack([machine.read(source, kind) for source in _vector(sources)]))


@instruction(r"bar(?:rier)?\.sync", together=True)
def barrier(machine, name, threads=str(THREADS)):
    if int(threads) != THREADS:
        raise Fault("only a barrier of the whole block is emulated")
    machine.shared.barrier(machine.own_blocks)


@instruction(rf"fence\.proxy\.async(?:\.{_SHARED})?", together=True)
def fence(machine):
    machine.shared.fence(machine.own_blocks)


@instruction(r"prefetch\.tensormap|fence\.mbarrier_init\.release\.cluster|bar\.warp\.sync")
def without_effect(machine, *operands):
    """A warp is always in step here, and a barrier's first value is seen at once."""


# Ampere: each thread copies its own piece, and waits for its own groups of copies.


@instruction(r"cp\.async\.c[ag]\.shared\.global")
def start_copy(machine, destination, source, size):
    memory, *where = _memory_at(machine, source, "global")
    values, threads = memory.load(*where, 4, int(size) // 4), machine.threads
    places = machine.shared.start_copy(threads, shared_address(machine, destination), values)
    machine.copies.append((threads, machine.copy_groups[threads], places))


@instruction(r"cp\.async\.commit_group")
def commit_copies(machine):
    machine.copy_groups[machine.threads] += 1


@instruction(r"cp\.async\.wait_group")
def wait_for_copies(machine, may_remain):
    left = []
    for threads, groups, places in machine.copies:
        done = np.isin(threads, machine.threads) & (groups < machine.copy_groups[threads] - int(may_remain))
        machine.shared.finish_copy(threads[done], places[done])
        if not done.all():
            left.append((threads[~done], groups[~done], places[~done]))
    machine.copies = left


# Hopper: one thread asks the copy engine for a window, and an mbarrier counts the bytes as they arrive.


@dataclass
class MBarrier:
    """A phase ends when all have arrived, and all the bytes that they announced."""

    expected: int
    arrived: int = 0
    missing_bytes: int = 0
    phase: int = 0
    copies: list = field(default_factory=list)  # the phase and places of each that nobody has waited for

    def count(self, arrivals, announced_bytes):
        self.arrived += arrivals
        self.missing_bytes += announced_bytes
        if self.arrived > self.expected:
            raise Fault("too many threads arrive at an mbarrier")
        if self.arrived == self.expected and not self.missing_bytes:
            self.arrived, self.phase = 0, self.phase + 1


def _by_block(machine, address):
    """For each block at work, the key of its mbarrier, and which of the threads are that block's."""
    addresses, blocks = shared_address(machine, address), machine.threads // THREADS
    numbers, firsts, counts = np.unique(blocks, return_index=True, return_counts=True)
    for block, first, count in zip(numbers.tolist(), firsts.tolist(), counts.tolist(), strict=True):
        yield (block, int(addresses[first])), slice(first, first + count)


@instruction(rf"mbarrier\.init\.{_SHARED}\.b64")
def make_mbarrier(machine, address, count):
    for key, own in _by_block(machine, address):
        machine.mbarriers[key] = MBarrier(int(machine.read(count, "u32")[own.start]))


@instruction(rf"mbarrier\.arrive(?:\.expect_tx)?(?:\.release\.cta)?\.{_SHARED}\.b64")
def arrive(machine, state, address, announced_bytes="0"):
    sizes = machine.read(announced_bytes, "u32")
    for key, own in _by_block(machine, address):
        machine.mbarriers[key].count(len(sizes[own]), int(sizes[own].sum()))


@instruction(rf"mbarrier\.try_wait\.parity(?:\.acquire\.cta)?\.{_SHARED}\.b64", together=True)
def wait_at_mbarrier(machine, result, address, parity, time_limit=None):
    """The whole block is here, so nothing that has not happened yet ever will."""
    parities = machine.read(parity, "u32")
    for key, own in _by_block(machine, address):
        mbarrier = machine.mbarriers[key]
        if mbarrier.phase % 2 == parities[own.start] % 2:
            raise Fault("a hang: the block waits at an mbarrier whose phase never ends")
        while mbarrier.copies and mbarrier.copies[0][0] < mbarrier.phase:
            machine.shared.finish_copy(None, mbarrier.copies.pop(0)[1])
    machine.write(result, "pred", np.ones(len(machine.threads)))


def _window_addresses(tensor_map, corner):
    """Of each 16 bytes. A card would fill in zeros past an edge, but no kernel of ours means to go there."""
    if (corner < 0).any() or (corner + tensor_map.window > tensor_map.shape).any():
        raise Fault("a window of the copy engine is out of bounds")
    steps = [1] * (len(corner) - 1) + [16 // tensor_map.element_bytes]
    axes = np.ix_(*map(np.arange, corner, corner + tensor_map.window, steps))
    offsets = sum(axis * stride for axis, stride in zip(axes, tensor_map.strides, strict=True))
    return tensor_map.address + tensor_map.element_bytes * offsets.ravel()


def _copy_in_bulk(machine, index, sources, destinations, key):
    """Pieces of 16 bytes, for one of the threads at work."""
    thread, mbarrier = machine.threads[index : index + 1], machine.mbarriers[key]
    values = machine.memory.load(machine.blocks[thread // THREADS], sources, 4, 4)
    mbarrier.copies.append((mbarrier.phase, machine.shared.start_copy(thread, destinations, values)))
    mbarrier.count(0, -values.nbytes)


@instruction(rf"cp\.async\.bulk\.{_SHARED}\.global\.mbarrier::complete_tx::bytes")
def copy_stretch(machine, destination, source, size, address):
    sources, starts, sizes = machine.address(source), shared_address(machine, destination), machine.read(size, "u32")
    if (sizes % 16).any():
        raise Fault("the copy engine takes only multiples of 16 bytes")
    for key, own in _by_block(machine, address):
        for index in range(own.start, own.stop):
            offsets = np.arange(0, sizes[index], 16)
            _copy_in_bulk(machine, index, sources[index] + offsets, starts[index] + offsets, key)


@instruction(rf"cp\.async\.bulk\.tensor\.[1-5]d\.{_SHARED}\.global(?:\.tile)?\.mbarrier::complete_tx::bytes")
def copy_window(machine, destination, source, address):
    maps, starts = machine.address(source), shared_address(machine, destination)
    corners = np.column_stack([machine.read(each, "s32") for each in source[1][::-1]]).astype(int)
    for key, own in _by_block(machine, address):
        for index in range(own.start, own.stop):
            tensor_map = machine.launch.tensor_maps[int(maps[index])]
            if starts[index] % (8 * tensor_map.swizzle):
                raise Fault("the copy engine's destination is misaligned")
            sources = _window_addresses(tensor_map, corners[index])
            destinations = swizzled(starts[index] + 16 * np.arange(len(sources)), tensor_map.swizzle)
            _copy_in_bulk(machine, index, sources, destinations, key)
