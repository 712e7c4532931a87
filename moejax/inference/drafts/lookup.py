"""Drafts from the text itself: what followed the last time that it ran as it does now."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float64, Int32

from moejax.inference.drafts.drafter import Drafter
from moejax.inference.scheduler import Slot

_LONGEST_MATCH = 64
_EVEN_ODDS = 3  # the length of a match that goes on for one more token half the time


def longest_match(text: Int32[np.ndarray, " tokens"]) -> tuple[int, int]:
    """How many of its last tokens came earlier too, and where the latest such run stops."""
    stops, length = np.flatnonzero(text[:-1] == text[-1]) + 1, 1
    if not len(stops):
        return 0, 0
    while length < min(_LONGEST_MATCH, len(text)):
        longer = stops[(stops > length) & (text[stops - length - 1] == text[-length - 1])]
        if not len(longer):
            break
        stops, length = longer, length + 1
    return length, int(stops[-1])


class LookupDrafter(Drafter):
    def _risks(self, slot: Slot, most: int) -> Float64[np.ndarray, " tokens"]:
        """The longer a match has held, the likelier it is to go on."""
        length, _ = longest_match(slot.text)
        is_worth_weighing = length > (1 if self._optional else 0)  # most tokens have come before
        return _EVEN_ODDS / (_EVEN_ODDS + length + np.arange(most if is_worth_weighing else 0))

    def _draft(self, slots: Sequence[Slot], lengths: Sequence[int]) -> list[list[int]]:
        """A run that reaches the end of the text is repeated."""
        tails = (slot.text[longest_match(slot.text)[1] :] for slot in slots)
        return [np.resize(tail[:length], length).tolist() for tail, length in zip(tails, lengths, strict=True)]
