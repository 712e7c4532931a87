"""Users' text files, a piece or a line at a time."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from moejax.errors import MoejaxError
from moejax.paths import local_path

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
