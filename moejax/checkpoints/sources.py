"""From whatever names a model to its checkpoint."""

import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from moejax.checkpoints.checkpoint import Checkpoint
from moejax.checkpoints.encoder_files import EncoderFiles, stamps_of
from moejax.checkpoints.gguf.model import open_gguf
from moejax.checkpoints.hugging_face.model import open_hugging_face
from moejax.checkpoints.mmproj.search import find_mmproj, mmproj_folder
from moejax.checkpoints.presets import PRESETS, q4_k_m
from moejax.checkpoints.saved.reader import MANIFEST, open_saved
from moejax.checkpoints.selection import Approval, names_in, select_files
from moejax.checkpoints.tensors.validation import require_whole
from moejax.errors import CheckpointError
from moejax.model.outline import Outline

ALIASES = {
    "30b": "Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M",
    "235b": "Qwen/Qwen3-235B-A22B-GGUF:Q4_K_M",
    "next-80b": "Qwen/Qwen3-Next-80B-A3B-Instruct-GGUF:Q4_K_M",
    "3.5-35b": "unsloth/Qwen3.5-35B-A3B-GGUF:Q4_K_M",
    "3.5-122b": "unsloth/Qwen3.5-122B-A10B-GGUF:Q4_K_M",
    "3.5-397b": "unsloth/Qwen3.5-397B-A17B-GGUF:Q4_K_M",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)(?<!\.safetensors)")


def _open_gguf(path: Path, folder: Path, repository: str | None = None) -> Checkpoint:
    """Its encoders are looked for in the folder or repository, once they are needed."""
    checkpoint = open_gguf(path)
    if not checkpoint.config.rope_sections:
        return checkpoint
    find = partial(find_mmproj, folder.absolute(), path.relative_to(folder).as_posix(), repository)
    absence = f"no mmproj file was found beside {repository or path}; give one with mmproj= or --mmproj"
    return replace(checkpoint, encoders=EncoderFiles(find, absence, stamps=stamps_of([path])))


def _open_folder(folder: Path, tag: str | None, repository: str | None = None) -> Checkpoint:
    if (folder / MANIFEST).exists():
        return open_saved(folder)
    first = select_files(str(folder), names_in(folder), tag)[0]
    return _open_gguf(folder / first, folder, repository) if first.endswith(".gguf") else open_hugging_face(folder)


def _open_headers(source: str | os.PathLike[str], approve: Approval) -> Checkpoint:
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path) and source != "":
        return _open_folder(path, None)
    if os.path.isfile(path):
        if path.suffix in (".safetensors", ".json"):
            return open_hugging_face(path.parent)
        return _open_gguf(path, mmproj_folder(path))
    if isinstance(source, str):
        name, _, tag = source.partition(":")
        if os.path.isdir(folder := os.path.expanduser(name)):
            return _open_folder(Path(folder), tag)
        name, _, usual_tag = ALIASES.get(name.lower(), name).partition(":")
        if _HUB_ID.fullmatch(name):
            from moejax.checkpoints.hub import fetch  # the hub's client is slow to import

            fetched = fetch(name, partial(select_files, name, tag=tag or usual_tag), approve)
            assert fetched
            return _open_folder(fetched, tag or usual_tag, name)
    raise CheckpointError(
        f"{os.fspath(source)!r} is not a file or folder, nor a hub id (owner/name), nor one of {', '.join(ALIASES)}"
    )


def approve_any(repository: str, size: int) -> None:
    """An `Approval` for a download that need not fit in memory."""


def open_checkpoint(
    source: str | os.PathLike[str], approve: Approval = approve_any, revision: str | None = None
) -> Checkpoint:
    """A file, a folder, a hub id or an alias; `:Q4_K_M` picks among the GGUF files of the last three."""
    checkpoint = _open_headers(source, approve)
    require_whole(checkpoint.tensors.values())
    return checkpoint


def _never(repository: str, size: int) -> None:
    raise CheckpointError(
        f"{repository} ({size / 1e9:.1f} GB) is not in the cache, and planning downloads nothing; "
        f"give {', '.join(PRESETS)}, or a file, of which the header is enough"
    )


def open_outline(source: str) -> Outline:
    """Files may end after their headers."""
    if source.lower() in PRESETS and not os.path.exists(source):
        return q4_k_m(PRESETS[source.lower()])
    return _open_headers(source, _never).outline
