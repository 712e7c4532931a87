"""Several processes as one job: finding it, starting it, what its processes tell each other, and their watchdog."""

import os
import re
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from moejax.background import in_background
from moejax.errors import MoejaxError, require_integer
from moejax.parallel.mesh import MAX_DEVICES, compile_alike

# Which job a process belongs to. That comes from flags and variables alone: nothing is ever probed for.

_DEFAULT_PORT = 8476
_ADDRESS = re.compile(r"(\[[\da-fA-F:]+\]|[\w.-]+)(?::(\d{1,5}))?")


class Job(NamedTuple):
    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None


def _number(variables: Mapping[str, str], name: str) -> int | None:
    if (text := variables.get(name, "").strip()) and not text.isdecimal():
        raise MoejaxError(f"{name} must be a whole number, not {text!r:.60}")
    return int(text) if text else None


def _announced(variables: Mapping[str, str]) -> Job:
    """By the first scheduler that has started several processes."""
    if (tasks := _number(variables, "SLURM_STEP_NUM_TASKS") or 1) > 1:  # set by srun, and not by sbatch alone
        first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", variables.get("SLURM_STEP_NODELIST", "")).partition(",")[0]
        port = 20000 + (_number(variables, "SLURM_JOB_ID") or 0) % 10000  # jobs may share a node
        return Job(f"{first}:{port}" if first else None, tasks, _number(variables, "SLURM_PROCID"))
    if (ranks := _number(variables, "OMPI_COMM_WORLD_SIZE") or 1) > 1:
        return Job(None, ranks, _number(variables, "OMPI_COMM_WORLD_RANK"))
    if len(hosts := variables.get("TPU_WORKER_HOSTNAMES", "").split(",")) > 1:
        return Job(hosts[0].strip().partition(":")[0], len(hosts), _number(variables, "TPU_WORKER_ID"))
    return Job()


def find_job(given: Job, variables: Mapping[str, str]) -> Job | None:
    """Flags beat JAX's variables, which beat the scheduler's. None means that this process runs alone."""
    counts = (_number(variables, name) for name in ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID"))
    sources = given, Job(variables.get("JAX_COORDINATOR_ADDRESS") or None, *counts), _announced(variables)
    job = Job._make(next((v for v in values if v is not None), None) for values in zip(*sources, strict=True))
    if job == Job() or job.processes == 1:
        return None
    if missing := [f"--{name.replace('_', '-')}" for name, value in job._asdict().items() if value is None]:
        raise MoejaxError(f"a job of several processes also needs {' and '.join(missing)}; --processes 1 runs alone")
    require_integer("the number of processes", job.processes, 1, MAX_DEVICES)
    require_integer(f"with {job.processes} processes, the process id", job.process_id, 0, (job.processes or 1) - 1)
    if not (address := _ADDRESS.fullmatch(job.coordinator or "")) or not 0 < int(address[2] or 1) < 1 << 16:
        raise MoejaxError(f"the coordinator must be HOST or HOST:PORT, not {job.coordinator!r:.80}")
    return job._replace(coordinator=f"{address[1]}:{address[2] or _DEFAULT_PORT}")


# Ends a process that has waited too long for the others of its job.
#
# JAX notices a process that is dead, but not one that is alive and stuck. A collective cannot be interrupted, so all
# that is left to do is to say why, and exit.

_POLL_SECONDS = 0.25
_DEFAULT_SECONDS = "300"


class _Watchdog:
    def __init__(self) -> None:
        given = os.environ.get("MOEJAX_TIMEOUT") or _DEFAULT_SECONDS
        require_integer("MOEJAX_TIMEOUT", int(given) if given.isdecimal() else given, 1, 1 << 20)
        self.seconds = int(given)
        self.unfinished: deque[Callable[[], bool]] = deque()  # oldest first; each says whether it is over
        self._process = f"process {jax.process_index()} of {jax.process_count()}"
        threading.Thread(target=self._run, name="moejax-watchdog", daemon=True).start()

    def _run(self) -> None:
        waited = 0.0  # by polls and not by the clock, which goes on while a whole job is suspended
        while waited <= self.seconds:
            time.sleep(_POLL_SECONDS)
            waited = waited + _POLL_SECONDS if self.unfinished else 0
            while self.unfinished and self.unfinished[0]():
                self.unfinished.popleft()
                waited = 0
        message = (
            f"moejax: error: in {self._process}: another process has stopped or is stuck: nothing has finished for "
            f"{self.seconds} seconds. If it is only slow, raise --timeout or MOEJAX_TIMEOUT\n"
        )
        with suppress(OSError):
            os.write(2, message.encode())
        os._exit(1)


_watchdog = cache(_Watchdog)


def set_timeout(seconds: int) -> None:
    _watchdog().seconds = seconds


@contextmanager
def watched() -> Iterator[None]:
    """Around a call that waits for other processes."""
    over = threading.Event()
    if jax.process_count() > 1:
        _watchdog().unfinished.append(over.is_set)
    try:
        yield
    finally:
        over.set()


def _settled(array: Any) -> bool:
    """One that was dropped or used up is waited for by nobody."""
    with suppress(RuntimeError):
        return array is None or array.is_ready()
    return True


def run_watched(program: Callable[..., Any], *operands: Any) -> Any:
    """For a program with collectives, whose results may be waited for long after it was launched."""
    if jax.process_count() == 1:
        return program(*operands)
    with watched():
        results = program(*operands)
    arrays = list(map(weakref.ref, jax.tree.leaves(results)))
    _watchdog().unfinished.append(lambda: all(_settled(array()) for array in arrays))
    return results


# Several processes as one job: starting it, and what its processes tell each other.

IDLE_SECONDS = 0.5  # between messages to processes that wait for work, and would otherwise time out
_LONGEST_TEXT = 1024  # bytes


def _require_free_port(port: int) -> None:
    """JAX crashes on one that is taken."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise MoejaxError(f"the coordinator cannot listen on port {port}: {error.strerror}") from None


def start_job(job: Job, timeout: int) -> None:
    """`timeout` is how many seconds a process waits for one that has not started, has gone silent or is stuck."""
    require_integer("the timeout", timeout, 1, 1 << 20)
    on_loopback = re.match(r"127\.|localhost:|\[::1\]", job.coordinator or "")
    if job.process_id == 0:
        _require_free_port(int(str(job.coordinator).rpartition(":")[2]))
    jax.distributed.initialize(
        *job,
        cluster_detection_method="deactivate",
        coordinator_bind_address=job.coordinator if on_loopback else None,
        initialization_timeout=timeout,
        heartbeat_timeout_seconds=timeout,
        shutdown_timeout_seconds=timeout,
    )
    set_timeout(timeout)
    compile_alike(jax.devices())
    wait_for_all()  # connects them while they are still in step


def default_mesh() -> dict[str, int] | None:
    """For commands: in a job, the devices of all its hosts on `expert`."""
    return {"expert": jax.device_count()} if jax.process_count() > 1 else None


@watched()
def wait_for_all() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("moejax")


@watched()
def from_first_process(data: bytes) -> bytes:
    """What process 0 passed, on all of them."""
    if jax.process_count() == 1:
        return data
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    room = 1 << size.bit_length()  # so that few sizes are compiled
    padded = np.frombuffer(data[:size].ljust(room), np.uint8)
    return np.asarray(multihost_utils.broadcast_one_to_all(padded), np.uint8)[:size].tobytes()


def true_on_first_process(condition: bool) -> bool:
    """For what processes may see differently, such as a file that is being written."""
    return bool(from_first_process(b"1" if condition else b""))


@watched()
def from_any_process(text: str | None) -> str | None:
    """On all of them, the text of the first that has one, which is named unless all have."""
    if jax.process_count() == 1:
        return text
    own = np.frombuffer((text or "").encode()[:_LONGEST_TEXT].ljust(_LONGEST_TEXT), np.uint8)
    texts = [row.tobytes().decode(errors="ignore").strip() for row in multihost_utils.process_allgather(own)]
    return texts[0] if all(texts) else next((f"in process {n}, {each}" for n, each in enumerate(texts) if each), None)


def read_on_first_process(read: Callable[[], bytes]) -> bytes:
    """What `read` gives on process 0, on all of them, however long a person takes over it."""
    if jax.process_count() == 1:
        return read()
    reading = in_background(read) if jax.process_index() == 0 else None
    while not true_on_first_process(bool(reading and wait([reading], IDLE_SECONDS).done)):
        pass
    return from_first_process(reading.result() if reading else b"")
