"""Users' files, a piece or a record at a time."""

import gzip
import io
import json
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from moejax.errors import MoejaxError, require_extra
from moejax.paths import any_path, open_bytes, reaching

PIECE = 1 << 16  # characters
LONGEST_LINE = 32 << 20
JSON_FILES = (".jsonl", ".ndjson", ".json")
_COMPRESSED_FILES = (".gz", ".zst")
_LARGEST_DOCUMENT = 1 << 30  # characters of JSON, which cannot be read in pieces
_ROWS_AT_ONCE = 256


class Share(NamedTuple):
    """One of `of` equal slices of a file. It has the lines, or the row groups, that begin in it."""

    number: int = 0
    of: int = 1

    def within(self, size: int) -> range:
        return range(size * self.number // self.of, size * (self.number + 1) // self.of)


WHOLE = Share()


def suffix_of(path: Path) -> str:
    """The suffix without that of any compression: ".jsonl" for "a.jsonl.gz"."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in _COMPRESSED_FILES else name.suffix


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns errors in reading the file into a `MoejaxError` that names it."""
    with reaching(path):
        try:
            yield
        except (OSError, EOFError, zlib.error) as error:
            raise MoejaxError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
        except UnicodeDecodeError:
            raise MoejaxError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _decompressed(path: Path, file: BinaryIO) -> Any:
    if path.suffix.lower() == ".zst":
        require_extra("data", "pyarrow")
        import pyarrow

        return pyarrow.CompressedInputStream(file, "zstd")
    return gzip.open(file) if path.suffix.lower() == ".gz" else file


def _lines_in(path: Path, file: BinaryIO, share: Share) -> bytes:
    span = share.within(file.seek(0, io.SEEK_END))
    file.seek(max(0, span.start - 1))
    if span.start:
        file.readline(len(span) + 1)  # the end of a line that began before
    lines = file.read(max(0, span.stop - file.tell()))
    if lines and not lines.endswith(b"\n"):
        lines += file.readline(4 * LONGEST_LINE)
    if len(lines) > 4 * LONGEST_LINE:  # no character has more bytes than that
        raise MoejaxError(f"{path} has a line that is over the limit of {LONGEST_LINE:,} characters")
    return lines


@contextmanager
def open_text(path: Path, share: Share = WHOLE) -> Iterator[TextIO]:
    with reading(path := any_path(path)), open_bytes(path) as file:
        content = _decompressed(path, file) if share == WHOLE else io.BytesIO(_lines_in(path, file, share))
        with io.TextIOWrapper(content, encoding="utf-8-sig") as text:
            yield text


def _read(path: Path, file: TextIO, most: int) -> str:
    if "\0" in (text := file.read(most)):
        raise MoejaxError(f"{path} is not UTF-8 text, since it holds NUL bytes; save it as UTF-8")
    return text


def read_text(path: Path, most: int) -> str:
    """Reads a whole file of at most `most` characters."""
    with open_text(path) as file:
        if len(text := _read(path, file, most + 1)) > most:
            raise MoejaxError(f"{path} is over the limit of {most:,} characters")
    return text


def ends_within(path: Path, share: Share) -> bool:
    """Whether only empty lines follow. A long last line ends a file before its last share."""
    if share.number == share.of - 1:
        return True
    with reading(path), open_bytes(path) as file:
        _lines_in(path, file, share)
        return len(rest := file.read(PIECE)) < PIECE and not rest.strip(b"\r\n")


def text_pieces(path: Path, share: Share = WHOLE, ends: bool = True) -> Iterator[str]:
    """Yields the text in pieces, without empty lines at the file's start, or at its end if it `ends` here."""
    line_ends, begun = 0, share.number > 0  # which are held back until text follows
    with open_text(path, share) as file:
        while piece := _read(path, file, PIECE):
            piece = piece if begun else piece.lstrip("\n")
            if body := piece.rstrip("\n"):
                yield "\n" * line_ends + body
                line_ends, begun = 0, True
            line_ends += len(piece) - len(body)
    if line_ends and not ends:
        yield "\n" * line_ends


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a repeated key, of which `json` would silently keep the last value."""
    if len(table := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise MoejaxError(f"the key {key!r:.60} appears twice")
    return table


def _line_number(path: Path, share: Share, number: int) -> int:
    """Converts a share's line number to the file's. That reads all that comes before, so it is only for errors."""
    with reading(path), open_bytes(path) as file:
        left = share.within(file.seek(0, io.SEEK_END)).start - 1
        file.seek(0)
        while left > 0 and (piece := file.read(min(left, 1 << 24))):
            number, left = number + piece.count(b"\n"), left - len(piece)
    return number + (share.number > 0)


class _Line(NamedTuple):
    path: Path
    share: Share
    number: int

    def __str__(self) -> str:
        return f"{self.path}, line {_line_number(*self) if self.share.number else self.number}"


def json_lines(path: Path, share: Share = WHOLE) -> Iterator[tuple[object, Any]]:
    """Each line's place, to be shown in errors, and its value."""
    with open_text(path, share) as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
            place = _Line(path, share, number)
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


def json_document(path: Path, most: int | None = None) -> Any:
    text = read_text(path, most or _LARGEST_DOCUMENT)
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


def parquet_rows(path: Path, share: Share = WHOLE) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each row with its number in the file, from 1."""
    require_extra("data", "pyarrow")
    from pyarrow import ArrowException, parquet

    with reading(path), open_bytes(path) as file:
        try:
            table = parquet.ParquetFile(file, buffer_size=PIECE, pre_buffer=False)  # or it reads whole row groups
            groups = share.within(table.num_row_groups)
            before = sum(table.metadata.row_group(group).num_rows for group in range(groups.start))
            batches = table.iter_batches(_ROWS_AT_ONCE, groups, use_threads=False) if groups else ()
            yield from enumerate((without_fillers(row) for batch in batches for row in batch.to_pylist()), before + 1)
        except (OSError, ArrowException) as error:
            raise MoejaxError(f"{path} cannot be read as Parquet: {error}") from error
