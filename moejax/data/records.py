"""Data as users bring it, in memory or in files, as one record after another."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from moejax.data.corpus import Stream, files_in, names_many
from moejax.data.files import (
    JSON_FILES,
    LONGEST_LINE,
    PIECE,
    WHOLE,
    Share,
    ends_within,
    has_json_lines,
    json_document,
    json_lines,
    parquet_rows,
    suffix_of,
    text_pieces,
    without_fillers,
)
from moejax.data.forms import Content, Text, are_ids, content_of, is_chat
from moejax.errors import MoejaxError
from moejax.media.layout import Inputs
from moejax.paths import any_path, in_bucket, refreshed

Data = str | os.PathLike[str] | Mapping[str, Any] | Inputs | Stream | Iterable[Any]

_MOST_RECORDS = 1 << 24
_LONGEST_PATH = 4096
_TABLE_FILES = (".csv", ".tsv", ".arrow")
_FILE_NAME = re.compile(r"\S+\.(txt|md|raw|jsonl?|ndjson|[ct]sv|parquet|arrow|gz|zst)", re.IGNORECASE)
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+|(hf|https?|gs|s3)://\S+")
_ONE_WORD = re.compile(r"[!-~]{1,128}")
_JSON_RECORD = re.compile(r'[\s\[]*\{\s*(".*)?"(text|messages|role|prompt|conversations|instruction|input_ids)"\s*:')


class Item(NamedTuple):
    """A record as it was given."""

    place: object  # to be shown in errors
    given: Any


class Record(NamedTuple):
    place: object
    content: Content


@contextmanager
def blamed(place: object) -> Iterator[None]:
    """Adds a record's place to the errors about it."""
    try:
        yield
    except MoejaxError as error:
        if str(error).startswith(shown := str(place)):
            raise
        raise type(error)(f"{shown}: {error}") from None


def _is_one_item(data: Any) -> bool:
    return isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable) or is_chat(data) or are_ids(data)


def _numbered(path: Path, records: Iterable[tuple[int, Any]]) -> Iterator[Item]:
    return (Item(f"{path}, record {number}", record) for number, record in records)


def _in_short_texts(whole: Text) -> Iterator[Text]:
    """A compressed text is one share, however long. It is cut between lines, unless a line has no end in sight."""
    held, size, begins = list[str](), 0, whole.begins
    for piece in whole.pieces:
        if size >= PIECE and ((cut := piece.rstrip("\n").find("\n") + 1) or size > LONGEST_LINE):
            yield Text([*held, piece[:cut]], begins, ends=False)
            held, size, begins, piece = [], 0, False, piece[cut:]
        held.append(piece)
        size += len(piece)
    yield Text(held, begins, whole.ends)


def items_of_file(path: Path, streamed: Share | None = None) -> Iterator[Item]:
    """Yields the records of a whole file, or of the share of it that a stream is reading."""
    suffix, share = suffix_of(path), streamed or WHOLE
    if suffix == ".json" and not has_json_lines(path):
        document = json_document(path, LONGEST_LINE if streamed else None)  # a stream holds many at once
        yield from _numbered(path, enumerate([document] if _is_one_item(document) else document, 1))
    elif suffix in JSON_FILES:
        yield from map(Item._make, json_lines(path, share))
    elif suffix == ".parquet":
        yield from _numbered(path, parquet_rows(path, share))
    elif suffix in _TABLE_FILES:
        raise MoejaxError(
            f"{path} is a table; open it with `datasets.load_dataset`, or save it as Parquet or JSON Lines"
        )
    else:
        ends = ends_within(path, share)
        first = next(pieces := text_pieces(path, share, ends), "")
        if _JSON_RECORD.match(next(text_pieces(path, share._replace(number=0)), "") if share.number else first):
            raise MoejaxError(f"{path} begins with a JSON record; to have it read as records, name it *.jsonl")
        whole = Text(chain([first], pieces), share.number == 0, ends)
        yield from (Item(str(path), text) for text in (_in_short_texts(whole) if streamed else [whole]))


def _taken_for_a_name(text: str) -> MoejaxError:
    return MoejaxError(
        f"a str is the text itself, and {text!r:.200} looks like the name of some data; for a file pass a "
        'pathlib.Path, for a data set what `datasets.load_dataset` gives, or for these very words {"text": ...}'
    )


def _refuse_a_name(text: str, is_all_the_data: bool) -> None:
    if len(text) > _LONGEST_PATH or "\0" in text:
        return
    path = os.path.expanduser(text)
    names_a_set = is_all_the_data and (os.path.isdir(path) or _HUB_NAME.fullmatch(text))
    if names_a_set or os.path.isfile(path) or _FILE_NAME.fullmatch(text):
        raise _taken_for_a_name(text)


def refuse_one_word(data: Data) -> None:
    """Refuses one word as training data: it is almost surely the name of a data set, such as "gsm8k"."""
    if isinstance(data, str) and _ONE_WORD.fullmatch(data) and not in_bucket(data):
        raise _taken_for_a_name(data)


def _is_from_datasets(data: Any) -> bool:
    return hasattr(data, "column_names") and hasattr(data, "features")


def _with_address_as_path(data: Data) -> Data:
    return any_path(data) if isinstance(data, str) and in_bucket(data) and _HUB_NAME.fullmatch(data) else data


def stream_of(data: Data) -> Stream | None:
    """The data as a `Stream` if it is a stream, a folder or a pattern, and otherwise None."""
    if isinstance(data := _with_address_as_path(data), os.PathLike) and names_many(refreshed(any_path(data))):
        return Stream(data)
    return data if isinstance(data, Stream) else None


def _of_stream(stream: Stream) -> Iterator[Item]:
    """Yields all the stream's records, in order."""
    (names, _), *others = stream._sources()
    if others:
        raise MoejaxError("only the data that `finetune` learns from can be mixed by weight")
    for file in files_in(names):
        yield from items_of_file(file.path)


def _items(data: Any) -> Iterator[Item]:
    data = _with_address_as_path(data)
    if isinstance(data, io.IOBase):  # whose lines would be taken for texts
        raise MoejaxError("the data is an open file; pass its pathlib.Path")
    if isinstance(data, Mapping) and data and all(map(_is_from_datasets, data.values())):
        raise MoejaxError(f"the data has the splits {', '.join(map(str, data))}; pass one of them")
    if _is_from_datasets(data):
        data = map(without_fillers, data.with_format(None))
    if hasattr(data, "columns"):  # which would give the names of its columns
        raise MoejaxError('the data is a table; pass its records, as from `to_dict("records")`')
    is_one = _is_one_item(data)
    for number, item in enumerate([data] if is_one else data, 1):
        if isinstance(item, str):
            _refuse_a_name(item, is_one)
        if isinstance(item, Stream):
            yield from _of_stream(item)
        elif isinstance(item, os.PathLike):
            path = refreshed(any_path(item))
            yield from _of_stream(Stream(path)) if names_many(path) else items_of_file(path)
        else:
            yield Item("the data" if is_one else f"record {number}", item)


def read_items(data: Data) -> Iterator[Item]:
    """Yields the records of one record or file, or of any iterable of them."""
    for count, item in enumerate(_items(data), 1):
        if count > _MOST_RECORDS:
            raise MoejaxError(f"the data is over the limit of {_MOST_RECORDS:,} records; `finetune` can stream it")
        yield item


def record_of(item: Item) -> Record:
    with blamed(item.place):
        return Record(item.place, content_of(item.given))


def read_records(data: Data) -> Iterator[Record]:
    return map(record_of, read_items(data))


def require_readable(data: Data) -> None:
    """Reads the first record, so that a command can fail before it loads a model."""
    next(read_records(data), None)
