"""Turning tokens into text as they arrive, up to a stop string."""

import codecs
from collections.abc import Sequence

from moejax.text.markers import TAGS, certain_length
from moejax.text.message import MessageParser


class TextStream:
    """Holds back half a character, and whatever may yet turn out to begin a stop string.

    With a parser, a stop string counts only in the answer, and not in reasoning or a tool call. One that holds a tag,
    such as "</think>", counts anywhere.
    """

    def __init__(self, stop_strings: Sequence[str] = (), parser: MessageParser | None = None) -> None:
        self._stop_strings, self._parser = stop_strings, parser if stop_strings else None
        self._tagged = [stop for stop in stop_strings if any(tag in stop for tag in TAGS)]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._answer_at = 0  # what is held before this place is not of the answer
        self.stopped = False

    def add(self, token: bytes, *, last: bool = False, may_stop: bool = True) -> str:
        """The text that is now certain."""
        if self.stopped:
            return ""
        text = self._decoder.decode(token, last)
        # A token may span the end of the reasoning, so the parser is asked after each character.
        for piece in text if self._parser else [text]:
            self._held += piece
            if self._parser:
                list(self._parser.add(piece))
                self._answer_at = self._answer_at if self._parser.in_answer else len(self._held)
            if may_stop and self._find_stop(self._tagged if self._undecided else self._stop_strings):
                return self._held
        self._answer_at = self._answer_at if may_stop else len(self._held)
        if may_stop and last and self._find_stop(self._stop_strings):
            return self._held
        certain = len(self._held) if last else certain_length(self._held, self._stop_strings)
        certain = min(certain, self._answer_at) if self._undecided and not last else certain
        given, self._held = self._held[:certain], self._held[certain:]
        self._answer_at = max(0, self._answer_at - certain)
        return given

    @property
    def _undecided(self) -> bool:
        return bool(self._parser and self._parser.undecided)

    def _find_stop(self, stop_strings: Sequence[str]) -> bool:
        """The first to be complete wins, so that it does not matter where tokens divide."""
        places = (
            (stop, self._held.find(stop, 0 if stop in self._tagged else self._answer_at)) for stop in stop_strings
        )
        if found := [(at + len(stop), at) for stop, at in places if at >= 0]:
            self._held, self.stopped = self._held[: min(found)[1]], True
        return self.stopped
