"""Work that may never end, and so must not keep the process alive as an executor's thread would."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def in_background(function: Callable[[], Result]) -> Future[Result]:
    result: Future[Result] = Future()

    def fill() -> None:
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=fill, daemon=True).start()
    return result
