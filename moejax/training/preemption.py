"""Putting off SIGTERM, with which a scheduler announces that it is taking the machine, until a step has been saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Sigterm:
    """A handler that only takes note."""

    has_arrived = False

    def __call__(self, *_: object) -> None:
        self.has_arrived = True


def _stop_deferring() -> None:
    if isinstance(signal.getsignal(signal.SIGTERM), Sigterm):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_stop_deferring)  # or a reward could not end a child that it has forked


@contextmanager
def deferring_sigterm() -> Iterator[Sigterm]:
    """A program that has a handler of its own keeps it."""
    sigterm = Sigterm()
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield sigterm
        return
    signal.signal(signal.SIGTERM, sigterm)
    try:
        yield sigterm
    finally:
        _stop_deferring()
    if sigterm.has_arrived:  # too late for anything to have acted on it
        signal.raise_signal(signal.SIGTERM)
