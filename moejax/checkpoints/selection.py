"""What a user types to name a model, and which of the files in a folder or repository then make it up."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from moejax.checkpoints.gguf.container import PART_SUFFIX
from moejax.checkpoints.hugging_face.safetensors_file import INDEX
from moejax.errors import CheckpointError
from moejax.settings import printable, read_json

# These decide whether a model is supported.
CONFIG_FILES = ("config.json", "hf_quant_config.json", "quantize_config.json")
_HUGGING_FACE_FILES = (
    *CONFIG_FILES,
    "generation_config.json",
    "model*.safetensors",
    INDEX,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "vocab.json",
    "merges.txt",
)
_DEFAULT_TAG = "Q4_K_M"
_NO_MODEL = re.compile(r"mmproj|imatrix|(^|/)(\.|mtp-|dflash-|dspark-|eagle3-)")  # the last four are draft heads
Approval = Callable[[str, int], None]  # gets a repository and its model's size, and raises to prevent the download


def _tagged(stems: Iterable[str], tag: str) -> list[str]:
    """Q4_K does not match Q4_K_M, nor F16 BF16. Where one name is plain and the other UD-, the plain one wins."""
    pattern = re.compile(rf"(^|[-._/]){re.escape(tag)}$", re.IGNORECASE)
    found = [stem for stem in stems if pattern.search(stem)]
    return [stem for stem in found if not stem.upper().endswith(f"-UD-{tag.upper()}")] or found


def names_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *folder.glob("*/*.gguf"))]


def _gguf_files(names: Iterable[str]) -> dict[str, list[str]]:
    """Groups the parts of each GGUF file under its name without suffixes."""
    files = defaultdict(list)
    for name in sorted(names):
        if name.endswith(".gguf"):
            files[PART_SUFFIX.sub("", name).removesuffix(".gguf")].append(name)
    return files


def gguf_models(names: Iterable[str]) -> dict[str, list[str]]:
    """Like `_gguf_files`, but leaves out the files that only accompany a model."""
    return {stem: parts for stem, parts in _gguf_files(names).items() if not _NO_MODEL.search(stem)}


def _named_exactly(names: Iterable[str], tag: str) -> list[str]:
    """The parts of the one file that has this name, with or without its suffix and its folder."""
    files, wanted = _gguf_files(names), PART_SUFFIX.sub("", tag).removesuffix(".gguf")
    found = [wanted] if wanted in files else [stem for stem in files if PurePosixPath(stem).name == wanted]
    return files[found[0]] if len(found) == 1 else []


def _of_hugging_face(name: str) -> bool:
    """Says whether the file belongs to a Hugging Face model. In the patterns, `*` does not match a slash."""
    return any(fnmatchcase(name, each) and name.count("/") == each.count("/") for each in _HUGGING_FACE_FILES)


def select_files(origin: str, names: Iterable[str], tag: str | None) -> list[str]:
    """The parts of one GGUF model, in order, or else the files of a Hugging Face one, as far as their names tell."""
    models = gguf_models(names := sorted(names))
    if not tag and "config.json" in names and (not models or any(name.endswith(".safetensors") for name in names)):
        return list(filter(_of_hugging_face, names))
    if tag and (parts := _named_exactly(names, tag)):
        return parts
    if not models:
        raise CheckpointError(f"{origin} has no GGUF file" + ("" if tag else " and no config.json"))
    chosen = list(models) if len(models) == 1 and not tag else _tagged(models, tag or _DEFAULT_TAG)
    if len(chosen) != 1:
        raise CheckpointError(
            f"{origin} has {len(chosen) or 'no'} GGUF models for {tag or _DEFAULT_TAG}; "
            f"add a colon and the end of one of these names: {', '.join(list(models)[:40])}"
        )
    return models[chosen[0]]


def lacks_parts(selected: Sequence[str]) -> bool:
    """Says whether some parts of a split GGUF file are missing from the selection."""
    part = PART_SUFFIX.search(selected[0])
    return part is not None and len(selected) < int(part[2])


def with_listed_shards(folder: Path, selected: Sequence[str], names: Collection[str]) -> list[str]:
    """Replaces the selected shards with those that the index lists.

    `names` are all the repository's files. Of these, only the index has to be in the folder.
    """
    shards = [name for name in selected if name.endswith(".safetensors")]
    others = [name for name in selected if name not in shards]
    if INDEX in selected:
        index = read_json(folder / INDEX)
        listed = index.get("weight_map", dict).values()
        if not all(isinstance(name, str) and re.fullmatch(r"[^/\\]+\.safetensors", name) for name in listed):
            raise index.error("weight_map", "must name safetensors files in its own folder")
        missing = set(listed).difference(names)
        # A conversion may carry its source's index along, which then lists none of the files.
        if missing != set(listed) or not shards:
            if missing:
                raise index.error("weight_map", f"lists {printable(min(missing))}, which the repository lacks")
            shards = sorted(set(listed))
    if not shards:
        raise CheckpointError(f"{folder} has no model.safetensors; pickled .bin and .pt files are never loaded")
    return others + shards


# What a user types to name a model on the hub: an id or an alias, with a revision and a GGUF file's tag.

ALIASES = {
    "30b": "Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M",
    "235b": "Qwen/Qwen3-235B-A22B-GGUF:Q4_K_M",
    "next-80b": "Qwen/Qwen3-Next-80B-A3B-Instruct-GGUF:Q4_K_M",
    "3.5-35b": "unsloth/Qwen3.5-35B-A3B-GGUF:Q4_K_M",
    "3.5-122b": "unsloth/Qwen3.5-122B-A10B-GGUF:Q4_K_M",
    "3.5-397b": "unsloth/Qwen3.5-397B-A17B-GGUF:Q4_K_M",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
MAIN = "main"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)(?<!\.safetensors)")
_PARTS = re.compile(r"(?P<name>[^:@]+)(@(?P<before>[^:@]*))?(:(?P<tag>[^@]*))?(@(?P<after>[^:@]*))?")
_REVISION = re.compile(r"\w[\w.+=,#-]*(/\w[\w.+=,#-]*)*")  # it names a file in the cache, so no part may be ".."
_URL = re.compile(
    r"(hf://(models/)?|https?://(www\.)?(huggingface\.co|hf\.co)/)(?P<repository>[^/@:?#]+/[^/@:?#]+)"
    r"((@|/(blob|resolve|tree)/)(?P<revision>refs/pr/\d+|[^/:?#]+))?([/:](?P<file>[^?#]*))?"
)


class Address(NamedTuple):
    repository: str
    revision: str = MAIN
    tag: str | None = None

    def __str__(self) -> str:
        revision = "" if self.revision == MAIN else f"@{self.revision}"
        return self.repository + revision + (f":{self.tag}" if self.tag else "")


def parse_address(source: str, revision: str | None = None) -> Address | None:
    """`owner/name@REVISION:TAG`, with the last two in either order. None if it names nothing on the hub."""
    if not (parts := _PARTS.fullmatch(source)):
        return None
    repository, _, usual_tag = ALIASES.get(parts["name"].lower(), parts["name"]).partition(":")
    if not _HUB_ID.fullmatch(repository):
        return None
    revisions = [each for each in (parts["before"], parts["after"], revision) if each is not None]
    for each in revisions:
        if not isinstance(each, str) or not _REVISION.fullmatch(each):
            raise CheckpointError(f"the revision {each!r:.80} is not the name of a branch, tag or commit")
    if len(set(revisions)) > 1:
        raise CheckpointError(f"{repository} is given two revisions, {' and '.join(revisions)}")
    return Address(repository, revisions[0] if revisions else MAIN, parts["tag"] or usual_tag or None)


def refuse_hub_url(source: str) -> None:
    """Refuses a URL on the hub, with an error that says what to type instead."""
    if url := _URL.match(source):
        file = unquote(url["file"] or "")
        tag = PART_SUFFIX.sub("", file).removesuffix(".gguf") if file.endswith(".gguf") else None
        address = Address(url["repository"], unquote(url["revision"] or MAIN), tag)
        raise CheckpointError(f"{source} is a URL; name a model on the hub as {address}")
