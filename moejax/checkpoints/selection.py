"""Which of the files in a folder or repository make up the model that was asked for."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from moejax.checkpoints.gguf.container import PART_SUFFIX
from moejax.errors import CheckpointError

_HUGGING_FACE_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "vocab.json",
    "merges.txt",
)
_DEFAULT_TAG = "Q4_K_M"
Approval = Callable[[str, int], None]  # gets a repository and its model's size, and raises to prevent the download


def _tagged(stems: Iterable[str], tag: str) -> list[str]:
    """Q4_K does not match Q4_K_M, nor F16 BF16. Where one name is plain and the other UD-, the plain one wins."""
    pattern = re.compile(rf"(^|[-._/]){re.escape(tag)}$", re.IGNORECASE)
    found = [stem for stem in stems if pattern.search(stem)]
    return [stem for stem in found if not stem.upper().endswith(f"-UD-{tag.upper()}")] or found


def names_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *folder.glob("*/*.gguf"))]


def gguf_models(names: Iterable[str]) -> dict[str, list[str]]:
    """The parts of each, by its name without any suffix."""
    models = defaultdict(list)
    for name in sorted(names):
        if name.endswith(".gguf") and not re.search("mmproj|imatrix|(^|/)([.]|mtp-)", name):
            models[PART_SUFFIX.sub("", name).removesuffix(".gguf")].append(name)
    return models


def select_files(origin: str, names: Iterable[str], tag: str | None) -> list[str]:
    """The parts of one GGUF model, in order, or else the files of a Hugging Face one."""
    models = gguf_models(names := sorted(names))
    if not tag and "config.json" in names and (not models or any(name.endswith(".safetensors") for name in names)):
        return [name for name in names if any(fnmatchcase(name, pattern) for pattern in _HUGGING_FACE_FILES)]
    if not models:
        raise CheckpointError(f"{origin} has no GGUF file" + ("" if tag else " and no config.json"))
    chosen = list(models) if len(models) == 1 and not tag else _tagged(models, tag or _DEFAULT_TAG)
    if len(chosen) != 1:
        raise CheckpointError(
            f"{origin} has {len(chosen) or 'no'} GGUF models for {tag or _DEFAULT_TAG}; "
            f"add a colon and the end of one of these names: {', '.join(list(models)[:40])}"
        )
    return models[chosen[0]]
