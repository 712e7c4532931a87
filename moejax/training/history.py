"""What a fine-tuning measured."""

from dataclasses import dataclass
from typing import Any

from moejax.display import data_frame, new_figure, whole_ticks


@dataclass(frozen=True, repr=False)
class History:
    """A row for each step, from before its update: step, loss, balance_loss, z_loss, gradient_norm, tokens, seconds."""

    rows: list[dict[str, float]]

    @property
    def losses(self) -> list[float]:
        return [row["loss"] for row in self.rows]

    def __repr__(self) -> str:
        return f"<moejax history: {len(self.rows)} steps, loss from {self.losses[0]:.4f} to {self.losses[-1]:.4f}>"

    def to_pandas(self) -> Any:
        return data_frame(self.rows)

    def plot(self) -> Any:
        """A matplotlib figure."""
        titles = {"loss": "Loss", "gradient_norm": "Gradient norm", "balance_loss": "Balance loss", "z_loss": "Z loss"}
        figure, panels = new_figure(4 if self.rows[0]["balance_loss"] else 2)
        for panel, (name, title) in zip(panels, titles.items(), strict=False):
            panel.plot([row["step"] for row in self.rows], [row[name] for row in self.rows], marker=".", markersize=3)
            panel.set(xlabel="step", title=title)
            whole_ticks(panel.xaxis)
        return figure
