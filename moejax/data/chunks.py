"""Cutting data into separate chunks of one length, for measuring and calibrating."""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
from jaxtyping import Int

from moejax.data.records import Data, Record, Text, read_records
from moejax.data.tokens import Ids, Tokenizing, first_tokens
from moejax.errors import MoejaxError, require_integer

CONTEXT = 512


def records_to_measure(data: Data) -> Iterable[Record]:
    """A str is taken as llama.cpp would take a file that holds it, without its last line end."""
    return read_records(data.removesuffix("\n") if isinstance(data, str) else data)


def beginning_and_tokens(tokenizing: Tokenizing, records: Iterable[Record], most: int | None) -> tuple[list[int], Ids]:
    """The token with which the checkpoint begins any text, if it has one, and the first `most` tokens."""
    rest = iter(records)
    first = [record] if (record := next(rest, None)) else []
    is_text = record is not None and isinstance(record.content, Text)
    beginning = tokenizing.load_tokenizer().encode("") if is_text else []
    return beginning, first_tokens(tokenizing.joined(chain(first, rest)), most)


def read_chunks(
    tokenizing: Tokenizing,
    records: Iterable[Record],
    context: int | None,
    chunks: int | None,
    longest: int,
    keep_rest: bool = False,
) -> list[Ids]:
    """Unless a context is given, a short text is one chunk. With `keep_rest`, the last may be short."""
    if context is not None:
        require_integer("the context", context, 1 if keep_rest else 4, 1 << 24)
    if chunks is not None:
        require_integer("the number of chunks", chunks, 1, 2**31 - 1)
    usual = min(CONTEXT, longest)
    beginning, ids = beginning_and_tokens(tokenizing, records, chunks and int(chunks) * int(context or usual))
    return split_into_chunks(ids, context or min(usual, max(4, len(ids))), beginning, keep_rest)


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


def split_into_chunks(ids: Ids, context: int, beginning: Sequence[int], keep_rest: bool = False) -> list[Ids]:
    """As llama.cpp does, a `beginning` token overwrites the first of each."""
    shortest = 1 if keep_rest else context
    if not (starts := range(0, len(ids) - shortest + 1, context)):
        raise MoejaxError(f"the text has {len(ids):,} tokens, too few for one chunk of {context:,}; lower the context")
    first = np.array(beginning, np.int32)
    return [np.concatenate([first, ids[start + len(first) : start + context]]) for start in starts]
