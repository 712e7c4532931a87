"""Which slot a request gets. A slot keeps its tokens after a reply, for a prompt that begins with them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from moejax.inference.reply import Reply, Request
from moejax.inference.snapshots import Snapshots
from moejax.media.layout import Media, first_difference

_FEWEST_WORTH_COPYING = 64  # tokens. A whole slot is copied, which takes as long as feeding a few
_REWRITTEN = 8  # tokens at the end of a chat's prompt that its next turn may write differently


def _in_common(tokens: np.ndarray, media: Media | None, request: Request) -> int:
    """How many of these the request begins with, short of those whose logits it needs."""
    most = max(0, min(len(tokens), request.tokens_to_feed - 1, (request.score_from or len(request.prompt)) - 1))
    most = int(min(most, first_difference(media, request.media)))
    return int(np.append(np.not_equal(tokens[:most], request.prompt[:most]), True).argmax())


@dataclass(eq=False)
class Seat:
    slot: int
    rewinds: bool  # whether its state can go back to any earlier token
    reply: Reply | None = None  # the latest
    prompt: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    fed: int = 0  # tokens in the cache
    last_used: int = 0
    snapshots: Snapshots = field(default_factory=dict)  # if it does not rewind
    marks: set[int] = field(default_factory=set)  # where the prompt is to get more

    @property
    def busy(self) -> bool:
        return self.reply is not None and not self.reply.done

    def alike(self, request: Request) -> int:
        """How many of the request's tokens this slot has been fed."""
        if not self.reply or self.reply.error or self.reply.request.experts_per_token != request.experts_per_token:
            return 0
        fed = np.append(self.prompt, self.reply.token_ids)[: self.fed]
        return 0 if request.record else _in_common(fed, self.reply.request.media, request)

    def resumable(self, alike: int) -> int:
        """How many of those it can spare the request."""
        if self.rewinds or alike == self.fed:
            return alike
        return max((place for place in self.snapshots if place <= alike), default=0)


class Place(NamedTuple):
    seat: Seat
    source: Seat  # whose cache it starts from
    shared: int
    alike: int  # the most that any slot has in common with the prompt, which it may have been unable to go back to

    def forks(self, prompt: np.ndarray, media: Media | None, later: Iterable[Request]) -> set[int]:
        """Where other prompts are known to part from this one."""
        places = self.alike, *(_in_common(prompt, media, request) for request in later)
        return {place for place in places if place >= self.shared + _FEWEST_WORTH_COPYING}


def find_place(seats: Sequence[Seat], request: Request, filling: Sequence[Seat]) -> Place | None:
    """None if no slot is free, or if those `filling` in this step are about to hold much of the prompt."""
    if not (free := [seat for seat in seats if not seat.busy]):
        return None
    alike = {seat: seat.alike(request) for seat in seats}
    shared = {seat: 0 if seat in filling else seat.resumable(alike[seat]) for seat in seats}
    best = max(seats, key=shared.__getitem__)
    if any(seat.resumable(alike[seat]) >= shared[best] + _FEWEST_WORTH_COPYING for seat in filling):
        return None
    # Sharing a system message is no reason to wipe out a chat whose next turn may come.
    continued = [seat for seat in free if alike[seat] >= max(1, len(seat.prompt) // 2, len(seat.prompt) - _REWRITTEN)]
    seat = max(continued, key=shared.__getitem__) if continued else min(free, key=lambda seat: seat.last_used)
    source = best if shared[best] >= shared[seat] + _FEWEST_WORTH_COPYING else seat
    return Place(seat, source, shared[source], max(alike.values()))
