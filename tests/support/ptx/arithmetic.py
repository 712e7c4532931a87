"""The instructions that work on registers alone. Approximations, such as ex2.approx, are worked out exactly."""

import numpy as np

from tests.support.ptx.machine import dtype_of
from tests.support.ptx.memory import WARP
from tests.support.ptx.program import Fault, instruction

_INTEGER = r"[bsu](?:16|32|64)"
_FLOAT = r"f32|bf16x2|bf16"
_ANY = rf"{_INTEGER}|{_FLOAT}|pred"


def _truncated_quotient(a, b):
    return (a - np.fmod(a, b)) // b


_ON_INTEGERS = {
    "add": np.add, "sub": np.subtract, "mul.lo": np.multiply, "mad.lo": lambda a, b, c: a * b + c,
    "div": _truncated_quotient, "rem": np.fmod, "min": np.minimum, "max": np.maximum, "neg": np.negative,
    "abs": np.abs, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
}  # fmt: skip
_ON_FLOATS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "fma": lambda a, b, c: a * b + c, "div": np.divide,
    "min": np.fmin, "max": np.fmax, "min.NaN": np.minimum, "max.NaN": np.maximum, "neg": np.negative, "abs": np.abs,
    "rcp": np.reciprocal, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "ex2": np.exp2, "lg2": np.log2,
}  # fmt: skip
_COMPARISONS = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip
_TESTS = "|".join([*_COMPARISONS, "nan", "num"])


@instruction(rf"(?P<name>{'|'.join(_ON_INTEGERS)})\.(?P<kind>{_INTEGER}|pred)")
def on_integers(machine, result, *operands, name, kind):
    machine.write(result, kind, _ON_INTEGERS[name](*(machine.read(operand, kind) for operand in operands)))


@instruction(rf"(?P<name>{'|'.join(_ON_FLOATS)})(?:\.rn|\.approx|\.full)?(?P<ftz>\.ftz)?\.(?P<kind>{_FLOAT})")
def on_floats(machine, result, *operands, name, ftz, kind):
    def flushed(values):
        return np.where(np.abs(values) < 2.0**-126, 0 * values, values) if ftz else values

    values = (flushed(machine.read(operand, kind).astype(np.float64)) for operand in operands)
    machine.write(result, kind, flushed(_ON_FLOATS[name](*values)))


@instruction(r"(?:mul|mad)\.(?P<part>wide|hi)\.(?P<kind>[su](?:16|32))")
def long_product(machine, result, a, b, addend="0", *, part, kind):
    bits = int(kind[1:])
    wide = f"{kind[0]}{2 * bits}"
    product = machine.read(a, kind).astype(dtype_of(wide)) * machine.read(b, kind)
    product, kind = (product, wide) if part == "wide" else (product >> bits, kind)
    machine.write(result, kind, product + machine.read(addend, kind))


@instruction(r"mul\.hi\.(?P<kind>[su]64)")
def high_product(machine, result, a, b, kind):
    """NumPy has no wider integers, so these are Python's."""
    product = machine.read(a, kind).astype(object) * machine.read(b, kind).astype(object)
    machine.write(result, kind, np.asarray(product >> 64).astype(dtype_of(kind)))


@instruction(rf"(?P<name>shl|shr)\.(?P<kind>{_INTEGER})")
def shift(machine, result, a, by, name, kind):
    """NumPy too shifts everything out once the distance reaches the width."""
    distance = np.minimum(machine.read(by, "u32"), 64).astype(dtype_of(kind))
    machine.write(result, kind, (np.left_shift if name == "shl" else np.right_shift)(machine.read(a, kind), distance))


@instruction(r"shf\.(?P<side>[lr])\.(?P<mode>wrap|clamp)\.b32")
def funnel_shift(machine, result, low, high, by, side, mode):
    both, by = machine.read(low, "b32") | machine.bits(high) << 32, machine.read(by, "u32")
    by = by % 32 if mode == "wrap" else np.minimum(by, 32)
    machine.write(result, "b32", both << by >> 32 if side == "l" else both >> by)


@instruction(r"bfe\.(?P<kind>[su](?:32|64))")
def extract_bits(machine, result, a, start, length, kind):
    spare = int(kind[1:]) - int(length)
    machine.write(result, kind, machine.read(a, kind) << spare - int(start) >> spare)


@instruction(r"brev\.b32")
def reverse_bits(machine, result, a):
    value = machine.read(a, "b32")
    machine.write(result, "b32", sum((value >> bit & 1) << 31 - bit for bit in range(32)))


@instruction(r"lop3\.b32")
def any_logic(machine, result, a, b, c, truth_table):
    a, b, c = (machine.read(operand, "b32") for operand in (a, b, c))
    value = np.zeros_like(a)
    for row in range(8):
        if int(truth_table, 0) >> row & 1:
            value |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    machine.write(result, "b32", value)


@instruction(r"prmt\.b32")
def permute_bytes(machine, result, a, b, selectors):
    """Each nibble picks one of the eight bytes; with its top bit, only that byte's sign."""
    choices = np.column_stack([machine.read(a, "b32"), machine.read(b, "b32")]).view(np.int8)
    nibbles = machine.read(selectors, "s32")[:, None] >> 4 * np.arange(4)
    picked = np.take_along_axis(choices, nibbles & 7, axis=1)
    machine.write(result, "b32", np.where(nibbles & 8, picked >> 7, picked).view(np.uint32).ravel())


@instruction(rf"setp\.(?P<name>{_TESTS})(?P<unordered>u)?(?:\.(?P<joined>and|or))?\.(?P<kind>{_INTEGER}|f32|bf16)")
def compare(machine, result, a, b, other=None, *, name, unordered, joined, kind):
    a, b = machine.read(a, kind), machine.read(b, kind)
    any_nan = (a != a) | (b != b)
    if name in _COMPARISONS:
        holds = np.where(any_nan, bool(unordered), _COMPARISONS[name](a, b))
    else:
        holds = any_nan == (name == "nan")
    machine.write(result, "pred", _ON_INTEGERS[joined](holds, machine.read(other, "pred")) if joined else holds)


@instruction(rf"selp\.(?P<kind>{_INTEGER}|f32)")
def select(machine, result, a, b, choice, kind):
    machine.write(result, kind, np.where(machine.read(choice, "pred"), machine.read(a, kind), machine.read(b, kind)))


@instruction(r"cvt\.(?P<to>[su](?:16|32|64))\.(?P<kind>[su](?:8|16|32|64))")
@instruction(r"cvt\.(?P<to>f32)\.(?P<kind>bf16|f16)")
@instruction(r"cvt\.rn\.(?P<to>f32|bf16)\.(?P<kind>f32|f16|[su](?:16|32))")
def convert(machine, result, a, to, kind):
    machine.write(result, to, machine.read(a, kind).astype(np.float64 if "f" in to else dtype_of(to)))


@instruction(r"cvt\.rzi\.(?P<to>[su]32)\.f32")
def convert_to_integer(machine, result, a, to):
    limits = np.iinfo(dtype_of(to))
    machine.write(result, to, np.nan_to_num(np.float64(machine.read(a, "f32"))).clip(limits.min, limits.max))


@instruction(r"cvt\.rn\.bf16x2\.f32")
def convert_to_pair(machine, result, high, low):
    machine.write(result, "bf16x2", np.column_stack([machine.read(low, "f32"), machine.read(high, "f32")]).ravel())


@instruction(rf"mov\.(?P<kind>{_ANY})")
def move(machine, result, source, kind):
    if isinstance(source, tuple):
        part = f"b{int(kind[1:]) // len(source)}"
        machine.write(result, kind, np.column_stack([machine.read(x, part) for x in source]).view(dtype_of(kind))[:, 0])
    elif isinstance(result, tuple):
        part = f"b{int(kind[1:]) // len(result)}"
        for register, values in zip(result, machine.read(source, kind)[:, None].view(dtype_of(part)).T, strict=True):
            machine.write(register, part, values)
    elif source in machine.unfinished:  # only a new name for the accumulator, which ptxas leaves where it is
        groups = machine.unfinished[source][machine.threads]
        machine.write(result, "b64", machine.bits(source))
        machine.mark_unfinished(result, groups)
    else:
        machine.write(result, kind, machine.read(source, kind))


@instruction(r"shfl\.sync\.(?P<mode>bfly|idx)\.b32", together=True)
def shuffle(machine, result, a, lane, last_lane, members, mode):
    if (int(last_lane, 0), int(members, 0) % 2**32) != (WARP - 1, 2**32 - 1):
        raise Fault("only a shuffle of whole warps is emulated")
    own, lanes = np.arange(len(machine.threads)), machine.read(lane, "s32") % WARP
    machine.write(result, "b32", machine.read(a, "b32")[own ^ lanes if mode == "bfly" else own - own % WARP + lanes])


@instruction(r"elect\.sync", together=True)
def elect(machine, results, members):
    lane, elected = results.split("|")
    machine.write(lane, "u32", np.zeros(len(machine.threads)))
    machine.write(elected, "pred", machine.threads % WARP == 0)
