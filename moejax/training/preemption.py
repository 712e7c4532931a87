"""Putting off SIGTERM, with which a scheduler announces that it is taking the machine, until a step has been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferring_sigterm() -> Iterator[threading.Event]:
    """The event is set when it arrives. A program that has a handler of its own keeps it."""
    received = threading.Event()
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield received
        return
    signal.signal(signal.SIGTERM, lambda *_: None if received.is_set() else received.set())
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if received.is_set():  # too late for anything to have acted on it
        signal.raise_signal(signal.SIGTERM)
