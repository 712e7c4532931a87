"""Going through a step on shapes alone: its programs are compiled, and none is run."""

import math
from dataclasses import dataclass, field
from unittest import mock

import jax

from moejax.decoder.programs import Program


@dataclass
class Rehearsal:
    """Bytes are those of one device."""

    calls: list = field(default_factory=list)  # the compiled programs, in turn
    held_bytes: int = 0
    peak_bytes: int = 0
    temporary_bytes: int = 0  # the most that a program takes besides its operands and results

    @property
    def programs(self):
        return list({id(compiled): compiled for compiled in self.calls}.values())


class _Held(jax.ShapeDtypeStruct):
    """Counts for as long as an array would take memory."""

    def __init__(self, like, sharding, rehearsal):
        super().__init__(like.shape, like.dtype, sharding=sharding)
        size = math.prod(sharding.shard_shape(like.shape)) * like.dtype.itemsize
        vars(self).update(bytes=size, rehearsal=rehearsal)
        rehearsal.held_bytes += size

    def release(self):
        self.rehearsal.held_bytes -= vars(self).pop("bytes", 0)

    __del__ = release


def release(arrays):
    for array in jax.tree.leaves(arrays):
        if isinstance(array, _Held):
            array.release()


def rehearse(partition, function, *operands):
    """`function(*operands)`, where all its work is done by `Program`s."""
    rehearsal = Rehearsal()

    def hold(arrays):
        return jax.tree.map(lambda like: _Held(like, partition.sharding_of(like), rehearsal), arrays)

    def call(program, *operands):
        memory = program.compiled.memory_analysis()
        for array, info in zip(
            jax.tree.leaves(operands), jax.tree.leaves(program.compiled.args_info[0][1:]), strict=True
        ):
            if info.donated and memory.alias_size_in_bytes:
                array.release()
        results = hold(program.results)
        rehearsal.calls.append(program.compiled)
        rehearsal.temporary_bytes = max(rehearsal.temporary_bytes, memory.temp_size_in_bytes)
        rehearsal.peak_bytes = max(rehearsal.peak_bytes, rehearsal.held_bytes + memory.temp_size_in_bytes)
        return results

    with mock.patch.object(Program, "__call__", call):
        function(*hold(operands))
    return rehearsal
