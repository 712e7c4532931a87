"""A checkpoint's chat template, which is untrusted code."""

import atexit
import json
import os
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple

from moejax.errors import MoejaxError
from moejax.text import template_worker
from moejax.text.chat import REASONING_KEYS, Message, Tool, function_of, plain_messages, plain_tools, with_function
from moejax.text.markers import MARKERS, THINK, is_media, media_parts

# A chat's outline, with a label in place of each thing that it says. A label that is not rendered has been dropped.
#
# Looking for the things themselves would not do: "4" or "ok" is found in any prompt. And chats of one shape have the
# same outline, so that a data set's few shapes are each rendered once.


class Probe:
    """The outline of plain messages and tools.

    Templates drop the reasoning of earlier turns by design, so only a `last_reply` must keep its own.
    """

    def __init__(self, messages: Sequence[Message], tools: Sequence[Tool], last_reply: bool) -> None:
        self._meanings: dict[str, str] = {}
        self.tools = [with_function(tool, name=self._label("the tools")) for tool in tools]
        self.messages = [
            self._outline(message, number, last_reply and number == len(messages))
            for number, message in enumerate(messages, 1)
        ]

    def left_out_of(self, text: str) -> str | None:
        """The first thing that the rendered outline lacks."""
        found = set(text.split("_probe_"))
        return next((meaning for label, meaning in self._meanings.items() if label not in found), None)

    def _label(self, meaning: str) -> str:
        self._meanings[label := f"label{len(self._meanings)}"] = meaning
        return f"x_probe_{label}_probe_x"

    def _outline(self, message: Message, number: int, needs_reasoning: bool) -> Message:
        outline, content = dict(message), message["content"]
        whose = f"message {number} ({message['role']})"
        if isinstance(content, list):
            outline["content"] = [
                part if is_media(part) else part | {"text": self._label(f"the text of {whose}")} for part in content
            ]
        elif content.strip() or message["role"] == "tool":
            outline["content"] = self._label(f"the content of {whose}")
        if message.get("reasoning_content"):
            label = self._label(f"the reasoning of {whose}") if needs_reasoning else "earlier"
            outline |= dict.fromkeys(REASONING_KEYS, label)
        if "tool_calls" in message:
            outline["tool_calls"] = [self._call(call, whose) for call in message["tool_calls"]]
        return outline

    def _call(self, call: dict[str, Any], whose: str) -> dict[str, Any]:
        name, arguments = self._label(f"the tool_calls of {whose}"), function_of(call)["arguments"]
        if arguments:
            label = self._label(f"the arguments of a tool call in {whose}")
            arguments = {"key": label} if isinstance(arguments, dict) else label
        return with_function(call, name=name, arguments=arguments)


_HERE = "moejax_continues_here"
_LONGEST_KEPT_OUTLINE = 1 << 16  # characters


class _Renderer:
    """The worker process, started when first needed and again after a template has ended it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._turn = threading.Lock()
        atexit.register(self._stop)

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.communicate()

    def ask(self, request: str) -> dict[str, Any]:
        with self._turn:
            if self._process is None or self._process.poll() is not None:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", template_worker.__file__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                    start_new_session=True,  # out of reach of the terminal's Ctrl-C
                )
            assert self._process.stdout
            answer = ""
            try:
                print(request, file=self._process.stdin, flush=True)
                answer = self._process.stdout.readline()
            finally:
                if not answer:  # also if interrupted, or the next request would read this one's answer
                    self._stop()
        return json.loads(answer) if answer else {"error": f"it did not finish in {template_worker.SECONDS} seconds"}


_renderer = _Renderer()


def _ask(source: str, variables_as_json: str) -> dict[str, Any]:
    request = f"[{json.dumps(source)}, {variables_as_json}]"
    if len(request) > template_worker.LONGEST_PROMPT:
        raise MoejaxError(f"the chat and its template pass {template_worker.LONGEST_PROMPT:,} characters")
    answer = _renderer.ask(request)
    if "refusal" in answer:
        raise MoejaxError(f"the checkpoint's chat template refuses these messages: {answer['refusal']}")
    if "error" in answer:
        raise MoejaxError(f"the checkpoint's chat template failed: {answer['error']}")
    return answer


_ask_once = lru_cache(maxsize=256)(_ask)


def _as_json(variables: Mapping[str, Any]) -> str:
    try:
        return json.dumps(variables)
    except (TypeError, ValueError, RecursionError) as error:
        raise MoejaxError(f"messages, tools and a template's variables must be plain JSON data: {error}") from None


class _Names(NamedTuple):
    """The names that a template's source mentions."""

    variables: frozenset[str]
    roles: frozenset[str]
    keys: frozenset[str]


@lru_cache(maxsize=8)
def _names_in(source: str) -> _Names:
    return _Names(**{kind: frozenset(names) for kind, names in _ask(source, "null").items()})


def _refuse_misspelt(variables: Mapping[str, Any], read: frozenset[str]) -> None:
    """Refuses only likely misspellings of the template's variables, since clients send the same ones to any model."""
    for name in variables.keys() - read - {"tools", "documents", "add_generation_prompt", "enable_thinking"}:
        for meant in get_close_matches(name.lower()[:100], read, n=1, cutoff=0.85):
            raise MoejaxError(f"the chat template has no variable {name!r:.80}; did you mean {meant!r}?")


def _with_end_marked(message: Message) -> Message:
    """The space after the mark shows whether the template trims a message."""
    content = message["content"]
    if message.get("tool_calls") or (isinstance(content, list) and is_media(content[-1])):
        raise MoejaxError("the last message cannot be continued, since it ends with tool calls or media")
    if isinstance(content, list):
        return {**message, "content": [*content, {"type": "text", "text": f"{_HERE} "}]}
    return {**message, "content": f"{content}{_HERE} "}


def _up_to_mark(text: str, last: Message) -> str:
    before, mark, after = text.rpartition(_HERE)
    if not mark:
        raise MoejaxError("the last message cannot be continued, since the checkpoint's chat template leaves it out")
    return before if after.startswith(" ") or not last["content"] else before.rstrip()


@dataclass(frozen=True)
class ChatTemplate:
    source: str | None
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # such as "eos_token"

    @property
    def takes_tools(self) -> bool:
        return bool(self.source and "tools" in _names_in(self.source).variables)

    def render(self, messages: Sequence[Message], /, *, continue_final_message: bool = False, **variables: Any) -> str:
        """Every chat passes through here, and is refused if the prompt would not say all that it does."""
        if not self.source:
            raise MoejaxError("this checkpoint has no chat template; give the prompt as raw text (--raw)")
        names = _names_in(self.source)
        _refuse_misspelt(variables, names.variables)
        if variables.get("documents") and "documents" not in names.variables:
            raise MoejaxError("the checkpoint's chat template has no place for documents; put them in a message")
        plain, tools = plain_messages(messages, names.roles, names.keys), plain_tools(variables.get("tools"))
        shown = [*plain[:-1], _with_end_marked(plain[-1])] if continue_final_message else plain
        variables = {**self.special_tokens, "documents": None} | variables
        given = variables | {"messages": shown, "tools": tools or None}
        text: str = _ask(self.source, _as_json(given))["text"]
        _require_all_media(plain, text)
        _require_switch_obeyed(self.source, given, text)
        _require_all_text(self.source, plain, tools, variables)
        return _up_to_mark(text, plain[-1]) if continue_final_message else text


def _require_switch_obeyed(source: str, variables: dict[str, Any], text: str) -> None:
    """A template may ignore the switch, so long as it opens no reasoning."""
    turned_off = variables.get("enable_thinking") is False and variables.get("add_generation_prompt")
    if not turned_off or not text.rstrip().endswith(THINK):
        return
    if _ask(source, _as_json(variables | {"enable_thinking": True}))["text"].rstrip().endswith(THINK):
        raise MoejaxError(
            "the checkpoint's chat template always opens reasoning, so thinking cannot be turned off; "
            'leave out enable_thinking=False or reasoning_effort="none", or use a model that has the switch'
        )


def _require_all_media(messages: Sequence[Message], text: str) -> None:
    for kind, count in Counter(part["type"] for part in media_parts(messages)).items():
        if (written := text.count(MARKERS[kind])) < count:
            raise MoejaxError(
                f"the checkpoint's chat template leaves out {count - written} of the chat's {kind} parts; "
                "it may take none, or only in a user's turn"
            )


def _require_all_text(
    source: str, messages: Sequence[Message], tools: Sequence[Tool], variables: dict[str, Any]
) -> None:
    probe = Probe(messages, tools, last_reply=not variables.get("add_generation_prompt"))
    outline = _as_json(variables | {"messages": probe.messages, "tools": probe.tools or None})
    ask = _ask_once if len(outline) <= _LONGEST_KEPT_OUTLINE else _ask
    if dropped := probe.left_out_of(ask(source, outline)["text"]):
        raise MoejaxError(f"the checkpoint's chat template leaves out {dropped}, which the model would never see")
