"""What is asked of the engine, and the reply as it grows."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Float32

from moejax.errors import GrammarError, MoejaxError, require_integer
from moejax.inference.sampling import Sampling
from moejax.inference.trace import Trace
from moejax.media.layout import Media
from moejax.nn.points import Places
from moejax.text import TextStream, Tokenizer
from moejax.text.chat import Tool
from moejax.text.grammar import Guide
from moejax.text.harmony import Channels, last_message
from moejax.text.markers import HARMONY, TAGS
from moejax.text.message import MessageParser, assistant_turn, opens_reasoning, opens_with_reasoning

_MAX_STOP_STRINGS = 256
_LONGEST_STOP_STRING = 1024
MOST_ALTERNATIVES = 20
_RESERVED_TOKENS = 1024  # of a reply. The cache grows for one that goes on


def stop_strings(stop: Any) -> list[str]:
    strings = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [] if stop is None else [stop]
    if len(strings) > _MAX_STOP_STRINGS or not all(
        isinstance(s, str) and 0 < len(s) <= _LONGEST_STOP_STRING for s in strings
    ):
        raise MoejaxError(
            f"stop takes up to {_MAX_STOP_STRINGS} strings, each of 1 to {_LONGEST_STOP_STRING:,} characters"
        )
    return strings


@dataclass(frozen=True)
class Request:
    """A request that has been checked against the model. All its fields but `media` are plain data."""

    prompt: list[int]
    max_tokens: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    stop: Sequence[str] = ()
    experts_per_token: int = 0  # 0 is the routing's own
    alternatives: int | None = None  # if given, tokens are scored, each beside so many of the likeliest
    score_from: int | None = None  # the prompt's tokens are scored too, from this place (at least 1) on
    record: Places = ()
    media: Media | None = None
    chat: bool = False  # the reply is a message, whose reasoning and tool calls no stop string ends
    tools: Sequence[Tool] = ()
    tokens_unless_thinking: int | None = None  # a reply without reasoning ends after so many
    min_tokens: int = 0
    ignore_eos: bool = False
    grammar: str | None = None  # which the reply must follow
    logit_bias: Sequence[tuple[int, float]] = ()
    model: int = 0  # among those of the engine

    def __post_init__(self) -> None:
        require_integer("the number of likeliest tokens", self.alternatives or 0, 0, MOST_ALTERNATIVES)

    @property
    def tokens_to_feed(self) -> int:
        """How many of the prompt's tokens must be run. The last is needed only if a reply follows."""
        return len(self.prompt) if self.max_tokens else 0 if self.score_from is None else len(self.prompt) - 1

    @property
    def tokens_to_reserve(self) -> int:
        return self.tokens_to_feed + min(self.max_tokens, _RESERVED_TOKENS)


class Score(NamedTuple):
    """Log-probabilities are the model's own, before any sampling settings."""

    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


def score(logits: Float[np.ndarray, " vocabulary"], log_total: np.float32, token: int, alternatives: int) -> Score:
    count = min(alternatives, len(logits))
    best = np.flatnonzero(logits >= (np.partition(logits, -count)[-count] if count > 1 else logits.max()))
    ranked = best[np.argsort(-logits[best], kind="stable")[:count]].tolist()  # ties go to the lower id, as in sampling
    return Score(token, float(logits[token] - log_total), [(id_, float(logits[id_] - log_total)) for id_ in ranked])


@dataclass(frozen=True)
class Completion:
    """A reply, as `generate` returns it.

    Attributes:
        text: The reply without control tokens or the stop string. It is None if there is no tokenizer.
        message: For a chat, a dict of the reply's `content`, `reasoning_content` and `tool_calls`.
        prompt_ids, token_ids: The ids of the prompt, and of the reply without its end token.
        logprobs: The model's own log-probability of each token, before any sampling setting.
        end_token, end_logprob: The token that ended the reply, if the model stopped by itself.
        finish_reason: "stop", or "length" if `max_tokens`, the context or memory ran out.
        trace: What `record` asked for, over the prompt and all new tokens but the last.
        prefill_tokens_per_second, decode_tokens_per_second: The speeds. The second is 0 if there was only one token.
        draft_tokens, accepted_draft_tokens: How many tokens were guessed, and how many of those were right.
    """

    text: str | None
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    prompt_ids: list[int] = field(repr=False)
    logprobs: Float32[np.ndarray, " tokens"] = field(repr=False, compare=False)
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    trace: Trace | None = field(default=None, repr=False, compare=False)
    message: dict[str, Any] | None = field(default=None, repr=False)
    draft_tokens: int = field(default=0, repr=False)
    accepted_draft_tokens: int = field(default=0, repr=False)
    end_token: int | None = field(default=None, repr=False)
    end_logprob: float | None = field(default=None, repr=False, compare=False)


class Reply:
    """Its lists only grow, and `done` is set last, so another thread may read along."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None, end_ids: Set[int]) -> None:
        self.request, self._tokenizer, self._end_ids = request, tokenizer, end_ids
        has_channels = request.chat and tokenizer and last_message(tokenizer, request.prompt)
        self._channels = Channels(tokenizer, request.prompt) if tokenizer and has_channels else None
        self._stream = TextStream(request.stop, self.new_parser() if request.chat and request.stop else None)
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.end_token: int | None = None
        self.end_logprob: float | None = None
        self.recorded: list[Any] = []  # for each row that was fed, its last hidden states and each layer's points
        self.pieces: list[str] = []
        self.scores: list[Score] = []
        self.prompt_scores: list[Score] = []
        self.times: list[float] = []  # when it got its slot, and then each token
        self.cached_tokens = 0  # of the prompt, which did not have to be fed
        self.draft_tokens = self.accepted_draft_tokens = 0
        self.finish_reason: Literal["stop", "length"] = "length"
        self.out_of_room = False  # it ended because the cache could not grow
        self.error: Exception | None = None
        self.done = request.tokens_to_feed == 0

    @cached_property
    def thinking(self) -> bool:
        """Whether the prompt has opened the reasoning."""
        return bool(self._tokenizer and opens_reasoning(self._tokenizer, self.request.prompt))

    def new_parser(self) -> MessageParser:
        return MessageParser(self.request.tools, self.thinking, may_think_again=bool(self._channels))

    @cached_property
    def _guide(self) -> Guide:
        assert self.request.grammar is not None
        assert self._tokenizer
        return Guide(self.request.grammar, self._tokenizer, self._end_ids)

    def allowed_tokens(self) -> Bool[np.ndarray, " tokens"] | None:
        """Which tokens the grammar allows next, or None if any may come."""
        if self.request.grammar is None or self.done:
            return None
        try:
            return self._guide.allowed()
        except GrammarError as error:
            self.fail(error)
            return None

    def add(self, token: int, logprob: float, scored: Score | None = None) -> None:
        if ended := token in self._end_ids and not self.request.ignore_eos:
            self.end_token, self.end_logprob = token, logprob
        else:
            self.token_ids.append(token)
            self.logprobs.append(logprob)
            self.scores += [scored] if scored else []
            self._write(self._channels.add(token) if self._channels else self.bytes_of(token))
            if self.request.grammar is not None:
                self._guide.take(token)
        if ended or self._stream.stopped or self._at_limit():
            self.end(by_itself=ended)

    def end(self, by_itself: bool) -> None:
        self._write(self._channels.finish() if self._channels and by_itself else b"", last=True)
        vars(self).pop("_guide", None)  # a large batch keeps its replies
        self.finish_reason = "stop" if by_itself or self._stream.stopped else "length"
        self.done = True

    def bytes_of(self, token: int) -> bytes:
        """The token's bytes. A control token has none, unless a stop string names it or it divides the reply."""
        if not self._tokenizer:
            return b""
        if data := self._tokenizer.token_bytes(token, skip_special=True):
            return data
        name = self._tokenizer.decode(token)
        parts_the_reply = name in TAGS or (self._tokenizer._harmony and name in HARMONY)
        return name.encode() if parts_the_reply or any(name in stop for stop in self.request.stop) else b""

    def _at_limit(self) -> bool:
        request, made = self.request, len(self.token_ids)
        if made == request.tokens_unless_thinking and not self.thinking:
            return made == request.max_tokens or not opens_with_reasoning("".join(self.pieces))
        return made == request.max_tokens

    def _write(self, data: bytes, last: bool = False) -> None:
        if piece := self._stream.add(data, last=last, may_stop=len(self.token_ids) >= self.request.min_tokens):
            self.pieces.append(piece)

    def message(self) -> dict[str, Any]:
        cut_off = self.finish_reason == "length"
        return assistant_turn("".join(self.pieces), self.thinking, self.request.tools, cut_off, bool(self._channels))

    def fail(self, error: Exception) -> None:
        self.error, self.done = error, True

    def completion(self) -> Completion:
        if self.error:
            raise self.error
        times, prompt_tokens = self.times, len(self.request.prompt)
        return Completion(
            "".join(self.pieces) if self._tokenizer else None,
            self.token_ids,
            self.finish_reason,
            self.request.prompt,
            np.array(self.logprobs, np.float32),
            (prompt_tokens - self.cached_tokens) / (times[1] - times[0]) if len(times) > 1 else 0.0,
            (len(times) - 2) / (times[-1] - times[1]) if len(times) > 2 else 0.0,
            message=self.message() if self.request.chat and self._tokenizer else None,
            draft_tokens=self.draft_tokens,
            accepted_draft_tokens=self.accepted_draft_tokens,
            end_token=self.end_token,
            end_logprob=self.end_logprob,
        )
