"""Finding a model's weights among the tensors of a safetensors checkpoint, in any of their layouts."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from moejax.checkpoints.checkpoint import ReadParameter
from moejax.checkpoints.hugging_face.names import MIXTURES, Names
from moejax.checkpoints.schemes import Scheme
from moejax.checkpoints.schemes.mlx import MLX
from moejax.checkpoints.tensors.published import CENTRED_NORMS, JOINED, from_published, home_of
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.checkpoints.tensors.validation import MERGED, Found, Merged, Numbered, validated_weights
from moejax.decoder.decoder import declared_model
from moejax.models.family import family_of
from moejax.nn.config import ModelConfig
from moejax.nn.tree import value_of
from moejax.roles import Shape, WeightName, is_matrix

_NUMBERED = re.compile(r"(.*\.experts\.)(\d{1,9})(\.\w+\.)\w+")


def _read_floats(tensor: StoredTensor, like: Any) -> np.ndarray:
    return np.asarray(replace(tensor, shape=(math.prod(tensor.shape),)).read(), like.dtype).reshape(like.shape)


@dataclass(frozen=True)
class WeightFinder:
    scheme: Scheme

    @cached_property
    def _names(self) -> Names:
        return Names.used_in(self.scheme.pool)

    @cached_property
    def _expert_numbers(self) -> dict[str, set[int]]:
        """By the pattern of a weight's name. Any plane counts, so that a lost one is reported as such."""
        numbers = defaultdict(set)
        for match in filter(None, map(_NUMBERED.fullmatch, self.scheme.pool)):
            numbers[f"{match[1]}{{}}{match[3]}weight"].add(int(match[2]))
        return dict(numbers)

    def _name(self, layer: int | None, role: str) -> str:
        names = self._names.single(layer, role)
        return next(filter(self.scheme.has, names), names[0])

    def has(self, layer: int | None, role: str) -> bool:
        return self.scheme.has(self._name(layer, role))

    def _fused(self, inward: str, outward: str, role: str, shape: Shape) -> StoredTensor | Merged:
        width, hidden = (shape[2], shape[1]) if role == "down" else (shape[1], shape[2])
        # Qwen3-VL's are transposed. Either tensor may be square, but not both.
        found = [self.scheme.pool.take(name).shape[1:] for name in (inward, outward)]
        plain = [(2 * width, hidden), (hidden, width)]
        fit_plain = sum(got == want for got, want in zip(found, plain, strict=True))
        fit_transposed = sum(got == want[::-1] for got, want in zip(found, plain, strict=True))
        tensor = self.scheme.matrices(outward if role == "down" else inward, shape[-1], fit_transposed > fit_plain)
        return tensor if role == "down" else Merged(tensor, MERGED["gate_up"])

    def _experts(self, layer: int | None, role: str, shape: Shape) -> Found:
        for inward, outward in (pair for mixture in MIXTURES for pair in self._names.fused(layer, mixture)):
            if inward in self.scheme.pool or outward in self.scheme.pool:
                return self._fused(inward, outward, role, shape)
        patterns = [self._names.numbered(layer, mixture, role) for mixture in MIXTURES]
        for pattern in patterns:
            if numbers := self._expert_numbers.get(pattern):
                return Numbered(
                    pattern, {n: self.scheme.matrices(pattern.format(n), shape[-1]) for n in sorted(numbers)}
                )
        stacked = [self._names.stacked(layer, mixture) for mixture in MIXTURES]
        present = (name for name in stacked if any(name.format(part) in self.scheme.pool for part in ("up", "down")))
        if pattern_of_stack := next(present, None):
            return self.scheme.matrices(pattern_of_stack.format(role), shape[-1])
        return self.scheme.matrices(patterns[0].format(0), shape[-1])  # which reports it as missing

    def _find(self, config: ModelConfig, layer: int | None, role: str, shape: Shape) -> Found:
        if len(shape) == 3:
            return self._experts(layer, role, shape)
        home = home_of(config, role, shape)
        name = self._name(layer, home.role)
        if is_matrix(role):
            matrix = self.scheme.matrices(name, shape[-1])
            return matrix if home.rows is None else Merged(matrix, JOINED, home.rows)
        tensor = self.scheme.floats(name)
        return replace(tensor, shape=shape) if tensor.shape in (home.shape, (*shape, 1)) else tensor

    def custom_parameters(self, config: ModelConfig) -> dict[str, ReadParameter]:
        """Those of a family of the user's own. Each is the tensor at its path."""
        found: dict[str, ReadParameter] = {}
        for path, node in declared_model(family_of(config).model, config).custom_variables().items():
            tensor, shape = self.scheme.floats(self._names.at_path(path)), value_of(node).shape
            if tensor.shape != shape:
                raise tensor.error(f"has shape {tensor.shape}, where the model has {shape}")
            found[path] = partial(_read_floats, tensor)
        return found

    def has_plain_norms(self, config: ModelConfig) -> bool:
        """MLX adds the 1 to them when it turns the convolution, which is the only sure sign of either."""
        filters = [self.scheme.floats(self._name(layer, "delta_filters")) for layer in config.recurrent_layers[:1]]
        return filters[0].shape[-1] == 1 if filters else isinstance(self.scheme, MLX)

    def weights(self, config: ModelConfig) -> dict[WeightName, StoredTensor]:
        found = validated_weights(config, partial(self._find, config))
        ready = CENTRED_NORMS if self.has_plain_norms(config) else ()
        return {
            name: t if name[1] in ready else from_published(config, name[1]).of_tensor(t) for name, t in found.items()
        }
