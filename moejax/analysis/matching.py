"""Which of a reference's experts are which of a model's, where pruning has numbered them anew."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float32, Int

from moejax.kernels import NO_EXPERT

Matches = list[Int[np.ndarray, " experts"]]  # by sparse layer, the model's id for each of the reference's, or -1
Router = Float32[np.ndarray, "experts hidden"]
_ALIKE = 0.01  # in squared distance over squared length. Unrelated rows give about 2, and rounding to bfloat16 3e-6


def _alike(theirs: Router, own: Router) -> Bool[np.ndarray, "theirs own"]:
    theirs, own = np.asarray(theirs, float), np.asarray(own, float)
    lengths = np.square(theirs).sum(axis=1)[:, None] + np.square(own).sum(axis=1)
    return lengths - 2 * theirs @ own.T <= _ALIKE * lengths / 2


def matched_by_routers(own: Sequence[Router], theirs: Sequence[Router]) -> Matches | None:
    """An expert keeps its row of the router through pruning, quantizing and saving.

    None if the rows do not tell, as when they were trained afresh or some are copies of others.
    """
    if not own or [router.shape[1] for router in own] != [router.shape[1] for router in theirs]:
        return None
    matches = []
    for alike in map(_alike, theirs, own):
        if alike.sum(axis=0).max() != 1 or alike.sum(axis=1).max() != 1:
            return None
        matches.append(np.where(alike.any(axis=1), alike.argmax(axis=1), NO_EXPERT))
    return matches


def matched_by_counts(
    own: Sequence[int], theirs: Sequence[int], prunings: Sequence[Sequence[np.ndarray]]
) -> Matches | None:
    """The reference is taken to be the model, or one that it was pruned from, if each layer has as many experts."""
    for kept in ([np.ones(count, bool) for count in own], *prunings):
        if list(map(len, kept)) == list(theirs):
            return [np.where(row, row.cumsum() - 1, NO_EXPERT) for row in kept if len(row)] or None
    return None
