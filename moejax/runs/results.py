"""A run's results, as a table and as plots."""

import csv
import io
import json
import math
import os
import statistics
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from numbers import Real
from pathlib import Path
from typing import Any

from moejax.checkpoints.output import replacing
from moejax.display.plots import data_frame, panels_for
from moejax.errors import MoejaxError
from moejax.paths import any_path, refreshed
from moejax.runs.folder import Manifest, stored_result
from moejax.runs.layout import Layout, kind_of
from moejax.runs.schema import Experiment, described

_MOST_PANELS = _MOST_TICKS = 12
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


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_seed(key: str) -> bool:
    return key.rpartition(".")[2] == "seed"


def _settings(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flattens an experiment, as plain data, into dotted keys and values."""
    if prefix == "steps.":
        node = dict(enumerate(node))
    if node is None and prefix.count(".") == 3 and prefix.startswith("steps."):  # a kind that the step is not
        return
    if not isinstance(node, dict):
        yield prefix.removesuffix("."), node
        return
    for key, value in node.items():
        yield from _settings(value, f"{prefix}{key}.")


def _differences(runs: Sequence[Sequence[Experiment]]) -> list[dict[str, Any]]:
    """For each run, the settings in which it differs from another, of those that none sweeps."""
    firsts, swept = [], set[str]()
    for experiments in runs:
        first, *others = (dict(_settings(described(each))) for each in experiments)
        firsts.append({"steps": ", ".join(step.kind for step in experiments[0].steps)} | first)
        swept |= {key for own in others for key in own | first if own.get(key) != first.get(key)}

    def differs(key: str) -> bool:
        """A step that only one of two runs has shows in `steps`, and not in each of its settings."""
        return any(
            one.get(key) != other.get(key) and ((key in one and key in other) or one["steps"] == other["steps"])
            for one, other in combinations(firsts, 2)
        )

    keys = [key for key in dict.fromkeys(key for own in firsts for key in own) if key not in swept and differs(key)]
    return [{key: own.get(key) for key in keys} for own in firsts]


@dataclass(frozen=True, repr=False)
class RunResults:
    """The results of a run.

    Attributes:
        rows: A dict for each point of the sweep, with its swept values, and each step's measures as "STEP.NAME".
        swept: The keys that were swept.
        folder: Where the run is kept.
    """

    folder: Path
    swept: list[str]
    rows: list[dict[str, Any]]

    @classmethod
    def _of(cls, folder: Path, layout: Layout, results: Mapping[str, Any]) -> "RunResults":
        rows = []
        for _, swept, names in layout.points:
            row, kinds = dict(swept), Counter(map(kind_of, names))
            for place, name in enumerate(names):
                label = kind if kinds[kind := kind_of(name)] == 1 else f"{place}-{kind}"
                measures = (results[name] or {}).get("measures") or {}
                row |= {f"{label}.{key}": value for key, value in measures.items()}
            rows.append(row)
        return cls(folder, list(layout.points[0].swept), rows)

    @classmethod
    def load(cls, folder: str | os.PathLike[str], *others: str | os.PathLike[str]) -> "RunResults":
        """Opens a run, finished or not. Several runs make one table, with the settings in which they differ."""
        homes = [refreshed(any_path(each)) for each in (folder, *others)]
        manifests, runs = list(map(Manifest, homes)), []
        for home, manifest in zip(homes, manifests, strict=True):
            runs.append(cls._of(home, manifest.layout, {n: stored_result(home / n) for n in manifest.layout.names}))
        if not others:
            return runs[0]
        differences = _differences([manifest.experiments for manifest in manifests])
        names = [home.name for home in homes] if len({home.name for home in homes}) == len(homes) else map(str, homes)
        rows = [
            {"run": name} | settings | row
            for name, settings, run in zip(names, differences, runs, strict=True)
            for row in run.rows
        ]
        # A plot's axis is the last key: a swept one, or else a setting, or else the run.
        swept = dict.fromkeys(["run", *differences[0], *(key for run in runs for key in run.swept)])
        return cls(homes[0], list(swept), rows)

    def _columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def _headlines(self) -> list[str]:
        """The main measures, and all the numbers of the user's own steps."""

        def is_headline(name: str) -> bool:
            step, _, measure = name.partition(".")
            if step.endswith("python"):
                return not measure.endswith("_error") and any(_is_number(row.get(name)) for row in self.rows)
            return name.rpartition(".")[2] in _HEADLINES

        return [name for name in self._columns() if name not in self.swept and is_headline(name)]

    def over_seeds(self) -> "RunResults":
        """Returns the rows averaged over any swept `seed`, with standard errors."""
        if not (seeds := list(filter(_is_seed, self.swept))):
            return self
        swept, groups, rows = [key for key in self.swept if key not in seeds], defaultdict(list), []
        draws = {(row.get("run"), *map(row.get, seeds)) for row in self.rows}
        if "run" in swept and len(draws) == len({run for run, *_ in draws}):  # each seed is a run of its own
            swept.remove("run")
        for row in self.rows:
            groups[json.dumps([row.get(key) for key in swept])].append(row)
        measures = [name for name in self._columns() if name not in self.swept and not name.endswith("_error")]
        for alike in groups.values():
            found = {name: [row[name] for row in alike if _is_number(row.get(name))] for name in measures}
            counts = [len(values) for values in found.values() if values]
            row = {key: alike[0].get(key) for key in swept} | {"seeds": min(counts, default=0)}
            for name, values in found.items():
                is_finite = all(map(math.isfinite, values))  # `statistics` raises on NaN and infinity
                if values:
                    row[name] = statistics.fmean(values) if is_finite else sum(values) / len(values)
                if len(values) > 1 and is_finite:
                    row[f"{name}_error"] = statistics.stdev(values) / math.sqrt(len(values))
            rows.append(row)
        return RunResults(self.folder, swept, rows)

    def _short_keys(self) -> dict[str, str]:
        """Swept keys by their last parts, unless two share that."""
        counts = Counter(key.rpartition(".")[2] for key in self.swept)
        return {key: last if counts[last := key.rpartition(".")[2]] == 1 else key for key in self.swept}

    def _table(self) -> list[list[str]]:
        """The cells to print, with a heading. A table of one point is transposed."""
        own = self.over_seeds() if self._headlines() else self
        others = [name for name in own._columns() if name not in own.swept]
        notes = [name for name in others if name == "seeds" or name.endswith(".continues")]
        measures = [*notes, *own._headlines()] if own._headlines() else others

        def cell(row: dict[str, Any], name: str) -> str:
            error = row.get(f"{name}_error") if "seeds" in row else None
            return _on_one_line(row.get(name, "")) + ("" if error is None else f" +/- {error:.2g}")

        head = [*own._short_keys().values(), *measures]
        table = [head, *([cell(row, name) for name in [*own.swept, *measures]] for row in own.rows)]
        return [list(pair) for pair in zip(*table, strict=True)] if len(own.rows) == 1 else table

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)

    def to_pandas(self) -> Any:
        """Returns the rows as a data frame."""
        return data_frame(self.rows)

    def _to_csv(self) -> str:
        text, names = io.StringIO(), self._columns()
        csv.writer(text).writerows(map(_cell, line) for line in [names, *(map(row.get, names) for row in self.rows)])
        return text.getvalue()

    @property
    def _plottable(self) -> bool:
        return bool(self.swept and self._headlines())

    def plot(self, ax: Any = None) -> Any:
        """Draws the main measures against the last swept key, averaged over any seeds."""
        if not self._plottable:
            raise MoejaxError("there is nothing to plot: this run has no sweep, or no measures")
        own, lines = self.over_seeds(), defaultdict(list)
        *others, across = own.swept or ["seeds"]
        if "run" in others and len({_shown([row.get(key) for key in own.swept[1:]]) for row in own.rows}) == len(
            own.rows
        ):
            others.remove("run")  # its settings tell it from the rest
        names, short = own._headlines()[:_MOST_PANELS], own._short_keys()
        figure, panels = panels_for(ax, len(names))
        for row in own.rows:
            lines[", ".join(f"{short[key]} {_shown(row.get(key))[-24:]}" for key in others)].append(row)
        numeric = bool(own.swept) and all(_is_number(row.get(across)) for row in own.rows)
        for panel, name in zip(panels, names, strict=False):
            for label, rows in lines.items():
                rows = [row for row in rows if _is_number(row.get(name))]
                rows = sorted(rows, key=lambda row: row[across]) if numeric else rows
                places = [row[across] if numeric else _literal(_shown(row.get(across))) for row in rows]
                errors = [row.get(f"{name}_error") or 0 for row in rows]
                style = {"marker": "o", "capsize": 3, "linestyle": "-" if numeric else "none"}
                panel.errorbar(places, [row[name] for row in rows], errors, label=_literal(label), **style)
            if numeric and len(ticks := sorted({row[across] for row in own.rows})) <= _MOST_TICKS:
                panel.set_xticks(ticks)
            if not numeric:
                texts = [tick.get_text() for tick in panel.get_xticklabels()]
                panel.set_xticks(range(len(texts)), [text[-24:] for text in texts])
            panel.set(xlabel=_literal(short.get(across, across)), title=_literal(name))
        if others and len(lines) <= _MOST_TICKS:
            panels[0].legend()
        return figure
