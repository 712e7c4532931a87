"""gpt-oss's replies, which are messages on channels, put into the tags that other models write.

Code that reads a reply then needs to know only one form: the analysis channel is reasoning, a message to a function
is a tool call, and any other message is content.
"""

import json
import re
from collections.abc import Sequence

from moejax.text.markers import CALL, CHANNEL, CONSTRAIN, END_CALL, END_THINK, MESSAGE, START, THINK, THINK_AGAIN
from moejax.text.tokenizer import Tokenizer

_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


def last_message(tokenizer: Tokenizer, prompt: Sequence[int]) -> Sequence[int]:
    """The tokens of the prompt's last message, which the reply continues. Empty if the prompt has another format."""
    if (start := tokenizer._harmony.get(START)) is None:
        return []
    return next((prompt[at:] for at in reversed(range(len(prompt))) if prompt[at] == start), [])


class Channels:
    """Translates a reply token by token. Only control tokens separate its messages."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer, self._names = tokenizer, {id_: name for name, id_ in tokenizer._harmony.items()}
        self._header: bytes | None = b""  # None in a message's text
        self._closing = ""  # what to write when that message ends
        self.in_reasoning = self._has_content = False
        for token in last_message(tokenizer, prompt):
            self.add(token)

    @property
    def in_header(self) -> bool:
        return self._header is not None

    def add(self, token: int) -> bytes:
        name = self._names.get(token)
        if name is None:
            data = self._tokenizer.token_bytes(token, skip_special=True)
            if self._header is None:
                return data
            self._header += data
            return b""
        if name == MESSAGE:
            return b"" if self._header is None else self._opening(self._header.decode(errors="replace")).encode()
        if name == CONSTRAIN and self._header is None:
            return b""
        closing = self.finish() if self._header is None else b""
        self._header = (self._header or b"") + name.encode() if name in (CHANNEL, CONSTRAIN) else b""
        return closing

    def finish(self) -> bytes:
        """Returns the text that closes the current message, once the model has ended it."""
        closing, self._closing = self._closing, ""
        return closing.encode()

    def _opening(self, header: str) -> str:
        self._header, recipient = None, _RECIPIENT.search(header)
        was_reasoning, self.in_reasoning = self.in_reasoning, not recipient and f"{CHANNEL}analysis" in header
        if self.in_reasoning:
            if was_reasoning:
                return "\n\n"
            return THINK_AGAIN if self._has_content else THINK
        gap = END_THINK if was_reasoning else "\n\n" * self._has_content
        self._has_content = True
        if not recipient:
            return gap
        self._closing = f"}}\n{END_CALL}"
        return f'{gap}{CALL}\n{{"name": {json.dumps(recipient[1], ensure_ascii=False)}, "arguments": '
