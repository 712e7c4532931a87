"""Small integers in a little-endian stream of 32-bit words, which here runs down the first axis."""

import numpy as np
from jaxtyping import Int, UInt32


def from_words(
    words: UInt32[np.ndarray, "words streams"], bits: int, places: Int[np.ndarray, " count"]
) -> UInt32[np.ndarray, "count streams"]:
    word, shift = np.divmod(np.uint32(bits * places), np.uint32(32))
    values, split = words[word], shift + bits > 32
    values >>= shift[:, None]
    values[split] |= words[word[split] + 1] << 32 - shift[split, None]
    values &= 2**bits - 1
    return values


def to_words(values: UInt32[np.ndarray, "count streams"], bits: int) -> UInt32[np.ndarray, "words streams"]:
    """For a multiple of 32 values."""
    runs = values.reshape(-1, 32, values.shape[1])
    words = np.zeros((len(runs), bits, values.shape[1]), np.uint32)
    for place in range(32):
        word, shift = divmod(place * bits, 32)
        words[:, word] |= runs[:, place] << shift
        if shift + bits > 32:
            words[:, word + 1] |= runs[:, place] >> 32 - shift
    return words.reshape(-1, values.shape[1])
