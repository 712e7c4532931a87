"""Which `mmproj` file goes with a GGUF model. Only its name says: one made for another model may fit by shape."""

import re
import warnings
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from moejax.checkpoints.checkpoint import Checkpoint
from moejax.checkpoints.encoder_files import EncoderFiles, StoredEncoders, stamps_of
from moejax.checkpoints.gguf.container import PART_SUFFIX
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


def mmproj_folder(model: Path) -> Path:
    """Publishers put a split model in a folder named for its type, and its mmproj one above."""
    return model.parent.parent if _TYPE.fullmatch(model.parent.name.lower()) else model.parent


def _model_named(name: str) -> str:
    """Without its type or punctuation. Empty for a name such as mmproj-model-f16.gguf, which names none."""
    return re.sub(r"[\W_]|mmproj", "", _TYPE.sub("", _stem(name).lower())).removeprefix("model")


def _preference(name: str) -> tuple[int, str]:
    return next((rank for rank, kind in enumerate(_PREFERRED) if kind in name.lower()), len(_PREFERRED)), name


def select_mmproj(model: str, names: Iterable[str]) -> tuple[str | None, bool]:
    """Also whether it is sure. `model` is among the `names`, and its mmproj is in its own folder or at the top."""
    folders, names = (PurePosixPath(model).parent, PurePosixPath()), sorted(names)
    near = [name for name in names if PurePosixPath(name).parent in folders]
    found = [
        name for name in near if name.lower().endswith(".gguf") and re.match(r"(?!\.).*mmproj", _stem(name).lower())
    ]
    if exact := [name for name in found if PurePosixPath(name).name == mmproj_name(model)]:
        return max(exact, key=len), True
    own, others = _model_named(model), {_model_named(name) for name in gguf_models(near)}
    if namesakes := [name for name in found if _model_named(name) == own]:
        return min(namesakes, key=_preference), True
    named = {_model_named(name) for name in found}
    unclaimed = [name for name in found if _model_named(name) not in others - {""}]
    if len(candidates := {_model_named(name) for name in unclaimed}) > 1:
        raise CheckpointError(f"any of {', '.join(unclaimed[:8])} may go with {model}; choose with mmproj= or --mmproj")
    return min(unclaimed, key=_preference, default=None), candidates == {""} and others <= {own, *named}


def find_mmproj(folder: Path, model: str, repository: str | None) -> StoredEncoders | None:
    """With a repository, the folder is its copy in the cache, to which the file is downloaded."""
    if repository:
        from moejax.checkpoints.hub import fetch  # the hub's client is slow to import

        def select(names: list[str]) -> list[str]:
            name, _ = select_mmproj(model, names)
            return [name] if name else []

        folder = fetch(repository, select, lambda *_: None) or folder
    name, sure = select_mmproj(model, names_in(folder))
    if name and not sure:
        message = (
            f"taking {folder / name} for the encoders of {model}; if it is another model's, give mmproj= or --mmproj"
        )
        warnings.warn(message, stacklevel=2)
    return read_mmproj(folder / name) if name else None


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
    return EncoderFiles(lambda: stored, stated=checkpoint.encoders.stated, stamps=stamps_of([path]))
