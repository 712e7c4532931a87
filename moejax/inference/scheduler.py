"""Which slot a request gets. A slot keeps its tokens after a reply, for a later prompt with the same prefix.

A recurrent state cannot go back to an earlier token, so a slot also keeps snapshots from where prompts may branch off.
"""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32

from moejax.inference.reply import Reply, Request
from moejax.media.layout import Media, first_difference

_REWRITTEN = 8  # tokens at the end of a chat's prompt that its next turn may write differently
Snapshots = dict[int, Any]  # by the number of tokens that the state has seen, in rising order
_BUDGET_BYTES = 1 << 31  # for all slots together
_FEWEST_SNAPSHOTS, _MOST_SNAPSHOTS = 2, 8  # in a slot
_IN_PLAIN_TEXT = 256  # tokens between the places at which a text without messages may get its last one


def fewest_worth_copying(context: int) -> int:
    """The shortest prefix worth taking from another slot. Copying its state takes as long as feeding a few tokens."""
    return min(64, context // 16 + 1)


def _in_common(tokens: np.ndarray, media: Media | None, request: Request) -> int:
    """The length of the request's common prefix with `tokens`, up to the first token whose logits it needs."""
    most = max(0, min(len(tokens), request.tokens_to_feed - 1, (request.score_from or len(request.prompt)) - 1))
    most = int(min(most, first_difference(media, request.media)))
    return int(np.append(np.not_equal(tokens[:most], request.prompt[:most]), True).argmax())


@dataclass(eq=False)
class Slot:
    index: int
    rewinds: bool  # whether its state can go back to any earlier token
    reply: Reply | None = None  # the latest
    prompt: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    fed: int = 0  # tokens in the cache
    last_used: int = 0
    snapshots: Snapshots = field(default_factory=dict)  # if it does not rewind
    snapshot_points: set[int] = field(default_factory=set)  # where the prompt is to get more
    _text: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))

    @property
    def busy(self) -> bool:
        return self.reply is not None and not self.reply.done

    @property
    def model(self) -> int:
        return self.reply.request.model if self.reply else 0

    @property
    def text(self) -> Int32[np.ndarray, " tokens"]:
        """The prompt, and the reply so far."""
        if self.reply and (new := self.reply.token_ids[len(self._text) - len(self.prompt) :]):
            self._text = np.append(self._text, np.array(new, np.int32))
        return self._text

    def take(self, reply: Reply, fed: int, step: int) -> None:
        self.reply, self.fed, self.last_used = reply, fed, step
        self.prompt = self._text = np.array(reply.request.prompt, np.int32)

    def common_prefix(self, request: Request) -> int:
        """How many of the request's tokens this slot has been fed."""
        if not self.reply or self.reply.error:
            return 0
        own = self.reply.request
        computes_alike = (own.model, own.experts_per_token) == (request.model, request.experts_per_token)
        if not computes_alike or request.record not in ((), own.record):
            return 0
        return _in_common(self.text[: self.fed], own.media, request)

    def resumable(self, common_prefix: int) -> int:
        """How many tokens of the common prefix need not be fed again."""
        if self.rewinds or common_prefix == self.fed:
            return common_prefix
        return max((place for place in self.snapshots if place <= common_prefix), default=0)


class Assignment(NamedTuple):
    slot: Slot
    source: Slot  # whose cache it starts from
    shared: int
    # the most that any slot has in common with the prompt, which it may have been unable to go back to
    common_prefix: int

    def forks(self, prompt: np.ndarray, media: Media | None, later: Iterable[Request], fewest: int) -> set[int]:
        """Where other prompts are known to part from this one."""
        places = self.common_prefix, *(_in_common(prompt, media, request) for request in later)
        return {place for place in places if place >= self.shared + fewest}


def assign_slot(slots: Sequence[Slot], request: Request, filling: Sequence[Slot], fewest: int) -> Assignment | None:
    """None if no slot is free, or if those `filling` in this step are about to hold much of the prompt.

    Another slot is copied only if that spares the `fewest` tokens or more.
    """
    if not (free := [slot for slot in slots if not slot.busy]):
        return None
    common_prefix = {slot: slot.common_prefix(request) for slot in slots}
    shared = {slot: 0 if slot in filling else slot.resumable(common_prefix[slot]) for slot in slots}
    best = max(slots, key=shared.__getitem__)
    if any(slot.resumable(common_prefix[slot]) >= shared[best] + fewest for slot in filling):
        return None
    # Sharing a system message is no reason to wipe out a chat whose next turn may come.
    continued = [
        slot for slot in free if common_prefix[slot] >= max(1, len(slot.prompt) // 2, len(slot.prompt) - _REWRITTEN)
    ]
    slot = max(continued, key=shared.__getitem__) if continued else min(free, key=lambda slot: slot.last_used)
    source = best if shared[best] >= shared[slot] + fewest else slot
    return Assignment(slot, source, shared[source], max(common_prefix.values()))


def snapshots_per_slot(cache_bytes: int) -> int:
    """How many snapshots a slot may keep. `cache_bytes` is the size of one snapshot of every slot."""
    return int(np.clip(_BUDGET_BYTES // cache_bytes, _FEWEST_SNAPSHOTS, _MOST_SNAPSHOTS))


def likely_branches(prompt: Int32[np.ndarray, " tokens"], end_ids: Set[int], stride: int) -> set[int]:
    """Where to keep snapshots: after the first and the last message, where chats branch, and at each `stride`."""
    ends = 1 + np.flatnonzero(np.isin(prompt, list(end_ids)))
    places: Iterable[int] = (
        ends[[0, -1]].tolist() if len(ends) else [(len(prompt) - 1) // _IN_PLAIN_TEXT * _IN_PLAIN_TEXT]
    )
    return {*places, *range(stride, len(prompt), stride)}


def thinned(snapshots: Snapshots, most: int, stride: int) -> Snapshots:
    """If there are too many, drops the snapshot that saves the fewest tokens: a regular one first, never the last."""
    if len(snapshots) <= most:
        return snapshots
    *_, dropped = min((at % stride > 0, at - before, at) for before, at in pairwise([0, *list(snapshots)[:-1]]))
    return {place: state for place, state in snapshots.items() if place != dropped}
