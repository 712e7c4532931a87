"""Fine-tuning."""

import os
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import optax

from moejax.api.language_model import LanguageModel, require_model, require_vocabulary
from moejax.errors import MoejaxError, require_kind, require_known
from moejax.parallel.mesh import DATA
from moejax.paths import local_path
from moejax.training.data import Dataset
from moejax.training.loop import train
from moejax.training.records import read_records
from moejax.training.settings import Training


def finetune(
    lm: LanguageModel,
    data: Any,
    *,
    teacher: LanguageModel | None = None,
    optimizer: optax.GradientTransformation | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    callback: Callable[[dict[str, float]], object] | None = None,
    **settings: Any,
) -> LanguageModel:
    """A new model, trained under `lm`'s routing and edits, which stay frozen. Its `history` has the losses.

    Args:
        data: a str of text, a Path to a text or JSONL file, a chat, token ids, or a list of any of these.
        teacher: the loss is then KL(teacher || student) at the same tokens.
        optimizer: in place of AdamW and the settings for its rate, schedule, decay and clipping.
        checkpoint_dir: where to keep checkpoints. The same call resumes from the latest.
        callback: given each step's row of the history.
        settings: steps, lora_rank, lora_alpha, targets, learning_rate, warmup_steps, schedule, weight_decay,
            clip_norm, batch_size, accumulation, sequence_length, balance_loss, z_loss, shuffle, seed and
            checkpoint_every.
    """
    require_model("finetune", lm, *([] if teacher is None else [teacher]))
    folder = None if checkpoint_dir is None else local_path(checkpoint_dir)
    if teacher:
        require_vocabulary(lm, teacher.config.vocabulary_size, "teacher")
        if teacher.model.setup.partition.replicated != lm.model.setup.partition.replicated:
            raise MoejaxError("the teacher must be on the same devices as the student, and on the same mesh")
    if optimizer is not None:
        require_kind("the optimizer", optimizer, optax.GradientTransformation, "one of optax's, as optax.adam(1e-3) is")
    for name in settings:
        require_known("the setting", name, [field.name for field in fields(Training)])
    training = Training(**settings)
    training = replace(training, batch_size=training.batch_size or (lm.mesh.shape[DATA] if lm.mesh else 1))
    longest = min(training.sequence_length, *(m.context or m.config.max_positions for m in (lm, teacher or lm)))
    dataset = Dataset(read_records(data), lambda: lm.tokenizer, lm.config.vocabulary_size, longest)
    model, history = train(lm.model, dataset, training, optimizer, folder, callback, teacher.model if teacher else None)
    return replace(lm, model=model, history=history)
