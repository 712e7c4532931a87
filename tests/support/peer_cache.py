"""Keeps what a peer answers and writes, under a key of everything that it could have read."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import xxhash


def _files(path):
    """By their names within it, or "." if it is a file itself."""
    found = [path] if path.is_file() else [file for file in sorted(path.rglob("*")) if file.is_file()]
    return {str(file.relative_to(path)): file for file in found}


def _contents(path):
    def digest(file):
        summary = xxhash.xxh3_128()
        with file.open("rb") as stream:
            while piece := stream.read(1 << 24):
                summary.update(piece)
        return summary.hexdigest()

    return {name: digest(file) for name, file in _files(path).items()}


def _without_paths(value, paths):
    """Temporary folders differ from run to run, so each path becomes its number among `paths`."""
    if isinstance(value, Path) or (isinstance(value, str) and value.startswith(tempfile.gettempdir() + os.sep)):
        paths.append(Path(value))
        return {"path": paths.index(Path(value))}
    if isinstance(value, dict):
        return {str(key): _without_paths(each, paths) for key, each in value.items()}
    return [_without_paths(each, paths) for each in value] if isinstance(value, list | tuple) else value


def remembered(peer, arguments, run):
    """`run()`, or what it gave and wrote before. `peer` is all else that it depends on: its code and its packages."""
    if not (cache := os.environ.get("MOEJAX_TEST_CACHE")):
        return run()
    paths = []
    request = _without_paths(arguments, paths)
    before = list(map(_contents, paths))
    key = xxhash.xxh3_128_hexdigest(json.dumps([peer, request, before], default=str).encode())
    entry = Path(cache, "peers", key)
    if entry.exists():
        for number, path in enumerate(paths):
            for name, file in _files(entry / str(number)).items():
                (path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, path / name)
        return json.loads((entry / "answer.json").read_text())

    answer = run()
    after = list(map(_contents, paths))
    if any(old.keys() - new.keys() for old, new in zip(before, after, strict=True)):
        return answer  # it removed a file, which would not be repeated
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
        (partial := Path(scratch, "entry")).mkdir()
        for number, path in enumerate(paths):
            for name, _ in after[number].items() - before[number].items():
                (partial / str(number) / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path / name, partial / str(number) / name)
        (partial / "answer.json").write_text(json.dumps(answer))
        if not entry.exists():
            partial.rename(entry)  # whole, or not at all
    return answer
