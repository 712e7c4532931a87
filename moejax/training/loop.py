"""The one training loop. Fine-tuning, distilling, DPO and GRPO differ in the source and the loss that they pass in."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm.auto import tqdm

from moejax.decoder import Decoder
from moejax.errors import MoejaxError
from moejax.parallel.job import from_any_process
from moejax.training.history import History, Row
from moejax.training.parameters import unpadded_shapes
from moejax.training.resuming import Checkpoints, TrainingIdentity, opened_checkpoints
from moejax.training.trackers import Track, tracking
from moejax.training.trainer import Trainer, Work

_MOST_TOKENS_IN_A_STEP = 1 << 27
_VALIDATIONS = 10  # unless the settings say how often


@dataclass(frozen=True)
class Hooks:
    # Is given the history, and what makes a copy of the model. It says whether to stop.
    after_step: Callable[[History, Callable[[], Decoder]], bool]
    export_best: Callable[[Decoder], None]  # beside the checkpoints


@dataclass
class _Loop:
    work: Work
    trainer: Trainer
    checkpoints: Checkpoints | None
    hooks: Hooks
    track: Track
    exported: Row | None = None

    def _validate(self) -> None:
        if row := self.trainer.validate():
            self.track("validation", row)

    def _save(self) -> None:
        trainer, history = self.trainer, self.trainer.history
        if self.checkpoints is None:
            return
        self.checkpoints.claim()
        if trainer.best is not None and self.exported is not history.best:
            self.hooks.export_best(trainer.model_with(trainer.best))
            self.exported = history.best
        if self.checkpoints.latest_step() < len(history.rows):  # a step that stops may have been saved already
            self.checkpoints.save(trainer.progress)

    def _is_told_to_stop(self) -> bool:
        trainer = self.trainer
        stops = self.hooks.after_step(trainer.history, lambda: trainer.model_with(trainer.copy_of_trained()))
        if not trainer.model.runtime.partition.spans_processes:
            return stops
        return bool(from_any_process("stop" if stops else None))  # or the others would wait for it

    def run(self, steps: int) -> None:
        settings, history = self.work.settings, self.trainer.history
        validate_every = settings.validate_every or math.ceil(steps / _VALIDATIONS)
        for section, rows in [("train", history.rows), ("validation", history.validation)]:
            for row in rows:  # so that a resumed training's curves are whole
                self.track(section, row)
        if not history.validation:
            self._validate()

        with tqdm(
            desc="Training", total=steps, initial=len(history.rows), unit="step", leave=False, disable=None
        ) as bar:
            for number in range(len(history.rows) + 1, steps + 1):
                speed = self.trainer.take_step()
                self.track("train", row := history.rows[-1])
                if number % validate_every == 0 or number == steps:
                    self._validate()
                if number % settings.checkpoint_every == 0 or number == steps:
                    self._save()
                if self._is_told_to_stop():
                    self._validate()
                    self._save()
                    return
                shown = "reward" if "reward" in row else "loss"
                bar.set_postfix({shown: f"{row[shown]:.4f}", "tokens/s": f"{speed:,.0f}"}, refresh=False)
                bar.update()


def train(work: Work, hooks: Hooks, folder: Path | None, allow_mismatch: bool) -> tuple[Decoder, History]:
    steps = work.settings.step_count(len(work.data))
    work = replace(work, settings=(settings := replace(work.settings, steps=steps)))
    if settings.per_step * work.data.lengths[-1] > _MOST_TOKENS_IN_A_STEP:
        raise MoejaxError(f"a step is limited to {_MOST_TOKENS_IN_A_STEP:,} tokens; lower batch_size or accumulation")
    trainer = Trainer(work, keeps_best=work.validation is not None and bool(folder or settings.keep_best))
    with ExitStack() as stack:
        checkpoints = None
        if folder:
            identity = TrainingIdentity(work, unpadded_shapes(trainer.model, trainer.state.parameters))
            checkpoints = stack.enter_context(opened_checkpoints(folder, trainer.model, identity, allow_mismatch))
            trainer.resume(checkpoints.restore(trainer.progress, steps))
        if len(trainer.history.rows) < steps:
            _Loop(work, trainer, checkpoints, hooks, stack.enter_context(tracking(settings))).run(steps)
    trainer.validate()  # in case the last step was saved before it was known to be the last
    if settings.keep_best and trainer.best is not None:
        return trainer.model_with(trainer.best), trainer.history
    return trainer.model, trainer.history
