"""The forms in which records are published, and the few kinds of content that they come down to."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from moejax.data.files import PIECE
from moejax.errors import MoejaxError
from moejax.media.layout import Inputs
from moejax.text import Message
from moejax.text.chat import ends_with_reply
from moejax.text.tokenizer import template_variables

_MOST_MESSAGES = 1024  # in a chat
_IGNORED_LABEL = -100
_CHAT_KEYS = ("messages", "tools", "functions", "system", "chat_template_kwargs", "enable_thinking")
# Other trainers act on these. Any further key is taken for a note on the record, such as its id or its source.
_UNSUPPORTED_KEYS = (
    "weight", "sample_weight", "loss_weight", "loss_mask", "completion_mask", "assistant_masks", "text_pair",
    "image", "images", "video", "videos", "audio", "audios", "position_ids", "seq_lengths",
)  # fmt: skip
_UNSUPPORTED_IN_A_CHAT = ("history", "documents", "chat_template")
_REPLY_KEYS = ("completion", "response", "output")  # harmless only as copies of a part of the record
_CONTEXT_KEYS = ("input", "context")  # likewise
_PROMPT_KEYS = ("question", "query", "problem", "task", "instruction", "system", *_CONTEXT_KEYS)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_HAS_ITS_REPLY = "the chat has its reply already; give what comes before that as 'prompt'"

Fields = Mapping[str, Any]


class Text(NamedTuple):
    pieces: Iterable[str]  # a file's are read as they are asked for
    # A stream cuts a long text into several, of which only the first begins it and only the last ends it.
    begins: bool = True
    ends: bool = True


class Chat(NamedTuple):
    messages: list[Message]
    tools: Any
    variables: dict[str, Any]  # for the template


class Continued(NamedTuple):
    """Raw text, of which only the second part is to be learnt."""

    prompt: str
    completion: str


class Labelled(NamedTuple):
    ids: Int[np.ndarray, " tokens"]
    scored: Bool[np.ndarray, " tokens"]


Content = Text | Chat | Continued | Labelled | Inputs | np.ndarray
Pair = tuple[Chat | Continued, Chat | Continued]  # the chosen and the rejected


def is_chat(item: Any) -> bool:
    if not (isinstance(item, list | tuple) and item and isinstance(item[0], Mapping)):
        return False
    return "role" in item[0] or {"from", "value"} <= item[0].keys()


def are_ids(item: Any) -> bool:
    if hasattr(item, "ndim"):
        return item.ndim == 1 and np.asarray(item).dtype.kind in "iu"
    return (
        isinstance(item, list | tuple | range)
        and bool(item)
        and all(isinstance(id_, Integral) and abs(int(id_)) < 2**63 for id_ in item)
    )


def text_of(text: str) -> Text:
    return Text(text[start : start + PIECE] for start in range(0, len(text), PIECE))


def _is_set(value: Any) -> bool:
    return value is not None and not (isinstance(value, Sequence | Mapping) and not value)


def _set_fields(record: Fields) -> Fields:
    """Drops the empty fields. A table gives every record every column, and leaves the unused ones empty."""
    return {key: value for key, value in record.items() if _is_set(value)}


def _refuse_keys(keys: Iterable[str]) -> None:
    for key in sorted(keys):
        raise MoejaxError(f"the key {key!r} is not supported, and the record would mean something else without it")


def _not_copied(fields: Fields, keys: Sequence[str], kept: str) -> Iterator[str]:
    """Those of the keys that say something which the `kept` text does not."""
    return (key for key in fields.keys() & keys if str(fields[key]).strip() not in kept)


# Chats.


def _message(given: Any) -> Any:
    """Converts a ShareGPT message to OpenAI's form. The chat template's check finds any other mistakes."""
    if not isinstance(given, Mapping) or "from" not in given or "role" in given:
        return given
    speaker, value = str(given["from"]), given.get("value")
    rest = {key: item for key, item in given.items() if key not in ("from", "value")}
    if speaker != "function_call":
        return rest | {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": value}
    try:
        calls = json.loads(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, RecursionError):
        raise MoejaxError(f"a function_call's value must be JSON, not {value!r:.60}") from None
    listed = calls if isinstance(calls, list) else [calls]
    return rest | {"role": "assistant", "tool_calls": [{"type": "function", "function": call} for call in listed]}


def _messages(what: str, given: Any, role: str) -> list[Any]:
    """A bare text is one message, in this role."""
    if isinstance(given, str):
        return [{"role": role, "content": given}]
    if not is_chat(listed := [given] if isinstance(given, Mapping) else given):
        raise MoejaxError(f"the {what} must be text or a list of messages, not {given!r:.60}")
    return list(map(_message, listed))


def _said(message: Any) -> str:
    return str(message.get("content")) if isinstance(message, Mapping) else ""


def _chat(messages: list[Any], fields: Fields) -> Chat:
    """Builds a chat from the messages and the record's system prompt, tools and template variables."""
    if len(messages) > _MOST_MESSAGES:
        raise MoejaxError(f"the chat is over the limit of {_MOST_MESSAGES:,} messages")
    _refuse_keys(fields.keys() & _UNSUPPORTED_IN_A_CHAT)
    for key in fields.keys() - {*_CHAT_KEYS, "message"}:
        for meant in get_close_matches(str(key).lower()[:100], _CHAT_KEYS, n=1, cutoff=0.85):
            raise MoejaxError(f"the key {key!r:.60} is unknown; did you mean {meant!r}?")
    if (system := fields.get("system")) is not None and messages[0]["role"] not in ("system", "developer"):
        messages = [{"role": "system", "content": system}, *messages]
    elif system not in (None, messages[0].get("content")):
        raise MoejaxError("the key 'system' and the first message give different system prompts")
    if "tools" in fields and "functions" in fields:
        raise MoejaxError("'functions' is an older name for 'tools'; give only one of them")
    variables = template_variables(fields.get("chat_template_kwargs"), enable_thinking=fields.get("enable_thinking"))
    return Chat(messages, fields.get("tools", fields.get("functions")), variables)


def _unlearnt(messages: Sequence[Any]) -> list[Any]:
    """Gives the replies within a prompt a weight of 0, so that they are not trained on."""
    return [{**message, "weight": 0} if ends_with_reply([message]) else message for message in messages]


def _is_raw(fields: Fields, *parts: Any) -> bool:
    """Texts are raw, as in TRL, unless the record has something that only a chat template could use."""
    return all(isinstance(part, str) for part in parts) and not fields.keys() & set(_CHAT_KEYS[1:])


def _answered(prompt: Any, completion: Any, fields: Fields) -> Chat | Continued:
    before = _messages("prompt", prompt, "user") if _is_set(prompt) else []
    _refuse_keys(_not_copied(fields, _CONTEXT_KEYS, "\n".join(map(_said, before))))
    if _is_raw(fields, prompt, completion):
        return Continued(prompt, completion)
    return _chat(_unlearnt(before) + _messages("completion", completion, "assistant"), fields)


def _instruction(fields: Fields) -> list[Any]:
    """Alpaca's two parts, as one message."""
    _refuse_keys(fields.keys() & {"context"})
    parts = [fields[key] for key in ("instruction", "input") if key in fields]
    return [{"role": "user", "content": "\n\n".join(map(str, parts))}]


def _prompt_in(fields: Fields) -> Any:
    for key in ("prompt", "conversations", "messages"):
        if key in fields:
            return fields[key]
    return _instruction(fields) if "instruction" in fields else None


# Token ids.


def _labelled(fields: Fields) -> Labelled | np.ndarray:
    columns = {key: fields[key] for key in ("input_ids", "labels", "attention_mask") if key in fields}
    for key, column in columns.items():
        if not are_ids(column) or len(column) != len(fields["input_ids"]):
            raise MoejaxError(f"{key} must be a list with a whole number for each token, not {column!r:.60}")
    real = np.asarray(columns["attention_mask"]) != 0 if "attention_mask" in columns else slice(None)
    ids = np.asarray(columns["input_ids"])[real]
    if "labels" not in columns:
        return ids
    labels = np.asarray(columns["labels"])[real]
    if len(wrong := np.flatnonzero((labels != _IGNORED_LABEL) & (labels != ids))):
        raise MoejaxError(
            f"label {wrong[0] + 1} is {labels[wrong[0]]}, and its token {ids[wrong[0]]}; as in transformers, a label "
            f"is its own token's id, not shifted, or else {_IGNORED_LABEL}"
        )
    return Labelled(ids, labels != _IGNORED_LABEL)


# What a record is, to each method.


def _content_in(record: Fields, fields: Fields) -> Content | None:
    """Data sets often hold one example in several forms. The most exact is taken."""
    if {"input_ids", "labels"} <= fields.keys():
        return _labelled(fields)
    if "messages" in fields:
        return _chat(list(map(_message, fields["messages"])), fields) if is_chat(fields["messages"]) else None
    if isinstance(fields.get("text"), str):
        _refuse_keys(_not_copied(fields, _REPLY_KEYS, record["text"]))
        return text_of(record["text"])
    if "input_ids" in fields:
        return _labelled(fields)
    if is_chat(fields.get("conversations")):
        return _chat(list(map(_message, fields["conversations"])), fields)
    if record.get("prompt") is not None and record.get("completion") is not None:
        return _answered(record["prompt"], record["completion"], fields)
    if "instruction" in fields and record.get("output") is not None:
        return _answered(_instruction(fields), record["output"], fields)
    if isinstance(record.get("text"), str):  # it is empty
        _refuse_keys(fields.keys() & _REPLY_KEYS)
        return text_of("")
    return None


def content_of(item: Any) -> Content:
    """Reads a record to train on or to measure."""
    if isinstance(item, Inputs | Text):
        return item
    if are_ids(item):
        return np.asarray(item)
    record = item if isinstance(item, Mapping) else {"messages" if is_chat(item) else "text": item}
    fields = _set_fields(record)
    _refuse_keys(fields.keys() & _UNSUPPORTED_KEYS)
    content = _content_in(record, fields)
    ends_unanswered = isinstance(content, Chat) and not ends_with_reply(content.messages)
    if (content is None or ends_unanswered) and {"chosen", "rejected"} <= fields.keys():
        raise MoejaxError("it has a chosen and a rejected reply, which only `dpo` takes")
    if content is None:
        raise MoejaxError(
            "a record is token ids, or has text, messages, prompt and completion, conversations, instruction and "
            f"output, or input_ids; not {item!r:.80}"
        )
    is_marked_bad = isinstance(label := fields.get("label"), Integral | np.bool_) and not label
    if isinstance(content, Chat | Continued) and is_marked_bad:
        _refuse_keys(["label"])
    if isinstance(content, Chat) and isinstance(fields.get("messages", fields.get("conversations")), list | tuple):
        _refuse_keys(_not_copied(fields, _REPLY_KEYS, _said(content.messages[-1])))
    return content


def _shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of their common prefix, leaving at least one item of each."""
    most = min(len(first), len(second)) - 1
    return next((place for place in range(most) if first[place] != second[place]), max(0, most))


def pair_of(item: Any) -> Pair:
    """Reads a record for DPO. If it has no prompt, the common prefix of its two replies is the prompt."""
    if not isinstance(item, Mapping) or item.get("chosen") is None or item.get("rejected") is None:
        raise MoejaxError(f"a record for DPO has a prompt, chosen and rejected, not {item!r:.80}")
    fields, chosen, rejected = _set_fields(item), item["chosen"], item["rejected"]
    _refuse_keys(fields.keys() & _UNSUPPORTED_KEYS)
    prompt = _prompt_in(fields)
    if is_chat(chosen) and is_chat(rejected) and not ends_with_reply([_message(chosen[0])]):  # whole chats
        if is_chat(own := fields.get("prompt", "")) and list(own) != list(chosen[: len(own)]):
            raise MoejaxError("its chosen is a whole chat, which does not begin with its prompt")
        shared = _shared_length(chosen, rejected)
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    elif prompt is None and isinstance(chosen, str) and isinstance(rejected, str):
        shared = _shared_length(chosen, rejected)
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        for key in _not_copied(fields, _PROMPT_KEYS, prompt):
            raise MoejaxError(f"it has no prompt, and its {key!r} would be left out; name that key 'prompt'")
    elif "prompt" not in fields and is_chat(prompt) and ends_with_reply([_message(prompt[-1])]):
        raise MoejaxError(_HAS_ITS_REPLY)
    if not _is_set(prompt):
        raise MoejaxError("it has no prompt, and its chosen and rejected do not begin alike")
    return _answered(prompt, chosen, fields), _answered(prompt, rejected, fields)


def prompt_of(item: Any) -> str | Chat | np.ndarray:
    """Reads a prompt for GRPO. A record's other keys are for the reward function."""
    fields = _set_fields(item) if isinstance(item, Mapping) else {"prompt": item}
    _refuse_keys(fields.keys() & _UNSUPPORTED_KEYS)
    if (prompt := _prompt_in(fields)) is None or isinstance(prompt, Text):
        raise MoejaxError(f"a record for GRPO is a prompt, or has one under 'prompt', not {item!r:.80}")
    if are_ids(prompt):
        return np.asarray(prompt)
    if _is_raw(fields, prompt):
        return str(prompt)
    chat = _chat(_messages("prompt", prompt, "user"), fields)
    if "prompt" not in fields and ends_with_reply(chat.messages):
        raise MoejaxError(_HAS_ITS_REPLY)
    return chat
