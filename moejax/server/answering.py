"""From the engine's replies to a response, whole or streamed."""

import asyncio
import json
import secrets
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from functools import partial
from itertools import accumulate
from typing import Any

from fastapi import Request as Http
from fastapi.responses import Response
from starlette.requests import ClientDisconnect

from moejax.errors import ContextError, GrammarError
from moejax.inference.reply import Reply, Request, Score
from moejax.server.protocol import Body, ChatBody, describe
from moejax.server.service import Service
from moejax.text import TextStream, Tokenizer
from moejax.text.message import Call

# A reply in OpenAI's shapes. A whole answer is the sum of what a stream would send, so the two cannot differ.

Json = dict[str, Any]


class ReplyFailed(Exception):
    """A reply failed through no fault in the request."""


class Choice:
    def __init__(self, index: int, reply: Reply, tokenizer: Tokenizer) -> None:
        self.index, self.reply, self._tokenizer = index, reply, tokenizer
        self.finished = False
        self._begun, self._pieces, self._scores, self._ids = False, 0, 0, 0

    def news(self, streaming: bool, with_ids: bool) -> Json | None:
        """What has not been sent yet. Without `streaming`, call it once, when the reply is done."""
        reply = self.reply
        done = reply.done  # first: whatever is read after it is then complete
        if reply.error:
            raise reply.error if isinstance(reply.error, ContextError | GrammarError) else ReplyFailed(reply.error)
        pieces, scores = reply.pieces[self._pieces :], reply.scores[self._scores :]
        ids = reply.token_ids[self._ids :] if with_ids else []
        if self.finished or not (pieces or scores or ids or done):
            return None
        self._pieces, self._scores, self.finished = self._pieces + len(pieces), self._scores + len(scores), done
        shaped: Json = {"index": self.index, "finish_reason": reply.finish_reason if done else None}
        shaped |= self._shape("".join(pieces), scores, streaming)
        if with_ids:
            shaped |= {"token_ids": ids} | ({} if self._begun else {"prompt_token_ids": reply.request.prompt})
            shaped |= {"end_token": reply.end_token} if done else {}
        self._begun, self._ids = True, self._ids + len(ids)
        return shaped

    def _shape(self, text: str, scores: Sequence[Score], streaming: bool) -> Json:
        raise NotImplementedError


class ChatChoice(Choice):
    def __init__(self, index: int, reply: Reply, tokenizer: Tokenizer, most_calls: int) -> None:
        super().__init__(index, reply, tokenizer)
        self._parser = reply.new_parser()
        self._calls, self._most_calls = 0, most_calls

    def _shape(self, text: str, scores: Sequence[Score], streaming: bool) -> Json:
        message: Json = {} if self._begun else {"role": "assistant", "content": ""}
        for field, part in self._parser.add(text, self.finished, cut_off=self.reply.finish_reason == "length"):
            if not isinstance(part, Call):
                message[field] = message.get(field, "") + part
            elif self._calls < self._most_calls:
                call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": part._asdict()}
                message.setdefault(field, []).append(call | ({"index": self._calls} if streaming else {}))
                self._calls += 1
        if not streaming and self._calls:
            message["content"] = message["content"] or None
        shaped: Json = {"delta" if streaming else "message": message, "logprobs": None}
        if self.reply.request.alternatives is not None:
            shaped["logprobs"] = {"content": [self._scored(each) for each in scores]}
        if self.finished and self._calls and self.reply.finish_reason == "stop":
            shaped["finish_reason"] = "tool_calls"
        return shaped

    def _scored(self, score: Score) -> Json:
        def entry(token: int, logprob: float) -> Json:
            data = self._tokenizer.token_bytes(token)
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        return entry(score.token, score.logprob) | {"top_logprobs": [entry(*pair) for pair in score.likeliest]}


class TextChoice(Choice):
    def __init__(self, index: int, reply: Reply, tokenizer: Tokenizer, echo: bool) -> None:
        super().__init__(index, reply, tokenizer)
        self._echo, self._offset, self._characters = echo, 0, TextStream()

    def _shape(self, text: str, scores: Sequence[Score], streaming: bool) -> Json:
        request, echoed = self.reply.request, self._echo and not self._begun
        prompt = request.prompt if echoed else []
        shaped: Json = {"text": self._tokenizer.decode(prompt) + text, "logprobs": None}
        if request.alternatives is not None:
            scores = [*self.reply.prompt_scores, *scores] if echoed else scores
            name = self._tokenizer._text_alone
            unscored = [None] if echoed else []  # nothing predicts the prompt's first token
            tokens = [*prompt[:1], *(each.token for each in scores)]
            data = [*map(self._tokenizer.token_bytes, prompt), *map(self.reply.bytes_of, tokens[len(prompt) :])]
            *offsets, self._offset = accumulate(
                (len(self._characters.add(each)) for each in data), initial=self._offset
            )
            likeliest = [{name(id_): p for id_, p in [*each.likeliest, (each.token, each.logprob)]} for each in scores]
            shaped["logprobs"] = {
                "tokens": list(map(name, tokens)),
                "token_logprobs": [*unscored, *(each.logprob for each in scores)],
                "top_logprobs": [*unscored, *likeliest],
                "text_offset": offsets,
            }
        return shaped


def usage(replies: Sequence[Reply], per_prompt: int) -> Json:
    firsts = replies[::per_prompt]
    prompt, made = sum(len(reply.request.prompt) for reply in firsts), sum(len(reply.token_ids) for reply in replies)
    details = {"cached_tokens": sum(reply.cached_tokens for reply in firsts)}
    return {
        "prompt_tokens": prompt,
        "completion_tokens": made,
        "total_tokens": prompt + made,
        "prompt_tokens_details": details,
    }


MakeChoice = Callable[[int, Reply], Choice]


def json_response(body: Json, status: int = 200, headers: Any = None) -> Response:
    """The JSON is written in ASCII, since a model may write an escape for half a surrogate pair."""
    return Response(json.dumps(body), status, headers, "application/json")


def _event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


def _with_choices(body: Body, choices: list[Json]) -> Json:
    """As in vLLM, a chat's prompt stands beside its choices, and a completion's within each."""
    prompts = [each.pop("prompt_token_ids", None) for each in choices] if isinstance(body, ChatBody) else [None]
    return {"choices": choices} | ({"prompt_token_ids": prompts[0]} if prompts[0] else {})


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

    async def _news(self, body: Body) -> AsyncGenerator[Json, None]:
        try:
            while open_ := [choice for choice in self._choices if not choice.finished]:
                await self._changed.wait()
                self._changed.clear()
                if self._watch.done():
                    raise ClientDisconnect
                for choice in open_:
                    if (body.stream or choice.reply.done) and (news := choice.news(body.stream, body.return_token_ids)):
                        yield news
        finally:
            self._watch.cancel()

    def _usage(self, body: Body) -> Json:
        return {"usage": usage(list(self._replies.values()), body.n)}

    async def whole(self, body: Body, head: Json) -> Response:
        choices = sorted([news async for news in self._news(body)], key=lambda choice: choice["index"])
        return json_response(head | _with_choices(body, choices) | self._usage(body))

    async def events(self, body: Body, head: Json) -> AsyncGenerator[str, None]:
        try:
            async with aclosing(self._news(body)) as all_news:
                async for news in all_news:
                    so_far = self._usage(body) if body.stream_options.continuous_usage_stats else {}
                    yield _event(head | _with_choices(body, [news]) | so_far)
        except (ReplyFailed, ContextError, GrammarError, ClientDisconnect) as error:
            yield _event(describe(error)[1])
            return
        if body.stream_options.include_usage:
            yield _event(head | {"choices": []} | self._usage(body))
        yield "data: [DONE]\n\n"
