"""Fetching a model from the Hugging Face hub into its usual cache. One commit serves the listing and every file."""

import json
import re
import secrets
import shutil
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub import constants, errors

from moejax.checkpoints.generation import GENERATION_CONFIG
from moejax.checkpoints.hugging_face.model import check_settings
from moejax.checkpoints.hugging_face.safetensors_file import INDEX
from moejax.checkpoints.selection import (
    CONFIG_FILES,
    MAIN,
    Address,
    Approval,
    lacks_parts,
    select_files,
    with_listed_shards,
)
from moejax.errors import CheckpointError, MoejaxError
from moejax.settings import MAX_HEADER_BYTES, read_json

# The hub's cache, which has a snapshot for each commit, and our notes of what the hub said of those commits.
#
# A snapshot holds only the files that were asked for. Without the whole listing, a name could mean another file offline
# than it does online, and a file that was never fetched would pass for one that the repository lacks.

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
    """The notes are in the folder that the hub's client sets aside for other libraries."""
    return Path(constants.HF_ASSETS_CACHE, "moejax", _folder_name(repository), "commits", f"{commit}.json")


def _read_notes(repository: str, commit: str) -> _Notes:
    """Missing or damaged notes count as empty. They are written again whenever the hub is reached."""
    try:
        notes = read_json(_notes_path(repository, commit))
        return _Notes(notes.get("sizes", dict, {}), notes.get_list("revisions", str, []))
    except CheckpointError:
        return _Notes({}, [])


def _write(path: Path, text: str) -> None:
    """Every process of a job writes, since each host may have its own cache. A read-only cache is not an error."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial-{secrets.token_hex(4)}")
        partial.write_text(text)
        partial.replace(path)


def remember(address: Address, commit: str, sizes: dict[str, int]) -> None:
    """Records a commit's files and its revision in the cache.

    The client updates no ref for a download by commit, and `hf cache prune` deletes a snapshot that has none.
    """
    revisions = set(_read_notes(address.repository, commit).revisions)
    if not commit.startswith(address.revision):
        revisions.add(address.revision)
        _write(_home(address.repository) / "refs" / address.revision, commit)
    _write(_notes_path(address.repository, commit), json.dumps(_Notes(sizes, sorted(revisions))._asdict()))


def known_sizes(repository: str, commit: str) -> dict[str, int]:
    """Returns the size of each of a commit's files. If another program fetched it, only cached files are known."""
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
    """Lists the cached commits that may stand for the revision, best first.

    The commits of other branches are left out, since they may hold another model.
    """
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


def _reason(error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return _reason(error.__cause__)
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, errors.GatedRepoError):
        return "it is gated: accept its terms on the hub, then run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the hub has no such branch, tag or commit"
    if status in (401, 403, 404):
        return f"the hub refused (HTTP {status}): check the name, or run `hf auth login` if it is private"
    return f"the hub failed (HTTP {status})" if status else (str(error).strip() or repr(error)).splitlines()[0]


@contextmanager
def _downloading(what: str) -> Iterator[None]:
    try:
        yield
    except MoejaxError:
        raise
    except Exception as error:  # the client lets its HTTP library's exceptions through, and that library varies
        raise CheckpointError(f"cannot download {what}: {_reason(error)}") from error


def _announce(repository: str, size: int) -> None:
    cache = Path(constants.HF_HUB_CACHE)
    cache.mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(cache).free):
        raise CheckpointError(
            f"{repository} needs {size / 1e9:.1f} GB, and {cache} has {free / 1e9:.1f} GB free; HF_HOME moves the cache"
        )
    print(f"Downloading {size / 1e9:.2f} GB of {repository} to {cache}", file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Snapshot:
    """A repository at one commit."""

    repository: str
    commit: str
    sizes: dict[str, int]  # of all its files, cached or not

    @property
    def folder(self) -> Path:
        return snapshot_folder(self.repository, self.commit)

    def absent(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).is_file()]

    def to_transfer(self, names: Sequence[str]) -> list[str]:
        """Lists the files that must be downloaded. One that is cached for another commit needs only a link."""
        return [
            name
            for name in self.absent(names)
            if hub.hf_hub_download(self.repository, name, revision=self.commit, dry_run=True).will_download
        ]

    def download(self, names: Sequence[str]) -> None:
        for name in self.absent(names):
            hub.hf_hub_download(self.repository, name, revision=self.commit)

    def fetch(self, name: str) -> Path:
        """Downloads a file that is needed after the model has loaded."""
        with _downloading(f"{name} of {self.repository}"):
            if self.to_transfer([name]):
                _announce(self.repository, self.sizes[name])
            self.download([name])
        return self.folder / name


def _listing(repository: str, revision: str) -> dict[str, int]:
    """Returns the size of each file in the repository, leaving out names that would lead out of the snapshot."""
    entries = hub.HfApi().list_repo_tree(repository, recursive=True, revision=revision)
    sizes = {entry.path: entry.size for entry in entries if hasattr(entry, "size")}
    return {name: size for name, size in sizes.items() if not {"", ".."} & set(name.split("/"))}


def _on_the_hub(address: Address) -> Snapshot:
    """The commit comes from a file's headers, as in the client's own downloads, so that mirrors serve too."""
    repository, revision = address.repository, address.revision
    sizes = _listing(repository, revision)
    if COMMIT.fullmatch(revision):
        return Snapshot(repository, revision, sizes)
    probe = select_files(repository, sizes, address.tag)[0]
    commit = hub.get_hf_file_metadata(hub.hf_hub_url(repository, probe, revision=revision)).commit_hash
    if not COMMIT.fullmatch(commit or ""):
        raise ConnectionError(f"{constants.ENDPOINT} did not say which commit {revision} is")
    return Snapshot(repository, str(commit), _listing(repository, str(commit)))  # again, since a branch may have moved


def _in_the_cache(address: Address) -> tuple[Snapshot, list[str]] | None:
    """The best snapshot that holds all of the model's files."""
    for commit in cached_commits(address):
        snapshot = Snapshot(address.repository, commit, known_sizes(address.repository, commit))
        try:
            names = select_files(address.repository, snapshot.sizes, address.tag)
            if not names[0].endswith(".gguf"):
                names = with_listed_shards(snapshot.folder, names, snapshot.sizes)
        except CheckpointError:
            continue  # it was fetched for another model, or only in part
        if not snapshot.absent(names) and not lacks_parts(names):
            return snapshot, names
    return None


def _without_the_hub(address: Address, error: Exception) -> tuple[Snapshot, list[str]]:
    if not (found := _in_the_cache(address)):
        raise CheckpointError(
            f"cannot download {address._replace(tag=None)}: {_reason(error)}; the cache has no whole copy of {address}"
        ) from error
    commit = found[0].commit
    last_seen = cached_refs(address.repository).get(address.revision)
    if not commit.startswith(address.revision) and not (constants.HF_HUB_OFFLINE and commit == last_seen):
        message = f"using the cached copy of {address} from commit {commit}, because {_reason(error)}"
        warnings.warn(message, stacklevel=2)
    return found


def _refuse_to_download(snapshot: Snapshot, names: Sequence[str]) -> None:
    if missing := snapshot.to_transfer(names):
        raise CheckpointError(
            f"{missing[0]} of {snapshot.repository}, at commit {snapshot.commit}, is not in the cache, and planning "
            "downloads nothing; give an alias, or a file, of which the header is enough"
        )


def _checked_folder(snapshot: Snapshot, names: list[str], may_download: bool) -> list[str]:
    """The config and the index come first: they say whether the weights are worth fetching, and which they are."""
    first = [name for name in names if name in (*CONFIG_FILES, GENERATION_CONFIG, INDEX)]
    for name in first:
        if snapshot.sizes[name] > MAX_HEADER_BYTES:
            raise CheckpointError(f"{name} of {snapshot.repository} is over the limit of {MAX_HEADER_BYTES >> 20} MiB")
    if not may_download:
        _refuse_to_download(snapshot, first)
    snapshot.download(first)
    check_settings(snapshot.folder)
    return with_listed_shards(snapshot.folder, names, snapshot.sizes)


def fetch_model(address: Address, approve: Approval | None) -> tuple[Snapshot, list[str]]:
    """Returns the snapshot and the names of the model's files in it. If `approve` is None, nothing is downloaded."""
    try:
        snapshot = _on_the_hub(address)
    except MoejaxError:
        raise
    except Exception as error:
        return _without_the_hub(address, error)
    with _downloading(str(address)):
        names = select_files(address.repository, snapshot.sizes, address.tag)
        if not names[0].endswith(".gguf"):
            names = _checked_folder(snapshot, names, may_download=approve is not None)
        if approve is None:
            _refuse_to_download(snapshot, names)
        elif missing := snapshot.to_transfer(names):
            approve(address.repository, sum(snapshot.sizes[name] for name in names))
            _announce(address.repository, sum(snapshot.sizes[name] for name in missing))
        snapshot.download(names)
    remember(address, snapshot.commit, snapshot.sizes)
    return snapshot, names
