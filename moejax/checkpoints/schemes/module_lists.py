"""The lists by which configs name modules. Each library has its own kind of pattern."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import TypeVar

from moejax.checkpoints.patterns import first_matches
from moejax.checkpoints.settings import Settings

T = TypeVar("T")
_DEEPEST = 16  # parts of a module's name that are looked at; real ones have up to 9


def matched_from_start(settings: Settings, key: str, patterns: Sequence[str], modules: Sequence[str]) -> dict[str, int]:
    """For each module that has one, the first of the regular expressions that matches how its name begins."""
    found = first_matches(settings, key, list(patterns), modules, whole=False)
    return {module: index for module, index in zip(modules, found, strict=True) if index is not None}


def by_parts(settings: Settings, key: str, modules: Sequence[str]) -> set[str]:
    """An entry is whole parts of a name, so "mlp.gate" is not "mlp.gate_proj"; or a pattern for its start."""
    entries = settings.get_list(key, str, [])
    plain = {tuple(entry.strip(".").split(".")) for entry in entries if re.fullmatch(r"[\w.]*", entry)}
    patterns = [
        fnmatch.translate(entry) if entry.startswith("*") else rf"(?:{entry})(?:(?<=\.)|(?=\.|$))"
        for entry in entries
        if not re.fullmatch(r"[\w.]*", entry)
    ]

    def is_named(module: str) -> bool:
        parts = tuple(module.split(".", _DEEPEST))
        return any(parts[first:end] in plain for first, end in combinations(range(len(parts) + 1), 2))

    return {*filter(is_named, modules if plain else ()), *matched_from_start(settings, key, patterns, modules)}


def by_wildcards(settings: Settings, key: str, modules: Sequence[str]) -> set[str]:
    """As one pattern, since there may be hundreds."""
    either = "|".join(map(fnmatch.translate, settings.get_list(key, str, [])))
    return set(matched_from_start(settings, key, [either] if either else [], modules))


def by_targets(settings: Settings, key: str, targets: Mapping[str, T], modules: Sequence[str]) -> dict[str, T]:
    """As compressed-tensors chooses: by a module's name, or else by a pattern after "re:", or else by its class."""
    patterns = sorted(target for target in targets if target.startswith("re:"))
    matched = matched_from_start(settings, key, [pattern.removeprefix("re:") for pattern in patterns], modules)

    def target_of(module: str) -> str:
        if module in targets:
            return module
        if module in matched:
            return patterns[matched[module]]
        return "Embedding" if module.endswith("embed_tokens") else "Linear"

    return {module: targets[target] for module in modules if (target := target_of(module)) in targets}
