"""Writing a model or its adapter, in the format that was asked for."""

from pathlib import Path

from jax.typing import DTypeLike

from moejax.checkpoints import Checkpoint
from moejax.checkpoints.adapter_file import write_adapter
from moejax.checkpoints.saving import save_model
from moejax.compress.recipe import make_recipe
from moejax.compress.to_gguf import write_gguf
from moejax.errors import MoejaxError
from moejax.model import Decoder
from moejax.parallel.job import wait_for_all

_GGUF_LACKS_IT = "save to a folder, which loses nothing, or pass allow_requantize=True"


def save(
    model: Decoder, now: Checkpoint, path: Path, format: str | None, dtype: DTypeLike | None, allow_requantize: bool
) -> None:
    """`now` describes the model."""
    if path.suffix.lower() == ".gguf":
        recipe = make_recipe(now, None, refusal=None if allow_requantize else _GGUF_LACKS_IT)
        label = now.metadata.get("general.file_type")
        write_gguf(now, recipe, path, labels={"general.file_type": label and label.value})
        wait_for_all()
    else:
        save_model(path, model, now)


def save_adapter(now: Checkpoint, path: Path, format: str | None) -> None:
    if not now.adapter:
        raise MoejaxError("this model has no adapter; a fully trained one is kept with `save`")
    write_adapter(path, now.config, now.adapter, now.read_from)
    wait_for_all()
