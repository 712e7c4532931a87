"""A file for each family: its layer, its model, and how its files differ from its module tree."""

from moejax.decoder import Decoder
from moejax.models.family import Family, register
from moejax.models.qwen3_moe import Qwen3MoeLayer, Qwen3MoeModel

__all__ = ["Decoder", "Family", "Qwen3MoeLayer", "Qwen3MoeModel", "register"]
