"""A reply in OpenAI's shapes. A whole answer is the sum of what a stream would send, so the two cannot differ."""

import secrets
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from moejax.errors import ContextError
from moejax.inference.reply import Reply, Score
from moejax.text import TextStream, Tokenizer
from moejax.text.calls import Call
from moejax.text.message import MessageParser

Json = dict[str, Any]


class ReplyFailed(Exception):
    """Not through any fault in the request."""


class Choice:
    def __init__(self, index: int, reply: Reply, tokenizer: Tokenizer) -> None:
        self.index, self.reply, self._tokenizer = index, reply, tokenizer
        self.finished = False
        self._begun, self._pieces, self._scores = False, 0, 0

    def news(self, streaming: bool) -> Json | None:
        """What has not been sent yet. Without `streaming`, call it once, when the reply is done."""
        reply = self.reply
        done = reply.done  # first: whatever is read after it is then complete
        if reply.error:
            raise reply.error if isinstance(reply.error, ContextError) else ReplyFailed(reply.error)
        pieces, scores = reply.pieces[self._pieces :], reply.scores[self._scores :]
        if self.finished or not (pieces or scores or done):
            return None
        self._pieces, self._scores, self.finished = self._pieces + len(pieces), self._scores + len(scores), done
        shaped = {"index": self.index, "finish_reason": reply.finish_reason if done else None}
        shaped |= self._shape("".join(pieces), scores, streaming)
        self._begun = True
        return shaped

    def _shape(self, text: str, scores: Sequence[Score], streaming: bool) -> Json:
        raise NotImplementedError


class ChatChoice(Choice):
    def __init__(self, index: int, reply: Reply, tokenizer: Tokenizer, most_calls: int) -> None:
        super().__init__(index, reply, tokenizer)
        self._parser = MessageParser(reply.request.tools, reply.thinking)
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

    def _name(self, token: int) -> str:
        """Tokens that are part of a character must stay apart, since they are keys."""
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")

    def _shape(self, text: str, scores: Sequence[Score], streaming: bool) -> Json:
        request, echoed = self.reply.request, self._echo and not self._begun
        prompt = request.prompt if echoed else []
        shaped: Json = {"text": self._tokenizer.decode(prompt) + text, "logprobs": None}
        if request.alternatives is not None:
            scores = [*self.reply.prompt_scores, *scores] if echoed else scores
            unscored = [None] if echoed else []  # nothing predicts the prompt's first token
            tokens = [*prompt[:1], *(each.token for each in scores)]
            data = [*map(self._tokenizer.token_bytes, prompt), *map(self.reply.bytes_of, tokens[len(prompt) :])]
            *offsets, self._offset = accumulate(
                (len(self._characters.add(each)) for each in data), initial=self._offset
            )
            likeliest = [
                {self._name(id_): p for id_, p in [*each.likeliest, (each.token, each.logprob)]} for each in scores
            ]
            shaped["logprobs"] = {
                "tokens": list(map(self._name, tokens)),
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
