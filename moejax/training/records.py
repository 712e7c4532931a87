"""Training data as users bring it: texts, chats and token ids, in memory or in files."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moejax.errors import MoejaxError
from moejax.text.corpus import LARGEST_TEXT, meant_as_text, open_text, read_corpus
from moejax.text.placeholders import media_parts

_MOST_RECORDS = 1 << 24
_MOST_MESSAGES = 1024  # in a chat


class Chat(NamedTuple):
    messages: list[Any]
    tools: list[Any] | None


class Record(NamedTuple):
    place: str  # for errors
    content: str | Chat | np.ndarray


def _is_chat(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and isinstance(item[0], Mapping) and "role" in item[0]


def _are_ids(item: Any) -> bool:
    if hasattr(item, "ndim"):
        return item.ndim == 1 and item.dtype.kind in "iu"
    return (
        isinstance(item, list | tuple)
        and bool(item)
        and all(isinstance(id_, Integral) and abs(int(id_)) < 2**63 for id_ in item)
    )


def _record(place: str, item: Any) -> Record:
    fields = item if isinstance(item, Mapping) else {"messages" if _is_chat(item) else "text": item}
    if _is_chat(messages := fields.get("messages")):
        if len(messages) > _MOST_MESSAGES:  # type: ignore[arg-type]
            raise MoejaxError(f"{place}: the chat is over the limit of {_MOST_MESSAGES:,} messages")
        if media_parts(messages):  # type: ignore[arg-type]
            raise MoejaxError(f"{place}: fine-tuning takes only text, and this chat has an image, a video or a sound")
        return Record(place, Chat(list(messages), fields.get("tools")))  # type: ignore[arg-type]
    if "messages" not in fields and isinstance(text := fields.get("text"), str):
        return Record(place, text)
    if _are_ids(item):
        return Record(place, np.asarray(item))
    raise MoejaxError(
        f'{place}: a record is {{"text": "..."}} or {{"messages": [{{"role": ..., "content": ...}}, ...]}}, '
        f"not {item!r:.80}"
    )


def _json_lines(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(LARGEST_TEXT + 1), ""), 1):
            place = f"{path}, line {number}"
            if len(line) > LARGEST_TEXT:
                raise MoejaxError(f"{place} is over the limit of {LARGEST_TEXT:,} characters")
            if line := line.lstrip("\ufeff").strip():  # files joined with `cat` have a mark each
                try:
                    item = json.loads(line)
                except (ValueError, RecursionError) as error:
                    reason = getattr(error, "msg", error)
                    raise MoejaxError(f"{place} is not JSON ({reason}); each record takes one line, in UTF-8") from None
                yield _record(place, item)


def _of_item(place: str, item: Any) -> Iterator[Record]:
    if isinstance(item, str):
        yield Record(place, meant_as_text(item))
    elif not isinstance(item, os.PathLike):
        yield _record(place, item)
    elif (path := Path(item)).suffix.lower() in (".jsonl", ".ndjson", ".json"):
        yield from _json_lines(path)
    else:
        yield Record(str(path), read_corpus(path).strip("\n"))


def read_records(data: Any) -> Iterator[Record]:
    """From one record or file, or from any iterable of them."""
    single = isinstance(data, str | Mapping) or not isinstance(data, Iterable) or _is_chat(data) or _are_ids(data)
    items = [("the data", data)] if single else ((f"record {number}", item) for number, item in enumerate(data, 1))
    for count, record in enumerate((record for item in items for record in _of_item(*item)), 1):
        if count > _MOST_RECORDS:
            raise MoejaxError(f"the data is over the limit of {_MOST_RECORDS:,} records")
        yield record
