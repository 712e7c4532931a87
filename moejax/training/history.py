"""What a training measured."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Int32

from moejax.display.plots import data_frame, panels_for, whole_ticks

Row = dict[str, float]
_PANELS = {  # the first four that a training has are drawn
    "reward": "Reward",
    "reply_tokens": "Tokens in a reply",
    "loss": "Loss",
    "accuracy": "Chosen replies preferred",
    "gradient_norm": "Gradient norm",
    "imbalance": "Busiest expert's load, over the mean",
    "router_entropy": "Router entropy",
}


@dataclass(frozen=True, repr=False, eq=False)
class History:
    """The measures of a training.

    Attributes:
        rows: A dict for each step, measured before its update. It has `step`, `loss`, `balance_loss`, `z_loss`,
            `gradient_norm`, `learning_rate`, `tokens`, `padding`, `seconds` and `peak_memory`; `flops` and `mfu`,
            counted as in PaLM's paper; and for the routers `imbalance` (the busiest expert's load over the mean),
            `dead_experts` and `router_entropy`.
        validation: A dict for each time that the held-out data was measured.
    """

    rows: list[Row] = field(default_factory=list)
    validation: list[Row] = field(default_factory=list)
    _loads: list[np.ndarray] = field(default_factory=list)

    @property
    def losses(self) -> list[float]:
        """Each step's loss."""
        return [row["loss"] for row in self.rows]

    @property
    def best(self) -> Row | None:
        """The row of `validation` with the lowest loss."""
        return min(self.validation, key=lambda row: row["loss"], default=None)

    @property
    def loads(self) -> Int32[np.ndarray, "steps sparse_layers experts"]:
        """How many tokens chose each expert, as [steps, layers, experts]."""
        return np.stack(self._loads)

    def __repr__(self) -> str:
        name = "reward" if "reward" in self.rows[0] else "loss"
        facts = f"{len(self.rows)} steps, {name} from {self.rows[0][name]:.4f} to {self.rows[-1][name]:.4f}"
        if best := self.best:
            facts += f"; held out, from {self.validation[0][name]:.4f} to {best[name]:.4f} at step {best['step']}"
        return f"<moejax history: {facts}>"

    def to_pandas(self) -> Any:
        """Returns the rows as a data frame."""
        return data_frame(self.rows)

    def plot(self, ax: Any = None) -> Any:
        """Draws the curves."""
        names = [name for name in _PANELS if name in self.rows[-1]][:4]
        figure, panels = panels_for(ax, len(names))
        for panel, name in zip(panels, names, strict=False):
            curves = {"training": self.rows, "held out": self.validation}
            if name == "loss" and "reward" in names:  # its held-out loss is only the reward, negated
                del curves["held out"]
            for label, rows in curves.items():
                if points := [(row["step"], row[name]) for row in rows if name in row]:
                    panel.plot(*zip(*points, strict=True), marker=".", label=label)
            if len(panel.lines) > 1:
                panel.legend()
            panel.set(xlabel="step", title=_PANELS[name])
            whole_ticks(panel.xaxis)
        return figure
