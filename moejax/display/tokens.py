"""Tokens as people should see them."""

import unicodedata

import numpy as np
from jaxtyping import Int

# They stay apart when they are translucent, over a light or a dark page.
COLOURS = (
    "#3b82f6", "#f97316", "#22c55e", "#ec4899", "#facc15", "#8b5cf6",
    "#22d3ee", "#dc2626", "#a3e635", "#92612d", "#0d9488", "#e879f9",
)  # fmt: skip
GREY = "#8a8f98"
LINE_END, SPACE = "\u21b5", "\u00b7"
_MARKS = {"\n": LINE_END, "\t": "\u2192"}
_PART_OF_A_CHARACTER = "\u2026"
_HIDDEN = ("Cc", "Cf", "Cs", "Zl", "Zp")  # categories that draw nothing, or that move the text around them


def visible(token: str) -> str:
    """Line ends and tabs get marks, and other control characters their escapes."""

    def shown(character: str) -> str:
        is_hidden = unicodedata.category(character) in _HIDDEN
        return _MARKS.get(character) or (ascii(character)[1:-1] if is_hidden else character)

    return "".join(map(shown, token)) or _PART_OF_A_CHARACTER


def label(token: str, longest: int = 14) -> str:
    """A short label for a token that stands alone, where spaces would not show."""
    text = visible(token).strip(" ") or SPACE * len(token)
    return text if len(text) <= longest else text[: longest - 1] + "\u2026"


def commonest(experts: Int[np.ndarray, "..."]) -> dict[int, int]:
    """Counts the commonest experts, as many as there are colours. The others are drawn in grey."""
    ids, counts = np.unique(experts[experts >= 0], return_counts=True)
    return {int(ids[at]): int(counts[at]) for at in np.argsort(-counts, kind="stable")[: len(COLOURS)]}
