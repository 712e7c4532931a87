"""Parting a reply's text into reasoning, content and tool calls. Where the text is cut into pieces changes nothing."""

import json
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from moejax.text.streaming import certain_length

THINK, _END_THINK, _CALL, _END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"
_CODER_CALL = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_CODER_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?(?:</parameter>|\Z)", re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


Part = tuple[str, str | Call]  # "reasoning_content", "content" or "tool_calls", and more of it


def _typed(text: str, tool: Any, parameter: str) -> Any:
    """Qwen3-Coder writes values bare, so only the tool's schema tells 7 from "7"."""
    with suppress(KeyError, TypeError, ValueError):
        if "string" not in json.dumps(kind := tool["parameters"]["properties"][parameter].get("type")):
            return json.loads(text.lower() if kind == "boolean" else text)
    return text


def _parse_call(text: str, tools: Mapping[str, Any]) -> Call | None:
    with suppress(KeyError, TypeError, ValueError, AttributeError, RecursionError):
        if coder := _CODER_CALL.fullmatch(text):
            name, pairs = coder[1], _CODER_PARAMETER.findall(coder[2])
            arguments = {key: _typed(value, tools.get(name), key) for key, value in pairs}
        else:
            name, arguments = (call := json.loads(text, strict=False))["name"], call.get("arguments", {})
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(name, str) and isinstance(arguments, dict):
            return Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    return None


class MessageParser:
    """Line ends next to a marker belong to it. A call that is malformed or cut off stays in the content."""

    def __init__(self, tools: Sequence[Mapping[str, Any]], thinking: bool) -> None:
        """`thinking` says that the prompt has opened the reasoning."""
        self._tools = {tool["function"]["name"]: tool["function"] for tool in tools}
        self._state, self._after_marker = "reasoning_content" if thinking else "start", thinking
        self._held = self._opening = ""

    def add(self, text: str, last: bool = False) -> Iterator[Part]:
        self._held += text
        if self._state == "start":
            opening = self._held.lstrip("\n")
            if opening.startswith(THINK):
                self._state, self._held, self._after_marker = "reasoning_content", opening.removeprefix(THINK), True
            elif THINK.startswith(opening) and not last:
                return
            else:
                self._state = "content"
        while (yield from self._call(last) if self._state == "tool_calls" else self._text(last)):
            pass

    def _text(self, last: bool) -> Generator[Part, None, bool]:
        """Returns whether it has passed a marker."""
        if self._after_marker:
            self._held = self._held.lstrip("\n")
            self._after_marker = not self._held
        marker = _END_THINK if self._state == "reasoning_content" else _CALL if self._tools else None
        if found := bool(marker and marker in self._held):
            end = self._held.index(marker or "")
        else:
            end = certain_length(self._held, [marker]) if marker and not last else len(self._held)
        text = self._held[:end].rstrip("\n") if marker and (found or not last) else self._held[:end]
        if text:
            yield self._state, text
        self._held = self._held[len(text) :]
        if found and marker:
            gap, _, self._held = self._held.partition(marker)
            self._opening, self._after_marker = gap + marker, marker == _END_THINK
            self._state = "content" if marker == _END_THINK else "tool_calls"
        return found

    def _call(self, last: bool) -> Generator[Part, None, bool]:
        inside, closed, rest = self._held.partition(_END_CALL)
        if not closed and not last:
            return False
        call = _parse_call(inside, self._tools) if closed else None
        yield ("tool_calls", call) if call else ("content", self._opening + inside + closed)
        self._state, self._held, self._after_marker = "content", rest, bool(call)
        return True
