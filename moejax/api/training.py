"""Fine-tuning."""

import os
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import optax

from moejax.api.analysing import require_one_sequence_if_replayed, tokenizing_for
from moejax.api.language_model import LanguageModel, require_model, require_same_tokens
from moejax.data.records import Data, read_records
from moejax.errors import MoejaxError, require_kind, require_known
from moejax.parallel.mesh import DATA
from moejax.paths import local_path
from moejax.training.data import Dataset
from moejax.training.loop import train
from moejax.training.settings import Training

_OF_ADAMW = ("learning_rate", "warmup_steps", "schedule", "weight_decay", "clip_norm")


def finetune(
    lm: LanguageModel,
    data: Data,
    *,
    teacher: LanguageModel | None = None,
    optimizer: optax.GradientTransformation | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    allow_mismatch: bool = False,
    callback: Callable[[dict[str, float]], object] | None = None,
    **settings: Any,
) -> LanguageModel:
    """A new model, trained under `lm`'s routing and edits, which stay frozen. Its `history` has the losses.

    Args:
        data: a str of text, a Path to a text or JSONL file, a record, a chat, token ids, or a list of any of these.
        teacher: the loss is then KL(teacher || student) at the same tokens.
        optimizer: in place of AdamW and the settings for its rate, schedule, decay and clipping.
        checkpoint_dir: where to keep checkpoints. The same call resumes from the latest.
        allow_mismatch: resume even though the model, the data or the settings are not those of the checkpoint.
        callback: given each step's row of the history.
        settings: steps, lora_rank, lora_alpha, targets, learning_rate, warmup_steps, schedule, weight_decay,
            clip_norm, batch_size, accumulation, sequence_length, balance_loss, z_loss, shuffle, seed and
            checkpoint_every.
    """
    require_model("finetune", lm, *([] if teacher is None else [teacher]))
    folder = None if checkpoint_dir is None else local_path(checkpoint_dir)
    if teacher:
        require_same_tokens(lm, teacher, "teacher")
        if teacher.model.runtime.partition.replicated != lm.model.runtime.partition.replicated:
            raise MoejaxError("the teacher must be on the same devices as the student, and on the same mesh")
    if optimizer is not None:
        require_kind("the optimizer", optimizer, optax.GradientTransformation, "one of optax's, as optax.adam(1e-3) is")
    for name in settings:
        require_known("the setting", name, [field.name for field in fields(Training)])
    if optimizer is not None and (unused := [name for name in _OF_ADAMW if name in settings]):
        raise MoejaxError(f"{unused[0]} is a setting of the built-in AdamW; with an optimizer, build it into that")
    training = Training(**settings)
    training = replace(training, batch_size=training.batch_size or (lm.mesh.shape[DATA] if lm.mesh else 1))
    longest = min(model.context or model.config.max_positions for model in (lm, teacher or lm))
    dataset = Dataset(read_records(data), tokenizing_for(lm), min(training.sequence_length, longest), longest)
    for each in (lm, teacher):
        require_one_sequence_if_replayed(each, len(dataset))
    taught = teacher.model if teacher else None
    model, history = train(lm.model, dataset, training, optimizer, callback, taught, folder, allow_mismatch)
    return replace(lm, model=model, history=history)
