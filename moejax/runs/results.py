"""A run's results, as a table and as plots."""

import csv
import io
import json
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from moejax.checkpoints.output import replacing
from moejax.display.plots import data_frame, panels_for
from moejax.errors import MoejaxError

_MOST_PANELS = 12
_OF_LM_EVAL = ("acc", "acc_norm", "exact_match", "word_perplexity")
_HEADLINES = (
    "perplexity",
    "perplexity_ratio",
    "kl",
    "top1",
    "routing_changes",
    "bits_per_weight",
    "last_loss",
    "last_reward",
    "last_validation_loss",
    "last_validation_reward",
    *_OF_LM_EVAL,
)


def save_plot(path: Path, plot: Callable[[], Any]) -> None:
    try:
        figure = plot()
    except MoejaxError as error:
        warnings.warn(f"the run has no plots, since {error}", stacklevel=1)
        return
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    return value if isinstance(value, str) else json.dumps(value)


def _on_one_line(value: Any) -> str:
    escaped = repr(_shown(value))[1:-1]
    return escaped[:60]


def _literal(text: str) -> str:
    """matplotlib would take what stands between dollar signs for a formula."""
    return text.replace("$", r"\$")


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    text = value if isinstance(value, Real) or value is None else _shown(value)
    return f"'{text}" if isinstance(text, str) and text.lstrip().startswith(("=", "+", "-", "@")) else text


@dataclass(frozen=True, repr=False)
class RunResults:
    """A row for each point of the sweep: its swept values, and then each step's measures as "STEP.NAME"."""

    folder: Path
    swept: list[str]
    rows: list[dict[str, Any]]

    def _columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def _headlines(self) -> list[str]:
        return [name for name in self._columns() if name.rpartition(".")[2] in _HEADLINES and name not in self.swept]

    def __repr__(self) -> str:
        measures = self._headlines() or [name for name in self._columns() if name not in self.swept]
        names = self.swept + measures
        labels = [name.rpartition(".")[2] for name in self.swept] + measures
        table = [labels, *([_on_one_line(row.get(name, "")) for name in names] for row in self.rows)]
        if len(self.rows) == 1:
            table = [list(pair) for pair in zip(*table, strict=True)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)

    def to_pandas(self) -> Any:
        return data_frame(self.rows)

    def _to_csv(self) -> str:
        text, names = io.StringIO(), self._columns()
        csv.writer(text).writerows(map(_cell, line) for line in [names, *(map(row.get, names) for row in self.rows)])
        return text.getvalue()

    @property
    def _plottable(self) -> bool:
        return bool(self.swept and self._headlines())

    def plot(self) -> Any:
        """A matplotlib figure: the main measures against the last swept key, with a line for each value of the rest."""
        if not self._plottable:
            raise MoejaxError("there is nothing to plot: this run has no sweep, or no measures")
        *others, across = self.swept
        names, lines = self._headlines()[:_MOST_PANELS], defaultdict(list)
        figure, panels = panels_for(None, len(names))
        for row in self.rows:
            lines[", ".join(f"{key.rpartition('.')[2]} {_shown(row[key])}" for key in others)].append(row)
        numeric = all(isinstance(row[across], Real) for row in self.rows)
        for panel, name in zip(panels, names, strict=True):
            for label, rows in lines.items():
                rows = [row for row in rows if name in row]
                places = [row[across] if numeric else _literal(_shown(row[across])[:24]) for row in rows]
                errors = [row.get(f"{name}_error", 0) for row in rows]
                style = {"marker": "o", "capsize": 3, "linestyle": "-" if numeric else "none"}
                panel.errorbar(places, [row[name] for row in rows], errors, label=_literal(label), **style)
            if numeric:
                panel.set_xticks(sorted({row[across] for row in self.rows}))
            panel.set(xlabel=_literal(across.rpartition(".")[2]), title=name)
        if others:
            panels[0].legend()
        return figure
