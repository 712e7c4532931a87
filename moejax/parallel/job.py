"""Several processes as one job: starting it, what its processes tell each other, and their watchdog."""

import os
import re
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from moejax.background import in_background
from moejax.errors import MoejaxError, require_integer
from moejax.parallel.cluster import Job, own_gpus
from moejax.parallel.mesh import AUTO, compile_alike

T = TypeVar("T")


_POLL_SECONDS = 0.25
_DEFAULT_SECONDS = "300"


class _Watchdog:
    """Ends a process that has waited too long for the others of its job.

    JAX notices a process that is dead, but not one that is alive and stuck. A collective cannot be interrupted, so all
    that is left to do is to say why, and exit.
    """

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


@contextmanager
def watched() -> Iterator[None]:
    """Has the watchdog time a call that waits for other processes."""
    over = threading.Event()
    if jax.process_count() > 1:
        _watchdog().unfinished.append(over.is_set)
    try:
        yield
    finally:
        over.set()


def _settled(array: Any) -> bool:
    """Whether the array is ready. One that was deleted or donated counts as ready, since nothing waits for it."""
    with suppress(RuntimeError):
        return array is None or array.is_ready()
    return True


def run_watched(program: Callable[..., Any], *operands: Any) -> Any:
    """Runs a program with collectives. The watchdog times it until its results are ready, which may be much later."""
    if jax.process_count() == 1:
        return program(*operands)
    with watched():
        results = program(*operands)
    arrays = list(map(weakref.ref, jax.tree.leaves(results)))
    _watchdog().unfinished.append(lambda: all(_settled(array()) for array in arrays))
    return results


IDLE_SECONDS = 0.5  # between messages to processes that wait for work, and would otherwise time out
_SHORT_MESSAGE = 1020  # bytes. A message up to this long is sent in one exchange, along with its length
_WORKING, _FAILED = b"working", b"failed:"


def _require_free_port(port: int) -> None:
    """JAX crashes if the coordinator's port is taken."""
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
    jax.config.update("jax_enable_preemption_service", False)  # it swallows SIGTERM, which then ends nothing
    jax.distributed.initialize(
        *job,
        local_device_ids=own_gpus(os.environ),
        cluster_detection_method="deactivate",
        coordinator_bind_address=job.coordinator if on_loopback else None,
        initialization_timeout=timeout,
        heartbeat_timeout_seconds=timeout,
        shutdown_timeout_seconds=timeout,
    )
    _watchdog().seconds = timeout
    compile_alike(jax.devices())
    wait_for_all()  # connects them while they are still in step


def default_mesh() -> str | None:
    """The mesh that commands use unless one is given. In a job, it has the devices of all the hosts."""
    return AUTO if jax.process_count() > 1 else None


@watched()
def wait_for_all() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("moejax")


@watched()
def from_first_process(data: bytes) -> bytes:
    """Broadcasts process 0's bytes to every process."""
    if jax.process_count() == 1:
        return data
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    room = 1 << size.bit_length()  # so that few sizes are compiled
    padded = np.frombuffer(data[:size].ljust(room), np.uint8)
    return np.asarray(multihost_utils.broadcast_one_to_all(padded), np.uint8)[:size].tobytes()


def true_on_first_process(condition: bool) -> bool:
    """Broadcasts a condition that processes may see differently, such as whether a file exists yet."""
    return bool(from_first_process(b"1" if condition else b""))


@watched()
def from_every_process(data: bytes) -> list[bytes]:
    """Gathers every process's bytes on every process."""
    if jax.process_count() == 1:
        return [data]

    def gathered(room: int) -> tuple[list[int], list[bytes]]:
        own = np.frombuffer(len(data).to_bytes(4) + data[:room].ljust(room), np.uint8)
        rows = [row.tobytes() for row in multihost_utils.process_allgather(own)]
        return [int.from_bytes(row[:4]) for row in rows], [row[4:] for row in rows]

    sizes, padded = gathered(_SHORT_MESSAGE)
    if max(sizes) > _SHORT_MESSAGE:
        sizes, padded = gathered(1 << max(sizes).bit_length())  # so that few sizes are compiled
    return [each[:size] for size, each in zip(sizes, padded, strict=True)]


def from_any_process(text: str | None) -> str | None:
    """Gives every process the text of the first that has one. That process is named, unless all of them have one."""
    texts = [each.decode() for each in from_every_process((text or "").encode(errors="replace"))]
    return texts[0] if all(texts) else next((f"in process {n}, {each}" for n, each in enumerate(texts) if each), None)


def when_all_finish(work: Future[T]) -> T:
    """The result of this process's work, once every process has one, however long that takes. If any fails, all raise.

    They keep talking meanwhile, so slow work is not taken for a process that is stuck.
    """
    while jax.process_count() > 1:
        own = _WORKING
        if wait([work], IDLE_SECONDS).done:
            own = _FAILED + str(error).encode(errors="replace") if (error := work.exception()) else b""
        states = from_every_process(own)
        if own.startswith(_FAILED) or not any(states):
            break
        for number, state in enumerate(states):
            if state.startswith(_FAILED):
                raise MoejaxError(f"in process {number}, {state.removeprefix(_FAILED).decode()}")
    return work.result()


def done_on_first_process(work: Callable[[], T]) -> T | None:
    """Runs `work` on process 0 while the others wait, however long it takes. It must not call a collective."""
    if jax.process_count() == 1:
        return work()
    return when_all_finish(in_background(work if jax.process_index() == 0 else lambda: None))


def read_on_first_process(read: Callable[[], bytes]) -> bytes:
    """Runs `read` on process 0, and broadcasts the result."""
    return from_first_process(done_on_first_process(read) or b"")
