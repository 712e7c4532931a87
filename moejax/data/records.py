"""Data as users bring it: texts, chats and token ids, in memory or in files."""

import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from moejax.errors import MoejaxError
from moejax.media.layout import Inputs
from moejax.paths import local_path
from moejax.text import Message
from moejax.text.tokenizer import template_variables

# Users' text files, a piece or a line at a time.

PIECE = 1 << 16  # characters
LONGEST_LINE = 32 << 20


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with local_path(path).open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise MoejaxError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise MoejaxError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _read(path: Path, file: TextIO, most: int) -> str:
    if "\0" in (text := file.read(most)):
        raise MoejaxError(f"{path} is not UTF-8 text, since it holds NUL bytes; save it as UTF-8")
    return text


def read_text(path: Path, most: int) -> str:
    """All of a small file."""
    with open_text(path) as file:
        if len(text := _read(path, file, most + 1)) > most:
            raise MoejaxError(f"{path} is over the limit of {most:,} characters")
    return text


def text_pieces(path: Path) -> Iterator[str]:
    """Without any empty lines at its start and its end."""
    line_ends, begun = 0, False  # which are held back until text follows
    with open_text(path) as file:
        while piece := _read(path, file, PIECE):
            piece = piece if begun else piece.lstrip("\n")
            if body := piece.rstrip("\n"):
                yield "\n" * line_ends + body
                line_ends, begun = 0, True
            line_ends += len(piece) - len(body)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The parser would keep only the last."""
    if len(table := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise MoejaxError(f"the key {key!r:.60} appears twice")
    return table


def json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each line's place, for errors, and its value."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
            place = f"{path}, line {number}"
            if len(line) > LONGEST_LINE:
                raise MoejaxError(f"{place} is over the limit of {LONGEST_LINE:,} characters")
            if line := line.lstrip("\ufeff").strip():  # files joined with `cat` have a mark each
                try:
                    value = json.loads(line, object_pairs_hook=_without_repeats)
                except (ValueError, RecursionError) as error:
                    reason = getattr(error, "msg", error)
                    raise MoejaxError(f"{place} is not JSON ({reason}); each record takes one line, in UTF-8") from None
                except MoejaxError as error:
                    raise MoejaxError(f"{place}: {error}") from None
                yield place, value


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
