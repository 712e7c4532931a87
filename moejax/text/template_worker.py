"""Renders chat templates, one JSON line each, in a process of its own.

Jinja's sandbox keeps a template from the system but not from using all its time or memory.
Limits on a separate process do. This file runs as a script and imports nothing from moejax.
"""

import json
import resource
import signal
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

SECONDS = 5
MEMORY_BYTES = 1 << 30
LONGEST_PROMPT = 1 << 25


class _Refusal(Exception):
    """The template works, and finds fault with the chat."""


def _raise_exception(message: str) -> NoReturn:
    raise _Refusal(message)


@lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    """With the settings and helpers that templates are written against in transformers."""
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    jinja.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
    return jinja.from_string(source)


def _answer(source: str, variables: dict[str, Any]) -> dict[str, str]:
    try:
        text = _compile(source).render(variables)
    except _Refusal as refusal:
        return {"refusal": str(refusal)[:500]}
    except MemoryError:
        return {"error": f"it needs more than {MEMORY_BYTES >> 30} GiB of memory"}
    except Exception as error:  # a template can raise anything
        return {"error": str(error)[:500]}
    return {"text": text} if len(text) <= LONGEST_PROMPT else {"error": f"it made over {LONGEST_PROMPT:,} characters"}


def _serve() -> None:
    if sys.platform == "linux":  # others do not enforce it
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    for request in sys.stdin:
        signal.alarm(SECONDS)  # unhandled, so it ends the process even inside a C call
        answer = _answer(*json.loads(request))
        signal.alarm(0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
