"""Which slot a request gets. A slot keeps its tokens after a reply, for a prompt that begins with them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from moejax.inference.reply import Reply, Request

_FEWEST_WORTH_COPYING = 64  # tokens. A whole slot is copied, which takes as long as feeding a few
_REWRITTEN = 8  # tokens at the end of a chat's prompt that its next turn may write differently


@dataclass(eq=False)
class Seat:
    slot: int
    rewinds: bool  # whether its state can go back to any earlier token
    reply: Reply | None = None  # the latest
    prompt: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    fed: int = 0  # tokens in the cache
    last_used: int = 0

    @property
    def busy(self) -> bool:
        return self.reply is not None and not self.reply.done

    def shared(self, request: Request, prompt: np.ndarray) -> int:
        """How many of the request's tokens this slot spares it."""
        if not self.reply or self.reply.error or self.reply.request.experts_per_token != request.experts_per_token:
            return 0
        if request.record:
            return 0
        own = np.append(self.prompt, self.reply.token_ids)[: self.fed]
        most = min(len(own), request.tokens_to_feed - 1, (request.score_from or len(prompt)) - 1)
        alike = int(np.append(own[:most] != prompt[:most], True).argmax())
        return alike if self.rewinds or alike == self.fed else 0


class Place(NamedTuple):
    seat: Seat
    source: Seat  # whose cache it starts from
    shared: int


def find_place(seats: Sequence[Seat], request: Request, prompt: np.ndarray, filling: Sequence[Seat]) -> Place | None:
    """None if no slot is free, or if those `filling` in this step are about to hold much of the prompt."""
    if not (free := [seat for seat in seats if not seat.busy]):
        return None
    shared = {seat: 0 if seat in filling else seat.shared(request, prompt) for seat in seats}
    best = max(seats, key=shared.__getitem__)
    if any(seat.shared(request, prompt) >= shared[best] + _FEWEST_WORTH_COPYING for seat in filling):
        return None
    # Sharing a system message is no reason to wipe out a chat whose next turn may come.
    continued = [seat for seat in free if shared[seat] >= max(1, len(seat.prompt) // 2, len(seat.prompt) - _REWRITTEN)]
    seat = max(continued, key=shared.__getitem__) if continued else min(free, key=lambda seat: seat.last_used)
    source = best if shared[best] >= shared[seat] + _FEWEST_WORTH_COPYING else seat
    return Place(seat, source, shared[source])
