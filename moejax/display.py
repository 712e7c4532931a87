"""What results share in a notebook. pandas and matplotlib are optional, and imported only here."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np
from jaxtyping import Real

from moejax.errors import require_extra


def _optional(module: str) -> Any:
    require_extra("plot", module.partition(".")[0])
    return import_module(module)


def data_frame(columns: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> Any:
    return _optional("pandas").DataFrame(columns)


def new_figure(panels: int = 1, width: float = 5.5) -> tuple[Any, list[Any]]:
    """Closed to pyplot, so that a notebook shows it once and a long run does not pile them up."""
    pyplot, columns = _optional("matplotlib.pyplot"), min(panels, 2)
    rows = -(-panels // columns)
    figure = pyplot.figure(figsize=(width * columns, 3.6 * rows), layout="constrained")
    pyplot.close(figure)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]


def whole_ticks(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_locator(_optional("matplotlib.ticker").MaxNLocator("auto", integer=True, min_n_ticks=1))


def heat_map(
    axes: Any, values: Real[np.ndarray, "layers columns"], layers: Sequence[int], across: str, label: str, **style: Any
) -> None:
    image = axes.imshow(values, aspect="auto", interpolation="nearest", **style)
    shown = range(0, len(layers), -(-len(layers) // 12))
    axes.set(xlabel=across, ylabel="layer", title=label, yticks=shown, yticklabels=[layers[row] for row in shown])
    whole_ticks(axes.xaxis)
    axes.figure.colorbar(image, ax=axes)


def over_picture(
    picture: Real[np.ndarray, "height width 3"], values: Real[np.ndarray, "rows columns"], label: str
) -> Any:
    """Beside the plain picture. Whole numbers are names, of which the ten commonest get a colour."""
    figure, (plain, covered) = new_figure(2)
    height, width, _ = picture.shape
    style = {"extent": (0, width, height, 0), "interpolation": "nearest"}
    plain.imshow(picture, **style)
    covered.imshow(picture.mean(axis=-1), cmap="gray", vmin=0, vmax=1, **style)
    covered.set_title(label)
    if values.dtype.kind == "f":
        figure.colorbar(covered.imshow(values, alpha=0.6, vmin=0, **style), ax=covered)
    else:
        names, places, counts = np.unique(values, return_inverse=True, return_counts=True)
        order, colours = np.argsort(-counts, kind="stable"), _optional("matplotlib").colormaps["tab10"]
        ranks = np.argsort(order)[places].reshape(values.shape)
        covered.imshow(np.ma.masked_greater_equal(ranks, colours.N), cmap=colours, vmin=0, vmax=9, alpha=0.6, **style)
        patch = _optional("matplotlib.patches").Patch
        shown = [patch(color=colours(rank), label=name) for rank, name in enumerate(names[order][: colours.N])]
        covered.legend(handles=shown, loc="center left", bbox_to_anchor=(1, 0.5))
    for axes in (plain, covered):
        axes.set(xticks=[], yticks=[])
    return figure
