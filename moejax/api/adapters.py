"""Reading and writing an adapter, in either form, together with the record of its base."""

from dataclasses import replace
from pathlib import Path

from moejax.api.saving import require_format
from moejax.checkpoints import Checkpoint
from moejax.checkpoints.gguf.adapter import base_in_gguf, read_adapter, write_adapter
from moejax.checkpoints.peft.encoders import adapted_encoders
from moejax.checkpoints.peft.reader import base_in_peft, is_peft, read_peft
from moejax.checkpoints.peft.writer import write_peft
from moejax.checkpoints.sketch import sketch_of_checkpoint, sketch_of_model
from moejax.decoder import Decoder
from moejax.errors import CheckpointError, MoejaxError
from moejax.parallel.job import wait_for_all


def with_adapter_from(path: Path, checkpoint: Checkpoint, allow_mismatch: bool) -> Checkpoint:
    if checkpoint.adapter:
        raise MoejaxError(f"{checkpoint.path} has an adapter already; `merge_adapter` and save it, to add another")
    adapter = read_peft(path, checkpoint) if is_peft(path) else read_adapter(path, checkpoint.config)
    base = None if allow_mismatch else base_in_peft(path) if is_peft(path) else base_in_gguf(path)
    if base and (label := base.difference(sketch_of_checkpoint(checkpoint))):
        raise CheckpointError(
            f"{path} was made for another model than {checkpoint.path}, or another pruning of it: {label} differs. "
            "If that is meant, pass allow_mismatch=True or --allow-mismatch"
        )
    encoders = adapted_encoders(path, checkpoint.encoders) if is_peft(path) else checkpoint.encoders
    return replace(checkpoint, adapter=adapter, encoders=encoders)


def save_adapter(model: Decoder, now: Checkpoint, path: Path, format: str | None) -> None:
    """`now` describes the model."""
    require_format(path, "gguf" if format is None else format, ("gguf", "peft"))
    now.require_stock("an adapter's file")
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
