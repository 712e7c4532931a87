"""A model without its weights, which is enough to say how it is split and what memory it takes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from jax.typing import DTypeLike

from moejax.kernels.dispatch import LAYOUTS
from moejax.kernels.memory import held_bytes
from moejax.model.cache import cache_bytes, cache_dtype
from moejax.model.config import ModelConfig
from moejax.model.weights import WeightName, weight_shapes
from moejax.parallel import Splits, WeightSpec
from moejax.quant import FORMATS


@dataclass(frozen=True)
class Outline:
    config: ModelConfig
    types: Mapping[WeightName, str]

    @cached_property
    def specs(self) -> dict[WeightName, WeightSpec]:
        return {
            name: WeightSpec(name[1], self.types[name], shape) for name, shape in weight_shapes(self.config).items()
        }

    def splits(self, backend: str, devices: int) -> Splits:
        heads = self.config.head_count, self.config.key_head_count
        splits, delta = Splits.choose(devices, *heads, self.specs.values(), LAYOUTS[backend]), self.config.delta
        return replace(splits, recurrent_heads=bool(delta and delta.key_head_count % devices == 0))

    def weight_bytes(self, backend: str, splits: Splits) -> dict[WeightName, int]:
        """On one device."""
        return {name: held_bytes(backend, spec.type_name, splits.share(spec)) for name, spec in self.specs.items()}

    def cache_bytes(self, backend: str, splits: Splits, batch: int, capacity: int, activations: DTypeLike) -> int:
        """On one device."""
        packed = any(name in FORMATS for name in self.types.values())
        return cache_bytes(self.config, splits, batch, capacity, cache_dtype(backend, packed, activations))
