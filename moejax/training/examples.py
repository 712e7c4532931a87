"""From a record to its tokens, and to which of them are learnt."""

import os
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int32

from moejax.data.forms import Chat, Continued, Labelled
from moejax.data.tokens import Ids, Tokenizing, require_text_alone
from moejax.errors import ContextError, MoejaxError
from moejax.media.layout import Inputs


class Example(NamedTuple):
    """One sequence. Its last token is only ever predicted, so the model is fed one fewer than it has."""

    ids: Ids
    scored: Bool[np.ndarray, " tokens"]  # the first follows nothing, and never is
    values: Mapping[str, np.ndarray] = MappingProxyType({})  # for the loss: a number for each token
    routes: Int32[np.ndarray, "layers fed_tokens k"] | None = None  # the experts to replay

    @property
    def has_targets(self) -> bool:
        return bool(self.scored[1:].any())


class _Turn(NamedTuple):
    prompt: str
    reply: str


def _is_learnt(number: int, message: Any) -> bool:
    """Whether a message is trained on: a reply is, unless it has OpenAI's weight of 0."""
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


def _chat_examples(tokenizing: Tokenizing, chat: Chat) -> Iterator[Example]:
    """Only replies are scored, up to their end tokens."""
    tokenizer = tokenizing.load_tokenizer()
    for run in _conversations(tokenizing, chat):
        ids, scored = list[int](), list[bool]()
        for prompt, reply in (tuple(tokenizer.encode(text, add_bos=False) for text in turn) for turn in run):
            end = max((at + 1 for at, id_ in enumerate(reply) if id_ in tokenizer.end_ids), default=len(reply))
            ids += prompt + reply
            scored += [False] * len(prompt) + [True] * end + [False] * (len(reply) - end)
        yield Example(tokenizing.checked(ids), np.array(scored, bool))


def _continued_example(tokenizing: Tokenizing, record: Continued) -> Example:
    """It is tokenized whole, as the model would write it. A token that spans both parts counts as the completion's."""
    tokenizer = tokenizing.load_tokenizer()
    prompt, ids = tokenizer.encode(record.prompt), tokenizer.encode(record.prompt + record.completion)
    start = next((at for at, (own, whole) in enumerate(zip(prompt, ids, strict=False)) if own != whole), len(prompt))
    if len(ids) <= start or ids[-1] not in tokenizer.end_ids:
        ids += tokenizer._end_of_text if tokenizer.eos_id is None else [tokenizer.eos_id]
    return Example(tokenizing.checked(ids), np.arange(len(ids)) >= start)


def whole_examples(
    tokenizing: Tokenizing, content: Chat | Continued | Labelled | Inputs, context: int
) -> Iterator[Example]:
    """The examples of a record that is never cut. Only tokens after its last scored one may lie past `context`."""
    if isinstance(content, Continued):
        examples = [_continued_example(tokenizing, content)]
    elif isinstance(content, Labelled):
        examples = [Example(tokenizing.checked(content.ids), content.scored)]
    else:
        examples = list(_chat_examples(tokenizing, require_text_alone(content)))
    for ids, scored, *_ in (example for example in examples if example.has_targets):
        if (last := np.flatnonzero(scored)[-1]) > context:
            raise ContextError(f"it has {last + 1:,} tokens, too many for the model's context of {context:,}")
        yield Example(ids[: context + 1], scored[: context + 1])


def windows(ids: Ids, length: int) -> Iterator[Example]:
    """Cuts ids into windows that feed at most `length` tokens. They overlap by one, so each token is a target once."""
    for start in range(0, len(ids) - 1, length):
        window = ids[start : start + length + 1]
        yield Example(window, np.broadcast_to(True, len(window)))
