"""Writing a model, or reading and writing its adapter, in the format that was asked for."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from jax.typing import DTypeLike

from moejax.checkpoints import Checkpoint
from moejax.checkpoints.gguf.adapter import base_in_gguf, read_adapter, write_adapter
from moejax.checkpoints.hugging_face.export import published_tensors, writing_hugging_face
from moejax.checkpoints.peft.reader import adapted_encoders, base_in_peft, is_peft, read_peft
from moejax.checkpoints.peft.writer import write_peft
from moejax.checkpoints.saved import save_model
from moejax.checkpoints.sketch import sketch_of_checkpoint, sketch_of_model
from moejax.compress.queue import Job, run_queue
from moejax.compress.recipe import make_recipe
from moejax.compress.to_gguf import GGUFWriting
from moejax.decoder import Decoder
from moejax.errors import CheckpointError, MoejaxError, require_one_of
from moejax.models.family import require_stock
from moejax.parallel.job import wait_for_all
from moejax.progress import progress
from moejax.quant.packed import FLOAT_TYPES, offloaded_in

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
        progress(desc="Writing", total=total, unit="weight", unit_scale=True) as bar,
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
        require_stock(format, now.config, now.custom_modules)
    for weight in offloaded_in(model) if model.runtime.reads_from_disk else ():
        weight.store.give_up_memory()  # for the copies that saving makes. It takes these experts from their files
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


def with_adapter_from(
    path: Path, checkpoint: Checkpoint, allow_mismatch: bool, loaded: Decoder | None = None
) -> Checkpoint:
    """If the checkpoint describes a `loaded` model, that is far quicker to compare with the adapter's base."""
    if checkpoint.adapter:
        raise MoejaxError(f"{checkpoint.path} has an adapter already; `merge_adapter` and save it, to add another")
    adapter = read_peft(path, checkpoint) if is_peft(path) else read_adapter(path, checkpoint.config)
    base = None if allow_mismatch else base_in_peft(path) if is_peft(path) else base_in_gguf(path)
    if base and (label := base.difference(sketch_of_model(loaded) if loaded else sketch_of_checkpoint(checkpoint))):
        raise CheckpointError(
            f"{path} was made for another model than {checkpoint.path}, or another pruning of it: {label} differs. "
            "If that is meant, pass allow_mismatch=True or --allow-mismatch"
        )
    encoders = adapted_encoders(path, checkpoint.encoders) if is_peft(path) else checkpoint.encoders
    return replace(checkpoint, adapter=adapter, encoders=encoders)


def save_adapter(model: Decoder, now: Checkpoint, path: Path, format: str | None) -> None:
    """`now` describes the model."""
    require_format(path, "gguf" if format is None else format, ("gguf", "peft"))
    require_stock("an adapter's file", now.config, now.custom_modules)
    if not now.adapter:
        raise MoejaxError("this model has no adapter; a fully trained one is kept with `save`")
    if now.encoders.adapted:
        raise MoejaxError("a part of this model's adapter is merged into its encoders, so only `save` can keep it all")
    base = sketch_of_model(model)
    if format == "peft":
        # Qwen3.5's folders also load as a class of text alone, so its adapters are for that.
        write_peft(path, now.config, now.adapter, None if now.config.delta else now.encoders.to_keep(), base)
    else:
        write_adapter(path, now.config, now.adapter, now.read_from, base)
        wait_for_all()
