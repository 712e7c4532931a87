"""What the weights are called in safetensors files, by transformers and by MLX."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from moejax.roles import ROLES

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
    "delta_rate": ["linear_attn.A_log"],
    "router": ["mlp.gate.weight", "block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"],
    "router_bias": ["mlp.gate.e_score_correction_bias"],
}
_QWEN_MIXTURE, _GRANITE_MIXTURE = "mlp", "block_sparse_moe"  # the module with a layer's router and experts
MIXTURES = _QWEN_MIXTURE, _GRANITE_MIXTURE


@dataclass(frozen=True)
class Names:
    """With the prefixes of one checkpoint. The default is a model that has only a text decoder."""

    body: str = _PREFIXES[0][0]
    head: str = _PREFIXES[0][1]

    @classmethod
    def used_in(cls, tensors: Iterable[str]) -> Self:
        found = (pair for pair in _PREFIXES if any(name.startswith(f"{pair[0]}layers.") for name in tensors))
        return cls(*next(found, ()))

    @classmethod
    def beside_encoders(cls, omni: bool) -> Self:
        """As published."""
        return cls("thinker.model.", "thinker.") if omni else cls("model.language_model.", "")

    @classmethod
    def of_modules(cls, omni: bool) -> Self:
        """Beside encoders, once transformers 5 has loaded them."""
        return cls("thinker.model.language_model.", "thinker.") if omni else cls.beside_encoders(omni)

    def _prefix(self, layer: int | None) -> str:
        return self.body + ("" if layer is None else f"layers.{layer}.")

    def at_path(self, path: str) -> str:
        """Of a custom parameter."""
        return (self.head if path.startswith("lm_head.") else self.body) + path

    def single(self, layer: int | None, role: str, mixture: str | None = None) -> list[str]:
        """Of a weight that is no stack. With a mixture, the first is as published and the last as in transformers 5."""
        if role == "head":
            return [f"{self.head}lm_head.weight"]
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
        """With {} for the expert's number."""
        return f"{self._prefix(layer)}{mixture}.experts.{{}}.{role}_proj.weight"

    def stacked(self, layer: int | None, mixture: str) -> str:
        """MLX's, with {} for the role."""
        return f"{self._prefix(layer)}{mixture}.switch_mlp.{{}}_proj.weight"
