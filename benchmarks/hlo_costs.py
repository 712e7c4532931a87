"""The launches of a compiled GPU program, with the bytes and FLOPs of each, read from its optimized HLO."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

# Of an H100 SXM.
BANDWIDTH = 3.35e12
PEAK_FLOPS = {"bf16": 989e12, "f32": 67e12}  # float32 at highest precision has no use of the tensor cores
SHORTEST_LAUNCH = 1e-6

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)")
_NO_LAUNCH = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "add-dependency", "fusion-done"}
_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "ragged-all-to-all")
_SLICES = {"slice", "dynamic-slice", "gather"}
_PLACE_OF_UPDATE = {"dynamic-update-slice": 1, "scatter": 2}  # among their operands
_FUSION_NAMES = ("dot", "sort", "scatter", "gather", "reduce", "reduce-window", "transpose")  # the first that it has


class Shape(NamedTuple):
    dtype: str
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> float:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) / 8 if bits else 1)  # only `pred` has no number


@dataclass(eq=False)
class Instruction:
    opcode: str
    results: list[Shape]
    operands: list["Instruction"]
    attributes: str = field(repr=False)

    @property
    def bytes(self) -> float:
        return sum(shape.bytes for shape in self.results)

    def attribute(self, pattern: str) -> str:
        if not (found := re.search(pattern, self.attributes)):
            raise ValueError(f"found no {pattern} in a {self.opcode}: {self.attributes:.300}")
        return found[1]


Computation = list[Instruction]  # operands come before their users, and the root is last


class Launch(NamedTuple):
    name: str
    bytes: float
    flops: float = 0  # of products only
    dtype: str = "bf16"  # of the products' operands
    times: float = 1

    @property
    def seconds(self) -> float:
        """The least that it can take each time, unless the L2 cache still holds its operands."""
        return max(self.bytes / BANDWIDTH, self.flops / PEAK_FLOPS[self.dtype], SHORTEST_LAUNCH)


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def parse(text: str) -> dict[str, Computation]:
    """By name. The program itself is "ENTRY"."""
    computations = {}
    for name, body in re.findall(r"^%?(\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL):
        by_name: dict[str, Instruction] = {}
        for own, results, opcode, operands, attributes in _INSTRUCTION.findall(body):
            shapes = [Shape(dtype, _numbers(dims)) for dtype, dims in re.findall(r"(\w+)\[([\d,]*)\]", results)]
            inputs = [by_name[operand] for operand in re.findall(r"%([\w.-]+)", operands)]
            by_name[own] = Instruction(opcode, shapes, inputs, attributes)
        computations[name] = list(by_name.values())
    return computations


def _behind_bitcasts(instruction: Instruction) -> Instruction:
    return _behind_bitcasts(instruction.operands[0]) if instruction.opcode == "bitcast" else instruction


def _fusion_bytes(fused: Computation) -> float:
    """Works back from the results to the share of each operand that they need."""
    root, written = fused[-1], 0.0
    shares = dict.fromkeys(fused, 0.0)
    for result in map(_behind_bitcasts, root.operands if root.opcode == "tuple" else [root]):
        if result.opcode in _PLACE_OF_UPDATE and _behind_bitcasts(result.operands[0]).opcode == "parameter":
            written += min(result.bytes, result.operands[_PLACE_OF_UPDATE[result.opcode]].bytes)  # in place
            shares.update(dict.fromkeys(result.operands[1:], 1.0))
        else:
            written += result.bytes
            shares[result] = 1.0
    for user in reversed(fused):
        for operand in set(user.operands):
            is_sliced = user.opcode in _SLICES and operand is user.operands[0]
            needed = shares[user] * (user.bytes / operand.bytes if is_sliced else 1)
            shares[operand] = min(1, shares[operand] + needed)
    return written + sum(share * each.bytes for each, share in shares.items() if each.opcode == "parameter")


def _product(dot: Instruction) -> tuple[float, str]:
    """Its FLOPs and their type. It is XLA's own or cuBLAS's, which spell their attributes differently."""
    (left,) = dot.operands[0].results
    if left.dtype == "f32" and "highest" not in dot.attributes.lower():
        raise ValueError(f"no peak is known for float32 below highest precision: {dot.attributes:.300}")
    summed = _numbers(dot.attribute(r"lhs_contracting_dim\w+\W+?[{\[](.*?)[}\]]"))
    return 2 * dot.results[0].size * math.prod(left.dims[axis] for axis in summed), left.dtype


def _fusion(fused: Computation) -> Launch:
    opcodes = {each.opcode for each in fused}
    name = next((name for name in _FUSION_NAMES if name in opcodes), "elementwise")
    if "fusion" in opcodes:
        raise ValueError("a fusion within a fusion may hide a product")
    if name != "dot":
        return Launch(f"XLA {name}", _fusion_bytes(fused))
    ((flops, dtype),) = (_product(each) for each in fused if each.opcode == "dot")
    return Launch(f"XLA dot {dtype}", _fusion_bytes(fused), flops, dtype)


def launches(text: str, of_mosaic: Callable[[Instruction, float], Launch]) -> list[Launch]:
    """`of_mosaic` gets a Mosaic kernel's call, and how often it runs."""
    computations = parse(text)

    def walk(name: str, times: float) -> Iterator[Launch]:
        for each in computations[name]:
            if each.opcode == "while":
                trips = int(each.attribute(r'"known_trip_count":\{"n":"(\d+)"'))
                yield from walk(each.attribute(r"body=%([\w.-]+)"), times * trips)
            elif each.opcode not in _NO_LAUNCH:
                yield launch(each, times)._replace(times=times)

    def launch(call: Instruction, times: float) -> Launch:
        read = sum(operand.bytes for operand in call.operands)
        if call.opcode in ("fusion", "fusion-start"):
            return _fusion(computations[call.attribute(r"calls=%([\w.-]+)")])
        if call.opcode in ("copy", "sort"):
            return Launch(f"XLA {call.opcode}", read + call.bytes)
        if 'custom_call_target="mosaic_gpu' in call.attributes:
            return of_mosaic(call, times)
        if 'custom_call_target="__cublas' in call.attributes:
            flops, dtype = _product(call)
            return Launch(f"cuBLAS {dtype}", read + call.results[0].bytes, flops, dtype)  # the other is a workspace
        raise ValueError(f"no cost is known for a {call.opcode}: {call.attributes:.300}")

    return list(walk("ENTRY", 1))


def _group_size(collective: Instruction) -> int:
    """XLA writes the groups as lists, as an array's shape, or as axes of a mesh."""
    groups = collective.attribute(r"replica_groups=(\S+)")
    if groups.startswith("mesh"):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", groups))
        axes = re.findall(r"'(\w+)'", collective.attribute(r"replica_groups=mesh\[[^]]*\][^{]*\{([^}]*)\}"))
        return math.prod(int(sizes[axis]) for axis in axes)
    return _numbers(groups)[1] if groups.startswith("[") else len(_numbers(groups.partition("}")[0]))


def sent_bytes(text: str, ragged_share: float) -> Counter[str]:
    """By one device, around a ring, for each kind of collective and size of group. Ragged buffers are so full."""
    computations, sent = parse(text), Counter[str]()

    def walk(name: str, times: int) -> None:
        for each in computations[name]:
            kind, given = each.opcode.removesuffix("-start"), sum(operand.bytes for operand in each.operands)
            if each.opcode == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', each.attributes)
                walk(each.attribute(r"body=%([\w.-]+)"), times * int(trips[1] if trips else 1))
            elif kind in ("async", "call") or (kind in _COLLECTIVES and "calls=" in each.attributes):
                walk(each.attribute(r"(?:calls|to_apply)=%([\w.-]+)"), times)
            elif kind == "collective-permute":
                sent[kind] += times * given
            elif kind in _COLLECTIVES:
                size = _group_size(each)
                if kind == "ragged-all-to-all":
                    given = ragged_share * each.operands[0].bytes
                whole = given * {"all-gather": size, "all-reduce": 2}.get(kind, 1)
                sent[f"{kind} of {size}"] += times * whole * (size - 1) / size

    walk("ENTRY", 1)
    return sent
