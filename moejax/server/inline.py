"""OpenAI's content parts as ours. A client's media are only ever bytes that it sent: never an address or a path."""

import base64
import re
from typing import Any

from moejax.errors import MoejaxError
from moejax.text.chat import require_known_keys
from moejax.text.placeholders import is_media

# By a part's type: its kind, and the key of its data. vLLM and llama.cpp added those that OpenAI lacks.
_PARTS = {
    "image_url": ("image", "url"),
    "video_url": ("video", "url"),
    "audio_url": ("audio", "url"),
    "input_audio": ("audio", "data"),
    "input_video": ("video", "data"),
}
_HINTS = frozenset({"detail", "format", "uuid"})  # which clients add to any part; the data itself says more
_DATA_URL = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)


def _inline(part: Any) -> Any:
    name = str(part.get("type")) if isinstance(part, dict) else ""
    has_text = name and any(isinstance(part.get(key), str) for key in ("text", "refusal"))
    if has_text and name not in _PARTS and not is_media(part):
        return part  # which is checked as it is rendered
    if name not in _PARTS:
        raise MoejaxError(f"a part has text, or its type is one of {', '.join(_PARTS)}; not {name or part!r:.60}")
    kind, key = _PARTS[name]
    given = part.get(name)
    require_known_keys(f"the {name} part's key", part, [name], _HINTS)
    if isinstance(given, dict):
        require_known_keys(f"{name}'s key", given, [key], _HINTS)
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
