"""From the text of a kernel to a list of instructions, each bound to the function that carries it out."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

_KNOWN = []
_STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[$\w]+):(?!:)|(?P<text>[^;]*);)")
_PARTS = re.compile(r"(?:@(?P<guard>\S+)\s+)?(?P<opcode>\S+)\s*(?P<operands>.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")


class Fault(Exception):
    """What a card would crash or hang on, or might get wrong."""


@dataclass(frozen=True)
class Instruction:
    text: str
    opcode: str
    guard: str | None  # a predicate register, after "!" if it is negated
    operands: tuple
    function: Callable | None  # None for a branch or a return
    together: bool  # all threads of a block must be at it
    target: int | None = None  # of a branch


def instruction(pattern, together=False):
    """Registers `function(machine, *operands, **named_groups)` for the opcodes that match, modifiers and all."""

    def register(function):
        _KNOWN.append((re.compile(pattern), function, together))
        return function

    return register


@cache
def _decoded(opcode):
    if opcode in ("bra", "bra.uni", "ret"):
        return None, False
    for pattern, function, together in _KNOWN:
        if match := pattern.fullmatch(opcode):
            return partial(function, **match.groupdict()), together
    raise Fault(f"unknown instruction {opcode}")


def _operand(text):
    """A vector or an address is a tuple of its parts."""
    return tuple(map(_operand, _OPERAND.findall(text[1:-1]))) if text[0] in "[{" else text


def parse(ptx):
    body = re.sub(r"//.*|^\s*\.(loc|pragma)\b.*", "", ptx, flags=re.MULTILINE)
    position = body.index("{", body.index(".entry")) + 1
    scopes, code, visible = [{}], [], []  # inline assembly repeats its labels, each time in braces of its own
    while scopes:
        statement = _STATEMENT.match(body, position)
        position = statement.end()
        if statement["brace"]:
            scopes = [*scopes, {}] if statement["brace"] == "{" else scopes[:-1]
        elif statement["label"]:
            scopes[-1][statement["label"]] = len(code)
        elif not statement["text"].startswith((".reg", ".shared")):
            guard, opcode, operands = _PARTS.match(statement["text"]).groups()
            operands = tuple(map(_operand, _OPERAND.findall(operands)))
            code.append(Instruction(" ".join(statement["text"].split()), opcode, guard, operands, *_decoded(opcode)))
            visible.append(scopes)
    for index, each in enumerate(code):
        if each.opcode.startswith("bra"):
            (label,) = each.operands
            code[index] = replace(each, target=next(scope[label] for scope in visible[index][::-1] if label in scope))
    return code
