"""The one training loop. Fine-tuning, distilling, DPO and GRPO differ in the source and the loss that they pass in."""

import math
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import jax
from tqdm.auto import tqdm

from moejax.decoder import Decoder
from moejax.errors import MoejaxError, Terminated
from moejax.parallel.job import from_every_process
from moejax.training.history import History, Row
from moejax.training.identity import TrainingIdentity
from moejax.training.parameters import gathered, unpadded_shapes
from moejax.training.preemption import deferring_sigterm
from moejax.training.profiling import profiling
from moejax.training.resuming import NamedFolder, UnnamedFolder
from moejax.training.streaming import StreamError
from moejax.training.trackers import Track, tracking
from moejax.training.trainer import Trainer, Work

_MOST_TOKENS_IN_A_STEP = 1 << 27
_VALIDATIONS = 10  # unless the settings say how often
Folder = NamedFolder | UnnamedFolder | None


@dataclass(frozen=True)
class Hooks:
    # Is given the history, and what makes a copy of the model. It says whether to stop.
    after_step: Callable[[History, Callable[[], Decoder]], bool]
    export_best: Callable[[Decoder], None]  # beside the checkpoints


@dataclass
class _Loop:
    work: Work
    trainer: Trainer
    folder: Folder
    hooks: Hooks
    track: Track
    sigterm: threading.Event
    exported: Row | None = None

    def _on_any_process(self, *conditions: bool) -> list[bool]:
        """What one of them has to do, all must, or the others would wait for it."""
        if self.folder is None and not self.trainer.model.runtime.partition.spans_processes:
            return list(conditions)
        return list(map(any, zip(*from_every_process(bytes(conditions)), strict=True)))

    def _validate(self) -> None:
        if row := self.trainer.validate():
            self.track("validation", row)

    def _save(self) -> None:
        trainer, history = self.trainer, self.trainer.history
        if self.folder is None or not history.rows:
            return
        if isinstance(self.folder, NamedFolder) and trainer.best is not None and self.exported is not history.best:
            self.folder.claim()
            self.hooks.export_best(trainer.model_with(trainer.best))
            self.exported = history.best
        self.folder.save(trainer.progress)

    def _save_and_wait(self) -> None:
        self._save()
        if self.folder is not None:
            self.folder.finish()

    def _take_step(self) -> float:
        try:
            return self.trainer.take_step()
        except StreamError:  # so that a bad record, met after days, costs no step
            self._save_and_wait()
            raise

    def _after_step(self, number: int, steps: int, is_validated: bool) -> bool:
        """Gives whether to stop."""
        trainer, folder, is_named = self.trainer, self.folder, isinstance(self.folder, NamedFolder)
        # A scheduler does not wait for a validation. It is made up for on resuming.
        if is_validated and self.work.validation and not self._on_any_process(self.sigterm.is_set())[0]:
            self._validate()
        if is_named and (number % self.work.settings.checkpoint_every == 0 or number == steps):
            self._save()
        stops = self.hooks.after_step(trainer.history, lambda: gathered(trainer.model_with(trainer.copy_of_trained())))
        is_due = isinstance(folder, UnnamedFolder) and folder.is_due
        stops, is_due, is_terminated = self._on_any_process(stops, is_due, self.sigterm.is_set())
        if is_terminated:
            self._save_and_wait()
            if folder and folder.path:
                print(f"Stopped by SIGTERM, with step {number:,} saved in {folder.path}", file=sys.stderr)
            raise Terminated
        if stops:
            self._validate()
        if (stops and is_named) or (is_due and not stops and number < steps):
            self._save()
        return stops

    def _profile(self, number: int, stack: ExitStack) -> None:
        """Starts or ends it, before this step."""
        first, last = self.work.settings.profile or (0, 0)
        if number == first:
            if isinstance(self.folder, NamedFolder):
                self.folder.claim()
            stack.enter_context(profiling(self.folder.path if isinstance(self.folder, NamedFolder) else None))
        elif number == last + 1:
            stack.close()

    def run(self, steps: int) -> None:
        history, done = self.trainer.history, len(self.trainer.history.rows)
        validate_every = self.work.settings.validate_every or math.ceil(steps / _VALIDATIONS)
        for section, rows in [("train", history.rows), ("validation", history.validation)]:
            for row in rows:  # so that a resumed training's curves are whole
                self.track(section, row)
        if not history.validation or done % validate_every == 0:
            self._validate()

        bar = tqdm(desc="Training", total=steps, initial=done, unit="step", leave=False, disable=None)
        with bar, ExitStack() as profile:
            for number in range(done + 1, steps + 1):
                self._profile(number, profile)
                with jax.profiler.StepTraceAnnotation("step", step_num=number):
                    speed = self._take_step()
                self.track("train", row := history.rows[-1])
                if self._after_step(number, steps, is_validated=number % validate_every == 0 or number == steps):
                    break
                shown = "reward" if "reward" in row else "loss"
                bar.set_postfix({shown: f"{row[shown]:.4f}", "tokens/s": f"{speed:,.0f}"}, refresh=False)
                bar.update()
        if self.folder is not None:
            self.folder.finish()


def _opened(
    path: Path | Literal[False] | None, identity: TrainingIdentity, allow_mismatch: bool, stack: ExitStack
) -> Folder:
    if path:
        return NamedFolder(path, identity, allow_mismatch, stack)
    trains_apart = jax.process_count() > 1 and not identity.work.model.runtime.partition.spans_processes
    return None if path is False or trains_apart else UnnamedFolder(identity, stack)


def _trained(
    work: Work, hooks: Hooks, path: Path | Literal[False] | None, allow_mismatch: bool
) -> tuple[Decoder, History]:
    settings, steps = work.settings, work.settings.steps or 0
    trainer = Trainer(work, keeps_best=work.validation is not None and bool(path or settings.keep_best))
    with closing(work.data), ExitStack() as stack:
        identity = TrainingIdentity(work, unpadded_shapes(trainer.model, trainer.state.parameters))
        if folder := _opened(path, identity, allow_mismatch, stack):
            trainer.resume(folder.restore(trainer.progress, steps))
        if len(trainer.history.rows) < steps:
            sigterm = stack.enter_context(deferring_sigterm()) if folder else threading.Event()
            _Loop(work, trainer, folder, hooks, stack.enter_context(tracking(settings)), sigterm).run(steps)
        trainer.validate()  # in case the last step was saved before it was known to be the last
        if isinstance(folder, UnnamedFolder):
            folder.remove()
    if settings.keep_best and trainer.best is not None:
        return trainer.model_with(trainer.best), trainer.history
    return trainer.model, trainer.history


def train(
    work: Work, hooks: Hooks, path: Path | Literal[False] | None, allow_mismatch: bool
) -> tuple[Decoder, History]:
    """`path` is for the checkpoints. With None, a long training finds its own folder, and with False it has none."""
    work = replace(work, settings=replace(work.settings, steps=work.data.step_count()))
    if work.settings.per_step * work.data.lengths[0] > _MOST_TOKENS_IN_A_STEP:
        raise MoejaxError(f"a step is limited to {_MOST_TOKENS_IN_A_STEP:,} tokens; lower batch_size or accumulation")
    if work.settings.profile and work.settings.profile[0] > (work.settings.steps or 0):
        raise MoejaxError(f"profile begins at step {work.settings.profile[0]:,}, after the last")
    model, history = _trained(work, hooks, path, allow_mismatch)
    return gathered(model), history  # for which there is room now, without the optimizer's state
