"""Data in many files: finding them, and cutting them into parts that can be read by themselves."""

import glob
import math
import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from moejax.data.files import JSON_FILES, Share, reading, suffix_of
from moejax.digests import digest
from moejax.errors import MoejaxError, require_number
from moejax.paths import absolute, any_path, file_system, in_bucket, open_bytes, refreshed

Name = str | os.PathLike[str]
_MOST_FILES = 1 << 20
_MOST_SOURCES = 1024
_NO_DATA = re.compile(
    r"(^|/)(\.|((readme|licen[cs]e)(\.(md|txt|rst))?|_success|(_common)?_metadata|dataset_infos?\.json)$)",
    re.IGNORECASE,
)
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)
# Bytes in a part, by suffix. A part of a text is one record, and Parquet can be cut only between its row groups.
_PART_BYTES = {".jsonl": 1 << 18, ".ndjson": 1 << 18, ".parquet": 1 << 24}
_TEXT_PART_BYTES = 1 << 15
_SAMPLED_FILES, _SAMPLED_BYTES = 8, 1 << 16
_FEW_FILES, _FEW_BYTES = 256, 1 << 26  # which take no time to read whole


@dataclass(frozen=True)
class Stream:
    """Files that `finetune` reads as it goes, so that they may be larger than memory.

    Args:
        files: A file, a folder, a pattern such as "web/*.jsonl", or a list of those. A dict from those to weights mixes
            them, so that each fills its share of the rows.
    """

    files: Name | Iterable[Name] | Mapping[Any, float]

    def __post_init__(self) -> None:
        if isinstance(self.files, Iterable) and not isinstance(self.files, str | Mapping):
            object.__setattr__(self, "files", tuple(self.files))  # `Path.glob` can be gone through only once
        if not 0 < len(sources := self._sources()) <= _MOST_SOURCES:
            raise MoejaxError(f"a stream mixes from 1 to {_MOST_SOURCES:,} sources, not {len(sources):,}")
        for names, weight in sources:
            if not names or not all(isinstance(name, str | os.PathLike) for name in names):
                raise MoejaxError(f"a stream takes the names of files, folders or patterns, not {names!r:.80}")
            require_number(f"the weight of {names[0]}", weight, 1e-6, 1e15)

    def _sources(self) -> list[tuple[tuple[Any, ...], float]]:
        weighted: Any = self.files.items() if isinstance(self.files, Mapping) else [(self.files, 1)]
        return [(names if isinstance(names, tuple) else (names,), weight) for names, weight in weighted]


class File(NamedTuple):
    path: Path
    size: int
    stamp: object  # changes when the file does: a bucket's checksum of it, or the second at which it was written


def names_many(path: Path) -> bool:
    """Whether it is a folder or a pattern."""
    return ("*" in os.fspath(path) and not path.exists()) or path.is_dir()


def _require_one_data_set(folder: Path, names: list[str]) -> None:
    advice = "name those that you mean with a pattern, such as"
    if len(kinds := sorted({suffix_of(Path(name)) for name in names})) > 1:
        raise MoejaxError(f"{folder} holds files of several kinds ({', '.join(kinds[:5])}); {advice} **/*{kinds[-1]}")
    held_out = [name for name in names if _HELD_OUT.search(name)]
    if 0 < len(held_out) < len(names):
        raise MoejaxError(f"{folder} seems to hold several splits, such as {held_out[0]}; {advice} **/train*")


def _file(path: Path, listed: Mapping[str, Any] | None = None) -> File:
    if not in_bucket(path):
        stat = path.stat()
        return File(path, stat.st_size, int(stat.st_mtime))
    facts = listed or file_system(path).info(os.fspath(path))
    return File(path, facts["size"], facts.get("crc32c") or facts.get("ETag"))  # Google's, or Amazon's


def _matches(folder: Path, pattern: str) -> dict[str, File]:
    if not in_bucket(folder):
        names = glob.glob(pattern, root_dir=folder, recursive=True)  # which follows links
        return {name: _file(folder / name) for name in names if not (folder / name).is_dir()}
    from fsspec.utils import glob_translate

    # One request lists a thousand files, with their sizes.
    depth, root = None if "**" in pattern else pattern.count("/") + 1, os.fspath(folder).partition("://")[2]
    found = file_system(folder).find(os.fspath(folder), maxdepth=depth, detail=True)
    listed = {name[len(root) :].lstrip("/"): facts for name, facts in found.items() if not name.endswith("/")}
    wanted = re.compile(glob_translate(pattern))
    return {name: _file(folder / name, facts) for name, facts in listed.items() if wanted.match(name)}


def _listed(path: Path) -> list[File]:
    folder, pattern = path, "**/*"
    if not (is_folder := path.is_dir()):
        first = next(index for index, part in enumerate(path.parts) if "*" in part)
        folder, pattern = path.parents[len(path.parts) - first - 1], "/".join(path.parts[first:])
        if any("**" in part and part != "**" for part in pattern.split("/")):
            raise MoejaxError(f"in {path}, ** must stand alone between slashes, as in **/*.jsonl")
    found = _matches(folder, pattern)
    names = sorted(name for name in found if not _NO_DATA.search(name))
    if not 0 < len(names) <= _MOST_FILES:
        raise MoejaxError(f"{path} has {len(names):,} files of data, and must have from 1 to {_MOST_FILES:,}")
    if is_folder:
        _require_one_data_set(path, names)
    return [found[name] for name in names]


def files_in(names: Iterable[Name]) -> list[File]:
    """Lists the files. Those of a folder or a pattern are sorted by name."""
    files = []
    for path in (refreshed(absolute(any_path(name))) for name in names):
        with reading(path):
            files += _listed(path) if names_many(path) else [_file(path)]
    return files


def identity_of_files(files: list[File]) -> dict[str, object]:
    """Hashes every byte of small data. Large data could take days, so it is known by sizes, stamps and samples."""

    def digest_of(path: Path, most: int) -> str:
        with reading(path), open_bytes(path) as file:
            return xxhash.xxh3_128_hexdigest(file.read(most))

    sizes = [file.size for file in files]
    if len(files) <= _FEW_FILES and sum(sizes) <= _FEW_BYTES:
        facts: list[Any] = [[digest_of(file.path, file.size) for file in files]]
    else:
        sampled = files[:: math.ceil(len(files) / _SAMPLED_FILES)]
        facts = [[digest_of(file.path, _SAMPLED_BYTES) for file in sampled], [file.stamp for file in files]]
    return {"bytes": sum(sizes), "digest": digest([sizes, *facts])}


def _part_count(file: File) -> int:
    """A compressed file can only be read from its start. So can a .json file, which may be one document."""
    suffix = suffix_of(file.path)
    if suffix != file.path.suffix.lower() or (suffix in JSON_FILES and suffix not in _PART_BYTES):
        return 1
    return max(1, math.ceil(file.size / _PART_BYTES.get(suffix, _TEXT_PART_BYTES)))


class Parts:
    """The parts of some files, by number. No file is opened to find them, so a part may turn out to be empty."""

    def __init__(self, files: list[File]) -> None:
        self._files, self._firsts = files, [0, *accumulate(map(_part_count, files))]

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, number: int) -> tuple[Path, Share]:
        index = bisect_right(self._firsts, number) - 1
        first, following = self._firsts[index : index + 2]
        return self._files[index].path, Share(number - first, following - first)
