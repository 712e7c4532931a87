"""Several processes as one job: starting it, and what its processes tell each other."""

import re
import socket
from collections.abc import Callable
from concurrent.futures import wait

import jax
import numpy as np
from jax.experimental import multihost_utils

from moejax.background import in_background
from moejax.errors import MoejaxError, require_integer
from moejax.parallel.job_settings import Job
from moejax.parallel.mesh import compile_alike
from moejax.parallel.watchdog import set_timeout, watched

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
