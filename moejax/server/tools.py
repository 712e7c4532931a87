"""Tools for a model whose chat template has no place for them: they and their calls are written into the messages."""

import json
from collections.abc import Sequence

from moejax.text.chat import Message, Tool, function_of, plain_messages
from moejax.text.markers import CALL, END_CALL

_HOW_TO_CALL = (
    "To call one, write " + CALL + '{"name": NAME, "arguments": {...}}' + END_CALL + " and wait for its result."
)


def _followed_by(message: Message, text: str) -> Message:
    content = message["content"]
    if isinstance(content, list):
        return {**message, "content": [*content, {"type": "text", "text": f"\n{text}"}]}
    return {**message, "content": f"{content}\n{text}" if content else text}


def _with_calls_as_text(message: Message) -> Message:
    written: Message = {key: value for key, value in message.items() if key != "tool_calls"}
    for function in map(function_of, message.get("tool_calls", ())):
        call = json.dumps({key: function[key] for key in ("name", "arguments")}, ensure_ascii=False)
        written = _followed_by(written, f"{CALL}\n{call}\n{END_CALL}")
    return written


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """In the form that Qwen3 has, which replies are parsed by."""
    # A plain message has only the kind of an image or a sound, so content in parts is kept as it was sent.
    plain = [
        {**each, "content": given["content"]} if isinstance(each["content"], list) else each
        for each, given in zip(plain_messages(messages), messages, strict=True)
    ]
    system, *rest = plain if plain[0]["role"] == "system" else [{"role": "system", "content": ""}, *plain]
    listed = "\n".join(json.dumps(function_of(tool), ensure_ascii=False) for tool in tools)
    instruction = f"You can call these functions:\n{listed}\n{_HOW_TO_CALL}"
    return [_followed_by(system, instruction), *map(_with_calls_as_text, rest)]
