"""From records to token ids, and to the chunks in which they are measured."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from jaxtyping import Int, Int32

from moejax.data.files import LONGEST_LINE
from moejax.data.forms import Chat, Content, Continued, Labelled, Text, text_of
from moejax.data.records import Data, Record, blamed, read_records
from moejax.errors import MoejaxError, require_integer
from moejax.media.layout import Inputs
from moejax.text import Tokenizer
from moejax.text.chat import ends_with_reply
from moejax.text.markers import media_parts

Ids = Int32[np.ndarray, " tokens"]
MOST_TOKENS = 1 << 30
# No token spans the end of a word that a space or a Chinese stop follows, so a text cut there gives the same tokens.
_UP_TO_LAST_WORD_END = re.compile(r".*[^\W_](?=[ \n\u3002\uff0c])", re.DOTALL)


def _cut_between_tokens(pieces: Iterable[str]) -> Iterator[str]:
    """Cuts a text again at the ends of words. Tokenizing it whole would take some 150 times its size in memory."""
    uncut, size = list[str](), 0
    for piece in pieces:
        if uncut and (found := _UP_TO_LAST_WORD_END.match(piece)):
            yield "".join(uncut) + found[0]
            uncut, size, piece = [], 0, piece[found.end() :]
        uncut.append(piece)
        if (size := size + len(piece)) > LONGEST_LINE:
            raise MoejaxError(f"the text goes on for over {LONGEST_LINE:,} characters without the end of a word")
    if rest := "".join(uncut):
        yield rest


def require_text_alone(content: Chat | Inputs) -> Chat:
    if isinstance(content, Inputs) or media_parts(content.messages):
        raise MoejaxError("this takes only text, and no prepared inputs, image, video or sound; `expert_stats` does")
    return content


@dataclass(frozen=True)
class Tokenizing:
    load_tokenizer: Callable[[], Tokenizer]  # called only for text
    vocabulary_size: int

    def checked(self, ids: np.ndarray | list[int]) -> Ids:
        ids = np.asarray(ids, np.int64)
        if len(outside := ids[(ids < 0) | (ids >= self.vocabulary_size)]):
            raise MoejaxError(f"token id {outside[0]} is outside the vocabulary of {self.vocabulary_size:,}")
        return ids.astype(np.int32)

    def rendered(self, chat: Chat, count: int, add_generation_prompt: bool) -> str:
        """Renders the chat's first `count` messages with the template."""
        return self.load_tokenizer().apply_chat_template(
            chat.messages[:count], chat.tools, add_generation_prompt=add_generation_prompt, template=chat.variables
        )

    def of_content(self, content: Content) -> Iterator[Ids]:
        """Yields a record's token ids, a piece at a time."""
        if isinstance(content, np.ndarray):
            yield self.checked(content)
        elif isinstance(content, Labelled):
            yield self.checked(content.ids)
        elif isinstance(content, Continued):
            yield from self.of_content(text_of(content.prompt + content.completion))
        elif isinstance(content, Text):
            for number, piece in enumerate(_cut_between_tokens(content.pieces)):
                yield self.checked(self.load_tokenizer().encode(piece, add_bos=number == 0 and content.begins))
        else:
            chat = require_text_alone(content)
            text = self.rendered(chat, len(chat.messages), add_generation_prompt=not ends_with_reply(chat.messages))
            yield self.checked(self.load_tokenizer().encode(text, add_bos=False))

    def end_of(self, content: Content) -> Ids:
        """The separator after a record: the end token of a document, or nothing after bare ids."""
        is_bare = isinstance(content, np.ndarray | Labelled) or (isinstance(content, Text) and not content.ends)
        return self.checked([] if is_bare else self.load_tokenizer()._end_of_text)

    def joined(self, records: Iterable[Record]) -> Iterator[Ids]:
        """The tokens of all the records, with separators between them."""
        parting: list[Ids] = []
        for place, content in records:
            with blamed(place):
                for number, ids in enumerate(self.of_content(content)):
                    if number == 0:
                        yield from parting
                        parting = [self.end_of(content)]
                    yield ids


def first_tokens(pieces: Iterable[Ids], most: int | None) -> Ids:
    """The first `most` tokens, or all for None. It reads no more pieces than it needs."""
    taken, count = [np.zeros(0, np.int32)], 0
    for ids in pieces:
        taken.append(ids)
        count += len(ids)
        if most is not None and count >= most:
            break
        if count > MOST_TOKENS:
            raise MoejaxError(f"the data is over the limit of {MOST_TOKENS:,} tokens")
    return np.concatenate(taken)[:most]


# Cutting data into separate chunks of one length, for measuring and calibrating.

CONTEXT = 512


def records_to_measure(data: Data) -> Iterable[Record]:
    """A str is taken as llama.cpp would take a file that holds it, without its last line end."""
    return read_records(data.removesuffix("\n") if isinstance(data, str) else data)


def _beginning_and_pieces(tokenizing: Tokenizing, records: Iterable[Record]) -> tuple[list[int], Iterator[Ids]]:
    rest = iter(records)
    first = [record] if (record := next(rest, None)) else []
    is_text = record is not None and isinstance(record.content, Text | Continued)
    return tokenizing.load_tokenizer().encode("") if is_text else [], tokenizing.joined(chain(first, rest))


def beginning_and_tokens(tokenizing: Tokenizing, records: Iterable[Record], most: int | None) -> tuple[list[int], Ids]:
    """The token with which the checkpoint begins any text, if it has one, and the first `most` tokens."""
    beginning, pieces = _beginning_and_pieces(tokenizing, records)
    return beginning, first_tokens(pieces, most)


def require_sizes(context: int | None, chunks: int | None, shortest: int) -> None:
    if context is not None:
        require_integer("the context", context, shortest, 1 << 24)
    if chunks is not None:
        require_integer("the number of chunks", chunks, 1, 2**31 - 1)


def read_chunks(
    tokenizing: Tokenizing, records: Iterable[Record], context: int | None, chunks: int | None, longest: int
) -> list[Ids]:
    """Cuts the data into chunks of equal length. Unless a context is given, a short text is one chunk."""
    require_sizes(context, chunks, shortest=4)
    usual = min(CONTEXT, longest)
    beginning, ids = beginning_and_tokens(tokenizing, records, chunks and int(chunks) * int(context or usual))
    return split_into_chunks(ids, context or min(usual, max(4, len(ids))), beginning)


def stream_chunks(tokenizing: Tokenizing, records: Iterable[Record], context: int) -> Iterator[Ids]:
    """Yields chunks, and reads the data only as they are asked for. The last may be short."""
    beginning, pieces = _beginning_and_pieces(tokenizing, records)
    held, count = list[Ids](), 0
    for piece in pieces:
        held.append(piece)
        if (count := count + len(piece)) >= context:
            ids, count = np.concatenate(held), count % context
            yield from split_into_chunks(ids, context, beginning)
            held = [ids[len(ids) - count :]]
    if count:
        yield from split_into_chunks(np.concatenate(held), count, beginning)


def equal_shares(texts: Sequence[Int[np.ndarray, " _"]], most: int, run: int) -> Int[np.ndarray, " tokens"]:
    """Takes up to `most` tokens, in runs spread over each text. A short text leaves its unused share to the others.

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


def split_into_chunks(ids: Ids, context: int, beginning: Sequence[int]) -> list[Ids]:
    """As llama.cpp does, a `beginning` token overwrites the first of each."""
    if not (starts := range(0, len(ids) - context + 1, context)):
        raise MoejaxError(f"the text has {len(ids):,} tokens, too few for one chunk of {context:,}; lower the context")
    first = np.array(beginning, np.int32)
    return [np.concatenate([first, ids[start + len(first) : start + context]]) for start in starts]
