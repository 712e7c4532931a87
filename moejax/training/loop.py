"""Fine-tuning from start to end, and what it measured."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import optax
from tqdm.auto import tqdm

from moejax.checkpoints.live import with_adapter
from moejax.decoder import Decoder
from moejax.display import data_frame, new_figure, whole_ticks
from moejax.errors import MoejaxError
from moejax.training.data import UNSCORED, Dataset
from moejax.training.gradients import gradients
from moejax.training.optimizer import Optimizer
from moejax.training.parameters import new_adapter, trainable, unpadded_shapes, with_trained
from moejax.training.resuming import TrainingIdentity, opened_checkpoints
from moejax.training.settings import Training

# What a fine-tuning measured.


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


# Fine-tuning from start to end.

_MOST_TOKENS_IN_A_STEP = 1 << 27


def train(
    model: Decoder,
    data: Dataset,
    settings: Training,
    optimizer: optax.GradientTransformation | None,
    report: Callable[[dict[str, float]], object] | None,
    teacher: Decoder | None = None,
    folder: Path | None = None,
    allow_mismatch: bool = False,
) -> tuple[Decoder, History]:
    partition, shape = model.runtime.partition, (settings.accumulation, settings.batch_size or 1)
    if math.prod(shape) * data.lengths[-1] > _MOST_TOKENS_IN_A_STEP:
        raise MoejaxError(f"a step is limited to {_MOST_TOKENS_IN_A_STEP:,} tokens; lower batch_size or accumulation")
    original, model = model, with_adapter(model, new_adapter(model, settings))
    parameters, updater = trainable(model, settings), Optimizer(partition, settings, optimizer)
    size = sum(4 * math.prod(array.sharding.shard_shape(array.shape)) for array in jax.tree.leaves(parameters))
    copies = 4  # the parameters, their gradients and AdamW's two moments
    partition.require_memory(copies * size, "the state of training", "use LoRA, a lower rank or fewer targets")
    state, rows = updater.first_state(parameters), list[Any]()
    placed, checkpoints = model.placed(), None
    with ExitStack() as stack:
        if folder:
            identity = TrainingIdentity(
                original, teacher, data, settings, optimizer, unpadded_shapes(model, parameters)
            )
            checkpoints = stack.enter_context(opened_checkpoints(folder, model, identity, allow_mismatch))
            state, rows = checkpoints.restore(state, settings.steps)
        teacher = teacher and teacher.placed()
        progress = tqdm(
            desc="Training", total=settings.steps, initial=len(rows), unit="step", leave=False, disable=None
        )
        bar = stack.enter_context(progress)
        for number in range(len(rows) + 1, settings.steps + 1):
            start = time.perf_counter()
            batches = data.batches(number - 1, shape, settings.seed if settings.shuffle else None)
            found, losses = gradients(placed, state.parameters, batches, settings, teacher)
            state, norm = updater.update(state, found)
            del found  # or two sets of gradients would be held during the next step
            measures = losses._asdict() | {"gradient_norm": norm}
            row = {"step": number} | {name: float(value) for name, value in measures.items()}
            if not all(map(math.isfinite, row.values())):
                raise MoejaxError(f"at step {number} the loss or its gradient is not finite; lower the learning rate")
            tokens = sum(int((targets != UNSCORED).sum()) for _, targets in batches)
            rows.append(row | {"tokens": tokens, "seconds": time.perf_counter() - start})
            if checkpoints and (number % settings.checkpoint_every == 0 or number == settings.steps):
                checkpoints.save(state, rows)
            if report:
                report(rows[-1])
            bar.set_postfix(loss=f"{row['loss']:.4f}", refresh=False)
            bar.update()
    return with_trained(model, state.parameters), History(rows)
