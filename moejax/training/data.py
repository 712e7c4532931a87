"""From records to batches. A step's batch depends on its number alone, so resuming needs no state."""

import hashlib
import json
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32
from tqdm.auto import tqdm

from moejax.errors import MoejaxError
from moejax.text import Tokenizer
from moejax.training.records import Chat, Record

UNSCORED = -1
_MOST_TOKENS = 1 << 30
_LENGTH_UNIT = 32


class Batch(NamedTuple):
    ids: Int32[np.ndarray, "*batches sequences tokens"]
    targets: Int32[np.ndarray, "*batches sequences tokens"]  # what follows each, or `UNSCORED`
    lengths: Int32[np.ndarray, "*batches sequences"]


class _Example(NamedTuple):
    ids: np.ndarray
    targets: np.ndarray


def _conversations(tokenizer: Tokenizer, chat: Chat) -> Iterator[list[tuple[str, str]]]:
    """Runs of (prompt, reply). A template that rewrites earlier turns, as Qwen3's does, starts a new run."""
    run: list[tuple[str, str]] = []
    so_far = ""
    for index, message in enumerate(chat.messages):
        if index and isinstance(message, dict) and message.get("role") == "assistant":
            whole = tokenizer.apply_chat_template(chat.messages[: index + 1], chat.tools, add_generation_prompt=False)
            prompt = tokenizer.apply_chat_template(chat.messages[:index], chat.tools)
            prompt = os.path.commonprefix([prompt, whole])  # noqa: RUF071
            if not prompt.startswith(so_far):
                yield run
                run, so_far = [], ""
            run.append((prompt[len(so_far) :], whole[len(prompt) :]))
            so_far = whole
    if not run:
        raise MoejaxError("the chat has no reply from the assistant to learn")
    yield run


def _chat_examples(tokenizer: Tokenizer, chat: Chat) -> Iterator[_Example]:
    """Only replies are scored, up to their end tokens."""
    for run in _conversations(tokenizer, chat):
        ids, scored = list[int](), list[int]()
        for prompt, reply in (tuple(tokenizer.encode(text, add_bos=False) for text in turn) for turn in run):
            end = max((at + 1 for at, id_ in enumerate(reply) if id_ in tokenizer.end_ids), default=len(reply))
            ids += prompt + reply
            scored += [UNSCORED] * len(prompt) + reply[:end] + [UNSCORED] * (len(reply) - end)
        yield _Example(np.array(ids[:-1], np.int32), np.array(scored[1:], np.int32))


def _text_ids(tokenizer: Tokenizer, text: str) -> np.ndarray:
    ids = tokenizer.encode(text, parse_special=False)
    return np.array(ids + tokenizer._end_of_text if text else [], np.int32)


def _windows(stream: np.ndarray, longest: int) -> Iterator[_Example]:
    for start in range(0, len(stream) - 1, longest):
        window = stream[start : start + longest + 1]
        yield _Example(window[:-1], window[1:])


def _tokens_of(examples: Iterable[_Example]) -> np.ndarray:
    """With the last target of each, for which 0 stands if it is not scored."""
    return np.concatenate([part for example in examples for part in (example.ids, example.targets[-1:].clip(0))])


class Dataset:
    """Texts are joined, each with an end token, and cut into sequences. A chat is a sequence of its own."""

    def __init__(
        self, records: Iterable[Record], tokenizer: Callable[[], Tokenizer], vocabulary: int, longest: int
    ) -> None:
        self._examples: list[_Example] = []
        texts, summary, total, cut = [np.zeros(0, np.int32)], hashlib.sha256(), 0, []
        for place, content in tqdm(records, desc="Tokenizing", unit="record", delay=2, leave=False, disable=None):
            try:
                if isinstance(content, Chat):
                    examples = list(_chat_examples(tokenizer(), content))
                    ids = _tokens_of(examples)
                    if any(len(example.ids) > longest for example in examples):
                        cut.append(place)
                    self._examples += [_Example(*(part[:longest].copy() for part in example)) for example in examples]
                else:
                    ids = _text_ids(tokenizer(), content) if isinstance(content, str) else content
                    texts.append(ids)
                if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
                    raise MoejaxError(f"token id {outside[0]} is outside the vocabulary of {vocabulary:,}")
                if (total := total + len(ids)) > _MOST_TOKENS:
                    raise MoejaxError(f"the data is over the limit of {_MOST_TOKENS:,} tokens")
            except MoejaxError as error:
                raise MoejaxError(f"{place}: {error}") from None
            # Not of the tokens: a template may write the date into them.
            summary.update(json.dumps(content, default=lambda ids: ids.tolist()).encode())
        if cut:
            warnings.warn(f"{len(cut):,} chats are cut at {longest:,} tokens; the first is {cut[0]}", stacklevel=2)
        self._examples += _windows(np.concatenate(texts, dtype=np.int32, casting="unsafe"), longest)
        self._examples = [example for example in self._examples if (example.targets != UNSCORED).any()]
        if not self._examples:
            raise MoejaxError(f"the data has nothing to learn{' within sequence_length' if cut else ''}")
        needed = max(len(example.ids) for example in self._examples)
        self.length = min(longest, _LENGTH_UNIT * math.ceil(needed / _LENGTH_UNIT))
        self.digest = summary.hexdigest()

    def batch(self, step: int, shape: tuple[int, int], seed: int | None) -> Batch:
        """`shape` is batches and sequences. The data repeats, in a new order each time unless `seed` is None."""
        count, size = shape[0] * shape[1], len(self._examples)
        ids, targets = np.zeros((count, self.length), np.int32), np.full((count, self.length), UNSCORED, np.int32)
        lengths = np.zeros(count, np.int32)
        for row in range(count):
            epoch, place = divmod(step * count + row, size)
            example = self._examples[place if seed is None else _order(size, seed, epoch)[place]]
            lengths[row] = length = len(example.ids)
            ids[row, :length], targets[row, :length] = example
        return Batch(ids.reshape(*shape, -1), targets.reshape(*shape, -1), lengths.reshape(shape))


@lru_cache(maxsize=1)
def _order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(size)  # the one stream that NumPy promises to keep
