"""Which `mmproj` file goes with a GGUF model. Only names say: one made for another model may fit by shape."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePosixPath

from moejax.checkpoints.checkpoint import Checkpoint
from moejax.checkpoints.encoder_files import EncoderFiles, StoredEncoders
from moejax.checkpoints.gguf.container import PART_SUFFIX, read_gguf
from moejax.checkpoints.mmproj.reader import read_mmproj
from moejax.checkpoints.selection import gguf_models, names_in
from moejax.errors import CheckpointError

_TYPE = re.compile(r"(^|[-._])(ud-)?(b?f16|f32|fp16|[it]?q\d\w*|mxfp4\w*|nvfp4)(?=$|[-.])")
_PREFERRED = ("bf16", "f16", "f32")  # the published encoders are bfloat16, so the others hold no more


def _stem(name: str) -> str:
    return re.sub(r"(?i)\.gguf$", "", PART_SUFFIX.sub("", PurePosixPath(name).name))


def mmproj_name(model: str) -> str:
    """Of the one that we write beside it."""
    return f"mmproj-{_stem(model)}.gguf"


def _model_named(name: str) -> str:
    """Without its type or punctuation. Empty for a name such as mmproj-model-f16.gguf, which names none."""
    return re.sub(r"[\W_]|mmproj", "", _TYPE.sub("", _stem(name).lower())).removeprefix("model")


def _preference(name: str) -> tuple[int, str]:
    return next((rank for rank, kind in enumerate(_PREFERRED) if kind in name.lower()), len(_PREFERRED)), name


def _is_mmproj(name: str) -> bool:
    return name.lower().endswith(".gguf") and re.match(r"(?!\.).*mmproj", _stem(name).lower()) is not None


def _candidates(model: str, names: Sequence[str], folder: PurePosixPath) -> tuple[list[str], bool]:
    """The files in one folder that may be the model's, the best first, and whether their names settle it."""
    here = [name for name in names if PurePosixPath(name).parent == folder]
    found = sorted(filter(_is_mmproj, here), key=_preference)
    if exact := [name for name in found if PurePosixPath(name).name == mmproj_name(model)]:
        return exact, True
    own = _model_named(model)
    if namesakes := [name for name in found if own and _model_named(name) == own]:
        return namesakes, True
    # If this folder serves a model below it, then it may serve any of those.
    neighbours = here if model in here else [name for name in names if folder in PurePosixPath(name).parents]
    others = set(map(_model_named, gguf_models(neighbours)))
    unclaimed = [name for name in found if _model_named(name) not in others - {""}]
    unnamed = set(map(_model_named, unclaimed)) == {""}
    return unclaimed, unnamed and others <= {own, *map(_model_named, found)}


def select_mmproj(model: str, names: Iterable[str]) -> tuple[str | None, bool]:
    """Also whether it is sure. `model` is among the `names`, and its mmproj is in its folder or one above."""
    names = sorted(names)
    doubtful: list[str] = []
    for folder in PurePosixPath(model).parents:
        found, sure = _candidates(model, names, folder)
        if sure and (_model_named(found[0]) or not doubtful):  # one that names no model yields to a nearer file
            return found[0], True
        doubtful = doubtful or found
    if len(set(map(_model_named, doubtful))) > 1:
        raise CheckpointError(f"any of {', '.join(doubtful[:8])} may go with {model}; choose with mmproj= or --mmproj")
    return (doubtful[0] if doubtful else None), False


def mmproj_in_repository(model: str, names: Iterable[str], fetch: Callable[[str], Path]) -> StoredEncoders | None:
    """A repository is one model in several types, so its only mmproj is that model's, whatever they are called."""
    name, _ = select_mmproj(model, names)
    return read_mmproj(fetch(name)) if name else None


def _has_own_folder(model: Path) -> bool:
    """Publishers put a split model in a folder such as Q4_K_M or NAME-Q4_K_M, and its mmproj one above."""
    return bool(_TYPE.search(model.parent.name.lower())) or model.parent.name == _stem(model.name)


def _stated_name(path: Path) -> str:
    """llama.cpp's converter gives a model and its mmproj the same."""
    return read_gguf(path)[0].get("general.name", str, "")


def mmproj_in_folder(model: Path, within: Path) -> StoredEncoders | None:
    """`within` is the folder that the user gave, or else the model's. Both paths are absolute."""
    folder = within.parent if within == model.parent and _has_own_folder(model) else within
    name, sure = select_mmproj(model.relative_to(folder).as_posix(), names_in(folder))
    if name is None:
        return None
    if not sure and not ((stated := _stated_name(model)) and stated == _stated_name(folder / name)):
        raise CheckpointError(
            f"{folder / name} may be another model's than {model.name}; if it is this one's, give it with mmproj= or "
            f"--mmproj, or name it {mmproj_name(model.name)}"
        )
    return read_mmproj(folder / name)


def given_mmproj(path: Path, checkpoint: Checkpoint) -> EncoderFiles:
    """Its header is checked now, before the model is read."""
    stored, config = read_mmproj(path.absolute()), checkpoint.config
    if not config.rope_sections:
        raise CheckpointError(
            f"{checkpoint.path} is a model of text alone, without M-RoPE, so {path} cannot go with it"
        )
    for encoder in (stored.vision, stored.audio):
        if encoder and encoder.output_size != config.hidden_size:
            raise CheckpointError(
                f"{path} is another model's: it makes rows of {encoder.output_size:,}, and {checkpoint.path} takes "
                f"{config.hidden_size:,}"
            )
    return EncoderFiles(lambda: stored, stated=checkpoint.encoders.stated)
