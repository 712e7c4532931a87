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

from jinja2 import Template, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

SECONDS = 5
MEMORY_BYTES = 1 << 30
LONGEST_PROMPT = 1 << 25


class _Refusal(Exception):
    """The template works, and finds fault with the chat."""


def _raise_exception(message: str) -> NoReturn:
    raise _Refusal(message)


class _Generation(Extension):
    """transformers' `{% generation %}` marks what the assistant wrote, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _environment() -> ImmutableSandboxedEnvironment:
    """With the settings and helpers that templates are written against in transformers."""
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    jinja.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    jinja.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
    return jinja


@lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    return _environment().from_string(source)


def _lookup(node: nodes.Node) -> tuple[str, str]:
    """("message", "role") for `message.role`, `message["role"]` and `message.get("role")`. Empty for anything else."""
    match node:
        case nodes.Getattr(node=owner, attr=key) | nodes.Getitem(node=owner, arg=nodes.Const(value=str(key))):
            return repr(owner), key
        case nodes.Call(node=nodes.Getattr(node=owner, attr="get"), args=[nodes.Const(value=str(key)), *_]):
            return repr(owner), key
    return "", ""


def _names(source: str) -> dict[str, list[str]]:
    """The variables that a template reads, the roles that it tests for, and the keys that it looks up in a message."""
    tree = _environment().parse(source)
    tests = [test for test in tree.find_all(nodes.Compare) if _lookup(test.expr)[1] == "role"]
    roles = [each.value for test in tests for operand in test.ops for each in operand.find_all(nodes.Const)]
    lookups = set(map(_lookup, tree.find_all(nodes.Expr)))
    return {
        "variables": list(meta.find_undeclared_variables(tree)),
        "roles": [role for role in roles if isinstance(role, str)],
        "keys": [key for owner, key in lookups if (owner, "role") in lookups],
    }


def _answer(source: str, variables: dict[str, Any] | None) -> dict[str, Any]:
    """Without variables, it is the template's names that are wanted."""
    try:
        if variables is None:
            return _names(source)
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
