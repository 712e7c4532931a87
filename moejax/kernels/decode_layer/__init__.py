"""A whole layer, of attention or Gated DeltaNet and then experts, for one new token in each of a few sequences.

On a GPU, XLA's many small launches between the products take as long as the products do. Only that backend has it, and
where it is declined the layer takes its usual operations. It has no gradient.
"""

from dataclasses import dataclass
from typing import NamedTuple

from jax import Array
from jaxtyping import Float32, Int32

from moejax.kernels.delta_rule import Heads

OPERATION = "decode_layer"
# The roles of the matrices that take a mixer's input, in the order of its products. A layer has only some.
ATTENTION_INPUTS = ("query", "key", "value")
DELTA_INPUTS = ("delta_channels", "delta_gate", "delta_strength_step", "delta_strength", "delta_step")
SHARED_EXPERT = ("shared_gate", "shared_up", "shared_down")


@dataclass(frozen=True)
class LayerSettings:
    """The router is a softmax over the chosen experts. There is a shared expert if the layer has its weights."""

    norm_epsilon: float
    attention_scale: float
    residual_scale: float
    router_scale: float
    experts_per_token: int
    gated: bool = False  # attention's output is multiplied by a sigmoid gate
    delta: Heads | None = None  # in a layer of Gated DeltaNet


class Places(NamedTuple):
    """Unless it is idle, each row has a slot of its own, and is alone in writing to its last page."""

    cos: Float32[Array, "rows 1 pairs"]
    sin: Float32[Array, "rows 1 pairs"]
    starts: Int32[Array, " rows"]
    stops: Int32[Array, " rows"]  # the start again, in an idle row
    slots: Int32[Array, " rows"]
    pages: Int32[Array, "rows pages"]
    limits: Int32[Array, " rows"]  # the most experts that each row may use
