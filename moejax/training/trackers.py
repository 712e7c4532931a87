"""Sending a training's measures to TensorBoard or to Weights & Biases. In a job, only process 0 does."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from datetime import datetime

import jax

from moejax.errors import MoejaxError, require_extra
from moejax.paths import local_path
from moejax.training.history import Row
from moejax.training.settings import Training

Track = Callable[[str, Row], None]  # takes "train" or "validation", and a row


def require_tracker(settings: Training) -> None:
    if settings.tracker:
        name = settings.tracker.partition(":")[0]
        require_extra(name, name)


@contextmanager
def _tensorboard(folder: str) -> Iterator[Track]:
    from tensorboard.summary import Writer

    path = local_path(folder or f"runs/tensorboard/{datetime.now():%Y-%m-%d-%H%M%S-%f}")
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MoejaxError(f"cannot write {path}: {error.strerror}") from error

    def track(section: str, row: Row) -> None:
        for name in row.keys() - {"step"}:
            writer.add_scalar(f"{section}/{name}", float(row[name]), int(row["step"]))
        writer.flush()

    with closing(Writer(str(path))) as writer:
        yield track


@contextmanager
def _wandb(project: str, settings: Training) -> Iterator[Track]:
    """A run that the user has started is used, and left open."""
    import wandb

    run = given = wandb.run
    if run is None:
        # Only the measures are sent. Its own survey of the machine would also ask the cloud's metadata service.
        quiet = wandb.Settings(x_disable_stats=True, x_disable_machine_info=True, x_disable_meta=True, console="off")
        project = project or os.environ.get("WANDB_PROJECT", "moejax")
        run = wandb.init(project=project, config=asdict(settings), settings=quiet)
    for section in ("train", "validation"):  # its own steps may only rise, and a run may hold several trainings
        run.define_metric(f"{section}/*", step_metric=f"{section}/step")
    failed = True
    try:
        yield lambda section, row: run.log({f"{section}/{name}": value for name, value in row.items()})
        failed = False
    finally:
        if given is None:
            run.finish(int(failed))


@contextmanager
def tracking(settings: Training) -> Iterator[Track]:
    if settings.tracker is None or jax.process_index():
        yield lambda section, row: None
        return
    name, _, place = settings.tracker.partition(":")
    with _tensorboard(place) if name == "tensorboard" else _wandb(place, settings) as track:
        yield track
