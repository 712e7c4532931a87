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
