"""Long texts: reading them, and cutting them into chunks."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import numpy as np
from jaxtyping import Int

from moejax.errors import MoejaxError, require_integer
from moejax.paths import local_path

LARGEST_TEXT = 32 << 20  # tokenizing takes about 150 times a text's size in memory
_LONGEST_PATH = 4096


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with local_path(path).open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise MoejaxError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise MoejaxError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_corpus(path: Path, most: int = LARGEST_TEXT) -> str:
    with open_text(path) as file:
        text = file.read(most + 1)
    if len(text) > most:
        raise MoejaxError(f"{path} is over the limit of {most:,} characters")
    if "\0" in text:
        raise MoejaxError(f"{path} is not UTF-8 text, since it holds NUL bytes; save it as UTF-8")
    return text


def names_a_file(text: str) -> bool:
    return len(text) <= _LONGEST_PATH and "\0" not in text and os.path.isfile(os.path.expanduser(text))


def meant_as_text(text: str) -> str:
    """It is taken as text in any case, since a text may well be a word that is also a file's name."""
    if names_a_file(text):
        warnings.warn(f"a str is the text itself; for the file, pass Path({text!r})", stacklevel=2)
    return text


def equal_shares(texts: Sequence[Int[np.ndarray, " _"]], most: int, run: int) -> Int[np.ndarray, " tokens"]:
    """At most so many tokens, in runs spread over each text. What a short text leaves of its share goes to the others.

    Whole runs come first, so that chunks of that length do not cut them.
    """
    runs = []
    for place, ids in enumerate(sorted(texts, key=len)):
        share = min(len(ids), most // (len(texts) - place))
        most -= share
        taken = np.arange(0, share, run)
        starts = taken + np.linspace(0, len(ids) - share, len(taken), dtype=int)
        runs += [ids[start : start + min(run, share - before)] for start, before in zip(starts, taken, strict=True)]
    return np.concatenate([np.zeros(0, np.int32), *sorted(runs, key=len, reverse=True)])


def split_into_chunks(
    ids: Int[np.ndarray, " tokens"], context: int, chunks: int | None, beginning: Sequence[int], keep_rest: bool = False
) -> list[Int[np.ndarray, " context"]]:
    """As llama.cpp does, a `beginning` token overwrites the first of each. With `keep_rest`, the last may be short."""
    require_integer("the context", context, 1 if keep_rest else 4, 1 << 24)
    if chunks is not None:
        require_integer("the number of chunks", chunks, 1, 2**31 - 1)
    shortest = 1 if keep_rest else context
    if not (starts := range(0, len(ids) - shortest + 1, context)[:chunks]):
        raise MoejaxError(f"the text has {len(ids):,} tokens, too few for one chunk of {context:,}; lower the context")
    return [np.array([*beginning, *ids[start + len(beginning) : start + context]], np.int32) for start in starts]
