"""A draft head in a GGUF file of its own: in a saved folder, or beside a model that it does not fit."""

import math
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np

from moejax.checkpoints.draft.head import DraftHead, Tensors, renumbered
from moejax.checkpoints.gguf.container import read_gguf
from moejax.checkpoints.gguf.names import ONLY_FOR_US, OWN_VERSION
from moejax.checkpoints.gguf.writer import GGUFOutput, typed
from moejax.checkpoints.tensors.raw import RawTensor, held_open
from moejax.errors import CheckpointError

KIND = "draft"  # its general.type


def draft_name(model: Path) -> str:
    """With a prefix by which no program takes it for a model."""
    return f"mtp-{model.stem}.gguf"


def draft_of(raw: Iterable[RawTensor], first_block: int = 0) -> DraftHead | None:
    """From tensors of a GGUF file."""
    if not (held := held_open(raw)):
        return None
    tensors = renumbered({tensor.name: tensor for tensor in held}, -first_block)
    return DraftHead(lambda: tensors, frozenset(tensor.path for tensor in held))


def read_draft(path: Path) -> DraftHead | None:
    try:
        settings, raw = read_gguf(path)
        settings.require_version(1, OWN_VERSION)
        settings.choice("general.type", [KIND])
        return draft_of(raw)
    except CheckpointError as error:
        damage = str(error)

    def fail() -> Tensors:
        raise CheckpointError(damage)

    return DraftHead(fail, frozenset())


def write_draft(path: Path, tensors: Tensors) -> None:
    """Every byte as it is. In a job, only process 0 writes."""
    if jax.process_index():
        return
    keys = typed({"general.architecture": ONLY_FOR_US + KIND, "general.type": KIND, OWN_VERSION: 1})
    table = {name: (tensor.type_name, tensor.shape) for name, tensor in tensors.items()}
    with GGUFOutput(path, keys, table).opened() as write:
        for name, tensor in tensors.items():
            data = np.empty((math.prod(tensor.shape[-2:-1]), tensor.row_bytes), np.uint8)
            for matrix in range(math.prod(tensor.shape[:-2])):
                tensor.fill(data, matrix, 0, 0)
                write(name, matrix * data.size, data)
