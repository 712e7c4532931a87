"""The decoder, as Flax NNX modules."""

from moejax.kernels import RouterConfig
from moejax.model.cache import Cache
from moejax.model.config import DeltaNet, ModelConfig, Yarn
from moejax.model.decoder import Decoder, Output
from moejax.model.families import FAMILIES
from moejax.model.routing import Routing
from moejax.model.weights import weight_shapes

__all__ = [
    "FAMILIES",
    "Cache",
    "Decoder",
    "DeltaNet",
    "ModelConfig",
    "Output",
    "RouterConfig",
    "Routing",
    "Yarn",
    "weight_shapes",
]
