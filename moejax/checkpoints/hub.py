"""Fetching a model from the Hugging Face hub into its usual cache."""

import shutil
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors

from moejax.checkpoints.selection import Approval
from moejax.errors import CheckpointError, MoejaxError

Selection = Callable[[list[str]], list[str]]  # from the names of all a repository's files


def _reason(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return "it is gated: accept its terms on the hub, then run `hf auth login`"
    if status in (401, 403, 404):
        return f"the hub refused (HTTP {status}): check the name, or run `hf auth login` if it is private"
    return f"the hub failed (HTTP {status})" if status else (str(error).strip() or repr(error)).splitlines()[0]


def _cached(repository: str) -> Path | None:
    if not Path(constants.HF_HUB_CACHE).is_dir():
        return None
    copies = (copy for copy in hub.scan_cache_dir().repos if copy.repo_id == repository and "main" in copy.refs)
    return next((copy.refs["main"].snapshot_path for copy in copies), None)


def _announce(repository: str, size: int) -> None:
    cache = Path(constants.HF_HUB_CACHE)
    cache.mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(cache).free):
        raise CheckpointError(
            f"{repository} needs {size / 1e9:.1f} GB, and {cache} has {free / 1e9:.1f} GB free; HF_HOME moves the cache"
        )
    print(f"Downloading {size / 1e9:.2f} GB of {repository} to {cache}", file=sys.stderr, flush=True)


def _download(repository: str, select: Selection, approve: Approval) -> Path | None:
    entries = hub.HfApi().list_repo_tree(repository, recursive=True)
    sizes = {entry.path: entry.size for entry in entries if hasattr(entry, "size")}
    names = select(list(sizes))
    if missing := [name for name in names if not isinstance(hub.try_to_load_from_cache(repository, name), str)]:
        approve(repository, sum(sizes[name] for name in names))
        _announce(repository, sum(sizes[name] for name in missing))
    paths = [Path(hub.hf_hub_download(repository, name)) for name in names]
    return paths[0].parents[names[0].count("/")] if names else None


def fetch(repository: str, select: Selection, approve: Approval) -> Path | None:
    """The folder that holds the selected files; None if there are none."""
    try:
        return _download(repository, select, approve)
    except MoejaxError:
        raise
    except Exception as error:  # the client lets its HTTP library's exceptions through, and that library varies
        if not (folder := _cached(repository)):
            raise CheckpointError(f"cannot download {repository}: {_reason(error)}") from error
        if not constants.HF_HUB_OFFLINE:
            warnings.warn(f"using the cached copy of {repository}, because {_reason(error)}", stacklevel=2)
        return folder
