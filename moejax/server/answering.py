"""From the engine's replies to a response, whole or streamed."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from fastapi import Request as Http
from fastapi.responses import Response
from starlette.requests import ClientDisconnect

from moejax.errors import ContextError
from moejax.inference.reply import Reply, Request
from moejax.server.choices import Choice, Json, ReplyFailed, usage
from moejax.server.protocol import Body
from moejax.server.refusals import describe
from moejax.server.service import Service

MakeChoice = Callable[[int, Reply], Choice]


def json_response(body: Json, status: int = 200, headers: Any = None) -> Response:
    """In ASCII, since a model may write an escape for half a surrogate pair."""
    return Response(json.dumps(body), status, headers, "application/json")


def _event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


class Answer:
    """One HTTP request, from the queue to its last byte."""

    def __init__(self, service: Service, http: Http, requests: list[Request], make_choice: MakeChoice) -> None:
        self._service, self._changed = service, asyncio.Event()
        self._replies = service.submit(
            requests, partial(asyncio.get_running_loop().call_soon_threadsafe, self._changed.set)
        )
        self._choices = [make_choice(index, reply) for index, reply in enumerate(self._replies.values())]
        # A message comes only when the client has gone, or when the response is complete.
        self._watch = asyncio.ensure_future(http.receive())
        self._watch.add_done_callback(self._leave)

    def _leave(self, _: object) -> None:
        self._service.cancel(list(self._replies))
        self._changed.set()

    async def _news(self, streaming: bool) -> AsyncGenerator[Json, None]:
        try:
            while open_ := [choice for choice in self._choices if not choice.finished]:
                await self._changed.wait()
                self._changed.clear()
                if self._watch.done():
                    raise ClientDisconnect
                for choice in open_:
                    if (streaming or choice.reply.done) and (news := choice.news(streaming)):
                        yield news
        finally:
            self._watch.cancel()

    def _usage(self, body: Body) -> Json:
        return {"usage": usage(list(self._replies.values()), body.n)}

    async def whole(self, body: Body, head: Json) -> Response:
        choices = sorted([news async for news in self._news(streaming=False)], key=lambda choice: choice["index"])
        return json_response(head | {"choices": choices} | self._usage(body))

    async def events(self, body: Body, head: Json) -> AsyncGenerator[str, None]:
        try:
            async with aclosing(self._news(streaming=True)) as all_news:
                async for news in all_news:
                    so_far = self._usage(body) if body.stream_options.continuous_usage_stats else {}
                    yield _event(head | {"choices": [news]} | so_far)
        except (ReplyFailed, ContextError, ClientDisconnect) as error:
            yield _event(describe(error)[1])
            return
        if body.stream_options.include_usage:
            yield _event(head | {"choices": []} | self._usage(body))
        yield "data: [DONE]\n\n"
