"""The building blocks of a model, to subclass or compose. They know no family and no file format."""

from moejax.kernels import ExpertChoice
from moejax.nn.attention import Attention
from moejax.nn.block import Block
from moejax.nn.context import Context
from moejax.nn.delta_net import GatedDeltaNet
from moejax.nn.latent_attention import LatentAttention
from moejax.nn.linear import Embed, Linear, RMSNorm
from moejax.nn.moe import MLP, Experts, Router, SparseMoE
from moejax.nn.ngrams import NGramInjection
from moejax.nn.rope import RotaryEmbedding
from moejax.nn.streams import HyperConnection

__all__ = [
    "MLP",
    "Attention",
    "Block",
    "Context",
    "Embed",
    "ExpertChoice",
    "Experts",
    "GatedDeltaNet",
    "HyperConnection",
    "LatentAttention",
    "Linear",
    "NGramInjection",
    "RMSNorm",
    "RotaryEmbedding",
    "Router",
    "SparseMoE",
]
