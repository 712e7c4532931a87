"""Data as users bring it: texts, chats and token ids, in memory or in files."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moejax.data.files import PIECE, json_lines, text_pieces
from moejax.errors import MoejaxError
from moejax.media.inputs import Inputs
from moejax.text import Message
from moejax.text.tokenizer import template_variables

Data = str | os.PathLike[str] | Mapping[str, Any] | Inputs | Iterable[Any]

_MOST_RECORDS = 1 << 24
_MOST_MESSAGES = 1024  # in a chat
_LONGEST_PATH = 4096
RECORD_FILES = (".jsonl", ".ndjson", ".json")
_TABLE_FILES = (".csv", ".tsv", ".parquet", ".arrow")
_FILE_NAME = re.compile(r"\S+\.(txt|md|raw|jsonl?|ndjson|[ct]sv|parquet|arrow|gz)", re.IGNORECASE)
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+")
_JSON_RECORD = re.compile(r'[\s\[]*\{\s*(".*)?"(text|messages|role|prompt|conversations|instruction|input_ids)"\s*:')
_CHAT_KEYS = ("messages", "tools", "functions", "system", "chat_template_kwargs", "enable_thinking")
# Other trainers act on these. Any further key is taken for a note on the record, such as its id or its source.
_UNSUPPORTED_KEYS = (
    "weight", "sample_weight", "loss_weight", "loss_mask", "completion_mask", "assistant_masks", "text_pair",
    "image", "images", "video", "videos", "audio", "audios",
)  # fmt: skip
_UNSUPPORTED_IN_A_CHAT = ("history", "documents", "chat_template")
_REPLY_KEYS = ("completion", "response", "output")  # harmless only as copies of a part of the record


class Text(NamedTuple):
    pieces: Iterable[str]  # a file's are read as they are asked for


class Chat(NamedTuple):
    messages: list[Message]
    tools: Any
    variables: dict[str, Any]  # for the template


class Record(NamedTuple):
    place: str  # for errors
    content: Text | Chat | Inputs | np.ndarray


@contextmanager
def blamed(place: str) -> Iterator[None]:
    """Adds a record's place to the errors about it."""
    try:
        yield
    except MoejaxError as error:
        if str(error).startswith(place):
            raise
        raise type(error)(f"{place}: {error}") from None


def _is_chat(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and isinstance(item[0], Mapping) and "role" in item[0]


def _are_ids(item: Any) -> bool:
    if hasattr(item, "ndim"):
        return item.ndim == 1 and item.dtype.kind in "iu"
    return (
        isinstance(item, list | tuple | range)
        and bool(item)
        and all(isinstance(id_, Integral) and abs(int(id_)) < 2**63 for id_ in item)
    )


def _is_set(value: Any) -> bool:
    """A table gives every record every column, and leaves the unused ones empty."""
    return value is not None and not (isinstance(value, Sequence | Mapping) and not value)


def _text(text: str) -> Text:
    return Text(text[start : start + PIECE] for start in range(0, len(text), PIECE))


def _chat(fields: Mapping[str, Any]) -> Chat:
    messages = list(fields["messages"])
    if len(messages) > _MOST_MESSAGES:
        raise MoejaxError(f"the chat is over the limit of {_MOST_MESSAGES:,} messages")
    for key in fields.keys() - {*_CHAT_KEYS, "message"}:
        for meant in get_close_matches(str(key).lower()[:100], _CHAT_KEYS, n=1, cutoff=0.85):
            raise MoejaxError(f"the key {key!r:.60} is unknown; did you mean {meant!r}?")
    if (system := fields.get("system")) is not None and messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": system})
    elif system not in (None, messages[0].get("content")):
        raise MoejaxError("the key 'system' and the first message give different system prompts")
    if "tools" in fields and "functions" in fields:
        raise MoejaxError("'functions' is an older name for 'tools'; give only one of them")
    variables = template_variables(fields.get("chat_template_kwargs"), enable_thinking=fields.get("enable_thinking"))
    return Chat(messages, fields.get("tools", fields.get("functions")), variables)


def _dropped_keys(fields: Mapping[str, Any], is_chat: bool) -> Iterator[str]:
    yield from fields.keys() & {*_UNSUPPORTED_KEYS, *(_UNSUPPORTED_IN_A_CHAT if is_chat else ())}
    if "labels" in fields and "input_ids" in fields:
        yield "labels"
    if is_chat and fields.get("label") is False:  # which marks a bad reply
        yield "label"
    last = fields["messages"][-1] if is_chat else {"content": fields.get("text", "")}
    for key in fields.keys() & _REPLY_KEYS:
        if not isinstance(last, Mapping) or str(fields[key]).strip() not in str(last.get("content")):
            yield key


def _content(item: Any) -> Text | Chat | Inputs | np.ndarray:
    if isinstance(item, Inputs):
        return item
    if _are_ids(item):
        return np.asarray(item)
    given = item if isinstance(item, Mapping) else {"messages" if _is_chat(item) else "text": item}
    fields = {key: value for key, value in given.items() if _is_set(value)}
    is_chat = _is_chat(fields.get("messages"))
    if not is_chat and ("messages" in fields or not isinstance(given.get("text"), str)):
        raise MoejaxError(
            f'a record is {{"text": "..."}}, {{"messages": [{{"role": ..., "content": ...}}, ...]}} or a list of token '
            f"ids, not {item!r:.80}"
        )
    for key in _dropped_keys(fields, is_chat):
        raise MoejaxError(f"the key {key!r} is not supported, and the record would mean something else without it")
    return _chat(fields) if is_chat else _text(given["text"])


def _record(place: str, item: Any) -> Record:
    with blamed(place):
        return Record(place, _content(item))


def _of_file(path: Path) -> Iterator[Record]:
    if path.suffix.lower() in RECORD_FILES:
        yield from (_record(*line) for line in json_lines(path))
        return
    if path.suffix.lower() in _TABLE_FILES:
        raise MoejaxError(f'{path} is a table; save its records as a .jsonl file, with {{"text": ...}} on each line')
    first = next(pieces := text_pieces(path), "")
    if _JSON_RECORD.match(first):
        raise MoejaxError(f"{path} begins with a JSON record; to have it read as records, name it *.jsonl")
    yield Record(str(path), Text(chain([first], pieces)))


def _refuse_a_name(text: str, is_all_the_data: bool) -> None:
    if len(text) > _LONGEST_PATH or "\0" in text:
        return
    path = os.path.expanduser(text)
    names_a_set = is_all_the_data and (os.path.isdir(path) or _HUB_NAME.fullmatch(text))
    if names_a_set or os.path.isfile(path) or _FILE_NAME.fullmatch(text):
        raise MoejaxError(
            f"a str is the text itself, and {text!r:.200} looks like the name of some data; "
            'for a file pass a pathlib.Path, or for these very words {"text": ...}'
        )


def _is_one_item(data: Any) -> bool:
    return isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable) or _is_chat(data) or _are_ids(data)


def _records(data: Any) -> Iterator[Record]:
    if isinstance(data, io.IOBase):  # whose lines would be taken for texts
        raise MoejaxError("the data is an open file; pass its pathlib.Path")
    if hasattr(data, "columns"):  # which would give the names of its columns
        raise MoejaxError('the data is a table; pass its records, as from `to_dict("records")`')
    is_one = _is_one_item(data)
    for number, item in enumerate([data] if is_one else data, 1):
        if isinstance(item, str):
            _refuse_a_name(item, is_one)
        if isinstance(item, os.PathLike):
            yield from _of_file(Path(item))
        else:
            yield _record("the data" if is_one else f"record {number}", item)


def read_records(data: Data) -> Iterator[Record]:
    """From one record or file, or from any iterable of them."""
    for count, record in enumerate(_records(data), 1):
        if count > _MOST_RECORDS:
            raise MoejaxError(f"the data is over the limit of {_MOST_RECORDS:,} records")
        yield record


def require_readable(data: Data) -> None:
    """Its beginning, for a command that would otherwise first load a model."""
    next(read_records(data), None)
