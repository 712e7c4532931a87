"""Runs a kernel's blocks, some dozens at a time. A register is an array with a value for each of their threads."""

import re
from collections import Counter
from functools import cache

import ml_dtypes
import numpy as np

from tests.support.ptx.host import THREADS, read_launch
from tests.support.ptx.memory import SHARED_START, WARP, GlobalMemory, SharedMemory
from tests.support.ptx.program import Fault, parse

_BLOCKS_AT_ONCE = 64
_MOST_INSTRUCTIONS = 10**7
_ENDED = 2**31 - 1  # in place of the number of a thread's next instruction
_UNSET = 2**64 - 1  # NaN in every type
_FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}


@cache
def dtype_of(kind):
    """Of a PTX type. A pair such as bf16x2 has the type of one of its halves."""
    if kind == "pred":
        return np.dtype(bool)
    return np.dtype(_FLOATS.get(kind.removesuffix("x2")) or f"{'i' if kind[0] == 's' else 'u'}{int(kind[1:]) // 8}")


@cache
def _immediate(text):
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}", text):
        return int(text[2:], 16)
    return int(text.removesuffix("U"), 0) % 2**64 if re.match(r"-?\d", text) else None


class Machine:
    """Instructions see only the `threads` that are carrying them out, and read and write a value for each."""

    def __init__(self, code, launch, memory, blocks):
        self.code, self.launch, self.memory, self.blocks = code, launch, memory, blocks
        self.shared = SharedMemory(len(blocks), launch.shared_bytes)
        self.threads = self._all = np.arange(len(blocks) * THREADS)
        special = {"%tid.x": self._all % THREADS, "%laneid": self._all % WARP, "%ctaid.x": blocks.repeat(THREADS)}
        self.registers = {name: values.astype(np.uint64) for name, values in special.items()}
        self.executed = Counter()  # by opcode, for each warp

        # What is under way, which the instructions keep track of.
        self.mbarriers = {}  # by block and address
        self.copy_groups, self.copies = np.zeros(len(self._all), int), []  # committed by each thread; and in flight
        self.wgmma_groups, self.finished_groups = np.zeros((2, len(self._all)), int)
        self.wgmma_operands = []
        self.unfinished = {}  # for a register that wgmma writes, each thread's group that does so

    @property
    def own_blocks(self):
        """Counted among those that run at once. Only for an instruction that whole blocks carry out together."""
        return self.threads[::THREADS] // THREADS

    def _symbol(self, name):
        if name.startswith("__dynamic_shmem"):
            return SHARED_START
        if parameter := re.fullmatch(r"\w+_param_(\d+)", name):
            return self.launch.parameters[int(parameter[1])]
        return _UNSET if name.startswith("%") and "." not in name else None

    def bits(self, operand):
        """All 64, with no check."""
        if (values := self.registers.get(operand)) is not None:
            return values if self.threads is self._all else values[self.threads]
        if (value := _immediate(operand)) is None and (value := self._symbol(operand)) is None:
            raise Fault(f"unknown operand {operand}")
        return np.full(len(self.threads), value, np.uint64)

    def read(self, operand, kind):
        """Pairs come flat, with the lower half first."""
        if operand in self.unfinished and (self.unfinished[operand] > self.finished_groups)[self.threads].any():
            raise Fault(f"a race: {operand} is read before the wait for the wgmma that writes it")
        if kind == "pred":
            return (self.bits(operand.removeprefix("!")) & 1 == 1) ^ operand.startswith("!")
        dtype = dtype_of(kind)
        return self.bits(operand).astype(f"u{4 if kind.endswith('x2') else dtype.itemsize}").view(dtype)

    def write(self, register, kind, values):
        """Rounds to the type. Signed integers are extended, since a load may fill a wider register."""
        values = np.ascontiguousarray(values, dtype_of(kind))
        if "f" in kind:
            values = values.view(f"u{4 if kind.endswith('x2') else values.itemsize}")
        self._assign(self.registers, register, values.astype(np.uint64), _UNSET)
        if register in self.unfinished:
            self.mark_unfinished(register, np.zeros(len(self.threads), int))

    def mark_unfinished(self, register, groups):
        self._assign(self.unfinished, register, groups, 0)

    def _assign(self, table, register, values, unset):
        if self.threads is self._all:
            table[register] = values
            return
        if register not in table:
            table[register] = np.full(len(self._all), unset, values.dtype)
        table[register][self.threads] = values

    def address(self, operand):
        base, _, offset = operand[0].partition("+")
        return self.read(base, "s64") + int(offset or 0)

    def run(self):
        """The threads that are furthest behind go first, which brings those that have parted together again."""
        places, waiting = np.zeros(len(self._all), int), np.zeros(len(self._all), bool)
        joins = {each.target for each in self.code}
        while (places != _ENDED).any():
            if (at := np.where(waiting, _ENDED, places).min()) == _ENDED:
                raise Fault("a hang: the threads of a block wait for each other at different instructions")
            here = places == at
            whole = here.reshape(-1, THREADS).all(axis=1).repeat(THREADS)
            if self.code[at].together:
                waiting[here] = ~whole[here]
                here = whole
            if here.any():
                self._run_straight(
                    at, self._all if here.all() else np.flatnonzero(here), places, joins, whole[here].all()
                )
        self.shared.require_quiet()

    def _run_straight(self, at, threads, places, joins, in_whole_blocks):
        """Up to the next place where threads may part or meet."""
        while (instruction := self.code[at]).function:
            self._carry_out(instruction, threads)
            at += 1
            if at in joins or (self.code[at].together and not in_whole_blocks):
                places[threads] = at
                return
        places[threads] = at + 1
        places[self._guarded(instruction, threads)] = _ENDED if instruction.target is None else instruction.target
        if self.executed.total() > _MOST_INSTRUCTIONS * len(self.blocks):
            raise Fault("a hang: the kernel does not end")

    def _guarded(self, instruction, threads):
        self.threads = threads
        self.executed[instruction.opcode] += len(threads) / WARP
        if instruction.guard is None or (chosen := self.read(instruction.guard, "pred")).all():
            return threads
        return threads[chosen]

    def _carry_out(self, instruction, threads):
        self.threads = self._guarded(instruction, threads)
        try:
            if len(self.threads):
                instruction.function(self, *instruction.operands)
        except Fault as fault:
            raise Fault(f"{fault}, at `{instruction.text:.120}`") from None


def run_kernel(ptx, host_code, operands, results, aliases, most_shared_bytes):
    """`results` has each one's shape and type, and `aliases` the number of the operand that some start out as.

    Gives the results, which are NaN wherever the kernel has not written, and how often warps ran each opcode.
    """
    blanks = [
        np.frombuffer(b"\xff" * like.size * like.dtype.itemsize, like.dtype).reshape(like.shape) for like in results
    ]
    places = [aliases.get(index, len(operands) + index) for index in range(len(results))]
    arrays = [*operands, *blanks]
    memory = GlobalMemory(arrays, [index in places for index in range(len(arrays))])
    launch = read_launch(host_code, [int(memory.starts[index]) for index in (*range(len(operands)), *places)])
    if launch.shared_bytes > most_shared_bytes:
        raise Fault(
            f"it asks for {launch.shared_bytes:,} bytes of shared memory, where there are {most_shared_bytes:,}"
        )
    code, executed = parse(ptx), Counter()
    for first in range(0, launch.blocks, _BLOCKS_AT_ONCE):
        machine = Machine(code, launch, memory, np.arange(first, min(first + _BLOCKS_AT_ONCE, launch.blocks)))
        with np.errstate(all="ignore"):
            machine.run()
        executed += machine.executed
    return [memory.array(index) for index in places], executed
