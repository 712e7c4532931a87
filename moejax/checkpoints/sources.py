"""From whatever names a model to its checkpoint."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from moejax.checkpoints.checkpoint import Checkpoint
from moejax.checkpoints.encoder_files import EncoderFiles, StoredEncoders, stamps_of
from moejax.checkpoints.gguf.model import open_gguf
from moejax.checkpoints.hugging_face.model import open_hugging_face
from moejax.checkpoints.hugging_face.safetensors_file import shards_in
from moejax.checkpoints.mmproj import mmproj_in_folder, mmproj_in_repository
from moejax.checkpoints.presets import PRESETS, bfloat16, q4_k_m
from moejax.checkpoints.saved import MANIFEST, open_saved
from moejax.checkpoints.selection import (
    ALIASES,
    Address,
    Approval,
    names_in,
    parse_address,
    refuse_hub_url,
    select_files,
)
from moejax.checkpoints.tensors.validation import require_whole
from moejax.errors import CheckpointError
from moejax.models.family import Outline
from moejax.paths import local_path


def _open_gguf(path: Path, find_mmproj: Callable[[], StoredEncoders | None], where: str) -> Checkpoint:
    checkpoint = open_gguf(path)
    if not checkpoint.config.rope_sections:
        return checkpoint
    absence = f"no mmproj file was found beside {where}; give one with mmproj= or --mmproj"
    return replace(checkpoint, encoders=EncoderFiles(find_mmproj, absence, stamps=stamps_of([path])))


def _open_local_gguf(path: Path, within: Path) -> Checkpoint:
    """The paths are made absolute now, since the process may change directory. Links are not followed."""
    find_mmproj = partial(mmproj_in_folder, Path(os.path.abspath(path)), Path(os.path.abspath(within)))
    checkpoint = _open_gguf(path, find_mmproj, str(path))
    return replace(checkpoint, encoders=checkpoint.encoders.found_now())


def _open_folder(folder: Path, tag: str | None) -> Checkpoint:
    if (folder / MANIFEST).exists():
        if tag:
            raise CheckpointError(f"{folder} is one saved model, so there is no {tag} to choose in it")
        return open_saved(folder)
    first = select_files(str(folder), names_in(folder), tag)[0]
    return _open_local_gguf(folder / first, folder) if first.endswith(".gguf") else open_hugging_face(folder)


def _open_file(path: Path) -> Checkpoint:
    """A safetensors or JSON file stands for its whole folder."""
    if path.suffix not in (".safetensors", ".json"):
        return _open_local_gguf(path, path.parent)
    if path.suffix == ".safetensors" and path not in (shards := shards_in(path.parent)):
        raise CheckpointError(
            f"{path} is not part of the model in its folder, which begins with {shards[0].name}; to load it, put it "
            "in another folder as model.safetensors, beside a config.json"
        )
    return open_hugging_face(path.parent)


def _open_on_the_hub(address: Address, approve: Approval | None) -> Checkpoint:
    from moejax.checkpoints.hub import fetch_model  # the hub's client is slow to import

    snapshot, (first, *_) = fetch_model(address, approve)
    if not first.endswith(".gguf"):
        return open_hugging_face(snapshot.folder)
    find_mmproj = partial(mmproj_in_repository, first, snapshot.sizes, snapshot.fetch)
    return _open_gguf(snapshot.folder / first, find_mmproj, str(address))


def _local_opener(source: str | os.PathLike[str]) -> Callable[[], Checkpoint] | None:
    """Returns None if there is no such file or folder."""
    if os.path.isfile(path := local_path(source)):
        return partial(_open_file, path)
    if os.path.isdir(path) and source != "":
        return partial(_open_folder, path, None)
    if isinstance(source, str):
        name, _, tag = source.partition(":")
        if name and "@" not in tag and os.path.isdir(folder := local_path(name)):
            return partial(_open_folder, folder, tag)
    return None


def _open_headers(source: str | os.PathLike[str], approve: Approval | None, revision: str | None = None) -> Checkpoint:
    refuse_hub_url(os.fspath(source))
    if open_local := _local_opener(source):
        if revision is not None:
            raise CheckpointError(f"{os.fspath(source)} is on this machine, and only the hub has revisions")
        return open_local()
    if isinstance(source, str) and (address := parse_address(source, revision)):
        return _open_on_the_hub(address, approve)
    raise CheckpointError(
        f"{os.fspath(source)!r} is not a file or folder, nor a hub id (owner/name), nor one of {', '.join(ALIASES)}"
    )


def approve_any(repository: str, size: int) -> None:
    """An `Approval` for a download that need not fit in memory."""


def open_checkpoint(
    source: str | os.PathLike[str], approve: Approval = approve_any, revision: str | None = None
) -> Checkpoint:
    """A file, a folder, a hub id or an alias.

    `:Q4_K_M` picks among the GGUF files of the last three, and `@REVISION` a branch, tag or commit of the last two.
    """
    checkpoint = _open_headers(source, approve, revision)
    require_whole(checkpoint.tensors.values())
    return checkpoint


def open_outline(source: str, floats: bool = False) -> Outline:
    """Downloads nothing, and needs only the files' headers. An alias is in Q4_K_M, or with `floats` in bfloat16."""
    if source.lower() in PRESETS and not os.path.exists(source):
        return (bfloat16 if floats else q4_k_m)(PRESETS[source.lower()])
    return _open_headers(source, None).outline
