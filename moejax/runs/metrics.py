"""A run's `metrics.jsonl`: a line for each step of the config, of training and of its validation."""

import json
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from moejax.checkpoints.output import write_text
from moejax.errors import CheckpointError
from moejax.paths import in_bucket

_SECONDS_BETWEEN_UPLOADS = 60


def _line(step: str, row: dict[str, Any]) -> str:
    return json.dumps({"task": step} | row) + "\n"


def _lines_of(step: str, result: dict[str, Any]) -> list[str]:
    return [_line(step, row) for row in [*result["history"], result["measures"] | {"seconds": result["seconds"]}]]


class Metrics:
    """It starts from the steps that are done, so that one that was interrupted leaves no lines.

    An object in a bucket cannot grow, so there it is written again every so often.
    """

    def __init__(self, folder: Path, results: Mapping[str, Any]) -> None:
        self._path = folder / "metrics.jsonl"
        self._done = [line for step, result in results.items() if result for line in _lines_of(step, result)]
        self._done_bytes = sum(map(len, self._done))  # JSON is written in ASCII
        self._running: list[str] = []
        self._write()

    def _write(self) -> None:
        self._written = time.monotonic()
        write_text(self._path, "".join([*self._done, *self._running]))

    def _add(self, lines: list[str], after: int | None = None) -> None:
        """Appends lines, or with `after` replaces all that follows so many bytes."""
        if jax.process_index():
            return
        if not in_bucket(self._path):
            with self._path.open("ab") as file:
                file.truncate(after)
                file.write("".join(lines).encode())
        elif time.monotonic() - self._written > _SECONDS_BETWEEN_UPLOADS:
            try:
                self._write()
            except CheckpointError as error:  # the next time makes up for it
                warnings.warn(str(error), stacklevel=1)

    def append(self, step: str, row: dict[str, Any]) -> None:
        self._running.append(_line(step, row))
        self._add(self._running[-1:])

    def finish(self, step: str, result: dict[str, Any]) -> None:
        """Replaces the lines that a step has appended, which lack any from before an interruption, with all of them."""
        lines, self._running = _lines_of(step, result), []
        self._done += lines
        self._add(lines, after=self._done_bytes)
        self._done_bytes += sum(map(len, lines))

    def close(self) -> None:
        if in_bucket(self._path):
            self._write()
