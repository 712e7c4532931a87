"""Users' files, a piece or a record at a time."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from moejax.errors import MoejaxError, require_extra
from moejax.paths import local_path

PIECE = 1 << 16  # characters
LONGEST_LINE = 32 << 20
_LARGEST_DOCUMENT = 1 << 30  # characters of JSON, which cannot be read in pieces
_ROWS_AT_ONCE = 256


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


def has_json_lines(path: Path) -> bool:
    """Both JSON Lines and single documents are published as .json. In a document, the first line is no whole value."""
    try:
        next(json_lines(path), None)
    except MoejaxError:
        return False
    with open_text(path) as file:
        filled = (line for line in iter(lambda: file.readline(LONGEST_LINE + 1), "") if line.strip())
        return len(list(islice(filled, 2))) != 1


def json_document(path: Path) -> Any:
    text = read_text(path, _LARGEST_DOCUMENT)
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise MoejaxError(f"{path}, line {error.lineno} is not JSON ({error.msg})") from None
    except (ValueError, RecursionError, MoejaxError) as error:
        raise MoejaxError(f"{path}: {error}") from None


def without_fillers(row: Mapping[str, Any]) -> dict[str, Any]:
    """Arrow gives every nested dict the keys of all the others, with None, which a template would write out."""

    def stripped(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: stripped(item) for key, item in value.items() if item is not None}
        is_nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
        return list(map(stripped, value)) if is_nested else value

    return {key: stripped(value) for key, value in row.items()}


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    require_extra("data", "pyarrow")
    from pyarrow import ArrowException, parquet

    try:
        with local_path(path).open("rb") as file:
            for batch in parquet.ParquetFile(file).iter_batches(_ROWS_AT_ONCE):
                yield from map(without_fillers, batch.to_pylist())
    except (OSError, ArrowException) as error:
        raise MoejaxError(f"{path} cannot be read as Parquet: {getattr(error, 'strerror', None) or error}") from error
