"""The parts of a message that are not text, and the tokens that hold their places in a prompt."""

from collections.abc import Iterable, Mapping
from typing import Any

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
