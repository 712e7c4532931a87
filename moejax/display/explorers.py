"""A text to explore by its experts or its attention. Where scripts do not run, the first state shows as it is."""

import base64
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int

from moejax.display.markup import Markup, View, require_small, shaded, tag, view
from moejax.display.tokens import COLOURS, GREY, commonest, visible

_OWN_COLOUR, _NO_COLOUR, _FULLEST = 0.42, 0.1, 0.75  # opacities, at which text can still be read
_LEVELS = 255  # of an attention weight's square root


def _flow(sequences: Sequence[Sequence[str]], styles: Iterator[str], notes: Iterator[str] | None = None) -> Markup:
    """A paragraph for each sequence. A note stands under its token."""

    def boxes(tokens: Sequence[str]) -> Iterator[Markup]:
        for token in tokens:
            text = tag("span", visible(token), style=next(styles))
            yield tag("span", text, [tag("sub", next(notes))] if notes else [], class_="mj-token")
            if "\n" in token:
                yield tag("br")
                yield tag("span", " " * (len(token) - len(token.rstrip(" "))), style="white-space:pre")  # as in code

    return tag("div", (tag("div", boxes(tokens), class_="mj-sequence") for tokens in sequences), class_="mj-text")


def _layer_slider(layers: Sequence[int], first: int) -> Markup:
    slider = tag(
        "input",
        type="range",
        min=0,
        max=len(layers) - 1,
        value=first,
        aria_label="layer",
        hidden="",
        disabled="" if len(layers) == 1 else None,
    )
    return tag("label", tag("b", f"Layer {layers[first]}", class_="mj-layer"), slider)


def routing(
    sequences: Sequence[Sequence[str]],
    layers: Sequence[int],
    experts: Int[np.ndarray, "layers tokens k"],
    weights: Float[np.ndarray, "layers tokens k"],
    note: str,
) -> View:
    """Tokens are counted through all the sequences. Each token's experts come with the heaviest first."""
    require_small(2 * experts.size, "choose fewer layers or tokens")
    first, legends = len(layers) // 2, [commonest(row) for row in experts[..., 0]]
    styles = {expert: shaded(colour, _OWN_COLOUR) for expert, colour in zip(legends[first], COLOURS, strict=False)}
    shown = experts[first, :, 0].tolist()
    text = _flow(
        sequences,
        (styles.get(expert, shaded(GREY, _NO_COLOUR)) for expert in shown),
        (str(expert) if expert >= 0 else "none" for expert in shown),
    )
    data = {
        "layers": list(layers),
        "experts": experts.tolist(),
        "weights": np.nan_to_num(np.round(1000 * weights), posinf=0, neginf=0).astype(int).tolist(),
        "legends": [list(legend) for legend in legends],
        "colours": [*COLOURS, GREY],
        "opacities": [_OWN_COLOUR, _NO_COLOUR, _FULLEST],
    }
    return view(
        tag("div", _layer_slider(layers, first), tag("select", aria_label="expert", hidden=""), class_="mj-controls"),
        tag("div", text, tag("div", class_="mj-side"), class_="mj-beside"),
        tag("div", f"Under each token is the expert that it weighs most. {note}", class_="mj-note"),
        script="routing",
        data=data,
    )


def attention(
    tokens: Sequence[str], layers: Sequence[int], patterns: Sequence[Float[np.ndarray, "queries heads keys"]], note: str
) -> View:
    queries, keys = np.tril_indices(len(tokens))
    require_small(len(layers) * patterns[0].shape[1] * len(keys), "choose fewer layers or tokens")
    first = len(layers) // 2

    def levels(weights: np.ndarray) -> np.ndarray:
        return np.sqrt(np.nan_to_num(weights).clip(0, 1))

    def encoded(of_layer: np.ndarray) -> list[str]:
        """By head, the lower triangle, row after row."""
        by_head = np.round(_LEVELS * levels(of_layer[queries, :, keys].T)).astype(np.uint8)
        return [base64.b64encode(head.tobytes()).decode() for head in by_head]

    styles = (shaded(COLOURS[0], _FULLEST * level) for level in levels(patterns[first][-1].mean(axis=0)))
    return view(
        tag(
            "div",
            _layer_slider(layers, first),
            tag("span", "mean of all heads", class_="mj-head"),
            class_="mj-controls",
        ),
        tag("div", class_="mj-heads"),
        tag("div", _flow([tokens], styles), tag("div", class_="mj-side"), class_="mj-beside"),
        tag("div", f"Shading shows where the last token looks, or the one that you point at. {note}", class_="mj-note"),
        script="attention",
        data={
            "layers": list(layers),
            "patterns": list(map(encoded, patterns)),
            "colour": COLOURS[0],
            "fullest": _FULLEST,
        },
    )
