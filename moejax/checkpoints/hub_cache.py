"""The hub's cache, which has a snapshot for each commit, and our notes of what the hub said of those commits.

A snapshot holds only the files that were asked for. Without the whole listing, a name could mean another file offline
than it does online, and a file that was never fetched would pass for one that the repository lacks.
"""

import json
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from moejax.checkpoints.addresses import MAIN, Address
from moejax.checkpoints.settings import read_json

COMMIT = re.compile(r"[0-9a-f]{40}")


class _Notes(NamedTuple):
    sizes: dict[str, int]  # of all the commit's files
    revisions: list[str]  # that have stood for it


def _folder_name(repository: str) -> str:
    return "models--" + repository.replace("/", "--")


def _home(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, _folder_name(repository)).absolute()


def snapshot_folder(repository: str, commit: str) -> Path:
    return _home(repository) / "snapshots" / commit


def _notes_path(repository: str, commit: str) -> Path:
    """In the folder that the hub's client sets aside for other libraries."""
    return Path(constants.HF_ASSETS_CACHE, "moejax", _folder_name(repository), "commits", f"{commit}.json")


def _read_notes(repository: str, commit: str) -> _Notes:
    notes = read_json(_notes_path(repository, commit), optional=True)
    return _Notes(notes.get("sizes", dict, {}), notes.get_list("revisions", str, []))


def _write(path: Path, text: str) -> None:
    """Every process of a job writes, since each host may have its own cache. One that is read-only still serves."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial-{secrets.token_hex(4)}")
        partial.write_text(text)
        partial.replace(path)


def remember(address: Address, commit: str, sizes: dict[str, int]) -> None:
    """The client moves no ref for a download by commit, and `hf cache prune` deletes a snapshot that has none."""
    revisions = set(_read_notes(address.repository, commit).revisions)
    if not commit.startswith(address.revision):
        revisions.add(address.revision)
        _write(_home(address.repository) / "refs" / address.revision, commit)
    _write(_notes_path(address.repository, commit), json.dumps(_Notes(sizes, sorted(revisions))._asdict()))


def known_sizes(repository: str, commit: str) -> dict[str, int]:
    """Of a snapshot that another program fetched, only what it holds is known."""
    if sizes := _read_notes(repository, commit).sizes:
        return sizes
    folder = snapshot_folder(repository, commit)
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def cached_refs(repository: str) -> dict[str, str]:
    """The commit that each branch or tag stood for when it was last fetched."""
    folder = _home(repository) / "refs"
    paths = [path for path in folder.rglob("[!.]*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_text().strip() for path in paths}


def cached_commits(address: Address) -> list[str]:
    """Those that may stand for the revision, the best first. Another branch may hold another model, so never its."""
    repository, revision, refs = address.repository, address.revision, cached_refs(address.repository)
    folders = (_home(repository) / "snapshots").glob("*")
    commits = [folder.name for folder in sorted(folders, key=lambda folder: -folder.stat().st_mtime_ns)]
    if revision not in refs and re.fullmatch(r"[0-9a-f]{7,40}", revision):
        return [commit for commit in commits if commit.startswith(revision)]
    named = {commit: _read_notes(repository, commit).revisions for commit in commits}
    current = [commit for commit in commits if commit == refs.get(revision)]
    earlier = [commit for commit in commits if revision in named[commit]]
    unnamed = [commit for commit in commits if not named[commit] and commit not in refs.values()]
    return list(dict.fromkeys(current + earlier + (unnamed if revision == MAIN else [])))
