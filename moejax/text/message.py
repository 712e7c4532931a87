"""Parting a reply's text into reasoning, content and tool calls. Where the text is cut into pieces changes nothing."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from moejax.text.calls import Call, ends_inside_a_value, parse_call
from moejax.text.streaming import certain_length
from moejax.text.tokenizer import Tokenizer

_THINK, _END_THINK, _CALL, _END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"

Part = tuple[str, str | Call]  # "reasoning_content", "content" or "tool_calls", and more of it


def opens_reasoning(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
    """Qwen3.5's template writes the opening tag itself, so that a reply has only the closing one."""
    return tokenizer.decode(prompt[-16:]).rstrip().endswith(_THINK)


class MessageParser:
    """Line ends next to a marker belong to it. A call that is malformed or cut off stays in the content.

    Only half a marker is ever searched again, so that time is linear whatever a model writes.
    """

    def __init__(self, tools: Sequence[Mapping[str, Any]], thinking: bool) -> None:
        """`thinking` says that the prompt has opened the reasoning."""
        self._tools = {tool["function"]["name"]: tool["function"] for tool in tools}
        self._markers = {"reasoning_content": _END_THINK, "content": _CALL if tools else "", "tool_calls": _END_CALL}
        self._state = "reasoning_content" if thinking else "start"
        self._after_marker = thinking
        self._half_marker, self._line_ends = "", 0  # both held back
        self._stretches: list[str] = []  # of the open call, each up to a closing marker that a value quotes
        self._pieces: list[str] = []  # since the last of those

    def add(self, text: str, last: bool = False) -> Iterator[Part]:
        text, at = self._half_marker + text, 0
        if self._state == "start":
            opening = text.lstrip("\n")
            self._line_ends += len(text) - len(opening)
            text = opening
            if text.startswith(_THINK):
                self._enter("reasoning_content", after_marker=True)
                at = len(_THINK)
            elif _THINK.startswith(text) and not last:
                self._half_marker = text
                return
            else:
                self._state = "content"
        while (marker := self._markers[self._state]) and (end := text.find(marker, at)) >= 0:
            yield from self._take(text[at:end], hold_line_ends=True)
            yield from self._pass_marker()
            at = end + len(marker)
        end = len(text) if last else max(at, certain_length(text, [marker]))
        self._half_marker = text[end:]
        yield from self._take(text[at:end], hold_line_ends=bool(marker) and not last)
        if last and self._state == "tool_calls":
            self._stretches.append("".join(self._pieces))
            yield self._close_call(closed=False)

    def _enter(self, state: str, after_marker: bool) -> None:
        """Drops the line ends that were held back."""
        self._state, self._line_ends, self._after_marker = state, 0, after_marker

    def _take(self, text: str, hold_line_ends: bool) -> Iterator[Part]:
        if self._state == "tool_calls":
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

    def _pass_marker(self) -> Iterator[Part]:
        if self._state == "reasoning_content":
            self._enter("content", after_marker=True)
        elif self._state == "content":
            self._state = "tool_calls"
        else:
            self._stretches.append("".join(self._pieces))
            self._pieces = []
            if not ends_inside_a_value(self._stretches):
                yield self._close_call(closed=True)

    def _close_call(self, closed: bool) -> Part:
        inside, opening = _END_CALL.join(self._stretches), "\n" * self._line_ends + _CALL
        call = parse_call(inside, self._tools) if closed else None
        self._stretches = []
        self._enter("content", after_marker=call is not None)
        if call:
            return "tool_calls", call
        return "content", opening + inside + (_END_CALL if closed else "")


def assistant_turn(text: str, thinking: bool) -> dict[str, str]:
    """A whole reply for a chat's history, with the reasoning apart, even if cut off, so that a template can drop it."""
    turn = {"role": "assistant", "content": "", "reasoning_content": ""}
    for field, part in MessageParser([], thinking).add(text, last=True):
        turn[field] += str(part)
    return turn
