"""Settings are hashed and written as JSON, but users give them as NumPy's numbers and as lists."""

from dataclasses import fields
from typing import Any


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_plain, value)) if isinstance(value, list | tuple | range) else value


def make_plain(settings: Any) -> None:
    """Gives a frozen dataclass, from its `__post_init__`, Python's own numbers and tuples."""
    for field in fields(settings):
        object.__setattr__(settings, field.name, _plain(getattr(settings, field.name)))
