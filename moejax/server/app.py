"""The routes, and starting and stopping the server."""

import asyncio
import ipaddress
import secrets
import signal
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import uvicorn
from fastapi import APIRouter, Depends, FastAPI
from fastapi import Request as Http
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from moejax.api.language_model import Draft, LanguageModel
from moejax.api.prompts import make_request
from moejax.errors import MoejaxError, require_integer
from moejax.inference.reply import Request
from moejax.parallel.job import wait_for_all
from moejax.server.answering import Answer, ChatChoice, Json, MakeChoice, ReplyFailed, TextChoice, json_response
from moejax.server.protocol import (
    LARGEST_BODY,
    LARGEST_BODY_WITH_MEDIA,
    MOST_CHOICES,
    Body,
    ChatBody,
    CompletionBody,
    UnknownModel,
    admitted_origins,
    describe,
    read_body,
    require_permission,
    with_inline_media,
    with_tools_as_text,
)
from moejax.server.service import QueueFull, Service
from moejax.text import Message, Tokenizer
from moejax.text.markers import media_parts

_DECODED_AT_ONCE = 2  # chats with media, since a small file may take a gigabyte to decode
_TOKENS_OF_A_COMPLETION = 16  # OpenAI's default


def _repeated(requests: Sequence[Request], body: Body) -> list[Request]:
    """Repeats each request `n` times, with seeds that count up."""
    if len(requests) * body.n > MOST_CHOICES:
        raise MoejaxError(f"prompts times n must be at most {MOST_CHOICES}")
    seeds = [None if body.seed is None else (body.seed + index) % 2**64 for index in range(body.n)]
    return [replace(each, sampling=replace(each.sampling, seed=seed)) for each in requests for seed in seeds]


def _head(body: Body, model: str) -> Json:
    """What a response, or each event of a stream, begins with."""
    prefix, kind = "cmpl", "text_completion"
    if isinstance(body, ChatBody):
        prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def make_app(
    service: Service,
    tokenizer: Tokenizer,
    names: Sequence[str],
    api_key: str | None,
    sizing: Mapping[str, Any] | None = None,
) -> FastAPI:
    """`names` are those of the service's models. `sizing` has keywords of `prepare`."""
    runner = service.engine.runner
    readers = [replace(reader, tokens_of_raw_text=_TOKENS_OF_A_COMPLETION) for reader in service.readers]
    largest_chat = LARGEST_BODY_WITH_MEDIA if runner.model.config.rope_sections else LARGEST_BODY
    card = {"object": "model", "created": int(time.time()), "owned_by": "moejax", "max_model_len": runner.limit}
    cards = [{"id": name} | card | ({"parent": names[0]} if number else {}) for number, name in enumerate(names)]

    def number_of(name: str) -> int:
        if name not in names:
            raise UnknownModel(f"there is no model {name!r:.80} here, but only {', '.join(names)}")
        return names.index(name)

    async def permitted(http: Http) -> None:
        require_permission(http, api_key)

    async def refuse(_: Http, error: Exception) -> Response:
        status, body = describe(error)
        headers = {"Retry-After": "1"} if isinstance(error, QueueFull) else getattr(error, "headers", None)
        return json_response(body, status, headers)

    handlers: Any = dict.fromkeys([HTTPException, MoejaxError, ReplyFailed, ClientDisconnect, Exception], refuse)
    app = FastAPI(openapi_url=None, exception_handlers=handlers)
    app.add_middleware(
        CORSMiddleware,
        allow_origin_regex=admitted_origins(api_key),
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["Retry-After"],
    )
    routes = APIRouter(prefix="/v1", dependencies=[Depends(permitted)])

    decoding = asyncio.Semaphore(_DECODED_AT_ONCE)

    async def checked(body: Body, prompts: Sequence[Any], **settings: Any) -> list[Request]:
        model = number_of(body.model) if len(names) > 1 else 0  # with no choice, clients may send any name
        service.require_room(1)  # before the work of tokenizing
        make = partial(make_request, readers[model], **body.settings(), **settings)
        async with decoding if isinstance(body, ChatBody) and media_parts(prompts[0]) else nullcontext():
            return await asyncio.to_thread(lambda: [replace(make(prompt), model=model) for prompt in prompts])

    async def respond(http: Http, body: Body, requests: list[Request], make_choice: MakeChoice) -> Response:
        head = _head(body, names[requests[0].model])
        answer = Answer(service, http, _repeated(requests, body), make_choice)
        if body.stream:
            return StreamingResponse(answer.events(body, head), 200, {"Cache-Control": "no-cache"}, "text/event-stream")
        return await answer.whole(body, head)

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"} | service.load

    @routes.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": cards}

    @routes.get("/models/{model:path}")
    async def model(model: str) -> Json:
        return cards[number_of(model)]

    @routes.post("/completions")
    async def completions(http: Http) -> Response:
        body = await read_body(http, CompletionBody)
        scoring = {"alternatives": body.logprobs, "score_from": 1 if body.echo and body.logprobs is not None else None}
        requests = await checked(body, body.prompts)
        make_choice = partial(TextChoice, tokenizer=tokenizer, echo=body.echo)
        return await respond(http, body, [replace(request, **scoring) for request in requests], make_choice)  # type: ignore[arg-type]

    @routes.post("/chat/completions")
    async def chat_completions(http: Http) -> Response:
        body = await read_body(http, ChatBody, largest_chat)
        tools = body.offered_tools
        messages: Sequence[Message] = list(map(with_inline_media, body.messages))
        if as_text := bool(tools) and not await asyncio.to_thread(lambda: tokenizer._template.takes_tools):
            messages = with_tools_as_text(messages, tools)
        (request,) = await checked(body, [messages], tools=None if as_text else tools, **sizing or {})
        alternatives = body.top_logprobs if body.logprobs or body.top_logprobs else None
        request = replace(request, tools=tools, alternatives=alternatives)
        most_calls = runner.limit if body.parallel_tool_calls else 1
        make_choice = partial(ChatChoice, tokenizer=tokenizer, most_calls=most_calls)
        return await respond(http, body, [request], make_choice)

    app.include_router(routes)
    return app


# Starting and stopping: the socket, the engine's thread and uvicorn.

_FIRST_SLOT_TOKENS = 4096  # the cache begins with so many for each slot, and grows when requests need more
_SECONDS_TO_FINISH = 5  # for replies under way, once the server is told to stop


def listen(host: str, port: int, api_key: str | None, no_api_key: bool = False) -> socket.socket | None:
    """Call this before loading the model, so that a port in use is found at once. In a job, only process 0 listens."""
    require_integer("the port", port, 0, 65535)
    if api_key is not None and not api_key.strip():
        raise MoejaxError("the API key is empty")
    if jax.process_index():
        return None
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        *_, address = socket.getaddrinfo(host or None, port, family, socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        if not (api_key or no_api_key or ipaddress.ip_address(address[0]).is_loopback):
            advice = "give --api-key, or --no-api-key if that is meant"
            raise MoejaxError(f"anyone who can reach {address[0]} could use this server; {advice}")
        return socket.create_server(address, family=family)
    except OSError as error:
        raise MoejaxError(f"cannot listen on {host}:{port}: {error.strerror}") from None


def make_service(
    lm: LanguageModel, slots: int, max_queue: int, draft: Draft = "auto", adapted: Sequence[LanguageModel] = ()
) -> Service:
    require_integer("the queue's length", max_queue, 0, 1 << 16)
    tokens = max(lm.context or 0, _FIRST_SLOT_TOKENS) + (slots - 1) * _FIRST_SLOT_TOKENS
    engine = lm._session(draft=draft).engine(
        slots, tokens, interactive=True, adapted=[each._runner() for each in adapted]
    )
    return Service(engine, list(map(LanguageModel._reader, [lm, *adapted], engine.runners)), max_queue)


def serve(
    models: Mapping[str, LanguageModel],
    listener: socket.socket | None,
    api_key: str | None,
    slots: int,
    max_queue: int,
    sizing: Mapping[str, Any],
    draft: Draft = "auto",
) -> None:
    """Serves until SIGINT or SIGTERM. In a job, every process calls this.

    The `models` after the first are that one with adapters. `sizing` has keywords of `prepare`.
    """
    lm, *adapted = models.values()
    tokenizer, service = lm.tokenizer, make_service(lm, slots, max_queue, draft, adapted)
    service.engine.warm_up()
    wait_for_all()
    if not listener:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to all, and process 0 says when to end
        return service.run()
    app = make_app(service, tokenizer, list(models), api_key, sizing)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_SECONDS_TO_FINISH))
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises them again, which would skip telling the others
        signal.signal(number, server.handle_exit)
    host, port = listener.getsockname()[:2]
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    room = f"{slots} slots of up to {service.engine.runner.limit:,} tokens"
    print(f"Serving {', '.join(models)} at {address}: {room}", file=sys.stderr)
    with ThreadPoolExecutor(1, "moejax-engine") as thread:
        engine = thread.submit(service.run)
        engine.add_done_callback(lambda _: setattr(server, "should_exit", True))
        try:
            server.run([listener])
        finally:
            service.stop()
    engine.result()
