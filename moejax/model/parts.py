"""What all modules are made of. The residual stream, norms and router are float32 whatever `dtype` is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flax import nnx
from jax import Array
from jaxtyping import Float, Float32

from moejax.kernels import Kernels
from moejax.kernels.formulas import rms_norm
from moejax.model.config import ModelConfig
from moejax.model.variables import Holder, hold, values_of
from moejax.parallel import Partition
from moejax.quant import AnyWeight

Hidden = Float32[Array, "batch tokens hidden"]
Weights = Mapping[str, AnyWeight]  # by role. A module takes its own from these, and `weights()` gives them back


@dataclass(frozen=True)
class Setup:
    """The static part of a model, which all its modules share."""

    config: ModelConfig
    partition: Partition
    dtype: Any  # of the activations that enter a product
    cache_dtype: Any

    @property
    def kernels(self) -> Kernels:
        return self.partition.kernels


class RMSNorm(nnx.Module):
    def __init__(self, setup: Setup, weights: Weights, role: str) -> None:
        self.epsilon, self.role = setup.config.norm_epsilon, role
        self.scale = hold(weights[role])

    def weights(self) -> dict[str, AnyWeight]:
        return {self.role: self.scale.get_value()}

    def __call__(self, x: Float32[Array, "*tokens width"]) -> Float32[Array, "*tokens width"]:
        return rms_norm(x, self.scale.get_value(), self.epsilon)


def project(setup: Setup, x: Float[Array, "*tokens columns"], **weights: Holder) -> list[Array]:
    """The weights are named by their roles."""
    results = setup.partition.project(x.astype(setup.dtype), values_of(**weights))
    return [results[role] for role in weights]
