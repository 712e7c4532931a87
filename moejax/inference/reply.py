"""What is asked of the engine, and the reply as it grows."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Float32

from moejax.errors import MoejaxError, require_integer
from moejax.inference.sampling import Sampling
from moejax.inference.trace import Trace
from moejax.media.layout import Media
from moejax.text import TextStream, Tokenizer

_MAX_STOP_STRINGS = 256
_LONGEST_STOP_STRING = 1024
MOST_ALTERNATIVES = 20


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
    """Checked against the model already. All but the media are plain data."""

    prompt: list[int]
    max_tokens: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    stop: Sequence[str] = ()
    experts_per_token: int = 0  # 0 is the routing's own
    alternatives: int | None = None  # if given, tokens are scored, each beside so many of the likeliest
    score_from: int | None = None  # the prompt's tokens are scored too, from this place (at least 1) on
    record: tuple[str, ...] = ()  # points
    media: Media | None = None

    def __post_init__(self) -> None:
        require_integer("the number of likeliest tokens", self.alternatives or 0, 0, MOST_ALTERNATIVES)

    @property
    def tokens_to_feed(self) -> int:
        """Of the prompt. Nothing follows from its last token unless a reply does."""
        return len(self.prompt) if self.max_tokens else 0 if self.score_from is None else len(self.prompt) - 1


class Score(NamedTuple):
    """Log-probabilities are the model's own, before any sampling settings."""

    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


def log_softmax(logits: Float[np.ndarray, "rows vocabulary"]) -> Float[np.ndarray, "rows vocabulary"]:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def score(logits: Float[np.ndarray, " vocabulary"], token: int, alternatives: int) -> Score:
    logprobs, count = log_softmax(logits), min(alternatives, len(logits))
    best = np.argpartition(-logits, count - 1)[:count] if count > 1 else [logits.argmax()][:count]
    ranked = sorted(map(int, best), key=lambda id_: (-logits[id_], id_))
    return Score(token, float(logprobs[token]), [(id_, float(logprobs[id_])) for id_ in ranked])


@dataclass(frozen=True)
class Completion:
    text: str | None  # None if the checkpoint has no tokenizer
    token_ids: list[int]  # without the end token
    finish_reason: Literal["stop", "length"]
    prompt_ids: list[int] = field(repr=False)
    logprobs: Float32[np.ndarray, " tokens"] = field(repr=False, compare=False)  # at temperature 1, and uncut
    prefill_tokens_per_second: float
    decode_tokens_per_second: float  # 0 if the first token was the last
    trace: Trace | None = field(default=None, repr=False, compare=False)  # if points were given to `record`


class Reply:
    """Its lists only grow, and `done` is set last, so another thread may read along."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None, end_ids: Set[int]) -> None:
        self.request, self._tokenizer, self._end_ids = request, tokenizer, end_ids
        self._stream = TextStream(request.stop)
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.recorded: list[Any] = []  # for each row that was fed, its last hidden states and each layer's points
        self.pieces: list[str] = []
        self.scores: list[Score] = []
        self.prompt_scores: list[Score] = []
        self.times: list[float] = []  # when it got its slot, and then each token
        self.cached_tokens = 0  # of the prompt, which did not have to be fed
        self.finish_reason: Literal["stop", "length"] = "length"
        self.error: Exception | None = None
        self.done = request.tokens_to_feed == 0

    def add(self, token: int, logprob: float, scored: Score | None = None) -> None:
        if not (ended := token in self._end_ids):
            self.token_ids.append(token)
            self.logprobs.append(logprob)
            self.scores += [scored] if scored else []
            self._write(self._tokenizer.token_bytes(token, skip_special=True) if self._tokenizer else b"")
        if ended or self._stream.stopped or len(self.token_ids) == self.request.max_tokens:
            self._write(b"", last=True)
            self.finish_reason = "stop" if ended or self._stream.stopped else "length"
            self.done = True

    def _write(self, data: bytes, last: bool = False) -> None:
        if piece := self._stream.add(data, last=last):
            self.pieces.append(piece)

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
        )
