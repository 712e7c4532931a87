"""Records as arrays, for a training loop of the user's own."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int32

from moejax.data.records import Data
from moejax.errors import require_integer
from moejax.training.data import Reading, read_examples
from moejax.training.packing import best_fit


class Tokens(NamedTuple):
    """Rows of `ids` and `segments`, with a mask of the `scored` tokens.

    Their loss is `-lm.trace(ids, segments=segments).logprobs[scored].mean()`.
    """

    ids: Int32[np.ndarray, "rows tokens"]
    segments: Int32[np.ndarray, "rows tokens"]  # 0 is padding, and a row's sequences count from 1
    scored: Bool[np.ndarray, "rows tokens"]


def tokens_for_a_loop(data: Data, reading: Reading, sequence_length: int | None) -> Tokens:
    """Unlike a training's rows, these hold each sequence's last token too."""
    if sequence_length is not None:
        require_integer("sequence_length", sequence_length, 2, reading.context + 1)
    examples = read_examples(data, reading, reading.context if sequence_length is None else sequence_length - 1)
    sizes = [len(example.ids) for example in examples]
    width = max(*sizes, sequence_length or 0)
    rows = [[index] for index in range(len(sizes))] if sequence_length is None else best_fit(sizes, [width])

    ids, segments = np.zeros((2, len(rows), width), np.int32)
    scored = np.zeros(ids.shape, bool)
    for number, row in enumerate(rows):
        start = 0
        for segment, index in enumerate(row, 1):
            stop = start + sizes[index]
            ids[number, start:stop], segments[number, start:stop] = examples[index].ids, segment
            scored[number, start + 1 : stop] = examples[index].scored[1:]
            start = stop
    return Tokens(ids, segments, scored)
