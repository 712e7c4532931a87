"""Reading tool calls: JSON as Qwen3 writes it, or tags as Qwen3-Coder and Qwen3.5 do."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from moejax.text.markers import CALL

_FUNCTION, _END_FUNCTION, _PARAMETER, _END_PARAMETER = "<function=", "</function>", "<parameter=", "</parameter>"
_BETWEEN_PARAMETERS = re.compile(rf"{_END_PARAMETER}\s*{_PARAMETER}")
_BETWEEN_CALLS = re.compile(rf"{CALL}|(?<={_END_FUNCTION})\s*(?={_FUNCTION})")
_ESCAPED = re.compile(r"\\.")
_NAMED = re.compile(r"([^<>\n]+)>(.*)", re.DOTALL)
_WORDS = {"true": True, "false": False, "none": None, "null": None}  # templates print these as Python does
_SCHEMA_TYPES = {
    type(None): ["null"],
    bool: ["boolean"],
    int: ["integer", "number"],
    float: ["number"],
    str: ["string"],
    list: ["array"],
    dict: ["object"],
}
_MALFORMED = KeyError, TypeError, ValueError, AttributeError, RecursionError


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


def _allowed_types(schema: Any, root: Any) -> set[str]:
    """Of all of a schema's alternatives. None at all means that any will do."""
    types, waiting, followed = set[str](), [schema], set[str]()
    while waiting:
        each = waiting.pop()
        named = each.get("type", [])
        types.update([named] if isinstance(named, str) else named, ["null"] if each.get("nullable") else [])
        for value in [each["const"]] if "const" in each else each.get("enum", []):
            types.update(_SCHEMA_TYPES[type(value)])
        waiting += [option for key in ("anyOf", "oneOf", "allOf") for option in each.get(key, [])]
        if (reference := each.get("$ref")) and reference not in followed:
            followed.add(reference)
            waiting.append(reduce(getitem, reference.split("/")[1:], root))
    return types


def _typed(text: str, tool: Any, parameter: str) -> Any:
    """Values are written bare, so only the tool's schema tells 7 from "7". In doubt, it is the text."""
    with suppress(*_MALFORMED):
        root, word = tool["parameters"], text.strip().lower()
        types = _allowed_types(root.get("properties", {}).get(parameter, root.get("additionalProperties")), root)
        value = _WORDS[word] if word in _WORDS else json.loads(text, strict=False)
        json.dumps(value, allow_nan=False)
        if not isinstance(value, str) and ("string" not in types or types.intersection(_SCHEMA_TYPES[type(value)])):
            return value
    return text


def _named(text: str) -> tuple[str, str]:
    """The name that ends an opening tag, and all that follows the tag."""
    if not (match := _NAMED.fullmatch(text)):
        raise ValueError("a tag has no name")
    return match[1], match[2]


def _from_tags(text: str, tools: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    name, body = _named(text.removeprefix(_FUNCTION).removesuffix(_END_FUNCTION))
    before, opened, body = body.partition(_PARAMETER)
    if before.strip() or not text.endswith(_END_FUNCTION):
        raise ValueError("the function holds more than parameters, or is not closed")
    if body.rstrip().endswith(_END_PARAMETER):  # models forget the last, and nothing is in doubt without it
        body = body.rstrip().removesuffix(_END_PARAMETER)
    values = dict(map(_named, _BETWEEN_PARAMETERS.split(body))) if opened else {}
    if any(f"\n{tag}" in value for value in values.values() for tag in (_PARAMETER, _END_PARAMETER)):
        raise ValueError("it is not clear where a value ends")
    bare = {key: value.removeprefix("\n").removesuffix("\n") for key, value in values.items()}
    return name, {key: _typed(value, tools.get(name), key) for key, value in bare.items()}


def _from_json(text: str) -> tuple[Any, Any]:
    call = json.loads(text, strict=False)
    name, (key, *others) = call["name"], call.keys() - {"name", "id", "type"} or ["arguments"]
    if others or key not in ("arguments", "parameters"):
        raise ValueError("it is not clear what the arguments are")
    arguments = call.get(key, {})
    return name, json.loads(arguments) if isinstance(arguments, str) else arguments


def _parse_call(text: str, tools: Mapping[str, Any]) -> Call | None:
    with suppress(*_MALFORMED):
        text = text.strip()
        name, arguments = _from_tags(text, tools) if text.startswith(_FUNCTION) else _from_json(text)
        if isinstance(name, str) and isinstance(arguments, dict):
            return Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    return None


def parse_calls(text: str, tools: Mapping[str, Any]) -> tuple[str, list[Call]]:
    """Of the text between the markers: any prose that it begins with, and its calls, which are none if it is malformed.

    It is one call, unless the model left out the markers between several, or the first marker was only mentioned.
    `tools` are the functions' descriptions, by name.
    """
    if call := _parse_call(text, tools):
        return "", [call]
    calls = [_parse_call(piece, tools) for piece in _BETWEEN_CALLS.split(text) if piece.strip()]
    if all(calls):
        return "", list(filter(None, calls))
    prose, _, last = text.rpartition(CALL)
    if _PARAMETER not in prose and (call := _parse_call(last, tools)):  # or the call might be quoted in a value
        return prose, [call]
    return "", []


def ends_inside_a_value(stretches: Sequence[str]) -> bool:
    """Whether the marker after the last stretch of a call is only quoted, as each earlier one was."""
    last, began_inside = stretches[-1], len(stretches) > 1
    if re.match(r"\s*\{", stretches[0]):
        odd_quotes = _ESCAPED.sub("", last).count('"') % 2 == 1
        return odd_quotes != began_inside and not last.endswith("\n")  # in a JSON string a line end is escaped
    opened, *closed = (last.rfind(tag) for tag in (_PARAMETER, _END_PARAMETER, _END_FUNCTION))
    if began_inside:
        return opened >= max(closed)
    return opened > max(closed) and last.lstrip().startswith(_FUNCTION)
