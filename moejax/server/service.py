"""The engine's thread. In a job, process 0 tells the others before each step what has arrived and what has left."""

import json
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from io import BytesIO
from itertools import count
from typing import Any

import jax
import numpy as np

from moejax.api.prompts import Reader
from moejax.errors import MoejaxError
from moejax.inference.engine import Engine
from moejax.inference.reply import Reply, Request
from moejax.inference.sampling import Sampling
from moejax.media.layout import Inputs, Media
from moejax.parallel.job import IDLE_SECONDS, from_first_process

_log = logging.getLogger("moejax")
_MOST_MEDIA_BYTES = 2 << 30  # decoded, in all open requests: 350,000 tokens of images


class QueueFull(MoejaxError):
    pass


class Service:
    def __init__(self, engine: Engine, readers: Sequence[Reader], max_queue: int) -> None:
        """Each of the engine's models has a reader."""
        self.engine, self.readers, self._max_queue = engine, readers, max_queue
        self._changed, self._numbers = threading.Condition(), count()
        self._open: dict[int, tuple[Reply, Callable[[], object]]] = {}
        self._arrived: list[int] = []
        self._left: list[int] = []
        self._stopping = False

    @property
    def load(self) -> dict[str, int]:
        running = len(self.engine.running)
        return {"running": running, "waiting": max(0, len(self._open) - running)}

    def require_room(self, replies: int) -> None:
        if self._stopping or len(self._open) + replies > self.engine.slot_count + self._max_queue:
            raise QueueFull(f"the queue holds at most {self._max_queue:,} replies, and is full; try again later")

    def submit(self, requests: Sequence[Request], wake: Callable[[], object]) -> dict[int, Reply]:
        """`wake` is called from the engine's thread whenever the replies may have grown."""
        with self._changed:
            self.require_room(len(requests))
            held = {reply.request.media for reply, _ in self._open.values() if reply.request.media}
            if any(each.media for each in requests) and sum(media.size for media in held) > _MOST_MEDIA_BYTES:
                raise QueueFull(f"the queue holds over {_MOST_MEDIA_BYTES >> 30} GiB of media; try again later")
            replies = {next(self._numbers): self.engine.reply_to(request) for request in requests}
            self._open |= {number: (reply, wake) for number, reply in replies.items()}
            self._arrived += replies
            self._changed.notify()
        return replies

    def cancel(self, numbers: Sequence[int]) -> None:
        with self._changed:
            self._left += [number for number in numbers if number in self._open]

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()

    def run(self) -> None:
        """Steps the engine until the service is stopped. Every process of a job calls this."""
        try:
            while self._take_news():
                self._step()
        finally:
            self.stop()
            for reply, _ in self._open.values():
                reply.fail(RuntimeError("the server is stopping"))
            self._report(list(self._open))

    def _take_news(self) -> bool:
        with self._changed:
            if jax.process_index() == 0 and not self._open and not self._stopping:
                self._changed.wait(IDLE_SECONDS)
            arrived, left, stopping = self._arrived, self._left, self._stopping
            self._arrived, self._left = [], []
        if jax.process_count() > 1:
            arrived, left, stopping = self._shared(arrived, left, stopping)
        for number in arrived:
            self.engine.add(self._open[number][0])
        for number in left:
            if number in self._open:
                self.engine.cancel(self._open[number][0])
        return not stopping

    def _shared(self, arrived: list[int], left: list[int], stopping: bool) -> tuple[list[int], list[int], bool]:
        own = {number: self._open[number][0].request for number in arrived}
        model_of = {request.media: request.model for request in own.values() if request.media}
        media = list(model_of)
        plain = [
            (number, asdict(replace(request, media=None)) | {"media": request.media and media.index(request.media)})
            for number, request in own.items()
        ]
        news = from_first_process(json.dumps([plain, list(model_of.values()), left, stopping]).encode())
        requests, models, left, stopping = json.loads(news)
        shared = [self._shared_media(media[index] if media else None, model) for index, model in enumerate(models)]
        for number, fields in requests if jax.process_index() else ():
            fields["media"] = None if fields["media"] is None else shared[fields["media"]]
            request = Request(**fields | {"sampling": Sampling(**fields["sampling"])})
            self._open[number] = self.engine.reply_to(request), lambda: None
        return [number for number, _ in requests], left, stopping

    def _shared_media(self, own: Media | None, model: int) -> Media | None:
        """Broadcasts process 0's media. Each process encodes them for itself."""
        arrays: Any = own.inputs._arrays if own else {}
        np.savez(buffer := BytesIO(), **arrays)
        data = from_first_process(buffer.getvalue())
        return own or self.readers[model].tokens(Inputs(**np.load(BytesIO(data), allow_pickle=False)))[1]

    def _step(self) -> None:
        try:
            self.engine.step()
        except Exception as error:
            if jax.process_count() > 1:  # the others may not have failed, and could not be caught up with
                raise
            _log.exception("a step failed, and with it the requests that were running")
            self.engine.recover(RuntimeError(f"a step failed with {type(error).__name__}; see the server's log"))
        with self._changed:
            self._report([number for number in self._open if number not in self._arrived])

    def _report(self, numbers: list[int]) -> None:
        wakes = set()
        for number in numbers:
            reply, wake = self._open[number]
            if reply.times or reply.done:
                wakes.add(wake)
            if reply.done:
                del self._open[number]
        for wake in wakes:
            wake()
