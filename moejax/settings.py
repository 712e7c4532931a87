"""Reading GGUF metadata and JSON configs, which may be absent, damaged or hostile. Errors name the file and key."""

import json
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, BinaryIO

from moejax.errors import CheckpointError, MoejaxError
from moejax.paths import open_bytes

# Opening files that may be absent, damaged or hostile.


@contextmanager
def open_file(path: Path) -> Iterator[BinaryIO]:
    try:
        with open_bytes(path) as file:
            yield file
    except OSError as error:
        raise CheckpointError(f"{path}: {error.strerror}") from error


def refuse_placeholder(path: Path, start: bytes) -> None:
    """What failed downloads leave behind."""
    if not start:
        raise CheckpointError(f"{path} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def printable(name: str) -> str:
    """A name from a file may end up in a message on a terminal."""
    return repr(name)[1:-1][:200]


# Typed access to GGUF metadata and JSON configs, with errors that name the file and key.

MAX_HEADER_BYTES = 1 << 27  # of any header, config or vocabulary; Qwen3's largest is 11 MB
_NEEDED: Any = object()
_KINDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false", list: "a list", dict: "a table"}


def _is_kind(value: object, kind: type) -> bool:
    return type(value) is kind or (kind is float and type(value) is int)


class Settings:
    def __init__(self, path: Path, values: Mapping[str, Any], prefix: str = "", parents: str = "") -> None:
        """`prefix` is part of each key. `parents` only tells the reader of an error where to look."""
        self.path, self.values, self._prefix, self._parents = path, values, prefix, parents
        self._asked: set[str] = set()

    def under(self, prefix: str) -> "Settings":
        view = Settings(self.path, self.values, prefix)
        view._asked = self._asked
        return view

    def take(self, key: str) -> Any:
        """The value, of whatever kind, or None."""
        self._asked.add(self._prefix + key)
        return self.values.get(self._prefix + key)

    def unread(self) -> dict[str, Any]:
        """Under this prefix, the keys that nothing has asked for."""
        unasked = {key: value for key, value in self.values.items() if key not in self._asked}
        return {key.removeprefix(self._prefix): unasked[key] for key in unasked if key.startswith(self._prefix)}

    def error(self, key: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {self._parents}{self._prefix}{key} {problem}")

    def get(self, key: str, kind: type, default: Any = _NEEDED) -> Any:
        """A null counts as absent."""
        value = self.take(key)
        if value is None:
            if default is _NEEDED:
                raise self.error(key, "is missing")
            return default
        if not _is_kind(value, kind):
            raise self.error(key, f"must be {_KINDS[kind]}, not {value!r:.60}")
        return value

    def table(self, key: str) -> "Settings":
        return Settings(self.path, self.get(key, dict), parents=f"{self._parents}{printable(key)}.")

    def overridden(self, by: "Settings") -> "Settings":
        return Settings(self.path, {**self.values, **by.values}, parents=by._parents)

    def with_values(self, more: Mapping[str, Any]) -> "Settings":
        """What is asked of either counts as asked of both."""
        view = Settings(self.path, {**self.values, **more}, self._prefix, self._parents)
        view._asked = self._asked
        return view

    def tables(self, key: str) -> "list[Settings]":
        entries = enumerate(self.get_list(key, dict, []))
        return [Settings(self.path, entry, parents=f"{self._parents}{key}.{index}.") for index, entry in entries]

    def get_list(self, key: str, kind: type, default: Any = _NEEDED) -> Any:
        """A single value counts as a list of one."""
        if _is_kind(value := self.take(key), kind):
            return [value]
        values = self.get(key, list, default)
        if not all(_is_kind(value, kind) for value in values):
            raise self.error(key, f"must be a list in which each entry is {_KINDS[kind]}")
        return values

    def choice(self, key: str, choices: Collection[Any], default: Any = _NEEDED) -> Any:
        """The value, which must be among these. Callers may want only the check."""
        value = self.get(key, type(next(iter(choices))), default)
        if value not in choices:
            raise self.error(key, f"is {value!r:.60}; moejax supports {', '.join(map(str, choices))}")
        return value

    def look_up(self, key: str, table: Mapping[Any, Any], default: Any = _NEEDED) -> Any:
        """What the value stands for."""
        return table[self.choice(key, table, default)]

    def require_version(self, newest: int, key: str = "format_version", default: Any = _NEEDED) -> None:
        """Of a format of our own. Check it first: a later version may have changed everything else."""
        if (version := self.get(key, int, default)) > newest:
            raise self.error(key, f"is {version}, and this moejax reads up to {newest}; upgrade it")
        if version < 1:
            raise self.error(key, f"is {version}, and versions begin at 1")

    def refuse_others(self, understood: Collection[str], why: str) -> None:
        """If they are set."""
        for key, value in self.values.items():
            if value and key not in understood:
                raise self.error(printable(key), f"is {value!r:.60}, and {why}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Adds the file's name to complaints about values that came from it."""
        try:
            yield
        except CheckpointError:
            raise
        except MoejaxError as error:
            raise CheckpointError(f"{self.path}: {error}") from error


def read_text(path: Path, most: int = MAX_HEADER_BYTES) -> str:
    with open_file(path) as file:
        content = file.read(most + 1)
    refuse_placeholder(path, content)
    if len(content) > most:
        raise CheckpointError(f"{path} is over the limit of {most >> 20} MiB")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text (byte {error.start})") from None


def parse_json(path: Path, text: str | bytes) -> Settings:
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} does not hold valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return Settings(path, values)


def read_json(path: Path, *, optional: bool = False) -> Settings:
    return Settings(path, {}) if optional and not path.exists() else parse_json(path, read_text(path))


# What becomes of the keys that a reader has not asked for. None of them is passed over in silence.
#
# Publishers and training tools add notes of their own, so refusing every unknown key would refuse good files. One whose
# name speaks of the computation is refused, one that is plainly a note passes, and any other is named in a warning.


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({'|'.join(words.split())})s?(?![a-z])")


_OF_TRAINING_OR_SPEED = _any_word(
    "dropout loss aux jitter freeze frozen initializer checkpointing implementation flash dtype liger"
)
_OF_THE_COMPUTATION = _any_word(
    r"""
    attn attention qkv? kqv kv head causal bidirectional window sliding swa sink alibi mask chunk
    m?rope nope rotary rotat\w+ yarn theta position pos interleaved? hadamard transform permut\w+ reorder\w*
    \w*norm\w* eps epsilon scale scaled scaling factor multiplier \w*softcap\w* capping clip clamp logit bias offset
    act activation swiglu gelu silu relu mlp ffn feed residual parallel layer block loop hidden embed\w* weight
    expert moe router routed routing gate gated gating scoring topk sparse sparsity shared ssm conv linear delta mamba
    pooling pooler classifier diffusion encoder decoder lora adapter tensor layout quant packed
    patch merge pixel crop resize rescale resample mean std frame fps duration mel dither preemphasis
    prefix suffix whitespace lower charsmap add split
    """
)
_OF_A_NOTE = _any_word(
    "name version path url link commit hash date at on by author license note comment description source tag"
)


def require_fixed(settings: Settings, fixed: Mapping[str, Collection[Any]]) -> None:
    """Each of these keys, if it is there, must have one of the values that describe what moejax computes."""
    for key, values in fixed.items():
        if (value := settings.take(key)) is not None and value not in values:
            raise settings.error(key, f"is {value!r:.60}; moejax supports {', '.join(map(str, values))}")


def _matches(key: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(key, each) for each in patterns)


def judge_unread(
    settings: Settings,
    harmless: Collection[str] = (),
    strict: Collection[str] = (),
    off_at_zero: Collection[str] = ("*",),
) -> None:
    """Call this last. The lists take wildcards.

    Args:
        strict: keys that are about the computation whatever their names.
        off_at_zero: those that ask for nothing when they are zero, false or empty.
    """
    unknown = []
    for key, value in settings.unread().items():
        name = key.lower()
        if _matches(key, harmless) or (not value and _matches(key, off_at_zero)):
            continue
        computes = _matches(key, strict) or "softcap" in name
        if not computes and _OF_TRAINING_OR_SPEED.search(name):
            continue
        if computes or _OF_THE_COMPUTATION.search(name):
            raise settings.error(
                printable(key),
                f"is {value!r:.60}, which moejax does not implement, so its results could be wrong; "
                "if you know that the key changes nothing, remove it",
            )
        if not _OF_A_NOTE.search(name):
            unknown.append(printable(key))
    if unknown:
        warnings.warn(f"{settings.path} has keys that moejax does not know: {', '.join(unknown[:8])}", stacklevel=2)
