"""Data as users bring it, in memory or in files, as one record after another."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from moejax.data.files import has_json_lines, json_document, json_lines, parquet_rows, text_pieces, without_fillers
from moejax.data.forms import Content, Text, are_ids, content_of, is_chat
from moejax.errors import MoejaxError
from moejax.media.layout import Inputs

Data = str | os.PathLike[str] | Mapping[str, Any] | Inputs | Iterable[Any]

_MOST_RECORDS = 1 << 24
_LONGEST_PATH = 4096
JSON_FILES = (".jsonl", ".ndjson", ".json")
_TABLE_FILES = (".csv", ".tsv", ".arrow")
_FILE_NAME = re.compile(r"\S+\.(txt|md|raw|jsonl?|ndjson|[ct]sv|parquet|arrow|gz)", re.IGNORECASE)
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+|(hf|https?|gs|s3)://\S+")
_ONE_WORD = re.compile(r"[!-~]{1,128}")
_JSON_RECORD = re.compile(r'[\s\[]*\{\s*(".*)?"(text|messages|role|prompt|conversations|instruction|input_ids)"\s*:')


class Item(NamedTuple):
    """A record as it was given."""

    place: str  # for errors
    given: Any


class Record(NamedTuple):
    place: str
    content: Content


@contextmanager
def blamed(place: str) -> Iterator[None]:
    """Adds a record's place to the errors about it."""
    try:
        yield
    except MoejaxError as error:
        if str(error).startswith(place):
            raise
        raise type(error)(f"{place}: {error}") from None


def _is_one_item(data: Any) -> bool:
    return isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable) or is_chat(data) or are_ids(data)


def _numbered(path: Path, records: Iterable[Any]) -> Iterator[Item]:
    return (Item(f"{path}, record {number}", record) for number, record in enumerate(records, 1))


def _of_file(path: Path) -> Iterator[Item]:
    suffix = path.suffix.lower()
    if suffix == ".json" and not has_json_lines(path):
        document = json_document(path)
        yield from _numbered(path, [document] if _is_one_item(document) else document)
    elif suffix in JSON_FILES:
        yield from map(Item._make, json_lines(path))
    elif suffix == ".parquet":
        yield from _numbered(path, parquet_rows(path))
    elif suffix in _TABLE_FILES:
        raise MoejaxError(
            f"{path} is a table; open it with `datasets.load_dataset`, or save it as Parquet or JSON Lines"
        )
    else:
        first = next(pieces := text_pieces(path), "")
        if _JSON_RECORD.match(first):
            raise MoejaxError(f"{path} begins with a JSON record; to have it read as records, name it *.jsonl")
        yield Item(str(path), Text(chain([first], pieces)))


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
    """A word can be measured. As all that there is to train on, it is the name of a data set, such as "gsm8k"."""
    if isinstance(data, str) and _ONE_WORD.fullmatch(data):
        raise _taken_for_a_name(data)


def _is_from_datasets(data: Any) -> bool:
    return hasattr(data, "column_names") and hasattr(data, "features")


def _items(data: Any) -> Iterator[Item]:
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
        if isinstance(item, os.PathLike):
            yield from _of_file(Path(item))
        else:
            yield Item("the data" if is_one else f"record {number}", item)


def read_items(data: Data) -> Iterator[Item]:
    """From one record or file, or from any iterable of them."""
    for count, item in enumerate(_items(data), 1):
        if count > _MOST_RECORDS:
            raise MoejaxError(f"the data is over the limit of {_MOST_RECORDS:,} records")
        yield item


def read_records(data: Data) -> Iterator[Record]:
    for place, given in read_items(data):
        with blamed(place):
            content = content_of(given)
        yield Record(place, content)


def require_readable(data: Data) -> None:
    """Its beginning, for a command that would otherwise first load a model."""
    next(read_records(data), None)
