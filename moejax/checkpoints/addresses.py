"""What a user types to name a model on the hub: an id or an alias, with a revision and a GGUF file's tag."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from moejax.checkpoints.gguf.container import PART_SUFFIX
from moejax.errors import CheckpointError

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
    """Says what to type in its place."""
    if url := _URL.match(source):
        file = unquote(url["file"] or "")
        tag = PART_SUFFIX.sub("", file).removesuffix(".gguf") if file.endswith(".gguf") else None
        address = Address(url["repository"], unquote(url["revision"] or MAIN), tag)
        raise CheckpointError(f"{source} is a URL; name a model on the hub as {address}")
