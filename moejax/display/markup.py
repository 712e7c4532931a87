"""HTML that needs nothing from outside, and takes its page's colours, so that it suits a light or a dark theme.

Text enters only through `tag`, which escapes it. Scripts are fixed files, which find their data in an attribute.
"""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

from moejax.errors import MoejaxError

_MOST_NUMBERS = 1 << 23  # in one view. Past some megabytes, a notebook is slow to open and to save


class Markup(str):
    """A string that is HTML already, and is not escaped again."""


def tag(name: str, *children: str | Iterable[str], **attributes: object) -> Markup:
    """An underscore in an attribute's name is a hyphen, or at its end is dropped. One that is None is left out."""
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    inside = "".join(part if isinstance(part, Markup) else escape(part) for part in parts)
    given = {key.rstrip("_").replace("_", "-"): value for key, value in attributes.items() if value is not None}
    opening = name + "".join(f' {key}="{escape(str(value))}"' for key, value in given.items())
    return Markup(f"<{opening}>" if name in ("br", "input") else f"<{opening}>{inside}</{name}>")


def shaded(colour: str, opacity: float) -> str:
    """A background colour as an inline style, which even an untrusted notebook keeps."""
    red, green, blue = bytes.fromhex(colour[1:])
    return f"background-color:rgba({red},{green},{blue},{opacity:.2f})"


def table(head: Sequence[str], rows: Iterable[Iterable[str]], kind: str) -> Markup:
    """A cell is text, or a `td` of its own."""
    body = (tag("tr", (cell if isinstance(cell, Markup) else tag("td", cell) for cell in row)) for row in rows)
    whole = tag("table", tag("thead", tag("tr", (tag("th", name) for name in head))), tag("tbody", body), class_=kind)
    return tag("div", whole, class_="mj-scroll")


def require_small(numbers: int, advice: str) -> None:
    if numbers > _MOST_NUMBERS:
        raise MoejaxError(f"this view would hold {numbers:,} numbers, and the limit is {_MOST_NUMBERS:,}; {advice}")


def _own_file(name: str) -> Markup:
    return Markup(files(__package__).joinpath(name).read_text(encoding="utf-8"))


@dataclass(frozen=True, repr=False)
class View:
    """An interactive picture of up to 8 million numbers, which a notebook shows. Its `html` is a string."""

    html: str

    def __repr__(self) -> str:
        return "<moejax view: a notebook shows it, and save(path) writes it as a page>"

    def _repr_html_(self) -> str:
        return self.html

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as a web page."""
        head = (
            '<!doctype html><meta charset="utf-8"><meta name="color-scheme" content="light dark"><title>moejax</title>'
        )
        try:
            Path(path).expanduser().write_text(head + self.html, encoding="utf-8")
        except OSError as error:
            raise MoejaxError(f"{path} cannot be written: {error.strerror}") from None


def view(*children: str | Iterable[str], script: str | None = None, data: Any = None) -> View:
    """`script` is the stem of a file in this folder, which brings the view to life with `data`."""
    # The last two classes keep MathJax from typesetting what stands between dollar signs.
    classes = f"mj mj-{script or 'still'} tex2jax_ignore mathjax_ignore"
    root = tag("div", *children, class_=classes, data_json=script and json.dumps(data, separators=(",", ":")))
    # The braces keep its names to itself.
    scripts = [tag("script", Markup(f"{{\n{_own_file('shared.js')}{_own_file(f'{script}.js')}}}"))] if script else []
    return View(tag("div", tag("style", _own_file("style.css")), root, scripts))
