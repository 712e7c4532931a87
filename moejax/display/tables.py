"""The logit lens and the experts' contexts, as HTML."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from moejax.display.markup import Markup, View, shaded, table, tag, view
from moejax.display.tokens import COLOURS, label, visible


def lens(
    tokens: Sequence[str],
    layers: Sequence[int],
    predictions: Sequence[Sequence[Sequence[str]]],
    probabilities: Float[np.ndarray, "layers tokens top"],
    note: str,
) -> View:
    def row(token: int) -> Iterator[str]:
        yield label(tokens[token])
        for of_layer, chances in zip(predictions, probabilities[:, token], strict=True):
            likeliest = zip(of_layer[token], chances, strict=True)
            details = "\n".join(f"{chance:.3f}  {visible(text)}" for text, chance in likeliest)
            yield tag("td", label(of_layer[token][0], 10), style=shaded(COLOURS[0], 0.75 * chances[0]), title=details)

    about = "The likeliest next token as read from each layer, shaded by its probability. Point at one for the others."
    head = ["after", f"layer {layers[0]}", *map(str, layers[1:])]
    return view(table(head, map(row, range(len(tokens))), "mj-lens"), tag("div", f"{about} {note}", class_="mj-note"))


class Context(NamedTuple):
    tokens: list[str]
    weights: list[float]  # that each of them gives the expert
    place: int  # of the token that it was found for

    @property
    def parts(self) -> tuple[str, str, str]:
        """What comes before that token, itself, and what follows."""
        return "".join(self.tokens[: self.place]), self.tokens[self.place], "".join(self.tokens[self.place + 1 :])


class Profile(NamedTuple):
    """One expert's share of tokens, favourite tokens and best contexts."""

    frequency: float
    tokens: list[tuple[str, float]]  # that it favours, with the mean weights that they give it
    contexts: list[Context]


def _line(context: Context) -> Markup:
    """Lines are aligned at their tokens."""
    own = context.weights[context.place]
    spans = [
        tag("span", visible(token), style=shaded(COLOURS[1], 0.5 * min(1, max(0, weight / own)) ** 3))
        for token, weight in zip(context.tokens, context.weights, strict=True)
    ]
    before, (token, *after) = spans[: context.place], spans[context.place :]
    return tag(
        "div", tag("span", f"{own:.2f}"), tag("span", before), tag("span", tag("b", token), after), class_="mj-line"
    )


def contexts(profiles: Mapping[int, Profile], note: str) -> View:
    def row(expert: int, profile: Profile) -> Iterator[Markup]:
        yield tag("td", tag("b", str(expert)), tag("div", f"{profile.frequency:.1%}", class_="mj-faint"))
        means = ((tag("span", f"{mean:.2f}  ", class_="mj-faint"), label(token)) for token, mean in profile.tokens)
        yield tag("td", (tag("div", *parts) for parts in means))
        yield tag("td", map(_line, profile.contexts))

    head = ["expert, and its\nshare of tokens", "favourite tokens,\nand mean weights", "where it gets the most weight"]
    rows = (row(*each) for each in profiles.items())
    return view(table(head, rows, "mj-contexts"), tag("div", note, class_="mj-note"))
