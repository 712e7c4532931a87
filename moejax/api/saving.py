"""Writing a model or its adapter, in the format that was asked for."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from jax.typing import DTypeLike
from tqdm.auto import tqdm

from moejax.checkpoints import Checkpoint
from moejax.checkpoints.hugging_face.export import published_tensors, writing_hugging_face
from moejax.checkpoints.saved.writer import save_model
from moejax.compress.queue import Job, run_queue
from moejax.compress.recipe import make_recipe
from moejax.compress.to_gguf import GGUFWriting
from moejax.decoder import Decoder
from moejax.errors import MoejaxError, require_one_of
from moejax.parallel.job import wait_for_all
from moejax.quant.packed import FLOAT_TYPES

_GGUF_LACKS_IT = "save to a folder, which loses nothing, or pass allow_requantize=True"
_SUFFIXES = {".gguf": "gguf", ".safetensors": "safetensors"}


def require_format(path: Path, format: str, choices: tuple[str, ...]) -> None:
    require_one_of("the format", format, choices)
    if _SUFFIXES.get(path.suffix.lower(), format) != format:
        made = "a GGUF file" if format == "gguf" else "a folder"
        raise MoejaxError(f"the name {path.name} contradicts the format {format!r}, which writes {made}; change either")


def _float_type(dtype: DTypeLike | None) -> str:
    types = {kind.name: type_name for type_name, kind in FLOAT_TYPES.items()}
    name = "bfloat16" if dtype is None else getattr(dtype, "__name__", str(dtype))
    require_one_of("dtype", name, types)
    return types[name]


def _save_safetensors(merged: Checkpoint, path: Path, type_name: str) -> None:
    def jobs(write: Callable[..., None]) -> Iterator[Job]:
        for name, tensor in tensors:
            wait_for_all()  # the process that writes is the slowest, and the others must not time out ahead of it
            yield Job(tensor, type_name, None, partial(write, name))

    tensors = published_tensors(merged)
    total = sum(math.prod(tensor.shape) for _, tensor in tensors)
    with (
        writing_hugging_face(merged, path, type_name) as write,
        tqdm(desc="Writing", total=total, unit="weight", unit_scale=True, leave=False, disable=None) as bar,
        closing(run_queue(jobs(write))) as chunks,  # type: ignore[type-var]
    ):
        for done in chunks:
            bar.update(done.weights)


def save(
    model: Decoder,
    now: Checkpoint,
    path: Path,
    format: str | None,
    dtype: DTypeLike | None,
    allow_requantize: bool,
    *,
    encoders: bool = True,
    draft: bool = True,
) -> None:
    """`now` describes the model. Its `encoders` and `draft` head are left out only on request."""
    now = now if encoders else now.without_encoders()
    now = now if draft else replace(now, draft=None)
    if format is None:
        format = "gguf" if path.suffix.lower() == ".gguf" else "orbax"
    require_format(path, format, ("gguf", "orbax", "safetensors"))
    if format != "orbax":
        now.require_stock(format)
    if format == "safetensors":
        _save_safetensors(now.merged(), path, _float_type(dtype))
    elif dtype is not None:
        raise MoejaxError(f"dtype goes only with the format 'safetensors'; {format!r} keeps each weight's own type")
    elif format == "gguf":
        recipe = make_recipe(now, None, refusal=None if allow_requantize else _GGUF_LACKS_IT)
        label = now.metadata.get("general.file_type")
        GGUFWriting(now, recipe, path, labels={"general.file_type": label and label.value}).write()
        wait_for_all()
    else:
        save_model(path, model, now)
