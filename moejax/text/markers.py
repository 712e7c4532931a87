"""The tags around a reply's reasoning and tool calls."""

from collections.abc import Sequence

THINK, END_THINK, CALL, END_CALL = TAGS = "<think>", "</think>", "<tool_call>", "</tool_call>"


def certain_length(text: str, markers: Sequence[str]) -> int:
    """Of the text before an end that may yet turn out to begin a marker."""
    earliest = max(0, len(text) - max(map(len, markers), default=0))
    return next((at for at in range(earliest, len(text)) if any(m.startswith(text[at:]) for m in markers)), len(text))
