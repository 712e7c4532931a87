"""A chat's outline, with a label in place of each thing that it says. A label that is not rendered has been dropped.

Looking for the things themselves would not do: "4" or "ok" is found in any prompt. And chats of one shape have the
same outline, so that a data set's few shapes are each rendered once.
"""

from collections.abc import Sequence
from typing import Any

from moejax.text.chat import REASONING_KEYS, Message, Tool, function_of, with_function
from moejax.text.placeholders import is_media


class Probe:
    """Of plain messages and tools. Templates drop the reasoning of earlier turns by design, so only a `last_reply`
    must keep its own."""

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
