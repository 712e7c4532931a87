"""Continuous batching: requests join and leave between steps, and prefill takes turns with decoding.

Nothing here depends on the clock, so processes that are given the same requests between the same steps stay in step.
"""

import time
from collections import deque
from collections.abc import Iterator, Set
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from moejax.errors import ContextError, MoejaxError, counted
from moejax.inference.reading import recorded_row
from moejax.inference.reply import Reply, Request, score
from moejax.inference.runner import Runner
from moejax.inference.sampling import NOT_FINITE, Drawn, Sampler
from moejax.inference.seating import Place, Seat, find_place
from moejax.inference.slots import ROW_TOKENS, Slots, rows_of
from moejax.inference.snapshots import likely_branches, snapshots_per_slot, thinned
from moejax.inference.step import SAMPLED, Row, Step, depths_of, row_at
from moejax.model.activations import recording
from moejax.model.steering import refuse_strays
from moejax.text import Tokenizer

MOST_SLOTS = 1024
_DAMAGED = "the model's logits are not finite; its weights may be damaged"


class _Launched(NamedTuple):
    rows: list[Row]
    replies: list[Reply]  # by row
    sampled: list[int | None]
    step: Step
    drawn: Drawn


class Engine:
    """`interactive` shortens prefill steps while others are decoding, and expects chats to go on. Both cost throughput.

    `points` are all those that any request will record.
    """

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer | None,
        end_ids: Set[int],
        slots: int,
        tokens: int,
        interactive: bool = False,
        points: tuple[str, ...] = (),
    ) -> None:
        self._observer = recording(points)
        self.runner, self._tokenizer, self._end_ids, self._interactive = runner, tokenizer, end_ids, interactive
        self.waiting: deque[Reply] = deque()
        self.slot_count, self._tokens, self._steps, self._decoded_last = slots, tokens, 0, True
        # An accelerator is given its next step before this one's tokens are read, or it would idle in between.
        self.look_ahead = runner.device.platform != "cpu"
        self._start_afresh()
        if interactive and (size := self.slots.irreversible_bytes):
            splits = runner.partition.splits
            size = size * snapshots_per_slot(size) // (splits.devices if splits.recurrent_heads else 1)
            runner.partition.require_memory(size, "the room for snapshots of the cache", "use fewer slots")

    def _start_afresh(self) -> None:
        self._launched: deque[_Launched] = deque()
        self.slots = Slots(self.runner, self.slot_count, self._tokens, self._observer)
        self._seats = [Seat(slot, rewinds=not self.slots.irreversible_bytes) for slot in range(self.slot_count)]
        self._sampler = Sampler(self.slots.count, self.runner.model.config.vocabulary_size, self.runner.partition)
        self._prepared: set[tuple[int, ...]] = set()
        self._preparing_seconds = 0.0

    @property
    def running(self) -> list[Reply]:
        return [seat.reply for seat in self._seats if seat.reply and seat.busy]

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    def reply_to(self, request: Request) -> Reply:
        return Reply(request, self._tokenizer, self._end_ids)

    def add(self, reply: Reply) -> None:
        self.waiting += [] if reply.done else [reply]

    def cancel(self, reply: Reply) -> None:
        reply.done = True
        if reply in self.waiting:
            self.waiting.remove(reply)

    def recover(self, error: Exception) -> None:
        """After a step has raised, and may have taken the cache with it. Waiting requests are not affected."""
        for reply in self.running:
            reply.fail(error)
        del self.slots
        self._start_afresh()

    def make_room(self, tokens: int) -> bool:
        """Lets the slots grow to so many tokens, if memory allows. They keep what they hold."""
        if tokens > self.slots.capacity and self.runner.has_memory_for(tokens, self.slot_count):
            with self._untimed():
                self.slots, self._prepared = self.slots.grown(tokens), set()
        return tokens <= self.slots.capacity

    @contextmanager
    def _untimed(self) -> Iterator[None]:
        """Compiling and encoding stay outside the times that replies report."""
        start = time.perf_counter()
        yield
        self._preparing_seconds += time.perf_counter() - start

    def prepare(self, rows: int, tokens: int, depths: int = 0) -> None:
        """Compiles a step."""
        if (shape := (height := self.slots.height(rows, tokens), tokens, depths)) not in self._prepared:
            with self._untimed():
                self.slots.program(height, tokens, depths=depths)
                self._sampler.prepare(height)
            self._prepared.add(shape)

    def warm_up(self) -> None:
        """Compiles all that requests may need, short of media or more experts. Call it before any are added."""
        shapes = [(rows, tokens) for tokens, heights in self.slots.heights.items() for rows in heights]
        for shape in tqdm(shapes, desc="Compiling", unit="shape", leave=False, disable=None):
            self.prepare(*shape)
        self.slots.copy(0, 0)
        if self.slots.irreversible_bytes:
            self.slots.restore(0, self.slots.snapshot(0))
        self._sampler.warm_up()
        next(self.runner.logits(np.zeros((1, self.runner.model.config.hidden_size), np.float32)))

    def _now(self) -> float:
        return time.perf_counter() - self._preparing_seconds

    def step(self) -> None:
        self._steps += 1
        self._grow()
        decoding = [seat for seat in self._seats if self._wants_token(seat)]
        rows = self._prefill_rows(bool(decoding)) if self._decoded_last or not decoding else []
        self._decoded_last = not rows
        if rows:
            self._launch(rows, ROW_TOKENS)
        elif decoding:
            self._launch([self._decode_row(seat) for seat in decoding], 1)
        while len(self._launched) > (self.look_ahead and bool(rows or decoding)):
            self._collect(self._launched.popleft())

    def _grow(self) -> None:
        """A reply that has filled its slot gets a larger one, or ends there as it would at the end of the context."""
        full = [seat for seat in self._seats if self._wants_token(seat) and seat.fed == self.slots.capacity]
        if full and not self.make_room(self.slots.capacity + 1):
            while self._launched:
                self._collect(self._launched.popleft())
            for seat in full:
                if seat.reply and seat.busy:
                    seat.reply.out_of_room = True
                    seat.reply.end(by_itself=False)

    def _wants_token(self, seat: Seat) -> bool:
        return bool(seat.reply and seat.busy and 0 <= seat.fed - len(seat.prompt) < seat.reply.request.max_tokens - 1)

    def _decode_row(self, seat: Seat) -> Row:
        assert seat.reply
        seat.fed += 1
        request = seat.reply.request
        return row_at(seat.slot, seat.fed - 1, [SAMPLED], request.experts_per_token, request.media)

    def _prefill_rows(self, others_wait: bool) -> list[Row]:
        """First come, first served. A request gets its slot only when there is room to feed it."""
        room = self.slots.heights[ROW_TOKENS][-1]
        room = max(1, room // 4) if others_wait and self._interactive else room
        begun = deque(sorted(filter(self._wants_prompt, self._seats), key=lambda seat: seat.last_used))
        rows, filling = list[Row](), list[Seat]()
        while len(rows) < room and (seat := begun.popleft() if begun else self._admit(filling)):
            assert seat.reply
            request, start = seat.reply.request, seat.fed
            seat.fed = min(request.tokens_to_feed, start + (room - len(rows)) * ROW_TOKENS, *seat.marks)
            with self._untimed():
                rows += rows_of(
                    seat.slot, start, seat.prompt[start : seat.fed], request.experts_per_token, request.media
                )
            filling.append(seat)
        return rows

    def _wants_prompt(self, seat: Seat) -> bool:
        return bool(seat.reply and seat.busy and seat.fed < seat.reply.request.tokens_to_feed)

    def _admit(self, filling: list[Seat]) -> Seat | None:
        if not self.waiting or all(seat.busy for seat in self._seats):
            return None
        request = self.waiting[0].request
        if not self.make_room(request.tokens_to_feed):
            needed = f"{counted(self.slot_count, 'slot')} of {request.tokens_to_feed:,} tokens"
            self.waiting.popleft().fail(ContextError(f"the prompt is too long: there is not the memory for {needed}"))
            return None
        if not (place := find_place(self._seats, request, filling)):
            return None
        seat, reply, prompt = place.seat, self.waiting.popleft(), np.array(request.prompt, np.int32)
        self._resume(place)
        seat.reply, seat.prompt, seat.fed, seat.last_used = reply, prompt, place.shared, self._steps
        reply.cached_tokens = place.shared
        if not seat.rewinds:
            marks = place.forks(prompt, request.media, (later.request for later in islice(self.waiting, 1)))
            marks |= likely_branches(prompt, self._end_ids, self.runner.largest_chunk) if self._interactive else set()
            seat.marks = {mark for mark in marks if seat.fed < mark <= request.tokens_to_feed}
        if request.max_tokens:
            self._sampler.begin(seat.slot, request.sampling, prompt, self._end_ids, request.min_tokens)
        reply.times.append(self._now())
        return seat

    def _resume(self, place: Place) -> None:
        seat, source = place.seat, place.source
        if source is not seat:
            self.slots.copy(source.slot, seat.slot)
        if place.shared in source.snapshots:
            self.slots.restore(seat.slot, source.snapshots[place.shared])
        seat.snapshots = {tokens: state for tokens, state in source.snapshots.items() if tokens <= place.shared}

    def _keep_snapshot(self, seat: Seat) -> None:
        seat.marks.remove(seat.fed)
        most = snapshots_per_slot(self.slots.irreversible_bytes)
        seat.snapshots = thinned(
            seat.snapshots | {seat.fed: self.slots.snapshot(seat.slot)}, most, self.runner.largest_chunk
        )

    def _launch(self, rows: list[Row], tokens: int) -> None:
        self.prepare(len(rows), tokens, depths_of(rows))
        seats = [self._seats[row.slot] for row in rows]
        step = self.slots.advance(rows, tokens, self._sampler.latest)
        for seat in seats:
            if seat.fed in seat.marks:
                self._keep_snapshot(seat)
        ends = (row.start + len(row.ids) >= len(seat.prompt) for row, seat in zip(rows, seats, strict=True))
        sampled = [row.slot if end else None for row, end in zip(rows, ends, strict=True)]
        replies = [seat.reply for seat in seats if seat.reply]
        self._launched.append(_Launched(rows, replies, sampled, step, self._sampler(step.logits, sampled)))

    def _collect(self, launched: _Launched) -> None:
        tokens, logprobs = (np.asarray(array).tolist() for array in launched.drawn)
        refuse_strays(launched.step.strays)
        self._score_prompts(launched)
        self._record(launched)
        for index, (reply, token) in enumerate(zip(launched.replies, tokens, strict=False)):
            if reply.done or launched.sampled[index] is None:
                continue
            reply.times.append(self._now())
            if token == NOT_FINITE:
                reply.fail(MoejaxError(_DAMAGED))
            elif (alternatives := reply.request.alternatives) is None:
                reply.add(token, logprobs[index])
            else:
                reply.add(token, logprobs[index], score(np.asarray(launched.step.logits)[index], token, alternatives))

    def _record(self, launched: _Launched) -> None:
        for index, (row, reply) in enumerate(zip(launched.rows, launched.replies, strict=True)):
            if reply.request.record and not reply.done:
                reply.recorded.append(recorded_row(self.runner, launched.step, index, row, reply.request.record))

    def _score_prompts(self, launched: _Launched) -> None:
        wanted = [
            (index, at - row.start, reply, reply.request.prompt[at + 1])
            for index, (row, reply) in enumerate(zip(launched.rows, launched.replies, strict=True))
            if reply.request.score_from is not None and not reply.done
            for at in range(row.start, row.start + len(row.ids))
            if reply.request.score_from <= at + 1 < len(reply.request.prompt)
        ]
        if not wanted:
            return
        rows, places, replies, tokens = zip(*wanted, strict=True)
        blocks = self.runner.logits(np.asarray(launched.step.hidden)[list(rows), list(places)])
        for reply, token, logits in zip(replies, tokens, (row for block in blocks for row in block), strict=True):
            request = reply.request
            if not np.isfinite(logits).all():
                reply.fail(MoejaxError(_DAMAGED))
            elif not reply.done:
                reply.prompt_scores.append(score(logits, token, request.alternatives or 0))
                whole = request.score_from + len(reply.prompt_scores) == len(request.prompt)
                reply.done = whole and not request.max_tokens
