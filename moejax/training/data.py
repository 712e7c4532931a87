"""From records to batches. A step's batch depends on its number alone, so resuming needs no state."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32
from tqdm.auto import tqdm

from moejax.data.records import Chat, Record, Text, blamed
from moejax.data.tokens import MOST_TOKENS, Tokenizing, require_text_alone
from moejax.digests import digest
from moejax.errors import ContextError, MoejaxError
from moejax.nn.batch import Batch

UNSCORED = -1
_LENGTH_UNIT = 32


class Examples(NamedTuple):
    batch: Batch
    targets: Int32[np.ndarray, "batch tokens"]  # what follows each token, or `UNSCORED`


class _Example(NamedTuple):
    ids: np.ndarray
    targets: np.ndarray


class _Turn(NamedTuple):
    prompt: str
    reply: str


def _is_learnt(number: int, message: Any) -> bool:
    """A reply is, unless it has OpenAI's weight of 0."""
    if not isinstance(message, Mapping):
        return False  # the template's check says what is wrong
    is_reply, weight = message.get("role") == "assistant", message.get("weight")
    if weight not in ((None, 0, 1) if is_reply else (None, 0)):
        raise MoejaxError(f"message {number}: a reply's weight is 0 or 1, and any other's 0, not {weight!r:.40}")
    return is_reply and weight != 0


def _before_reply(prompt: str, whole: str) -> str:
    """A generation prompt may open what the finished turn lacks. They part at a line's end, and not inside a token."""
    shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
    return shared if shared == prompt or "\n" not in shared else shared[: shared.rindex("\n") + 1]


def _conversations(tokenizing: Tokenizing, chat: Chat) -> Iterator[list[_Turn]]:
    """Runs of turns. A template that rewrites earlier turns, as Qwen3's does, starts a new run."""
    run: list[_Turn] = []
    so_far, learnt = "", [_is_learnt(number, message) for number, message in enumerate(chat.messages, 1)]
    if not learnt[-1]:  # a reply whose role is miswritten would otherwise go unnoticed
        tokenizing.rendered(chat, len(chat.messages), add_generation_prompt=False)
    for index in (index for index in range(1, len(learnt)) if learnt[index]):
        whole = tokenizing.rendered(chat, index + 1, add_generation_prompt=False)
        prompt = _before_reply(tokenizing.rendered(chat, index, add_generation_prompt=True), whole)
        if not prompt.startswith(so_far):
            yield run
            run, so_far = [], ""
        run.append(_Turn(prompt[len(so_far) :], whole[len(prompt) :]))
        so_far = whole
    if not run:
        raise MoejaxError("the chat has no reply from the assistant to learn")
    yield run


def _chat_examples(tokenizing: Tokenizing, chat: Chat, longest: int) -> Iterator[_Example]:
    """Only replies are scored, up to their end tokens."""
    tokenizer = tokenizing.load_tokenizer()
    for run in _conversations(tokenizing, chat):
        ids, scored = list[int](), list[int]()
        for prompt, reply in (tuple(tokenizer.encode(text, add_bos=False) for text in turn) for turn in run):
            end = max((at + 1 for at, id_ in enumerate(reply) if id_ in tokenizer.end_ids), default=len(reply))
            last_scored = len(ids) + len(prompt) + end
            ids += prompt + reply
            scored += [UNSCORED] * len(prompt) + reply[:end] + [UNSCORED] * (len(reply) - end)
        if last_scored - 1 > longest:
            raise ContextError(f"the chat has {last_scored:,} tokens, too many for the model's context of {longest:,}")
        yield _Example(tokenizing.checked(ids)[:-1][:longest], np.array(scored[1:], np.int32)[:longest])


def _windows(stream: np.ndarray, longest: int) -> Iterator[_Example]:
    for start in range(0, len(stream) - 1, longest):
        window = stream[start : start + longest + 1]
        yield _Example(window[:-1], window[1:])


def _rounded_up(length: int, unit: int) -> int:
    return length + -length % unit


class Dataset:
    """Texts are joined, each with an end token, and cut into sequences. A chat is a sequence of its own, and whole."""

    def __init__(self, records: Iterable[Record], tokenizing: Tokenizing, sequence_length: int, longest: int) -> None:
        """`longest` is the model's context."""
        self._tokenizing, self._summary, self._has_text = tokenizing, hashlib.sha256(), False
        self._examples: list[_Example] = []
        texts, total = [np.zeros(0, np.int32)], 0
        for place, content in tqdm(records, desc="Tokenizing", unit="record", delay=2, leave=False, disable=None):
            with blamed(place):
                for found in self._read(content, longest):
                    if isinstance(found, _Example):
                        self._examples.append(found)
                    else:
                        texts.append(found)
                    if (total := total + len(found.ids if isinstance(found, _Example) else found)) > MOST_TOKENS:
                        raise MoejaxError(f"the data is over the limit of {MOST_TOKENS:,} tokens")
        self._examples += _windows(np.concatenate(texts), sequence_length)
        self._examples = [example for example in self._examples if (example.targets != UNSCORED).any()]
        if not self._examples:
            raise MoejaxError("the data has nothing to learn")
        needed = _rounded_up(max(len(example.ids) for example in self._examples), _LENGTH_UNIT)
        fits = all(len(example.ids) <= sequence_length for example in self._examples)
        self._sequence_length = sequence_length
        # A step is longer than usual only if it has a long chat, and then by doubling, so that few are compiled.
        self.lengths = [min(sequence_length, needed)]
        while not fits and self.lengths[-1] < min(longest, needed):
            self.lengths.append(min(_rounded_up(2 * self.lengths[-1], _LENGTH_UNIT), longest, needed))

    def __len__(self) -> int:
        return len(self._examples)

    def _noted(self, pieces: Iterable[str]) -> Iterator[str]:
        """Adds a text to the summary as JSON, whatever its pieces."""
        self._summary.update(b'"')
        for piece in pieces:
            self._summary.update(json.dumps(piece)[1:-1].encode())
            yield piece
        self._summary.update(b'"')

    def _read(self, content: Any, longest: int) -> Iterator[_Example | np.ndarray]:
        """The summary is of the records, and not of their tokens: a template may write the date into those."""
        self._has_text |= not isinstance(content, np.ndarray)
        if isinstance(content, np.ndarray):
            self._summary.update(json.dumps(content.tolist()).encode())
            yield from self._tokenizing.of_content(content)
        elif isinstance(content, Text):
            ids = None
            for ids in self._tokenizing.of_content(Text(self._noted(content.pieces))):
                yield ids
            if ids is not None:
                yield self._tokenizing.end_of(content)
        else:
            chat = require_text_alone(content)
            yield from _chat_examples(self._tokenizing, chat, longest)
            self._summary.update(json.dumps(chat if chat.variables else chat[:2], default=dict).encode())

    @cached_property
    def identity(self) -> dict[str, str | int | None]:
        tokenizer = None
        if self._has_text:
            own = self._tokenizing.load_tokenizer()
            tokenizer = digest([own._bpe.get_vocab(), own._template.source])
        return {"data": self._summary.hexdigest(), "tokenizer": tokenizer, "context": self._sequence_length}

    def batches(self, step: int, shape: tuple[int, int], seed: int | None) -> list[Examples]:
        """`shape` is batches and sequences. The data repeats, in a new order each time unless `seed` is None."""
        count, size, examples = shape[0] * shape[1], len(self._examples), []
        for row in range(count):
            epoch, place = divmod(step * count + row, size)
            examples.append(self._examples[place if seed is None else _order(size, seed, epoch)[place]])
        lengths = np.array([len(example.ids) for example in examples], np.int32)
        padded = count, next(length for length in self.lengths if length >= lengths.max())
        ids, targets = np.zeros(padded, np.int32), np.full(padded, UNSCORED, np.int32)
        for row, example in enumerate(examples):
            ids[row, : lengths[row]], targets[row, : lengths[row]] = example
        return [Examples(Batch.of(ids[rows], lengths[rows]), targets[rows]) for rows in np.arange(count).reshape(shape)]


@lru_cache(maxsize=1)
def _order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(size)  # the one stream that NumPy promises to keep
