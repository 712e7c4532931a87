"""The one training loop. Fine-tuning, distilling, DPO and GRPO differ in the source and the loss that they pass in."""

import math
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import jax

from moejax.decoder import Decoder
from moejax.errors import MoejaxError, Terminated
from moejax.parallel.job import from_every_process
from moejax.progress import progress
from moejax.training.history import History, Row
from moejax.training.identity import TrainingIdentity
from moejax.training.parameters import gathered, unpadded_shapes
from moejax.training.preemption import Sigterm, deferring_sigterm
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
    sigterm: Sigterm
    exported: Row | None = None

    def _on_any_process(self, *conditions: bool) -> list[bool]:
        """Whether each condition holds on any process. All must act alike, or some would wait for the others."""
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

    def _where_saved(self) -> str:
        steps, path = len(self.trainer.history.rows), self.folder and self.folder.path
        return f"Step {steps:,} is saved in {path}" if steps and path else ""

    def _take_step(self) -> float:
        try:
            return self.trainer.take_step()
        except StreamError as error:  # so that a bad record, met after days, costs no step
            self._save_and_wait()
            if not (saved := self._where_saved()):
                raise
            advice = "Once the data is mended, go on from that folder with allow_mismatch"
            raise MoejaxError(f"{error}. {saved}. {advice}") from error

    def _is_terminated(self) -> bool:
        return self._on_any_process(self.sigterm.has_arrived)[0]

    def _after_step(self, number: int, steps: int, validate_every: int) -> bool:
        """Validates and saves if they are due, and returns whether to leave the loop."""
        trainer, is_named = self.trainer, isinstance(self.folder, NamedFolder)
        # A scheduler does not wait for a validation, so that is made up for on resuming.
        if number == steps or (self.work.validation and number % validate_every == 0 and not self._is_terminated()):
            self._validate()
        if is_named and (number % self.work.settings.checkpoint_every == 0 or number == steps):
            self._save()
        stops = self.hooks.after_step(trainer.history, lambda: gathered(trainer.model_with(trainer.copy_of_trained())))
        is_due = isinstance(self.folder, UnnamedFolder) and self.folder.is_due and number < steps
        stops, is_due, is_terminated = self._on_any_process(stops, is_due, self.sigterm.has_arrived)
        if stops and not is_terminated:
            self._validate()
        if is_terminated or (is_named if stops else is_due):
            self._save()
        return stops or is_terminated

    def _profile(self, number: int, stack: ExitStack) -> None:
        """Starts or stops the profiler before this step."""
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

        bar = progress(desc="Training", total=steps, initial=done, unit="step")
        with bar, ExitStack() as profile:
            for number in range(done + 1, steps + 1):
                self._profile(number, profile)
                with jax.profiler.StepTraceAnnotation("step", step_num=number):
                    speed = self._take_step()
                self.track("train", row := history.rows[-1])
                if self._after_step(number, steps, validate_every):
                    break
                shown = "reward" if "reward" in row else "loss"
                bar.set_postfix({shown: f"{row[shown]:.4f}", "tokens/s": f"{speed:,.0f}"}, refresh=False)
                bar.update()
        if self.folder is not None:
            self.folder.finish()
            if self._is_terminated():
                self._save_and_wait()
                print(f"Stopped by SIGTERM. {self._where_saved()}", file=sys.stderr)
                raise Terminated


def _opened(
    path: Path | Literal[False] | None, identity: TrainingIdentity, allow_mismatch: bool, stack: ExitStack
) -> Folder:
    if path:
        return NamedFolder(path, identity, allow_mismatch, stack)
    trains_apart = jax.process_count() > 1 and not identity.work.model.runtime.partition.spans_processes
    return None if path is False or trains_apart else UnnamedFolder(identity, stack)


def train(
    work: Work, hooks: Hooks, path: Path | Literal[False] | None, allow_mismatch: bool
) -> tuple[Decoder, History]:
    """`path` is for the checkpoints. With None, a long training finds its own folder, and with False it has none."""
    steps = work.data.step_count()
    work = replace(work, settings=(settings := replace(work.settings, steps=steps)))
    if settings.per_step * work.data.lengths[0] > _MOST_TOKENS_IN_A_STEP:
        raise MoejaxError(f"a step is limited to {_MOST_TOKENS_IN_A_STEP:,} tokens; lower batch_size or accumulation")
    if settings.profile and settings.profile[0] > steps:
        raise MoejaxError(f"profile begins at step {settings.profile[0]:,}, after the last")
    trainer = Trainer(work, keeps_best=work.validation is not None and bool(path or settings.keep_best))
    with closing(work.data), ExitStack() as stack:
        identity = TrainingIdentity(work, unpadded_shapes(trainer.model, trainer.state.parameters))
        if folder := _opened(path, identity, allow_mismatch, stack):
            trainer.resume(folder.restore(trainer.progress, steps))
        if len(trainer.history.rows) < steps:
            with deferring_sigterm() if folder else nullcontext(Sigterm()) as sigterm, tracking(settings) as track:
                _Loop(work, trainer, folder, hooks, track, sigterm).run(steps)
        trainer.validate()  # in case the last step was saved before it was known to be the last
        model = trainer.finished_model()
        if isinstance(folder, UnnamedFolder):
            folder.remove()
    return model, trainer.history
