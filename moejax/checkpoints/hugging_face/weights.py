"""A model's weights in a safetensors checkpoint: their names, and finding them in any of their layouts."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from moejax.checkpoints.checkpoint import ReadParameter
from moejax.checkpoints.schemes import Scheme
from moejax.checkpoints.schemes.mlx import MLX
from moejax.checkpoints.tensors.published import CENTRED_NORMS, from_published, home_of
from moejax.checkpoints.tensors.regrouped import every_other_column
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.checkpoints.tensors.table import published_table
from moejax.checkpoints.tensors.validation import MERGED, Found, Merged, Numbered, validated_weights
from moejax.decoder.decoder import declared_model
from moejax.models.family import family_of
from moejax.models.files import Quirks
from moejax.nn.config import ModelConfig
from moejax.nn.tree import value_of
from moejax.roles import ROLES, TABLE, Shape, WeightName, is_matrix

# What the weights are called in safetensors files, by transformers and by MLX.

# The text decoder's prefix and its head's, as published, and as transformers 5 and MLX rename them.
_PREFIXES = [
    ("model.", ""),
    ("model.language_model.", ""),
    ("model.language_model.language_model.", ""),  # transformers 5.4 and 5.5 repeat it when they save Qwen3.5
    ("model.language_model.language_model.language_model.", ""),
    ("language_model.model.", "language_model."),
    ("thinker.model.", "thinker."),
    ("thinker.model.language_model.", "thinker."),
    ("thinker.language_model.model.", "thinker.language_model."),
]
# A weight's name is its path in the module tree, but for these.
_NAMES = {name: [role.path] for name, role in ROLES.items()} | {
    "delta_joined": ["linear_attn.in_proj_qkvz.weight"],
    "delta_filters": ["linear_attn.conv1d.weight"],
    "index_joined": ["self_attn.indexer.index_qk_proj.weight"],
    "ngram_filters": ["ple.conv1d.weight"],
    "gate_up_bias": ["mlp.experts.gate_up_proj_bias"],
    "delta_rate": ["linear_attn.A_log"],
    "router": ["mlp.gate.weight", "block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"],
    "router_bias": ["mlp.gate.e_score_correction_bias"],
}
_QWEN_MIXTURE, _GRANITE_MIXTURE = "mlp", "block_sparse_moe"  # the module with a layer's router and experts
MIXTURES = _QWEN_MIXTURE, _GRANITE_MIXTURE


@dataclass(frozen=True)
class Names:
    """The tensors' names, with the prefixes of one checkpoint. The default is a model with only a text decoder."""

    body: str = _PREFIXES[0][0]
    head: str = _PREFIXES[0][1]
    paths: Mapping[str, str] = field(default_factory=dict)  # by role, a family's own

    def in_family(self, quirks: Quirks) -> Self:
        return replace(self, paths=quirks.published_paths)

    @classmethod
    def used_in(cls, tensors: Iterable[str]) -> Self:
        found = (pair for pair in _PREFIXES if any(name.startswith(f"{pair[0]}layers.") for name in tensors))
        return cls(*next(found, ()))

    @classmethod
    def beside_encoders(cls, omni: bool) -> Self:
        """Returns the published names of a model that has encoders."""
        return cls("thinker.model.", "thinker.") if omni else cls("model.language_model.", "")

    @classmethod
    def of_modules(cls, omni: bool) -> Self:
        """Returns the names in a model that has encoders, once transformers 5 has loaded it."""
        return cls("thinker.model.language_model.", "thinker.") if omni else cls.beside_encoders(omni)

    def _prefix(self, layer: int | None) -> str:
        return self.body + ("" if layer is None else f"layers.{layer}.")

    def at_path(self, path: str) -> str:
        """Names the tensor of a custom parameter."""
        return (self.head if path.startswith("lm_head.") else self.body) + path

    def single(self, layer: int | None, role: str, mixture: str | None = None) -> list[str]:
        """Lists the possible names of a weight that is not a stack.

        Given a `mixture`, the first name is the published one, and the last is that in transformers 5.
        """
        if role == "head":
            return [f"{self.head}lm_head.weight"]
        if role in self.paths:
            return [self._prefix(layer) + self.paths[role]]
        own = (name for name in _NAMES[role] if role != "router" or name.startswith(mixture or ""))
        return [self._prefix(layer) + name for name in own]

    def fused(self, layer: int | None, mixture: str) -> list[tuple[str, str]]:
        """All of a layer's experts in two tensors: gate and up, then down. The first pair is transformers 5's."""
        pairs = [("experts.gate_up_proj", "experts.down_proj")]
        if mixture == _GRANITE_MIXTURE:
            pairs.append(("input_linear.weight", "output_linear.weight"))
        module = self._prefix(layer) + mixture
        return [(f"{module}.{inward}", f"{module}.{outward}") for inward, outward in pairs]

    def numbered(self, layer: int | None, mixture: str, role: str) -> str:
        """Names one expert's matrix, with {} for the expert's number."""
        return f"{self._prefix(layer)}{mixture}.experts.{{}}.{role}_proj.weight"

    def stacked(self, layer: int | None, mixture: str) -> str:
        """Names a stack of experts as MLX does, with {} for the role."""
        return f"{self._prefix(layer)}{mixture}.switch_mlp.{{}}_proj.weight"


# Finding a model's weights among the tensors of a safetensors checkpoint, in any of their layouts.

_NUMBERED = re.compile(r"(.*\.experts\.)(\d{1,9})(\.\w+\.)\w+")


def _read_floats(tensor: StoredTensor, like: Any) -> np.ndarray:
    return np.asarray(replace(tensor, shape=(math.prod(tensor.shape),)).read(), like.dtype).reshape(like.shape)


@dataclass(frozen=True)
class WeightFinder:
    scheme: Scheme
    quirks: Quirks

    @cached_property
    def _names(self) -> Names:
        return Names.used_in(self.scheme.pool).in_family(self.quirks)

    @cached_property
    def _expert_numbers(self) -> dict[str, set[int]]:
        """The experts that are present, by name pattern. Any plane counts, so that a lost one is reported by name."""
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
        # Qwen3-VL's and gpt-oss's floats are transposed. Either tensor may be square, but not both.
        found = [self.scheme.stack_shape(name)[1:] for name in (inward, outward)]
        plain = [(2 * width, hidden), (hidden, width)]
        fit_plain = sum(got == want for got, want in zip(found, plain, strict=True))
        fit_transposed = sum(got == want[::-1] for got, want in zip(found, plain, strict=True))
        tensor = self.scheme.matrices(outward if role == "down" else inward, shape[-1], fit_transposed > fit_plain)
        rows = np.arange(int(role == "up"), 2 * width, 2) if self.quirks.interleaves_gate_and_up else None
        return tensor if role == "down" else Merged(tensor, MERGED["gate_up"], rows)

    def _experts(self, layer: int | None, role: str, shape: Shape) -> Found:
        for inward, outward in (pair for mixture in MIXTURES for pair in self._names.fused(layer, mixture)):
            if self.scheme.has_stack(inward) or self.scheme.has_stack(outward):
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
        if role == TABLE:
            return published_table(self.scheme.pool, self._name(layer, role), shape)
        if role in ("gate_bias", "up_bias"):
            return every_other_column(self.scheme.floats(self._name(layer, "gate_up_bias")), int(role == "up_bias"))
        home = home_of(config, role, shape)
        name = self._name(layer, home.role)
        if is_matrix(role):
            matrix = self.scheme.matrices(name, shape[-1])
            return matrix if home.rows is None else Merged(matrix, home.parts, home.rows)
        tensor = self.scheme.floats(name)
        return replace(tensor, shape=shape) if tensor.shape in (home.shape, (*shape, 1)) else tensor

    def custom_parameters(self, config: ModelConfig) -> dict[str, ReadParameter]:
        """Finds the parameters of a user's own family. Each is the tensor whose name is its path."""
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
