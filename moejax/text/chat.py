"""From a chat in any of the usual spellings to the one that templates expect. What has no place in it is refused."""

import json
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from typing import Any

from moejax.errors import MoejaxError, require_known
from moejax.text.markers import KINDS, is_media

Message = Mapping[str, Any]
Tool = Mapping[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MESSAGE_KEYS = ("role", "content", "tool_calls", "function_call", "refusal", *REASONING_KEYS)
# Clients send these back with a reply, and data sets keep them. They say nothing that the rest does not.
_BOOKKEEPING = frozenset(
    {"id", "type", "index", "name", "tool_call_id", "status", "weight", "annotations", "cache_control", "metadata"}
    | {"parsed", "parsed_arguments", "provider_specific_fields", "extra_content", "reasoning_details"}
)
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # by a part's type


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def require_known_keys(what: str, given: Mapping[str, Any], known: Sequence[str], read: Set[str] = frozenset()) -> None:
    for key, value in given.items():
        if key not in _BOOKKEEPING and key not in read and not _is_empty(value):
            require_known(what, key, known)


def _from_json(given: Any) -> Any:
    """Tables keep nested data as JSON text. Text that is not JSON is left for the caller to judge."""
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            return json.loads(given or "null")
    return given


def _listed(what: str, given: Any) -> list[dict[str, Any]]:
    items = _from_json(given)
    if items is None:
        return []
    if isinstance(items, list | tuple):
        items = list(map(_from_json, items))
        if all(isinstance(item, Mapping) for item in items):
            return list(map(dict, items))
    raise MoejaxError(f"{what} must be a list of dicts, or that as JSON text, not {given!r:.80}")


def ends_with_reply(messages: Sequence[Message]) -> bool:
    return isinstance(messages[-1], Mapping) and messages[-1].get("role") == "assistant"


def function_of(entry: Mapping[str, Any]) -> Any:
    """The function of a tool or a call. OpenAI nests it under "function", and templates also take it bare."""
    return entry.get("function") or entry


def with_function(entry: Mapping[str, Any], **changes: Any) -> dict[str, Any]:
    changed = {**function_of(entry), **changes}
    return {**entry, "function": changed} if entry.get("function") else changed


def _require_name(what: str, entry: Mapping[str, Any]) -> None:
    function = function_of(entry)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise MoejaxError(f"each of {what} needs the name of a function, which {entry!r:.80} lacks")


def plain_tools(tools: Any) -> list[dict[str, Any]]:
    listed = _listed("tools", tools)
    for tool in listed:
        _require_name("tools", tool)
    return listed


def _plain_call(call: dict[str, Any]) -> dict[str, Any]:
    _require_name("tool_calls", call)
    if call.get("function"):
        require_known_keys("the tool call's key", call, ["function"])
    require_known_keys("the tool call's key", function_of(call), ["name", "arguments"])
    arguments = _from_json(function_of(call).get("arguments"))
    return with_function(call, arguments={} if arguments is None else arguments)


def _plain_calls(message: Message) -> list[dict[str, Any]]:
    calls = _listed("tool_calls", message.get("tool_calls"))
    if older_form := message.get("function_call"):
        if calls:
            raise MoejaxError("it has both tool_calls and function_call")
        calls = [{"type": "function", "function": _from_json(older_form)}]
    return list(map(_plain_call, calls))


def _plain_part(part: Any) -> dict[str, str]:
    """A template needs only the kind of an image, a video or a sound."""
    if is_media(part):
        return {"type": part["type"], part["type"]: ""}
    key = _TEXT_KEYS.get(str(part.get("type") or "text")) if isinstance(part, Mapping) else None
    if key is None or not isinstance(part.get(key), str):
        raise MoejaxError(f"content must be text, or parts of type {', '.join(KINDS)} or text, not {part!r:.80}")
    require_known_keys("the text part's key", part, [key])
    return {"type": "text", "text": part[key]}


def _plain_content(message: Message) -> str | list[dict[str, str]]:
    content, refusal = message.get("content"), message.get("refusal")
    if _is_empty(content):
        content = refusal or ""  # which is what the assistant said
    elif refusal:
        raise MoejaxError("it has both content and a refusal")
    if isinstance(content, list):
        parts = list(map(_plain_part, content))
        return parts if any(map(is_media, parts)) else "".join(part["text"] for part in parts)
    if not isinstance(content, str):
        raise MoejaxError(f"content must be text, or a list of parts, not {content!r:.80}")
    return content


def _reasoning_in_details(message: Message) -> str | None:
    """OpenRouter's form, in which a summary stands in for reasoning that a provider keeps to itself."""
    details = _listed("reasoning_details", message.get("reasoning_details"))
    for key in ("text", "summary"):
        if text := "".join(each[key] for each in details if isinstance(each.get(key), str)):
            return text
    return None


def _reasoning(message: Message) -> str | None:
    given = {key: message[key] for key in REASONING_KEYS if message.get(key) is not None}
    for key, text in given.items():
        if not isinstance(text, str):
            raise MoejaxError(f"{key} must be text, not {text!r:.80}")
    if len(set(given.values()) - {""}) > 1:
        raise MoejaxError(f"{' and '.join(given)} are names for one thing, but they differ")
    reasoning = max(given.values(), default=None)
    return reasoning or _reasoning_in_details(message) or reasoning


def plain_message(message: Message, own_roles: Set[str] = frozenset(), own_keys: Set[str] = frozenset()) -> Message:
    """`own_roles` and `own_keys` are those that the template knows, beside the usual ones."""
    if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
        raise MoejaxError(f"a chat message is a dict with a role and content, not {message!r:.80}")
    if role not in ROLES and role not in own_roles:
        raise MoejaxError(f"the role {role!r:.60} is unknown; the roles are {', '.join(ROLES)}")
    require_known_keys("the key", message, _MESSAGE_KEYS, own_keys)
    plain = {key: value for key, value in message.items() if value is not None and key not in _MESSAGE_KEYS}
    plain["role"] = "system" if role == "developer" and role not in own_roles else role
    plain["content"] = _plain_content(message)
    if calls := _plain_calls(message):
        plain["tool_calls"] = calls
    if (reasoning := _reasoning(message)) is not None:
        if reasoning and role != "assistant":
            raise MoejaxError(f"only the assistant has reasoning, and its role is {role!r:.60}")
        plain |= dict.fromkeys(REASONING_KEYS, reasoning)  # templates differ in which they read
    return plain


def plain_messages(
    messages: Sequence[Message], own_roles: Set[str] = frozenset(), own_keys: Set[str] = frozenset()
) -> list[Message]:
    listed = list(messages) if isinstance(messages, Iterable) and not isinstance(messages, str | Mapping) else []
    if not listed:
        raise MoejaxError(f"a chat is a list of at least one message, not {messages!r:.60}")
    plain = []
    for number, message in enumerate(listed, 1):
        try:
            plain.append(plain_message(message, own_roles, own_keys))
        except MoejaxError as error:
            raise MoejaxError(f"message {number}: {error}") from None
    return plain
