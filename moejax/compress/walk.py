"""Some text's trip through a checkpoint, with only one layer's weights in memory at a time."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Int32

from moejax.checkpoints import Checkpoint
from moejax.compress.on_load import read_as
from moejax.errors import MoejaxError
from moejax.model import Routing
from moejax.model.activations import NOTHING, Observer
from moejax.model.cache import cache_dtype
from moejax.model.layers import Layer
from moejax.model.parts import Hidden, Setup, Weights
from moejax.model.stages import Label, Passed, Stage
from moejax.model.trip import Trip
from moejax.model.weights import DELTA_INPUTS
from moejax.parallel import Partition
from moejax.quant import FORMATS

# The roles of the matrices that take each input, in any layer that has them.
INTO_MIXER, OUT_OF_MIXER = ("query", "key", "value", *DELTA_INPUTS), ("output", "delta_output")


def through_layer(setup: Setup, weights: Weights, x: Hidden, trip: Trip, observer: Observer = NOTHING) -> Passed:
    """A checkpoint has no edits and no routing of its own, so no layer needs its number."""
    count = setup.config.experts_per_token if "router" in weights else 0
    number = np.int32(0)
    stage = Stage(Layer(setup, weights), number, number, Routing(), (), (), count, count, observer, Label(0))  # type: ignore[arg-type]
    return stage.run(x, None, trip)


@dataclass(frozen=True)
class Walk:
    checkpoint: Checkpoint
    chunks: Int32[np.ndarray, "chunks tokens"]
    partition: Partition
    dtype: DTypeLike

    @cached_property
    def setup(self) -> Setup:
        keys = cache_dtype(self.partition.kernels.backend, False, self.dtype)
        return Setup(self.checkpoint.config, self.partition, np.dtype(self.dtype), keys)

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

    def placed(self, floats: Mapping[str, Any]) -> dict[str, Any]:
        return {role: self.partition.kernels.place(weight) for role, weight in floats.items()}

    def require_finite(self, array: Array | np.ndarray, layer: int | None) -> None:
        if not np.isfinite(np.asarray(array)).all():
            where = "outside the layers" if layer is None else f"in layer {layer}"
            raise MoejaxError(f"{self.checkpoint.path} overflows {where}; its weights may be damaged")
