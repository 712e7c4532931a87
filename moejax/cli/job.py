"""Running a command as one of several processes."""

import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

from moejax.errors import MoejaxError, Terminated


@Parameter(name="*", group="Several hosts")
@dataclass(frozen=True, kw_only=True)
class Hosts:
    coordinator: str | None = None
    "HOST:PORT of process 0. This and the next two default to what Slurm, Open MPI or a TPU slice announces."
    processes: int | None = None
    "How many there are. 1 runs alone, whatever the scheduler says."
    process_id: int | None = None
    "This one's, from 0."
    timeout: Annotated[int, Parameter(env_var="MOEJAX_TIMEOUT")] = 300
    "Seconds to wait for a process that has not started, has gone silent or is stuck."

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Inside, only process 0 is heard. Any process that fails says why, and ends at once."""
        import jax

        from moejax.parallel.cluster import Job, find_job
        from moejax.parallel.job import start_job, wait_for_all

        if not (job := find_job(Job(self.coordinator, self.processes, self.process_id), os.environ)):
            yield
            return
        with open(os.dup(1), "w", encoding=sys.stdout.encoding) as results, open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)  # the collectives' libraries greet on standard output
            start_job(job, self.timeout)
            streams = (results, sys.stderr) if jax.process_index() == 0 else (nowhere, nowhere)
            try:
                with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
                    yield
                results.flush()
                wait_for_all()
            except Terminated:  # which all of them raise together
                raise
            except BaseException as error:
                _end(f"process {job.process_id} of {job.processes}", error)


def _end(process: str, error: BaseException) -> None:
    """An orderly exit would wait for the others, which may be gone or be waiting for this one."""
    reason = str(error).partition("\n")[0] or type(error).__name__
    if re.search("gloo|nccl|connection|coordinat", reason, re.IGNORECASE) and not isinstance(error, MoejaxError):
        reason = f"another process has stopped or cannot be reached ({reason})"
    elif not isinstance(error, MoejaxError | KeyboardInterrupt):
        traceback.print_exception(error)
    print(f"moejax: error: in {process}: {reason}", file=sys.stderr, flush=True)
    os._exit(1)
