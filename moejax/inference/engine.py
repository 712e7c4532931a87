"""Continuous batching: requests join and leave between steps, and prefill takes turns with decoding.

Nothing here depends on the clock, so processes that are given the same requests between the same steps stay in step.
"""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from moejax.decoder.routing_hooks import refuse_invalid_ids
from moejax.errors import ContextError, MoejaxError
from moejax.inference.drafts import Drafter, DraftStep, Fed, MakeDrafter
from moejax.inference.full_pass import recorded_row
from moejax.inference.kv_cache import ROW_TOKENS, KVCache, rows_of
from moejax.inference.pages import pages_for
from moejax.inference.reply import Reply, Request, score
from moejax.inference.runner import Runner
from moejax.inference.sampling import NOT_FINITE, Allowed, Sampled, Sampler, rows_at
from moejax.inference.scheduler import (
    Assignment,
    Slot,
    assign_slot,
    fewest_worth_copying,
    likely_branches,
    snapshots_per_slot,
    thinned,
)
from moejax.inference.step import SAMPLED, Row, Step, depths_of, row_at
from moejax.nn.points import Places
from moejax.progress import progress
from moejax.text import Tokenizer

MOST_SLOTS = 1024
_DAMAGED = "the model's logits are not finite; its weights may be damaged"


class _Launched(NamedTuple):
    rows: Sequence[Row]
    replies: list[Reply]  # by row
    takers: list[Reply | None]  # of the token that each row gives
    step: Step
    result: Sampled


def _allowed_tokens(replies: Sequence[Reply | None]) -> Allowed:
    return [reply.allowed_tokens() if reply else None for reply in replies]


class Engine:
    """`interactive` shortens prefill steps while others are decoding, and expects chats to go on. Both cost throughput.

    The cache begins with room for so many `tokens` in all. `places` are all those at which any request will record.
    The `adapted` models are the runner's with other adapters. They share its slots and pages, and take turns with it.
    """

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer | None,
        end_ids: Set[int],
        slot_count: int,
        tokens: int,
        interactive: bool = False,
        places: Places = (),
        make_drafter: MakeDrafter | None = None,
        adapted: Sequence[Runner] = (),
    ) -> None:
        self.runners, self._last_decoded = [runner, *adapted], 0
        self._places, self._make_drafter = places, make_drafter
        self.runner, self._tokenizer, self._end_ids, self._interactive = runner, tokenizer, end_ids, interactive
        self.waiting: deque[Reply] = deque()
        self.slot_count, self._tokens, self._steps, self._decoded_last = slot_count, tokens, 0, True
        # An accelerator is given its next step before this one's tokens are read, or it would idle in between.
        # But a draft follows from those tokens.
        self.look_ahead = runner.device.platform != "cpu" and make_drafter is None
        self._start_afresh()
        if interactive and (size := self.cache.irreversible_bytes):
            splits = runner.partition.splits
            size = size * snapshots_per_slot(size) // (splits.devices if splits.recurrent_heads else 1)
            runner.partition.require_memory(size, "the room for snapshots of the cache", "use fewer slots")

    def _start_afresh(self) -> None:
        self._launched: deque[_Launched] = deque()
        self.cache = KVCache(self.runner, self.slot_count, self._tokens, self._places)
        self._slots = [Slot(index, rewinds=not self.cache.irreversible_bytes) for index in range(self.slot_count)]
        self._sampler = Sampler(self.cache.count, self.runner.model.config.vocabulary_size, self.runner.partition)
        self._drafter = self._make_drafter(self.runner, self.slot_count) if self._make_drafter else None
        self._prepared: set[tuple[object, ...]] = set()
        self._preparing_seconds = 0.0

    @property
    def running(self) -> list[Reply]:
        return [slot.reply for slot in self._slots if slot.reply and slot.busy]

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    def reply_to(self, request: Request) -> Reply:
        return Reply(request, self._tokenizer, self._end_ids)

    def add(self, reply: Reply) -> None:
        if not reply.done:
            self.waiting.append(reply)

    def cancel(self, reply: Reply) -> None:
        reply.done = True
        if reply in self.waiting:
            self.waiting.remove(reply)

    def recover(self, error: Exception) -> None:
        """Restarts after a step has raised, which may have destroyed the cache. Waiting requests are not affected."""
        for reply in self.running:
            reply.fail(error)
        del self.cache, self._drafter
        self._start_afresh()

    def expect(self, request: Request) -> None:
        """With a single slot: grows the cache now, and not in the middle of the reply."""
        stop = min(request.tokens_to_reserve, self.runner.limit)
        if stop > self.cache.capacity:
            self.cache.grow(0, 0, stop)

    def _make_room(self, slot: Slot, start: int, stop: int) -> bool:
        """Idle slots give up their pages before the cache grows, unless their chats may go on."""
        pages = self.cache.pages
        while not self.cache.reserve(slot.index, start, stop):
            neighbours = (each for each in self._slots if pages.pool_of(each.index) == pages.pool_of(slot.index))
            idle = [each for each in neighbours if each is not slot and not each.busy and pages.room(each.index)]
            with self._untimed():
                has_grown = (self._interactive or not idle) and self.cache.grow(slot.index, start, stop)
            if not has_grown:
                held = sum(pages_for(pages.room(each.index)) for each in idle)
                if not idle or not self.cache.could_add(pages.shortage(slot.index, start, stop) - held):
                    return False
                self._empty(min(idle, key=lambda each: each.last_used))
        return True

    def _empty(self, slot: Slot) -> None:
        self.cache.release(slot.index)
        slot.reply, slot.fed, slot.snapshots = None, 0, {}

    @contextmanager
    def _untimed(self) -> Iterator[None]:
        """Compiling and encoding stay outside the times that replies report."""
        start = time.perf_counter()
        yield
        self._preparing_seconds += time.perf_counter() - start

    def prepare(self, rows: int, tokens: int, depths: int = 0, has_drafts: bool = False) -> None:
        """Compiles a step."""
        height = self.cache.height(rows, tokens)
        shape = self.cache.runner, self.cache.capacity, height, tokens, depths, has_drafts
        if shape not in self._prepared:
            with self._untimed():
                self.cache.program(height, tokens, depths=depths, has_drafts=has_drafts)
                if not has_drafts:
                    self._sampler.prepare(height)
            self._prepared.add(shape)

    def _rehearse_drafts(self, height: int) -> None:
        """Takes a step with no tokens, which also compiles all that follows a step with drafts."""
        idle = [Row(0, 0, [])] * height
        step = self.cache.advance(idle, self.cache.draft_tokens, has_drafts=True)
        self.cache.keep(idle, step)
        for sequences in self.cache.heights[1]:
            rows_at(step.logits, [], sequences)

    def warm_up(self) -> None:
        """Compiles all that requests may need, short of media or more experts. Call it before any are added."""
        heights = self.cache.heights
        work = [partial(self.prepare, rows, tokens) for tokens in (1, ROW_TOKENS) for rows in heights[tokens]]
        if self._drafter:
            work += [partial(self._rehearse_drafts, height) for height in heights[self.cache.draft_tokens]]
            work.append(partial(self._drafter.warm_up, self.cache))
        for runner in self.runners:
            self.cache.runner = runner
            for prepare in progress(work, desc="Compiling", unit="shape"):
                prepare()
            next(runner.logits(np.zeros((1, runner.model.config._residual_width), np.float32)))
        self.cache.warm_up()
        self._sampler.warm_up({*heights[1], *heights[ROW_TOKENS]})

    def _now(self) -> float:
        return time.perf_counter() - self._preparing_seconds - (self._drafter.preparing_seconds if self._drafter else 0)

    def step(self) -> None:
        self._steps += 1
        decoding = self._ready_to_decode()
        rows = self._prefill_rows(bool(decoding)) if self._decoded_last or not decoding else []
        decoding = [slot for slot in decoding if slot.busy]  # admitting a request may have collected a last token
        self._decoded_last = not rows
        if rows:
            self.cache.runner = self.runners[self._slots[rows[0].slot].model]
            self._launch(rows, ROW_TOKENS)
        elif decoding:
            self._decode(decoding)
        left_running = 1 if self.look_ahead and (rows or decoding) else 0
        while len(self._launched) > left_running:
            self._collect(self._launched.popleft())

    def _decode(self, ready: list[Slot]) -> None:
        """Decodes the ready slots of the model whose turn it is."""
        models = sorted({slot.model for slot in ready})
        model = self._last_decoded = next((each for each in models if each > self._last_decoded), models[0])
        self.cache.runner, slots = self.runners[model], [slot for slot in ready if slot.model == model]
        if self._drafter and (drafts := self._drafter.propose(slots, self.cache)):
            self._decode_with_drafts(self._drafter, dict(zip(slots, drafts, strict=True)))
        else:
            self._launch([self._decode_row(slot) for slot in slots], 1)

    def _ready_to_decode(self) -> list[Slot]:
        """A reply that finds no page waits for one. If all wait, the longest ends, as at the end of the context."""
        wanting = [slot for slot in self._slots if self._wants_token(slot)]
        ready = [slot for slot in wanting if self._make_room(slot, slot.fed, slot.fed + 1)]
        if wanting and len(wanting) == len(self.running) and not ready:
            self._collect_all()
            longest = max(wanting, key=lambda slot: slot.fed)
            if longest.reply and all(slot.busy for slot in wanting):
                longest.reply.out_of_room = True
                longest.reply.end(by_itself=False)
        return ready

    def _collect_all(self) -> None:
        while self._launched:
            self._collect(self._launched.popleft())

    def _wants_token(self, slot: Slot) -> bool:
        return bool(slot.reply and slot.busy and 0 <= slot.fed - len(slot.prompt) < slot.reply.request.max_tokens - 1)

    def _decode_row(self, slot: Slot) -> Row:
        assert slot.reply
        slot.fed += 1
        request = slot.reply.request
        return row_at(slot.index, slot.fed - 1, [SAMPLED], request.experts_per_token, request.media)

    def _prefill_rows(self, others_wait: bool) -> list[Row]:
        """First come, first served. A request gets its slot only when there is room to feed it."""
        room = self.cache.heights[ROW_TOKENS][-1] * (self.runner.longest_pass // self.runner.largest_chunk)
        room = max(1, room // 4) if others_wait and self._interactive else room
        begun = deque(sorted(filter(self._wants_prompt, self._slots), key=lambda slot: slot.last_used))
        begun = deque(slot for slot in begun if slot.model == begun[0].model)
        rows, filling = list[Row](), list[Slot]()
        while len(rows) < room and (slot := begun.popleft() if begun else self._admit(filling)):
            assert slot.reply
            request, start = slot.reply.request, slot.fed
            slot.fed = min(request.tokens_to_feed, start + (room - len(rows)) * ROW_TOKENS, *slot.snapshot_points)
            with self._untimed():
                rows += rows_of(
                    slot.index, start, slot.prompt[start : slot.fed], request.experts_per_token, request.media
                )
            filling.append(slot)
        return rows

    def _wants_prompt(self, slot: Slot) -> bool:
        return bool(slot.reply and slot.busy and slot.fed < slot.reply.request.tokens_to_feed)

    def _admit(self, filling: list[Slot]) -> Slot | None:
        if not self.waiting or all(slot.busy for slot in self._slots):
            return None
        request = self.waiting[0].request
        if filling and request.model != filling[0].model:  # a step is of one model
            return None
        fewest = fewest_worth_copying(self.runner.limit)
        if not (assignment := assign_slot(self._slots, request, filling, fewest)):
            return None
        slot, reply = assignment.slot, self.waiting[0]
        self._resume(assignment)
        reply.recorded = [self._recorded_prefix(assignment)] if request.record and assignment.shared else []
        if not self._make_room(slot, assignment.shared, request.tokens_to_feed):
            if assignment.source is slot:
                slot.fed = assignment.shared
            else:
                self._empty(slot)
            if not self.running:  # or else it waits for their pages
                problem = f"the prompt is too long: there is not the memory for {request.tokens_to_feed:,} tokens"
                self.waiting.popleft().fail(ContextError(problem))
            return None
        self.waiting.popleft()
        slot.take(reply, assignment.shared, self._steps)
        prompt, reply.cached_tokens = slot.prompt, assignment.shared
        if not slot.rewinds:
            snapshot_points = assignment.forks(
                prompt, request.media, (later.request for later in islice(self.waiting, 1)), fewest
            )
            if self._interactive:
                snapshot_points |= likely_branches(prompt, self._end_ids, self.runner.longest_pass)
            slot.snapshot_points = {point for point in snapshot_points if slot.fed < point <= request.tokens_to_feed}
        if request.max_tokens:
            self._sampler.begin(
                slot.index, request.sampling, prompt, self._end_ids, request.min_tokens, request.logit_bias
            )
        reply.times.append(self._now())
        return slot

    def _resume(self, assignment: Assignment) -> None:
        slot, source = assignment.slot, assignment.source
        self.cache.share(source.index, slot.index, assignment.shared)
        if self._drafter:
            self._drafter.begin(slot, source)
        if assignment.shared in source.snapshots:
            self.cache.restore(slot.index, source.snapshots[assignment.shared])
        slot.snapshots = {tokens: state for tokens, state in source.snapshots.items() if tokens <= assignment.shared}

    def _recorded_prefix(self, assignment: Assignment) -> Any:
        """What the source recorded of the tokens that need not be fed again."""
        assert assignment.source.reply
        self._collect_all()
        pieces = assignment.source.reply.recorded
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: assignment.shared].copy(), *pieces)

    def _keep_snapshot(self, slot: Slot) -> None:
        slot.snapshot_points.remove(slot.fed)
        most = snapshots_per_slot(self.cache.irreversible_bytes)
        slot.snapshots = thinned(
            slot.snapshots | {slot.fed: self.cache.snapshot(slot.index)}, most, self.runner.longest_pass
        )

    def _launch(self, rows: list[Row], tokens: int) -> None:
        by_step = self.cache.in_steps(rows, tokens)
        for own in by_step:
            self.prepare(len(own), tokens, depths_of(own))
        steps = self.cache.advance_all(rows, tokens, self._sampler.latest)
        for slot in (self._slots[row.slot] for row in rows):
            if slot.fed in slot.snapshot_points:
                self._keep_snapshot(slot)
        if any(reply.request.grammar is not None for reply in self.running):
            self._collect_all()  # what may come next follows from the last token. The device has work meanwhile
        for own, step in zip(by_step, steps, strict=True):
            slots = [self._slots[row.slot] for row in own]
            ends = (row.start + len(row.ids) >= len(slot.prompt) for row, slot in zip(own, slots, strict=True))
            sampled = [row.slot if end else None for row, end in zip(own, ends, strict=True)]
            replies = [slot.reply for slot in slots if slot.reply]
            kept = step._replace(states=())  # or a cache that grows could not free its old pages
            takers = [None if slot is None else reply for slot, reply in zip(sampled, replies, strict=True)]
            result = self._sampler(step.logits, sampled, _allowed_tokens(takers))
            self._launched.append(_Launched(own, replies, takers, kept, result))

    def _collect(self, launched: _Launched) -> None:
        refuse_invalid_ids(launched.step.invalid_ids)
        self._score_prompts(launched)
        self._record(launched.rows, launched.replies, launched.step)
        self._add_tokens(launched.takers, launched.result, launched.step.logits)
        if self._drafter:
            self._drafter.follow(Fed(launched.rows, [self._slots[row.slot] for row in launched.rows], launched.step))

    def _add_tokens(self, replies: Sequence[Reply | None], sampled: Sampled, logits: Array) -> list[int]:
        """Adds each row's sampled token to that row's reply, if it has one."""
        tokens, logprobs, log_totals = map(np.asarray, sampled)
        for index, (reply, token) in enumerate(zip(replies, tokens.tolist(), strict=False)):
            if reply is None or reply.done:
                continue
            reply.times.append(self._now())
            if token == NOT_FINITE:
                reply.fail(MoejaxError(_DAMAGED))
            elif (alternatives := reply.request.alternatives) is None:
                reply.add(token, float(logprobs[index]))
            else:
                scored = score(np.asarray(logits)[index], log_totals[index], token, alternatives)
                reply.add(token, float(logprobs[index]), scored)
        return tokens.tolist()

    def _record(self, rows: Sequence[Row], replies: Sequence[Reply | None], step: Step) -> None:
        for index, (row, reply) in enumerate(zip(rows, replies, strict=True)):
            if reply and reply.request.record:
                reply.recorded.append(recorded_row(self.runner, step, index, row, reply.request.record))

    def _decode_with_drafts(self, drafter: Drafter, drafts: Mapping[Slot, Sequence[int]]) -> None:
        plan, height = DraftStep(drafts, self.cache.draft_tokens), self.cache.height(len(drafts), 1)
        self.prepare(len(plan.rows), self.cache.draft_tokens, has_drafts=True)
        step = self.cache.advance(plan.rows, self.cache.draft_tokens, has_drafts=True)
        refuse_invalid_ids(step.invalid_ids)

        def sample(slots: Sequence[Slot], rows: Sequence[int]) -> list[int]:
            logits, replies = rows_at(step.logits, rows, height), [slot.reply for slot in slots]
            sampled = self._sampler(logits, [slot.index for slot in slots], _allowed_tokens(replies))
            return self._add_tokens(replies, sampled, logits)

        kept = plan.accept(sample, drafter)
        self.cache.keep(kept, step)
        self._record(kept, [slot.reply for slot in plan.slots], step)
        drafter.follow(Fed(kept, plan.slots, step))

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
        hidden = np.asarray(launched.step.hidden)[list(rows), list(places)]
        blocks = self.runners[replies[0].request.model].logits(hidden)
        by_row = (row for block in blocks for row in zip(*block, strict=True))
        for reply, token, (logits, log_total) in zip(replies, tokens, by_row, strict=True):
            request = reply.request
            if not np.isfinite(logits).all():
                reply.fail(MoejaxError(_DAMAGED))
            elif not reply.done:
                reply.prompt_scores.append(score(logits, log_total, token, request.alternatives or 0))
                whole = request.score_from + len(reply.prompt_scores) == len(request.prompt)
                reply.done = whole and not request.max_tokens
