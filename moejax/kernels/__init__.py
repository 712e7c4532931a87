"""The heavy operations. Each has a folder: an entry point, a plain reference and a file per backend."""

from moejax.kernels.attention import KeysAndValues, attention
from moejax.kernels.attention.options import AttentionOptions
from moejax.kernels.delta_rule import DeltaInputs, DeltaState, Heads, delta_rule
from moejax.kernels.dispatch import BACKENDS, Kernels
from moejax.kernels.experts import expert_path, experts
from moejax.kernels.experts.gating import Gating
from moejax.kernels.indexer import IndexCache, Indexing, choose_blocks
from moejax.kernels.matmul import matmul
from moejax.kernels.router import ExpertChoice, RouterConfig, choose_experts, pick_experts, weigh_experts
from moejax.kernels.tiles import NO_EXPERT

__all__ = [
    "BACKENDS",
    "NO_EXPERT",
    "AttentionOptions",
    "DeltaInputs",
    "DeltaState",
    "ExpertChoice",
    "Gating",
    "Heads",
    "IndexCache",
    "Indexing",
    "Kernels",
    "KeysAndValues",
    "RouterConfig",
    "attention",
    "choose_blocks",
    "choose_experts",
    "delta_rule",
    "expert_path",
    "experts",
    "matmul",
    "pick_experts",
    "weigh_experts",
]
