"""Rows from files that are read as the training goes.

The files are cut into parts, which each epoch takes in a new order. Some tens of parts are open at a time, and each
gives its next records to a window. The processes of a job share out the parts, and then exchange the window's tokens.
So all of them pack the same rows, however many they are, and a place in the data is a few numbers.

A stored place stands for a record only under these rules and constants, which are thus part of the checkpoints' format.
"""

import io
import json
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np

from moejax.background import in_background
from moejax.data.corpus import Parts, Stream, files_in, identity_of_files
from moejax.data.records import Data, Item, items_of_file, record_of, stream_of
from moejax.data.tokens import Ids
from moejax.decoder import Decoder
from moejax.digests import digest
from moejax.errors import CheckpointError, MoejaxError
from moejax.parallel.job import from_every_process, read_on_first_process, when_all_finish
from moejax.paths import in_bucket
from moejax.training.batches import Row, scored_tokens
from moejax.training.data import Reading, Source, Step, cut_texts, layout_for, tokenized
from moejax.training.examples import Example
from moejax.training.packing import best_fit, row_lengths
from moejax.training.settings import JOINED, Training

_OPEN_PARTS = 32
_LEAST_WINDOW_TOKENS, _LEAST_WINDOW_ROWS = 1 << 18, 64  # packing leaves about a row of each window empty


class StreamError(MoejaxError):
    """The data cannot be read. Every process of a job raises it, before the step has changed anything."""


class _Place(NamedTuple):
    """Where a window begins. Parts are numbered in the order in which the epoch takes them."""

    epoch: int = 0
    window: int = 0  # within the epoch
    next_part: int = 0
    open_parts: tuple[tuple[int, int], ...] = ()  # each one's number, and how many of its records are used


class _Taken(NamedTuple):
    """What one part gives to a window."""

    part: int
    used: int | None  # of its records by now, or None if that is all of them
    sequences: list[Example | Ids]


def _token_count(sequences: Sequence[Example | Ids]) -> int:
    return sum(len(each.ids if isinstance(each, Example) else each) for each in sequences)


def _encoded(shares: Sequence[_Taken]) -> bytes:
    """A token that is not scored is sent as its complement."""
    sequences = [each for share in shares for each in share.sequences]
    arrays = [np.where(each.scored, each.ids, ~each.ids) if isinstance(each, Example) else each for each in sequences]
    message = io.BytesIO()
    np.savez(
        message,
        shares=json.dumps([[share.part, share.used, len(share.sequences)] for share in shares]),
        is_example=[isinstance(each, Example) for each in sequences],
        ends=np.cumsum([0, *map(len, arrays)]),
        ids=np.concatenate([np.zeros(0, np.int32), *arrays]),
    )
    return message.getvalue()


def _decoded(message: bytes) -> list[_Taken]:
    with np.load(io.BytesIO(message)) as sent:
        shares, kinds = json.loads(sent["shares"].item()), sent["is_example"]
        arrays = np.split(sent["ids"], sent["ends"])
    sequences = (
        Example(np.where(ids < 0, ~ids, ids), ids >= 0) if is_example else ids
        for is_example, ids in zip(kinds, arrays[1:-1], strict=True)
    )
    return [_Taken(part, used, list(islice(sequences, count))) for part, used, count in shares]


class _Cursor:
    """A part that is open. It reads a record ahead, to know when it has come to its end."""

    def __init__(self, part: int, items: Iterator[Item], used: int) -> None:
        self._part, self._used, self._items = part, used, islice(items, used, None)
        self._next = next(self._items, None)

    def take(self, tokens: int, reading: Reading) -> _Taken:
        """Takes whole records until they have at least so many tokens."""
        sequences: list[Example | Ids] = []
        while self._next is not None and tokens > 0:
            found = tokenized(record_of(self._next), reading)
            sequences += found
            tokens -= _token_count(found)
            self._used, self._next = self._used + 1, next(self._items, None)
        return _Taken(self._part, None if self._next is None else self._used, sequences)


class _Rows:
    """The endless rows of one source of a mixture. The next window is read while this one is used."""

    def __init__(
        self, parts: Parts, seed: int, new_reading: Callable[[], Reading], lengths: list[int], settings: Training
    ) -> None:
        import grain

        self._parts, self._seed, self._new_reading = parts, seed, new_reading
        self._lengths, self._settings = lengths, settings
        self._window_tokens = max(_LEAST_WINDOW_TOKENS, _LEAST_WINDOW_ROWS * lengths[0])
        order = grain.MapDataset.range(len(parts))
        self._order = (order.shuffle(seed) if settings.shuffle else order).repeat()
        self.place, self._following, self._used_rows = _Place(), _Place(), 0
        self._rows: list[Row] | None = None  # of the window at `place`, once it is read
        self._cursors: dict[int, _Cursor] = {}
        self._ahead: Future[bytes] | None = None

    @property
    def position(self) -> dict[str, Any]:
        return self.place._asdict() | {"used_rows": self._used_rows, "parts": len(self._parts)}

    def seek(self, stored: dict[str, Any]) -> None:
        """Moves to a stored position, before any row is taken. Files that now have other parts begin a new epoch."""
        if stored["parts"] != len(self._parts):
            warnings.warn(
                f"{self._parts[0][0]} and the files with it begin a new epoch: they have changed", stacklevel=1
            )
            self.place = _Place(int(stored["epoch"]) + 1)
            return
        open_parts = tuple((int(part), int(used)) for part, used in stored["open_parts"])
        self.place = _Place(int(stored["epoch"]), int(stored["window"]), int(stored["next_part"]), open_parts)
        self._used_rows = int(stored["used_rows"])

    def _topped_up(self, place: _Place) -> _Place:
        room = (_OPEN_PARTS if self._settings.shuffle else 1) - len(place.open_parts)
        new = range(place.next_part, min(place.next_part + room, len(self._parts)))
        return place._replace(next_part=new.stop, open_parts=(*place.open_parts, *((part, 0) for part in new)))

    def _read_own_share(self, place: _Place) -> bytes:
        """It talks to no other process, so it may run in the background."""
        place, shares = self._topped_up(place), []
        tokens = self._window_tokens // len(place.open_parts)
        for part, used in place.open_parts:
            if part % jax.process_count() != jax.process_index():
                continue
            if (cursor := self._cursors.pop(part, None)) is None:
                path, share = self._parts[self._order[place.epoch * len(self._parts) + part]]
                cursor = _Cursor(part, items_of_file(path, share), used)
            shares.append(cursor.take(tokens, self._new_reading()))
            if shares[-1].used is not None:
                self._cursors[part] = cursor
        return _encoded(shares)

    def _packed(self, sequences: list[Example | Ids]) -> list[Row]:
        settings = self._settings
        examples = cut_texts(sequences, self._lengths[0], joined=settings.packing == JOINED)
        rows = [[index] for index in range(len(examples))]
        if settings.packing is True:
            rows = best_fit([len(each.ids) - 1 for each in examples], self._lengths, in_order=not settings.shuffle)
        if settings.shuffle:
            order = np.random.RandomState([self._seed, self.place.epoch, self.place.window]).permutation(len(rows))
            rows = [rows[index] for index in order]
        return [[[examples[index]] for index in row] for row in rows]

    def _read_from(self, place: _Place) -> list[Example | Ids]:
        """Reads once from each open part, and advances `_following`."""
        try:
            own = when_all_finish(self._ahead or in_background(partial(self._read_own_share, place)))
        except MoejaxError as error:
            raise StreamError(str(error)) from error
        shares = sorted(share for message in from_every_process(own) for share in _decoded(message))
        still_open = tuple((share.part, share.used) for share in shares if share.used is not None)
        self._following = self._topped_up(place)._replace(window=self.place.window + 1, open_parts=still_open)
        if not still_open and self._following.next_part == len(self._parts):
            self._following = _Place(place.epoch + 1)
        self._ahead = in_background(partial(self._read_own_share, self._following))
        return [each for share in shares for each in share.sequences]

    def _read_window(self) -> list[Row]:
        """Small parts take several turns to fill it. It never spans two epochs."""
        tokens = _token_count(sequences := self._read_from(self.place))
        while 2 * tokens < self._window_tokens and self._following.epoch == self.place.epoch:
            tokens += _token_count(more := self._read_from(self._following))
            sequences += more
        return self._packed(sequences)

    def next_row(self) -> Row:
        first_epoch = self.place.epoch
        if self._rows is None:
            self._rows = self._read_window()
        while self._used_rows >= len(self._rows):
            if self._following.epoch > first_epoch + 1:
                raise StreamError(f"{self._parts[0][0]} and the files with it have nothing to learn")
            self.place, self._used_rows = self._following, 0
            self._rows = self._read_window()
        self._used_rows += 1
        return self._rows[self._used_rows - 1]

    def close(self) -> None:
        wait([self._ahead] if self._ahead else [])
        self._cursors.clear()


class Streamed(Source):
    """Takes each row from one of its sources, in a fixed pattern that keeps to their weights."""

    def __init__(self, stream: Stream, new_reading: Callable[[], Reading], settings: Training) -> None:
        import grain

        if settings.epochs is not None:
            raise MoejaxError("a stream's length is not known until it has been read, so give steps and not epochs")
        self._reading, self._settings, self._rows_taken = new_reading(), settings, 0
        context = self._reading.context
        self.lengths = row_lengths(min(settings.sequence_length, context), context, context)
        self._layout = replace(layout_for(self._reading, settings, self.lengths), is_packed=settings.packing is True)

        names, weights = zip(*stream._sources(), strict=True)
        files = when_all_finish(in_background(lambda: list(map(files_in, names))))
        sizes = digest([[file.size for file in each] for each in files]).encode()
        if len(set(from_every_process(sizes))) > 1:
            raise MoejaxError("the processes of this job see different files as the data")
        self._files, self._shares = files, [weight / sum(weights) for weight in weights]
        seeds = np.random.RandomState([settings.seed, 2]).randint(2**31, size=len(files)).tolist()
        self._sources = [
            _Rows(Parts(each), seed, new_reading, self.lengths, settings)
            for each, seed in zip(files, seeds, strict=True)
        ]
        numbers = [grain.MapDataset.source([number]).repeat() for number in range(len(files))]
        self._pattern = grain.MapDataset.mix(numbers, self._shares)

    def require_apart_from(self, validation: Data) -> None:
        """Refuses validation files that are also trained on: a folder or a pattern easily takes in too much."""
        stream = Stream(validation) if isinstance(validation, os.PathLike) else stream_of(validation)
        if stream is None and isinstance(validation, str) and in_bucket(validation):
            stream = Stream(validation)
        own = {file.path for each in self._files for file in each}
        held_out = {file.path for names, _ in (stream._sources() if stream else ()) for file in files_in(names)}
        if held_out != own and (both := held_out & own):  # the very same data is no accident
            raise MoejaxError(f"{min(both)} is held out for validation, and is also among the files to train on")

    @cached_property
    def identity(self) -> dict[str, Any]:
        tokenizer = None
        with suppress(MoejaxError):  # a model without one takes only ids
            tokenizer = self._reading.tokenizer_digest()
        data = read_on_first_process(lambda: digest([list(map(identity_of_files, self._files)), self._shares]).encode())
        return {"data": data.decode(), "tokenizer": tokenizer, "context": self.lengths[0]}

    def step_count(self) -> int:
        return self._settings.step_count(size=0)

    def step(self, number: int, model: Decoder) -> Step:
        first, self._rows_taken = self._rows_taken, self._rows_taken + self._settings.per_step
        rows = [self._sources[self._pattern[index]].next_row() for index in range(first, self._rows_taken)]
        batches = self._layout.batches(rows)
        return Step(batches, scored_tokens(batches), {"epoch": max(source.place.epoch for source in self._sources)})

    @property
    def position(self) -> dict[str, Any]:
        sources = [source.position for source in self._sources]
        return {"rows": self._rows_taken, "sources": sources}

    def seek(self, position: dict[str, Any]) -> None:
        try:
            self._rows_taken = int(position["rows"])
            for source, stored in zip(self._sources, position["sources"], strict=False):  # as `allow_mismatch` lets be
                source.seek(stored)
        except (KeyError, TypeError, ValueError):
            raise CheckpointError("the checkpoint's place in the data is damaged") from None

    def close(self) -> None:
        for source in self._sources:
            source.close()
