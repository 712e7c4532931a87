"""The exceptions that users see. Each message stands alone: the command line prints nothing else."""

import re
import zlib
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec
from numbers import Integral, Real
from tokenize import TokenError
from zipfile import BadZipFile

# What NumPy may raise as it reads a damaged .npy or .npz file.
DAMAGED_ARRAYS = (ValueError, KeyError, EOFError, SyntaxError, TokenError, BadZipFile, zlib.error)


class MoejaxError(Exception):
    """A mistake in what you asked for, as opposed to a bug in moejax."""


class CheckpointError(MoejaxError):
    """A `MoejaxError` about a file that cannot be found, read or written."""


class BackendError(MoejaxError):
    """A `MoejaxError` about a backend that you named, and that cannot do the work."""


class ContextError(MoejaxError):
    """A sequence is longer than the model may take."""


class GrammarError(MoejaxError):
    """A reply cannot be held to its schema or regular expression."""


class Terminated(SystemExit):
    """SIGTERM asked the process to end, and its work is saved. Uncaught, it gives the signal's status, 143."""

    def __init__(self) -> None:
        super().__init__(143)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def require_one_of(what: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise MoejaxError(f"{what} {value!r} is not supported; the choices are {', '.join(choices)}")


def require_known(what: str, name: object, names: Iterable[str]) -> None:
    """For names that are easily mistyped."""
    if name not in (names := list(names)):
        nearest = get_close_matches(str(name).lower()[:100], names, n=1, cutoff=0.5)
        advice = f"did you mean {nearest[0]!r}?" if nearest else f"the choices are {', '.join(names) or 'none'}"
        raise MoejaxError(f"{what} {name!r:.80} is unknown; {advice}")


def require_kind(what: str, value: object, kind: type, name: str | None = None) -> None:
    if not isinstance(value, kind):
        raise MoejaxError(f"{what} must be {name or f'a moejax.{kind.__name__}'}, not {value!r:.60}")


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if not find_spec(module):
            raise MoejaxError(f'this needs {module}: pip install "moejax[{extra}]"')


def require_integer(what: str, value: object, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise MoejaxError(f"{what} must be a whole number from {low:,} to {high:,}, not {value!r}")


def require_number(what: str, value: object, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise MoejaxError(f"{what} must be a number from {low:g} to {high:g}, not {value!r}")


def matching(pattern: str, names: Iterable[str], what: str = "tensor") -> list[str]:
    """Those in which a regular expression is found."""
    names = list(names)
    try:
        found = [name for name in names if re.search(pattern, name)]
    except (re.error, TypeError) as error:
        raise MoejaxError(f"the pattern {pattern!r:.80} is not a regular expression: {error}") from None
    if not found:
        raise MoejaxError(f"the pattern {pattern!r:.80} matches no {what}; they have names like {names[-1]}")
    return found
