"""Driving the engine from one thread: for a reply as it is made, or for many at once."""

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import replace
from itertools import pairwise

import numpy as np

from moejax.errors import MoejaxError, require_integer
from moejax.inference.drafts import MakeDrafter
from moejax.inference.engine import MOST_SLOTS, Engine
from moejax.inference.full_pass import trace_of_reply
from moejax.inference.pages import pages_for
from moejax.inference.reply import Completion, Reply, Request
from moejax.inference.runner import Runner, bucket
from moejax.kernels.attention import PAGE_TOKENS
from moejax.nn.points import Places, in_order
from moejax.progress import progress
from moejax.text import Tokenizer

DEFAULT_SLOTS = 16


class Generation(Iterator[str]):
    """An iterator over a reply's text, as `stream` returns it."""

    def __init__(self, reply: Reply, steps: Iterator[None], complete: Callable[[Reply], Completion]) -> None:
        self._reply, self._steps, self._complete, self._given = reply, steps, complete, 0

    def __next__(self) -> str:
        while self._given == len(self._reply.pieces):
            next(self._steps)
        self._given += 1
        return self._reply.pieces[self._given - 1]

    def finish(self) -> Completion:
        """Generates whatever is left, and returns the `Completion`."""
        for _ in self:
            pass
        if not self._reply.done:
            raise MoejaxError("this generation was interrupted, and cannot go on")
        return self._complete(self._reply)


class Session:
    """With `keep`, the engine lasts from one stream to the next, and a chat's turn feeds only what is new."""

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer | None,
        end_ids: Set[int],
        keep: bool = False,
        make_drafter: MakeDrafter | None = None,
    ) -> None:
        self.runner, self._text, self._keep, self._make_drafter = runner, (tokenizer, end_ids), keep, make_drafter
        self._spare: Engine | None = None

    def engine(
        self, slots: int, tokens: int, interactive: bool = False, places: Places = (), adapted: Sequence[Runner] = ()
    ) -> Engine:
        require_integer("the number of sequences at a time", slots, 1, MOST_SLOTS)
        return Engine(self.runner, *self._text, slots, tokens, interactive, places, self._make_drafter, adapted)

    def stream(self, request: Request) -> Generation:
        reply = Reply(request, *self._text)
        return Generation(reply, self._steps(reply), self.completion)

    def completion(self, reply: Reply) -> Completion:
        done = reply.completion()
        if not reply.request.record:
            return done
        tokenizer = self._text[0]
        return replace(done, trace=trace_of_reply(self.runner, reply, (lambda: tokenizer) if tokenizer else None))

    def _steps(self, reply: Reply) -> Iterator[None]:
        if reply.done:
            return
        room = reply.request.tokens_to_reserve
        engine, self._spare = self._spare or self.engine(1, room, self._keep, reply.request.record), None
        engine.expect(reply.request)
        engine.prepare(1, 1)  # so that between tokens only drafts and a growing cache compile anything
        engine.add(reply)
        while not reply.done:
            engine.step()
            if reply.error:
                raise reply.error
            yield
        self._spare = engine if self._keep else None

    def answer(self, requests: Sequence[Request], slots: int, label: str) -> list[Reply]:
        """Replies that outgrow the memory of so many slots are made again, from the same seeds, with fewer."""
        require_integer("batch_size", slots, 1, MOST_SLOTS)
        seeds = np.random.default_rng(self.runner.partition.random_seed()).integers(2**63, size=len(requests)).tolist()
        replies = [Reply(_seeded(request, seed), *self._text) for request, seed in zip(requests, seeds, strict=True)]
        while open_ := [reply for reply in replies if not reply.done]:
            slots = min(slots, bucket(len(open_), 1))
            self._run(open_, slots, label)
            if slots := slots // 2:
                replies = [Reply(reply.request, *self._text) if reply.out_of_room else reply for reply in replies]
        return replies

    def _run(self, replies: Sequence[Reply], slots: int, label: str) -> None:
        """Runs the replies in the order of their prompts, which brings those with a common prefix together."""
        places = in_order(place for reply in replies for place in reply.request.record)
        by_prompt = sorted(replies, key=lambda reply: reply.request.prompt)
        engine = self.engine(slots, _tokens_to_reserve([reply.request for reply in by_prompt], slots), places=places)
        for reply in by_prompt:
            engine.add(reply)
        with progress(total=len(replies), desc=label, unit="prompt") as bar:
            while not engine.idle:
                engine.step()
                bar.update(len(replies) - len(engine.waiting) - len(engine.running) - bar.n)
        for reply in replies:
            if reply.error:
                raise reply.error


def _tokens_to_reserve(requests: Sequence[Request], slots: int) -> int:
    """Room for the largest requests that may run together. Consecutive equal prompts share their pages."""
    own = [pages_for(requests[0].tokens_to_reserve)]
    for before, request in pairwise(requests):
        shared = max(0, request.tokens_to_feed - 1) // PAGE_TOKENS if before.prompt == request.prompt else 0
        own.append(pages_for(request.tokens_to_reserve) - shared)
    return PAGE_TOKENS * sum(sorted(own)[-slots:])


def samples_of(request: Request, count: int) -> list[Request]:
    """Copies the request. The first copy keeps its seed, from which the others' independent seeds are derived."""
    if (seed := request.sampling.seed) is None:
        return [request] * count
    seeds = np.random.SeedSequence(seed).spawn(1)[0].generate_state(count - 1, np.uint64).tolist()
    return [request, *(replace(request, sampling=replace(request.sampling, seed=own)) for own in seeds)]


def _seeded(request: Request, seed: int) -> Request:
    if request.sampling.seed is not None or not request.max_tokens:
        return request
    return replace(request, sampling=replace(request.sampling, seed=seed))
