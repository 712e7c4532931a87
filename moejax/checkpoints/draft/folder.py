"""The draft head among a Hugging Face folder's tensors."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from moejax.checkpoints.draft.head import PUBLISHED, DraftHead, Tensors
from moejax.checkpoints.draft.layouts import norm_from_published
from moejax.checkpoints.schemes import Scheme
from moejax.checkpoints.tensors.pool import TensorPool
from moejax.checkpoints.tensors.raw import RawTensor, held_open
from moejax.checkpoints.tensors.views import decoded
from moejax.nn.config import ModelConfig
from moejax.quant.packed import FLOAT_TYPES

IN_THE_HEAD = re.compile(r"^(.*?\.)??mtp\.")


def _columns(name: str, config: ModelConfig) -> int:
    """Which packed codes do not reveal."""
    if "down_proj" in name:
        return config.shared_width if "shared_expert" in name else config.expert_width or config.dense_width
    if "o_proj" in name:
        return config.head_count * config.head_size
    return config.hidden_size * (2 if ".fc." in name else 1)


def _read(
    folder: Path, raw: Sequence[RawTensor], scheme_for: Callable[[TensorPool], Scheme], config: ModelConfig, plain: bool
) -> Tensors:
    scheme, tensors = scheme_for(pool := TensorPool(folder, raw)), {}
    for tensor in raw:
        if tensor.type_name not in FLOAT_TYPES and tensor.name in pool.left():
            weight = tensor.name.rpartition(".")[0] + ".weight"
            name = weight if scheme.has(weight) else tensor.name
            tensors[name] = decoded(scheme.matrices(name, _columns(name, config)))
    for name in list(pool.left()):
        tensors[name] = norm_from_published(config, name, scheme.floats(name), True) if plain else scheme.floats(name)
    return {IN_THE_HEAD.sub(PUBLISHED, name): tensor for name, tensor in tensors.items()}


def draft_in_folder(
    folder: Path,
    raw: Sequence[RawTensor],
    scheme_for: Callable[[TensorPool], Scheme],
    config: ModelConfig,
    plain_norms: bool,
) -> DraftHead | None:
    """MLX's folders have `plain_norms`, with the 1 added."""
    if not (held := held_open(raw)):
        return None
    files = frozenset(tensor.path for tensor in held)
    return DraftHead(partial(_read, folder, held, scheme_for, config, plain_norms), files)
