"""Parting a reply's text into reasoning, content and tool calls. Where the text is cut into pieces changes nothing."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from moejax.text.chat import Tool, function_of
from moejax.text.harmony import Channels, last_message
from moejax.text.markers import CALL, END_CALL, END_THINK, THINK, THINK_AGAIN, certain_length
from moejax.text.tokenizer import Tokenizer

# Reading tool calls: JSON as Qwen3 writes it, tags as Qwen3-Coder and Qwen3.5 do, or pairs of tags as GLM does.

_FUNCTION, _END_FUNCTION, _PARAMETER, _END_PARAMETER = "<function=", "</function>", "<parameter=", "</parameter>"
_BETWEEN_PARAMETERS = re.compile(rf"{_END_PARAMETER}\s*{_PARAMETER}")
_BETWEEN_CALLS = re.compile(rf"{CALL}|(?<={_END_FUNCTION})\s*(?={_FUNCTION})")
_KEY, _PAIR = "<arg_key>", re.compile(r"([^<>]+)</arg_key>\s*<arg_value>(.*)</arg_value>", re.DOTALL)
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
    """The types that any of a schema's alternatives allows. An empty set allows every type."""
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


def _from_pairs(text: str, tools: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    name, *pairs = (piece.strip() for piece in text.split(_KEY))
    matches = list(map(_PAIR.fullmatch, pairs))
    if name not in tools or not all(matches):  # with no tag of its own, only a tool's name is no prose
        raise ValueError("it is not a tool's name and then keys and values")
    return name, {match[1]: _typed(match[2], tools[name], match[1]) for match in filter(None, matches)}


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
        with_tags = _from_tags if text.startswith(_FUNCTION) else _from_pairs
        name, arguments = _from_json(text) if text.startswith("{") else with_tags(text, tools)
        if isinstance(name, str) and isinstance(arguments, dict):
            return Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    return None


def parse_calls(text: str, tools: Mapping[str, Any]) -> tuple[str, list[Call]]:
    """Splits the text between the markers into any leading prose and its calls. Malformed text has no calls.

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


Part = tuple[str, str | Call]  # "reasoning_content", "content" or "tool_calls", and more of it
# The tag begins or ends a line, or follows a heading such as "A:". Elsewhere a sentence only mentions it.
_OPENING = re.compile(rf"(^|[:>]) ?{THINK}|{THINK}[ \r]*$", re.MULTILINE)
_HEADING = re.compile(r"\n[A-Z][a-z]*:")


def has_turns(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
    """Whether the prompt is a rendered chat. Its first token is ignored, since raw text may begin with an end token."""
    return not tokenizer._turn_ends.isdisjoint(prompt[1:])


def last_turn(tokenizer: Tokenizer, prompt: Sequence[int]) -> str:
    start = next((at for at in range(len(prompt), 0, -1) if prompt[at - 1] in tokenizer._turn_ends), 0)
    return tokenizer.decode(prompt[start:])


def opens_reasoning(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
    """Whether the prompt ends inside reasoning, as when Qwen3.5's template writes the opening tag itself."""
    if last_message(tokenizer, prompt):
        return Channels(tokenizer, prompt).in_reasoning
    rest = last_turn(tokenizer, prompt).rpartition(END_THINK)[2]
    if not has_turns(tokenizer, prompt):  # raw text has headings, such as "Question:", in place of turns
        rest = _HEADING.split(rest)[-1]
    return bool(_OPENING.search(rest))


def opens_with_reasoning(reply: str) -> bool:
    return reply.lstrip().startswith(THINK)


class MessageParser:
    """Line ends next to a marker belong to it. A call that is malformed or cut off stays in the content.

    Models forget tags. A call of a listed tool needs no opening tag, and a call that ends the turn needs no closing
    tag, nor one after the reasoning. So a call inside reasoning is "in_doubt" until the reasoning or the turn ends.

    Only half a marker is ever searched again, so that time is linear whatever a model writes.
    """

    def __init__(self, tools: Sequence[Tool], thinking: bool, may_think_again: bool = False) -> None:
        """`thinking` says that the prompt has opened the reasoning. gpt-oss `may_think_again` after some content."""
        self._tools = {function["name"]: function for function in map(function_of, tools)}
        bare_tags = [f"<function={name}>\n" for name in self._tools]
        bare_json = [f'{{"name": "{name}"' for name in self._tools]
        begun = [CALL + gap + start for gap in ("", "\n") for start in ("{", "<function=")]
        self._markers = {
            "reasoning_content": [END_THINK, *begun, *bare_tags] if tools else [END_THINK],
            "in_doubt": [END_THINK],
            "content": [CALL, *bare_tags, *bare_json] if tools else [],
            "tool_calls": [END_CALL],
        }
        if may_think_again:
            self._markers["content"].append(THINK_AGAIN)
        self._patterns = {state: re.compile("|".join(map(re.escape, some))) for state, some in self._markers.items()}
        self._state, self._thinking, self._after_marker = "start", thinking, thinking
        self._half_marker, self._line_ends = "", 0  # both held back
        self._opening_tag = ""  # of the open call, if it has one
        self._stretches: list[str] = []  # of the open call, each up to a closing marker that a value quotes
        self._pieces: list[str] = []  # since the last of those, since the doubt began, or the reply's first spaces

    @property
    def in_answer(self) -> bool:
        """Whether the latest character is content, as far as is known."""
        if self._state == "start":
            return not self._thinking
        return self._state == "content" and (not self._after_marker or bool(self._half_marker))

    @property
    def undecided(self) -> bool:
        """Whether what looks like content may yet turn out to open reasoning or a call."""
        return self._state == "start" or (self._state == "content" and bool(self._half_marker or self._line_ends))

    def add(self, text: str, last: bool = False, cut_off: bool = True) -> Iterator[Part]:
        """With the `last` text, `cut_off` says that the model had not finished its turn."""
        text, at = self._half_marker + text, 0
        if self._state == "start":
            opening = text.lstrip()
            self._pieces.append(text.removesuffix(opening))
            if THINK.startswith(opening) and opening != THINK and not last:
                self._half_marker = opening
                return
            text = self._held() + opening
            if opening.startswith(THINK):
                self._enter("reasoning_content", after_marker=True)
                at = text.index(THINK) + len(THINK)
            elif self._thinking:
                self._enter("reasoning_content", after_marker=True)
            else:
                self._state = "content"
        while (markers := self._markers[self._state]) and (found := self._patterns[self._state].search(text, at)):
            yield from self._take(text[at : found.start()], hold_line_ends=True)
            yield from self._pass_marker(found[0])
            at = found.end()
        end = len(text) if last else at + certain_length(text[at:], markers)
        self._half_marker = text[end:]
        yield from self._take(text[at:end], hold_line_ends=bool(markers) and not last)
        if last and self._state == "tool_calls":
            self._stretches.append(self._held())
            yield from self._close_call(closing_tag="", whole=not cut_off)
        elif last and self._state == "in_doubt":
            yield from self._end_in_doubt(cut_off)

    def _enter(self, state: str, after_marker: bool) -> None:
        """Drops the line ends that were held back."""
        self._state, self._line_ends, self._after_marker = state, 0, after_marker

    def _held(self) -> str:
        held, self._pieces = "".join(self._pieces), []
        return held

    def _take(self, text: str, hold_line_ends: bool) -> Iterator[Part]:
        if self._state in ("tool_calls", "in_doubt"):
            self._pieces.append(text)
            return
        if self._after_marker:
            text = text.lstrip("\n")
            self._after_marker = not text
        certain = text.rstrip("\n") if hold_line_ends else text
        if certain or (self._line_ends and not hold_line_ends):
            yield self._state, "\n" * self._line_ends + certain
            self._line_ends = 0
        self._line_ends += len(text) - len(certain)

    def _pass_marker(self, marker: str) -> Iterator[Part]:
        if marker == END_THINK:
            if self._state == "in_doubt":  # the call was only thought of
                yield "reasoning_content", "\n" * self._line_ends + self._held().rstrip("\n")
            self._enter("content", after_marker=True)
        elif marker == THINK_AGAIN:
            self._enter("reasoning_content", after_marker=False)
        elif self._state == "reasoning_content":
            self._state, self._pieces = "in_doubt", [marker]
        elif self._state == "content":
            self._state, self._opening_tag = "tool_calls", CALL if marker == CALL else ""
            self._pieces = [marker.removeprefix(CALL)]
        else:
            self._stretches.append(self._held())
            if not ends_inside_a_value(self._stretches):
                yield from self._close_call(END_CALL, whole=True)

    def _end_in_doubt(self, cut_off: bool) -> Iterator[Part]:
        held, line_ends = self._held(), "\n" * self._line_ends
        self._enter("content", after_marker=True)
        parts = [] if cut_off else list(self.add(held, last=True, cut_off=False))
        has_calls = any(isinstance(part, Call) for _, part in parts)
        yield from parts if has_calls else [("reasoning_content", line_ends + held)]

    def _close_call(self, closing_tag: str, whole: bool) -> Iterator[Part]:
        inside, opening = END_CALL.join(self._stretches), "\n" * self._line_ends + self._opening_tag
        only_json = not self._opening_tag and not closing_tag and inside.startswith("{")  # which may be the answer
        prose, calls = parse_calls(inside, self._tools) if whole and not only_json else ("", [])
        self._stretches = []
        self._enter("content", after_marker=bool(calls))
        if prose or not calls:
            yield "content", opening + (prose.rstrip("\n") if calls else inside + closing_tag)
        for call in calls:
            yield "tool_calls", call


def assistant_turn(
    text: str, thinking: bool, tools: Sequence[Tool] = (), cut_off: bool = True, may_think_again: bool = False
) -> dict[str, Any]:
    """A whole reply for a chat's history, with the reasoning apart, even if cut off, so that a template can drop it."""
    turn: dict[str, Any] = {"role": "assistant", "content": ""}
    for field, part in MessageParser(tools, thinking, may_think_again).add(text, last=True, cut_off=cut_off):
        if isinstance(part, Call):
            function = {"name": part.name, "arguments": json.loads(part.arguments)}
            turn.setdefault(field, []).append({"type": "function", "function": function})
        else:
            turn[field] = turn.get(field, "") + part
    return turn
