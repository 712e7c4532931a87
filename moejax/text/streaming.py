"""Turning tokens into text as they arrive."""

import codecs
from collections.abc import Sequence


def certain_length(text: str, markers: Sequence[str]) -> int:
    """Of the text before an end that may yet turn out to begin a marker."""
    earliest = max(0, len(text) - max(map(len, markers), default=0))
    return next((at for at in range(earliest, len(text)) if any(m.startswith(text[at:]) for m in markers)), len(text))


class TextStream:
    """Holds back half a character, and whatever may yet turn out to begin a stop string."""

    def __init__(self, stop_strings: Sequence[str] = ()) -> None:
        self._stop_strings = stop_strings
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def add(self, token: bytes, *, last: bool = False) -> str:
        """The text that is now certain."""
        if self.stopped:
            return ""
        text = self._held + self._decoder.decode(token, last)
        found = [(at + len(stop), at) for stop in self._stop_strings if (at := text.find(stop)) >= 0]
        if found:  # the first to be complete wins, so that it does not matter where tokens divide
            self.stopped = True
            return text[: min(found)[1]]
        certain = len(text) if last else certain_length(text, self._stop_strings)
        self._held = text[certain:]
        return text[:certain]
