"""A draft head as its files hold it."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.checkpoints.tensors.validation import require_whole
from moejax.errors import CheckpointError
from moejax.nn.config_parts import MAX_LAYERS

Tensors = Mapping[str, StoredTensor]
PUBLISHED = "mtp."
_LAYER = re.compile(r"(?:blk|mtp\.layers)\.(\d{1,9})\.")


@dataclass(frozen=True, eq=False)
class DraftHead:
    """Its tensors stay in their source's form, so that saving in the same format changes none.

    Names that begin `mtp.` are as published for transformers. Those that begin `blk.` are as in GGUF, but with the
    head's first block as number 0. All are floats or one of GGUF's types.
    """

    find: Callable[[], Tensors]  # called only on use, so that a damaged head does not keep a model from running
    files: frozenset[Path]

    @cached_property
    def _tensors(self) -> Tensors:
        tensors = self.find()
        for tensor in tensors.values():
            if not 1 <= len(tensor.shape) <= 3 or 0 in tensor.shape:
                raise tensor.error(f"has shape {tensor.shape}, which no weight has")
        if layer_count(tensors) > MAX_LAYERS:
            raise CheckpointError(f"it claims more than {MAX_LAYERS:,} layers")
        return tensors

    def whole(self, purpose: str, advice: str) -> Tensors:
        try:
            require_whole(self._tensors.values())
        except CheckpointError as error:
            raise CheckpointError(f"the model's draft head cannot be {purpose}: {error}. {advice}") from error
        return self._tensors

    def to_keep(self) -> Tensors:
        return self.whole("written", "`save(..., draft=False)` leaves it out")


def layer_count(names: Iterable[str]) -> int:
    return 1 + max((int(match[1]) for match in map(_LAYER.match, names) if match), default=0)


def renumbered(tensors: Tensors, by: int) -> dict[str, StoredTensor]:
    """GGUF counts the head's blocks on from the model's."""
    block = re.compile(r"^blk\.(\d+)")
    return {block.sub(lambda match: f"blk.{int(match[1]) + by}", name): tensor for name, tensor in tensors.items()}
