"""A checkpoint's chat template, which is untrusted code."""

import atexit
import json
import os
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from moejax.errors import MoejaxError
from moejax.text import template_worker
from moejax.text.placeholders import KINDS, MARKERS, is_media, media_parts

Message = Mapping[str, Any]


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

    def ask(self, request: str) -> dict[str, str]:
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


def _with_parsed_arguments(call: Any) -> Any:
    with suppress(TypeError, KeyError, ValueError, RecursionError):  # parsed already, or the template's to judge
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"] or "{}")}}
    return call


def _bare_part(part: Any) -> dict[str, str]:
    """A template needs only the kind of an image, a video or a sound."""
    if is_media(part):
        return {"type": part["type"], part["type"]: ""}
    if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
        raise MoejaxError(
            f"a message's content must be text, or parts of type {', '.join(KINDS)} or text, not {part!r:.80}"
        )
    return {"type": "text", "text": part["text"]}


def _as_templates_expect(message: Message) -> Message:
    """OpenAI's format also has nulls, content in parts, arguments as JSON text, and another name for the system."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise MoejaxError(f"a chat message is a dict with a role and content, not {message!r:.80}")
    content = message.get("content")
    if isinstance(content, list):
        parts = list(map(_bare_part, content))
        content = parts if any(map(is_media, parts)) else "".join(part["text"] for part in parts)
    elif not isinstance(content, str | None):
        raise MoejaxError(f"a message's content must be text, or a list of parts, not {content!r:.80}")
    plain = {key: value for key, value in message.items() if value is not None} | {"content": content or ""}
    if isinstance(calls := message.get("tool_calls"), list):
        plain["tool_calls"] = list(map(_with_parsed_arguments, calls))
    return plain | {"role": "system"} if message["role"] == "developer" else plain


@dataclass(frozen=True)
class ChatTemplate:
    source: str | None
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # such as "eos_token"

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        if not self.source:
            raise MoejaxError("this checkpoint has no chat template; give the prompt as raw text (--raw)")
        if not messages:
            raise MoejaxError("a chat needs at least one message")
        variables |= {**self.special_tokens, "messages": [_as_templates_expect(message) for message in messages]}
        try:
            request = json.dumps([self.source, variables])
        except (TypeError, ValueError, RecursionError) as error:
            raise MoejaxError(f"messages and tools must be plain JSON data: {error}") from None
        if len(request) > template_worker.LONGEST_PROMPT:
            raise MoejaxError(f"the chat and its template pass {template_worker.LONGEST_PROMPT:,} characters")
        answer = _renderer.ask(request)
        if "refusal" in answer:
            raise MoejaxError(f"the checkpoint's chat template refuses these messages: {answer['refusal']}")
        if "error" in answer:
            raise MoejaxError(f"the checkpoint's chat template failed: {answer['error']}")
        for kind, count in Counter(part["type"] for part in media_parts(messages)).items():
            if (written := answer["text"].count(MARKERS[kind])) < count:
                raise MoejaxError(
                    f"the checkpoint's chat template leaves out {count - written} of the chat's {kind} parts; "
                    "it may take none, or only in a user's turn"
                )
        return answer["text"]
