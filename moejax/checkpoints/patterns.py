"""Matching names against the regular expressions in a config, which are untrusted."""

import json
import subprocess
import sys
from collections.abc import Sequence

from moejax.checkpoints import pattern_worker
from moejax.settings import Settings, printable

_SECONDS, _MOST_SECONDS, _MATCHES_A_SECOND = 5, 120, 250_000  # hundreds of rules may meet 100,000 experts' matrices


def first_matches(
    settings: Settings, key: str, patterns: list[str], names: Sequence[str], whole: bool = True
) -> list[int | None]:
    """Returns for each name the index of the first pattern that matches all of it, or without `whole` its start."""
    if not patterns:
        return [None] * len(names)
    seconds = min(_SECONDS + len(patterns) * len(names) // _MATCHES_A_SECOND, _MOST_SECONDS)
    worker = [sys.executable, "-I", "-S", pattern_worker.__file__]
    done = subprocess.run(worker, input=json.dumps([seconds, patterns, names, whole]), capture_output=True, text=True)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"it takes over {seconds} seconds"
        raise settings.error(key, f"cannot be matched: {printable(reason)}")
    return list(json.loads(done.stdout))
