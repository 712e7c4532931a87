"""One step of decoding with drafts: the rows that it feeds, and how far each draft holds."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from moejax.inference.drafts.drafter import Drafter
from moejax.inference.kv_cache import rows_of
from moejax.inference.scheduler import Slot
from moejax.inference.step import Row

# Gives each slot's reply a token, from that row of the step's logits, and returns the tokens.
Sample = Callable[[Sequence[Slot], Sequence[int]], list[int]]


class DraftStep:
    """It gives the logits after each slot's latest token, and after every token of its draft."""

    def __init__(self, drafts: Mapping[Slot, Sequence[int]], width: int) -> None:
        self._drafts, self._first_logits = drafts, dict[Slot, int]()
        self.rows, self.slots = list[Row](), list[Slot]()  # by row
        for slot, draft in drafts.items():
            assert slot.reply
            request, ids = slot.reply.request, np.array([slot.text[-1], *draft], np.int32)
            rows = rows_of(slot.index, slot.fed, ids, request.experts_per_token, request.media, width)
            self._first_logits[slot] = len(self.rows) * width
            self.rows += rows
            self.slots += [slot] * len(rows)

    def accept(self, sample: Sample, drafter: Drafter) -> list[Row]:
        """Samples a place at a time, for as long as each token is the drafted one. Returns the rows to keep."""
        going_on, place = list(self._drafts), 0
        while going_on:
            tokens = sample(going_on, [self._first_logits[slot] + place for slot in going_on])
            for slot, token in zip(list(going_on), tokens, strict=False):
                assert slot.reply
                slot.fed += 1
                draft = self._drafts[slot]
                accepted = place < len(draft) and token == draft[place]
                if not (accepted and slot.busy):
                    going_on.remove(slot)
                    slot.reply.draft_tokens += len(draft)
                    slot.reply.accepted_draft_tokens += place + accepted
                    drafter.learn(slot, place + accepted, rejected=place < len(draft) and not accepted)
            place += 1
        counts = (max(0, slot.fed - row.start) for row, slot in zip(self.rows, self.slots, strict=True))
        return [row._replace(ids=row.ids[:count]) for row, count in zip(self.rows, counts, strict=True)]
