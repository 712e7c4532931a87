"""What a training steps through. The data here is all read and checked first, and kept in memory."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from moejax.data.forms import Chat, Continued, Text, pair_of
from moejax.data.records import Data, Record, blamed, read_items, read_records
from moejax.data.tokens import MOST_TOKENS, Ids, Tokenizing
from moejax.decoder import Decoder
from moejax.digests import digest
from moejax.errors import MoejaxError
from moejax.progress import progress
from moejax.training.batches import (
    Examples,
    Group,
    Layout,
    Row,
    distinct_tokens,
    fed_tokens,
    scored_tokens,
    stretch_for,
)
from moejax.training.examples import Example, whole_examples, windows
from moejax.training.packing import best_fit, row_lengths, tightest_length
from moejax.training.settings import JOINED, Training

T = TypeVar("T")


class Step(NamedTuple):
    batches: Sequence[Examples]
    divisor: int  # of the summed loss: how many tokens, pairs or samples it is a mean over
    measures: Mapping[str, float] = MappingProxyType({})  # for the history


class Source:
    """Rows to learn from, or prompts to sample from."""

    lengths: list[int]  # that its batches may have

    @property
    def identity(self) -> dict[str, Any]:
        """What must stay the same for a training to resume."""
        raise NotImplementedError

    def step_count(self) -> int:
        raise NotImplementedError

    def step(self, number: int, model: Decoder) -> Step:
        """Steps count from 1. `model` is as the earlier steps have left it."""
        raise NotImplementedError

    def validation(self, model: Decoder) -> Step:
        """One step that covers all the data."""
        raise NotImplementedError

    @property
    def position(self) -> dict[str, Any] | None:
        """For `seek`, as JSON data. None if a step's data depend on its number alone."""
        return None

    def seek(self, position: dict[str, Any]) -> None:
        """Moves to a stored `position`. It is called before the first step."""

    def close(self) -> None:
        """Closes any open files."""


@lru_cache(maxsize=1)
def _order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(size)  # the one stream that NumPy promises to keep


def chosen_for(number: int, size: int, settings: Training) -> list[int]:
    """The indices of a step's rows. Steps count from 1, and shuffled data has a new order in each epoch."""
    start, chosen = (number - 1) * settings.per_step, []
    for taken in range(start, min(start + settings.per_step, settings.most_taken(size))):
        epoch, place = divmod(taken, size)
        chosen.append(int(_order(size, settings.seed, epoch)[place]) if settings.shuffle else place)
    return chosen


def with_progress(records: Iterable[T]) -> Iterable[T]:
    return progress(records, desc="Tokenizing", unit="record", delay=2)


class Reading:
    """Tokenizes records, and keeps a digest of them. It is not of their tokens: a template may write the date there."""

    def __init__(
        self, tokenizing: Tokenizing, context: int, may_share_tokens: bool = False, data_size: int = 1
    ) -> None:
        # Of the model that is to see them.
        self.context, self.may_share_tokens, self.data_size = context, may_share_tokens, data_size
        self._tokenizing, self._summary, self._has_text, self._tokens = tokenizing, hashlib.sha256(), False, 0

    def anew(self) -> "Reading":
        """A fresh `Reading` for the same model."""
        return Reading(self._tokenizing, self.context, self.may_share_tokens, self.data_size)

    @cached_property
    def identity(self) -> dict[str, Any]:
        return {"data": self._summary.hexdigest(), "tokenizer": self.tokenizer_digest() if self._has_text else None}

    def tokenizer_digest(self) -> str:
        tokenizer = self._tokenizing.load_tokenizer()
        return digest([tokenizer._bpe.get_vocab(), tokenizer._template.source])

    def note(self, facts: Any, has_text: bool = True) -> None:
        def plain(value: Any) -> Any:
            if isinstance(value, Mapping):
                return dict(value)
            return value.tolist() if hasattr(value, "tolist") else type(value).__name__

        self._summary.update(json.dumps(facts, default=plain, skipkeys=True).encode())
        self._has_text |= has_text

    def count(self, tokens: int) -> None:
        self._tokens += tokens
        if self._tokens > MOST_TOKENS:
            raise MoejaxError(f"the data is over the limit of {MOST_TOKENS:,} tokens; `finetune` can stream it")

    def _noted(self, pieces: Iterable[str]) -> Iterator[str]:
        """Passes the pieces on, and adds them to the digest as `note` would add the whole text."""
        self._has_text = True
        self._summary.update(b'"')
        for piece in pieces:
            self._summary.update(json.dumps(piece)[1:-1].encode())
            yield piece
        self._summary.update(b'"')

    def text(self, content: Text | np.ndarray) -> Ids:
        """Tokenizes a text, and appends its end token unless it is empty or bare ids."""
        if isinstance(content, Text):
            content = content._replace(pieces=self._noted(content.pieces))
        else:
            self.note(content, has_text=False)
        pieces = []
        for ids in self._tokenizing.of_content(content):
            self.count(len(ids))
            pieces.append(ids)
        return np.concatenate([*pieces, self._tokenizing.end_of(content)]) if pieces else np.zeros(0, np.int32)

    def whole(self, content: Any) -> list[Example]:
        examples = list(whole_examples(self._tokenizing, content, self.context))
        self.count(fed_tokens(examples))
        is_plain_chat = isinstance(content, Chat) and not content.variables
        self.note(content[:2] if is_plain_chat else content, has_text=not isinstance(content[0], np.ndarray))
        return examples


def layout_for(reading: Reading, settings: Training, lengths: Sequence[int], stretch: float = 1) -> Layout:
    return Layout(settings.rows_at_once, lengths, True, stretch, reading.data_size)


def tokenized(record: Record, reading: Reading) -> Sequence[Example | Ids]:
    """Tokenizes a record. A text stays bare ids of any length, for `cut_texts` to cut."""
    with blamed(record.place):
        if isinstance(record.content, Text | np.ndarray):
            return [reading.text(record.content)]
        return reading.whole(record.content)


def cut_texts(sequences: Iterable[Example | Ids], length: int, joined: bool) -> list[Example]:
    """Cuts texts into windows that feed at most `length` tokens: each by itself, or all `joined` into one."""
    examples, texts = list[Example](), [np.zeros(0, np.int32)]
    for sequence in sequences:
        if isinstance(sequence, Example):
            examples.append(sequence)
        elif joined:
            texts.append(sequence)
        else:
            examples += windows(sequence, length)
    return [*examples, *windows(np.concatenate(texts), length)]


def read_examples(data: Data, reading: Reading, length: int, joined: bool = False) -> list[Example]:
    records = with_progress(read_records(data))
    examples = cut_texts((each for record in records for each in tokenized(record, reading)), length, joined)
    if not examples:
        raise MoejaxError("the data has nothing to learn")
    return examples


def _pair(given: Any, reading: Reading) -> Group:
    contents = pair_of(given)
    chosen, rejected = replies = list(map(reading.whole, contents))
    if not chosen or not rejected:
        raise MoejaxError("one of its replies has no tokens")
    if all(isinstance(content, Continued) for content in contents):
        # The prompt's last token may merge into only one of them. Both are scored from where they part.
        start = min(example.scored.argmax() for (example,) in replies)
        replies = [[example._replace(scored=np.arange(len(example.ids)) >= start)] for (example,) in replies]
    signed = ((sign, example) for sign, examples in zip((1, -1), replies, strict=True) for example in examples)
    return [example._replace(values={"sign": np.broadcast_to(sign, len(example.ids))}) for sign, example in signed]


def _read_pairs(data: Data, reading: Reading) -> list[Group]:
    pairs = []
    for place, given in with_progress(read_items(data)):
        with blamed(place):
            pairs.append(_pair(given, reading))
    if not pairs:
        raise MoejaxError("the data has nothing to learn")
    return pairs


class Dataset(Source):
    """Records, laid out once in rows. Each epoch takes those in a new order."""

    def __init__(self, groups: Sequence[Group], reading: Reading, settings: Training, stretch: float = 1) -> None:
        self._reading, self._settings, self.sequence_count = reading, settings, sum(map(len, groups))
        self._usual = usual = min(settings.sequence_length, reading.context)
        layout, in_order = layout_for(reading, settings, [usual], stretch), not settings.shuffle
        sizes = list(map(layout.size_of, groups))
        if settings.packing is True:
            usual = tightest_length(sizes, usual, in_order)
            self.lengths = row_lengths(usual, max(*sizes, usual), reading.context)
            self._rows: list[Row] = [[groups[at] for at in row] for row in best_fit(sizes, self.lengths, in_order)]
        else:
            self.lengths = row_lengths(usual, max(sizes), reading.context)
            self._rows = [[group] for group in groups]
        self._layout = replace(layout, lengths=self.lengths, is_packed=self.sequence_count > len(self._rows))

    @classmethod
    def read(cls, data: Data, reading: Reading, settings: Training) -> "Dataset":
        length = min(settings.sequence_length, reading.context)
        examples = read_examples(data, reading, length, joined=settings.packing == JOINED)
        return cls([[example] for example in examples], reading, settings)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def identity(self) -> dict[str, Any]:
        return self._reading.identity | {"context": self._usual}

    def _count(self, rows: Sequence[Row], batches: Sequence[Examples]) -> int:
        """Every scored token weighs the same, whichever batch it is in."""
        return scored_tokens(batches)

    def _step_of(self, rows: Sequence[Row]) -> Step:
        batches = self._layout.batches(rows)
        return Step(batches, self._count(rows, batches))

    def step_count(self) -> int:
        return self._settings.step_count(len(self))

    def step(self, number: int, model: Decoder) -> Step:
        return self._step_of([self._rows[index] for index in chosen_for(number, len(self), self._settings)])

    def validation(self, model: Decoder) -> Step:
        return self._step_of(self._rows)


class Preferences(Dataset):
    """The two replies to a prompt share a row, and every pair weighs the same."""

    @classmethod
    def read(cls, data: Data, reading: Reading, settings: Training) -> "Preferences":
        pairs = _read_pairs(data, reading)
        stretch = stretch_for(sum(map(fed_tokens, pairs)), sum(map(distinct_tokens, pairs)))
        return cls(pairs, reading, settings, stretch if reading.may_share_tokens else 1)

    def _count(self, rows: Sequence[Row], batches: Sequence[Examples]) -> int:
        return sum(map(len, rows))
