"""OpenAI's content parts as ours. A client's media are only ever bytes that it sent: never an address or a path."""

import base64
import re
from typing import Any

from moejax.errors import MoejaxError
from moejax.text.placeholders import is_media

# By a part's type: its kind, and the key of its data. vLLM and llama.cpp added those that OpenAI lacks.
_PARTS = {
    "image_url": ("image", "url"),
    "video_url": ("video", "url"),
    "audio_url": ("audio", "url"),
    "input_audio": ("audio", "data"),
    "input_video": ("video", "data"),
}
_DATA_URL = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)


def _inline(part: Any) -> Any:
    if isinstance(part, dict) and isinstance(part.get("text"), str) and not is_media(part):
        return part
    name = str(part.get("type")) if isinstance(part, dict) else ""
    if name not in _PARTS:
        raise MoejaxError(f"a part has text, or its type is one of {', '.join(_PARTS)}; not {name or part!r:.60}")
    kind, key = _PARTS[name]
    given = part.get(name)
    text = given.get(key) if isinstance(given, dict) else given
    if not isinstance(text, str):
        raise MoejaxError(f"a part of type {name} needs {name}.{key}")
    if not (header := _DATA_URL.match(text)) and key == "url":
        raise MoejaxError(f"{name}.url must be inline, as data:TYPE;base64,DATA; the server fetches and opens nothing")
    encoded = text[header.end() :] if header else text
    try:
        return {"type": kind, kind: base64.b64decode("".join(encoded.split()), validate=True)}
    except ValueError:
        raise MoejaxError(f"{name}.{key} is not valid base64; the server takes inline data only") from None


def with_inline_media(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    return message | {"content": list(map(_inline, content))} if isinstance(content, list) else message
