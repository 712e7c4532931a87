"""A recurrent state cannot go back to an earlier token, so a slot keeps copies from where prompts may branch off."""

from collections.abc import Iterable, Set
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Int32

Snapshots = dict[int, Any]  # by the number of tokens that the state has seen, in rising order
_BUDGET_BYTES = 1 << 31  # for all slots together
_FEWEST, _MOST = 2, 8  # in a slot
_IN_PLAIN_TEXT = 256  # tokens between the places at which a text without messages may get its last one


def snapshots_per_slot(cache_bytes: int) -> int:
    """From the size of one for each slot."""
    return int(np.clip(_BUDGET_BYTES // cache_bytes, _FEWEST, _MOST))


def likely_branches(prompt: Int32[np.ndarray, " tokens"], end_ids: Set[int], stride: int) -> set[int]:
    """After the first message, which other chats may share; after the last, since templates rewrite what follows."""
    ends = 1 + np.flatnonzero(np.isin(prompt, list(end_ids)))
    places: Iterable[int] = (
        ends[[0, -1]].tolist() if len(ends) else [(len(prompt) - 1) // _IN_PLAIN_TEXT * _IN_PLAIN_TEXT]
    )
    return {*places, *range(stride, len(prompt), stride)}


def thinned(snapshots: Snapshots, most: int, stride: int) -> Snapshots:
    """Of too many, the one that spares the fewest tokens goes, a merely regular one first, and never the last."""
    if len(snapshots) <= most:
        return snapshots
    *_, dropped = min((at % stride > 0, at - before, at) for before, at in pairwise([0, *list(snapshots)[:-1]]))
    return {place: state for place, state in snapshots.items() if place != dropped}
