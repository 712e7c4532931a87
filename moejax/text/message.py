"""Parting a reply's text into reasoning, content and tool calls. Where the text is cut into pieces changes nothing."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from moejax.text.calls import Call, ends_inside_a_value, parse_calls
from moejax.text.chat import Tool, function_of
from moejax.text.markers import CALL, END_CALL, END_THINK, THINK, certain_length
from moejax.text.tokenizer import Tokenizer

Part = tuple[str, str | Call]  # "reasoning_content", "content" or "tool_calls", and more of it
# The tag begins or ends a line, or follows a heading such as "A:". Elsewhere a sentence only mentions it.
_OPENING = re.compile(rf"(^|[:>]) ?{THINK}|{THINK}[ \r]*$", re.MULTILINE)
_HEADING = re.compile(r"\n[A-Z][a-z]*:")


def has_turns(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
    """Whether it is a rendered chat. Some tokenizers begin raw text with an end token too."""
    return not tokenizer.end_ids.isdisjoint(prompt[1:])


def opens_reasoning(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
    """Qwen3.5's template writes the opening tag itself, so that a reply has only the closing one."""
    start = next((at for at in range(len(prompt), 0, -1) if prompt[at - 1] in tokenizer.end_ids), 0)
    last_turn = tokenizer.decode(prompt[start:]).rpartition(END_THINK)[2]
    if not has_turns(tokenizer, prompt):  # raw text has headings, such as "Question:", in place of turns
        last_turn = _HEADING.split(last_turn)[-1]
    return bool(_OPENING.search(last_turn))


def opens_with_reasoning(reply: str) -> bool:
    return reply.lstrip().startswith(THINK)


class MessageParser:
    """Line ends next to a marker belong to it. A call that is malformed or cut off stays in the content.

    Models forget tags. A call of a listed tool needs no opening tag, and a call that ends the turn needs no closing
    tag, nor one after the reasoning. So a call inside reasoning is "in_doubt" until the reasoning or the turn ends.

    Only half a marker is ever searched again, so that time is linear whatever a model writes.
    """

    def __init__(self, tools: Sequence[Tool], thinking: bool) -> None:
        """`thinking` says that the prompt has opened the reasoning."""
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


def assistant_turn(text: str, thinking: bool, tools: Sequence[Tool] = (), cut_off: bool = True) -> dict[str, Any]:
    """A whole reply for a chat's history, with the reasoning apart, even if cut off, so that a template can drop it."""
    turn: dict[str, Any] = {"role": "assistant", "content": ""}
    for field, part in MessageParser(tools, thinking).add(text, last=True, cut_off=cut_off):
        if isinstance(part, Call):
            function = {"name": part.name, "arguments": json.loads(part.arguments)}
            turn.setdefault(field, []).append({"type": "function", "function": function})
        else:
            turn[field] = turn.get(field, "") + part
    return turn
