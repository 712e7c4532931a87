"""Which of a reference's experts are which of a model's, where pruning has numbered them anew."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float32, Int

from moejax.kernels import NO_EXPERT

Matches = list[Int[np.ndarray, " experts"]]  # by sparse layer, the model's id for each of the reference's, or -1
Router = Float32[np.ndarray, "experts hidden"]
# In squared distance over squared length. Unrelated rows give about 2, and rounding to bfloat16 3e-6.
_SAME, _RELATED = 0.01, 0.5


def _within(distance: float, theirs: Router, own: Router) -> Bool[np.ndarray, "theirs own"]:
    theirs, own = np.asarray(theirs, float), np.asarray(own, float)
    lengths = np.square(theirs).sum(axis=1)[:, None] + np.square(own).sum(axis=1)
    return lengths - 2 * theirs @ own.T <= distance * lengths / 2


def matched_by_routers(own: Sequence[Router], theirs: Sequence[Router]) -> Matches | None:
    """An expert keeps its row of the router through pruning, quantizing and saving.

    None if the rows do not tell, as when they were trained or some are copies of others.
    """
    if not own or [router.shape[1] for router in own] != [router.shape[1] for router in theirs]:
        return None
    matches = []
    for their_rows, own_rows in zip(theirs, own, strict=True):
        same = _within(_SAME, their_rows, own_rows)
        if same.sum(axis=0).max() != 1 or same.sum(axis=1).max() != 1:
            return None
        if _within(_RELATED, their_rows[~same.any(axis=1)], own_rows[~same.any(axis=0)]).any():
            return None
        matches.append(np.where(same.any(axis=1), same.argmax(axis=1), NO_EXPERT))
    return matches


def contradicted(matches: Matches, own: Sequence[Router], theirs: Sequence[Router]) -> bool:
    """Whether some expert's row, trained or not, resembles another of the model's rows and not its match's."""
    for places, own_rows, their_rows in zip(matches, own, theirs, strict=False):
        if own_rows.shape[1] == their_rows.shape[1]:
            related, matched = _within(_RELATED, their_rows, own_rows), np.flatnonzero(places != NO_EXPERT)
            if (related[matched].any(axis=1) & ~related[matched, places[matched]]).any():
                return True
    return False


def matched_by_counts(
    own: Sequence[int], theirs: Sequence[int], prunings: Sequence[Sequence[np.ndarray]]
) -> Matches | None:
    """The reference is taken to be the model, or one that it was pruned from, if each layer has as many experts."""
    for kept in ([np.ones(count, bool) for count in own], *prunings):
        if list(map(len, kept)) == list(theirs):
            return [np.where(row, row.cumsum() - 1, NO_EXPERT) for row in kept if len(row)] or None
    return None
