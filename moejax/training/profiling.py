"""A profiler's trace of some steps, for XProf, TensorBoard or Perfetto. In a job, it is of process 0."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import jax

from moejax.checkpoints.local_copies import local_copy
from moejax.errors import MoejaxError


@contextmanager
def profiling(checkpoints: Path | None) -> Iterator[None]:
    """It is written beside the checkpoints, if they have a folder."""
    folder = checkpoints / "profile" if checkpoints else Path(f"runs/profile/{datetime.now():%Y-%m-%d-%H%M%S-%f}")
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Python's own calls would swamp it
    with local_copy(folder) as copy:
        if jax.process_index():
            yield
        else:
            try:
                jax.profiler.start_trace(copy.local, profiler_options=options)
            except RuntimeError as error:
                raise MoejaxError(f"cannot profile the training: {error}") from error
            try:
                yield
            finally:
                jax.profiler.stop_trace()
        copy.upload()
    print(f"The profile is in {folder}", file=sys.stderr)
