"""The tags and tokens that mark the parts of a message."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

# The tags around a reply's reasoning and tool calls.

THINK, END_THINK, CALL, END_CALL = TAGS = "<think>", "</think>", "<tool_call>", "</tool_call>"

THINK_AGAIN = "<think again>"  # opens gpt-oss's reasoning after some content, where THINK might only be quoted

# gpt-oss has control tokens for this instead. A message is START, a header, MESSAGE, its text, and END.
START, CHANNEL, CONSTRAIN, MESSAGE, END = HARMONY = (
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
)
HARMONY_STOPS = "<|return|>", "<|call|>"  # in place of the last END of a reply


def certain_length(text: str, markers: Sequence[str]) -> int:
    """The length of the text without any suffix that could be the start of a marker."""
    earliest = max(0, len(text) - max(map(len, markers), default=0))
    return next((at for at in range(earliest, len(text)) if any(m.startswith(text[at:]) for m in markers)), len(text))


# The parts of a message that are not text, and the tokens that hold their places in a prompt.

KINDS = ("image", "video", "audio")
# By the stem of the key that gives its id in config.json.
MARKERS = {kind: f"<|{kind}_pad|>" for kind in KINDS} | {
    name: f"<|{name}|>" for name in ("vision_start", "vision_end", "audio_start", "audio_end")
}


def is_media(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in KINDS


def media_parts(messages: Iterable[Any]) -> list[Mapping[str, Any]]:
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    return [part for content in contents if isinstance(content, list) for part in content if is_media(part)]
