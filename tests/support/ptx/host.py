"""Follows the straight-line LLVM code with which the host launches a Mosaic kernel."""

import re
from typing import NamedTuple

from tests.support.ptx.program import Fault

THREADS = 128  # in a block
_ELEMENT_BYTES = {1: 1, 2: 2, 3: 4, 4: 8, 5: 2, 6: 4, 7: 2}  # by Mosaic's numbers for types
_LAST_VALUE = re.compile(r"(%\d+|-?\d+|undef|poison)$")


class TensorMap(NamedTuple):
    """Tells the copy engine how to fetch a window of an array. Axes are outermost first, and strides in elements."""

    address: int
    element_bytes: int
    shape: list[int]
    strides: list[int]
    window: list[int]
    swizzle: int  # in bytes. 16 moves nothing

    def check(self):
        """By the rules of cuTensorMapEncodeTiled, whose refusal would abort the process."""
        line = self.window[-1] * self.element_bytes
        in_sixteens = self.address, line, *(stride * self.element_bytes for stride in self.strides[:-1])
        if len(self.shape) > 5 or max(self.window) > 256 or self.strides[-1] != 1 or 16 < self.swizzle < line:
            raise Fault(f"the driver would refuse {self}")
        if any(size % 16 for size in in_sixteens):
            raise Fault(f"the driver would refuse {self}: it needs multiples of 16 bytes")
        return self


class Launch(NamedTuple):
    blocks: int
    shared_bytes: int
    parameters: list[int]  # an array of tensor maps is known by its address
    tensor_maps: dict[int, TensorMap]


def _arguments(text):
    """Without the commas inside types."""
    return re.sub(r"\{[^}]*\}", "struct", text).split(", ")


def read_launch(host_code, addresses):
    """`addresses` are those of the call's operands and then its results."""
    memory, tensor_maps = {8 * index: address for index, address in enumerate(addresses)}, {}
    signature, *lines = host_code.partition("\ndefine ")[2].splitlines()
    *others, buffers = re.findall(r"%\d+", signature)
    values = dict.fromkeys(others) | {buffers: 0, "undef": {}, "poison": {}}

    def value(argument):
        name = _LAST_VALUE.search(argument)[0]
        return values[name] if name in values else int(name)

    def array(address, length):
        return [memory[address + 8 * index] for index in range(length)]

    for number, line in enumerate(lines):
        name, operation, rest = re.fullmatch(r"\s*(?:(%\d+) = )?(\w+) (.*?)(?:, align \d+)?", line).groups()
        first, *others = _arguments(rest)
        match operation:
            case "alloca":
                values[name] = number + 1 << 16
            case "getelementptr":  # what is not bytes is pointers and 64-bit integers
                values[name] = value(others[0]) + value(others[-1]) * (1 if first.endswith("i8") else 8)
            case "load":
                values[name] = value(others[0]) if first.startswith("[") else memory[value(others[0])]
            case "store":
                memory[value(others[0])] = value(first)
            case "insertvalue":
                values[name] = value(first) | {tuple(others[1:]): value(others[0])}
            case "extractvalue":
                values[name] = value(first)[tuple(others)]
            case "add":
                values[name] = value(first) + value(others[0])
            case "mul":
                values[name] = value(first) * value(others[0])
            case "ptrtoint" | "inttoptr":
                values[name] = value(first.partition(" to ")[0])
            case "call" if "@mosaic_gpu_init_tma_desc" in rest:
                at, address, kind, rank, shape, strides, swizzle, window = map(value, _arguments(rest[:-1]))
                sizes = (array(each, rank) for each in (shape, strides, window))
                tensor_maps[at] = TensorMap(address, _ELEMENT_BYTES[kind], *sizes, swizzle).check()
            case "call" if re.search(
                "@mosaic_gpu_(launch_kernel|build_kernel_spec)", rest
            ):  # before JAX 0.12, and since
                _, *grid, _, _, _, threads, deep, high, shared_bytes, _, _, at = map(value, _arguments(rest[:-1])[:14])
                if (grid[1:], threads, deep, high) != ([1, 1], THREADS, 1, 1):
                    raise Fault(f"only a line of blocks of {THREADS} threads is emulated: {line}")
                places = [memory[address] for address in range(at, at + (1 << 16), 8) if address in memory]
                parameters = [place if place in tensor_maps else memory[place] for place in places]
                return Launch(grid[0], shared_bytes, parameters, tensor_maps)
            case _:
                raise Fault(f"unknown host code: {line}")
    raise Fault("the host code launches nothing")
