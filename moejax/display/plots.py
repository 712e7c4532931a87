"""Data frames and figures. pandas and matplotlib are optional, and imported only here."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np
from jaxtyping import Int, Real

from moejax.display.tokens import COLOURS, GREY, commonest, label
from moejax.errors import MoejaxError, require_extra

_PANEL = (5.5, 3.6)  # inches
_MOST_LABELS = 96  # tokens along an axis. More would be too small to read, and are numbered
_INCHES_PER_LABEL = 0.19


def _optional(module: str) -> Any:
    require_extra("plot", module.partition(".")[0])
    return import_module(module)


def data_frame(columns: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> Any:
    return _optional("pandas").DataFrame(columns)


def panels_for(ax: Any, count: int = 1, size: tuple[float, float] = _PANEL) -> tuple[Any, list[Any]]:
    """A figure, and its axes: those that the caller gave, if any, which may be fewer than `count`.

    A new figure is closed to pyplot, so that a notebook shows it once and a long run does not pile them up.
    """
    if ax is not None:
        given = np.ravel(np.array(ax, object)).tolist()
        if not given or not all(isinstance(each, _optional("matplotlib.axes").Axes) for each in given):
            raise MoejaxError(f"ax must be matplotlib's Axes, or several of them, not {ax!r:.60}")
        return given[0].figure, given[:count]
    pyplot, columns = _optional("matplotlib.pyplot"), min(count, 2)
    rows = -(-count // columns)
    figure = pyplot.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    pyplot.close(figure)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def whole_ticks(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_locator(_optional("matplotlib.ticker").MaxNLocator("auto", integer=True, min_n_ticks=1))


def _layer_ticks(axes: Any, layers: Sequence[int], most: int = 12) -> None:
    shown = range(0, len(layers), -(-len(layers) // most))
    axes.set(ylabel="layer", yticks=shown, yticklabels=[layers[row] for row in shown])


def _token_ticks(axis: Any, tokens: Sequence[str], **style: Any) -> None:
    if len(tokens) > _MOST_LABELS:
        return whole_ticks(axis)
    axis.set_ticks(range(len(tokens)), list(map(label, tokens)), parse_math=False, fontsize=9, **style)


def _inches(labels: int, each: float = _INCHES_PER_LABEL) -> float:
    return max(3.6, 1.8 + each * min(labels, _MOST_LABELS))


def _colours_of(experts: Int[np.ndarray, "..."]) -> tuple[np.ndarray, dict[int, str]]:
    """Each entry's RGBA colour, and the colours of those experts that have their own."""
    rgba, own = _optional("matplotlib.colors").to_rgba, dict(zip(commonest(experts), COLOURS, strict=False))
    colours = np.where((experts >= 0)[..., None], rgba(GREY, 0.15), 0)
    for expert, colour in own.items():
        colours[experts == expert] = rgba(colour, 0.55)
    return colours, own


def heat_map(
    axes: Any, values: Real[np.ndarray, "layers experts"], layers: Sequence[int], title: str, **style: Any
) -> Any:
    """Draws a map of layers by experts, and returns its colour bar."""
    image = axes.imshow(values, aspect="auto", interpolation="nearest", **style)
    axes.set(xlabel="expert", title=title)
    _layer_ticks(axes, layers)
    whole_ticks(axes.xaxis)
    return axes.figure.colorbar(image, ax=axes)


def ratio_map(axes: Any, ratios: Real[np.ndarray, "layers experts"], layers: Sequence[int], title: str) -> None:
    bar = heat_map(axes, np.log2(ratios.clip(1e-3)), layers, title, cmap="RdBu_r", vmin=-4, vmax=4)
    bar.set_ticks([-4, -2, 0, 2, 4], labels=["1/16", "1/4", "1", "4", "16"])


def first_experts(
    ax: Any, experts: Int[np.ndarray, "layers tokens"], layers: Sequence[int], tokens: Sequence[str]
) -> Any:
    """Colours are each layer's own, since its experts have nothing to do with another layer's."""
    figure, (axes,) = panels_for(ax, size=(max(5.5, _inches(len(tokens), 0.24)), _inches(len(layers), 0.2) - 0.4))
    axes.imshow(np.stack([_colours_of(row)[0] for row in experts]), aspect="auto", interpolation="nearest")
    if len(tokens) <= _MOST_LABELS:
        for row, column in zip(*np.nonzero(experts >= 0), strict=True):
            axes.text(column, row, experts[row, column], ha="center", va="center", fontsize=7.5, in_layout=False)
    axes.set_title("The expert that each token weighs most")
    _layer_ticks(axes, layers, most=48)
    _token_ticks(axes.xaxis, tokens, rotation=60, ha="right", rotation_mode="anchor")
    return figure


def attention_pattern(ax: Any, pattern: Real[np.ndarray, "queries keys"], tokens: Sequence[str], title: str) -> Any:
    """The scale is a square root, since the first token often takes most of the weight."""
    side = _inches(len(tokens))
    figure, (axes,) = panels_for(ax, size=(side + 1, side))
    scale = _optional("matplotlib.colors").PowerNorm(0.5, 0, 1)
    image = axes.imshow(pattern, cmap="Blues", norm=scale, interpolation="nearest")
    axes.set(title=title, xlabel="key", ylabel="query")
    _token_ticks(axes.xaxis, tokens, rotation=90)
    _token_ticks(axes.yaxis, tokens)
    axes.figure.colorbar(image, ax=axes, shrink=0.7, ticks=[0, 0.05, 0.2, 0.5, 1])
    return figure


def predictions(
    ax: Any,
    likeliest: Sequence[Sequence[str]],
    probabilities: Real[np.ndarray, "layers tokens"],
    layers: Sequence[int],
    tokens: Sequence[str],
) -> Any:
    figure, (axes,) = panels_for(ax, size=(max(5.5, _inches(len(tokens), 0.72)), _inches(len(layers), 0.22) - 0.4))
    image = axes.imshow(probabilities, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    style = {"ha": "center", "va": "center", "fontsize": 8, "parse_math": False, "in_layout": False}
    for row, column in np.ndindex(probabilities.shape) if len(tokens) <= _MOST_LABELS else ():
        colour = "white" if probabilities[row, column] > 0.55 else "black"
        axes.text(column, row, label(likeliest[row][column], 9), color=colour, **style)
    axes.set_title("The likeliest next token, as read from each layer")
    _layer_ticks(axes, layers, most=49)
    _token_ticks(axes.xaxis, tokens)
    axes.figure.colorbar(image, ax=axes, label="probability")
    return figure


def over_picture(
    ax: Any, picture: Real[np.ndarray, "height width 3"], values: Real[np.ndarray, "rows columns"], title: str
) -> Any:
    """Draws values over a picture, beside the plain one unless only one panel is given. Integers are expert ids."""
    figure, (*plain, covered) = panels_for(ax, 2)
    height, width, _ = picture.shape
    style = {"extent": (0, width, height, 0), "interpolation": "nearest"}
    for axes in plain:
        axes.imshow(picture, **style)
    covered.imshow(picture.mean(axis=-1), cmap="gray", vmin=0, vmax=1, **style)
    covered.set_title(title)
    if values.dtype.kind == "f":
        figure.colorbar(covered.imshow(values, alpha=0.6, vmin=0, **style), ax=covered)
    else:
        colours, own = _colours_of(values)
        covered.imshow(colours, **style)
        patches = [_optional("matplotlib.patches").Patch(color=colour, label=name) for name, colour in own.items()]
        covered.legend(handles=patches, loc="center left", bbox_to_anchor=(1, 0.5))
    for axes in (*plain, covered):
        axes.set(xticks=[], yticks=[])
    return figure
