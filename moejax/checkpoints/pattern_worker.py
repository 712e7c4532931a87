"""Matches a config's regular expressions in a process of its own, since Python cannot interrupt one.

This file runs as a script and imports nothing from moejax.
"""

import json
import re
import resource
import signal
import sys

MEMORY_BYTES = 1 << 30


def _first_matches(patterns: list[str], names: list[str], whole: bool) -> list[int | None]:
    tests = [each.fullmatch if whole else each.match for each in map(re.compile, patterns)]
    return [next((index for index, matches in enumerate(tests) if matches(name)), None) for name in names]


if __name__ == "__main__":
    seconds, *request = json.load(sys.stdin)
    if sys.platform == "linux":  # others do not enforce it
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.alarm(seconds)
    print(json.dumps(_first_matches(*request)))
