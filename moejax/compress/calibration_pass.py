"""Taking some text through a checkpoint, with only one layer's weights in memory at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Int32

from moejax.checkpoints import Checkpoint
from moejax.compress.on_load import read_as
from moejax.decoder import Decoder
from moejax.decoder.building import build, runtime_for
from moejax.errors import MoejaxError
from moejax.models.family import family_of
from moejax.nn.context import NO_OBSERVER, Observer
from moejax.nn.tree import with_values
from moejax.parallel import Partition
from moejax.quant import FORMATS


@dataclass(frozen=True)
class CalibrationPass:
    checkpoint: Checkpoint
    chunks: Int32[np.ndarray, "chunks tokens"]
    partition: Partition
    dtype: DTypeLike

    @cached_property
    def model(self) -> Decoder:
        """With no weights."""
        config = self.checkpoint.config
        return build(family_of(config).model, runtime_for(config, {}, self.partition, self.dtype), {})

    @property
    def head(self) -> str:
        return "embedding" if self.checkpoint.config.tied_embeddings else "head"

    def read(self, layer: int | None, dtype: str | None = None) -> dict[str, Any]:
        """As floats on the host, by role. Matrices are converted to `dtype` if it is given."""
        types = self.checkpoint.outline.types
        return {
            role: read_as(tensor, dtype or ("BF16" if types[at, role] in FORMATS else types[at, role]), None)
            for (at, role), tensor in self.checkpoint.tensors.items()
            if at == layer
        }

    def part(self, layer: int | None, floats: Mapping[str, Any], observer: Observer = NO_OBSERVER) -> tuple[Any, Any]:
        """A `HookedLayer` with these weights, or for None the model without its layers; and the weights, placed."""
        weights = {role: self.partition.kernels.place(weight) for role, weight in floats.items()}
        if layer is None:
            return with_values(self.model.without_layers(), weights, {}), weights
        hooked = self.model.hooked_layers(observer)[layer]
        return replace(hooked, layer=with_values(hooked.layer, weights, {})), weights

    def require_finite(self, array: Array | np.ndarray, layer: int | None) -> None:
        if not np.isfinite(np.asarray(array)).all():
            where = "outside the layers" if layer is None else f"in layer {layer}"
            raise MoejaxError(f"{self.checkpoint.path} overflows {where}; its weights may be damaged")
