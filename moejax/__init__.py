"""Quantized Qwen3-MoE as an ordinary Flax model. What this module exports is the public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moejax.errors import BackendError, CheckpointError, MoejaxError
from moejax.version import __version__ as __version__

if TYPE_CHECKING:
    from moejax import models, nn
    from moejax.analysis.comparison import Comparison
    from moejax.analysis.stats import ExpertStats
    from moejax.api.analysing import compare, expert_stats
    from moejax.api.compressing import imatrix, quantize
    from moejax.api.language_model import LanguageModel
    from moejax.api.loading import init, load
    from moejax.api.training import finetune
    from moejax.checkpoints.imatrix_file import Imatrix
    from moejax.compress.report import QuantizeReport
    from moejax.inference.reply import Completion
    from moejax.inference.trace import Trace
    from moejax.kernels import RouterConfig
    from moejax.media.inputs import Inputs
    from moejax.nn.config import DeltaNet, ModelConfig, Yarn
    from moejax.parallel.placement import balance_experts
    from moejax.quant.rounding import rounded
    from moejax.runs.running import run

__all__ = [
    "BackendError",
    "CheckpointError",
    "Comparison",
    "Completion",
    "DeltaNet",
    "ExpertStats",
    "Imatrix",
    "Inputs",
    "LanguageModel",
    "ModelConfig",
    "MoejaxError",
    "QuantizeReport",
    "RouterConfig",
    "Trace",
    "Yarn",
    "balance_experts",
    "compare",
    "expert_stats",
    "finetune",
    "imatrix",
    "init",
    "load",
    "models",
    "nn",
    "quantize",
    "rounded",
    "run",
]

# Imported on first use, so that `moejax --help` does not wait for JAX.
_HOMES = {
    "Comparison": "analysis.comparison",
    "Completion": "inference.reply",
    "DeltaNet": "nn.config",
    "ExpertStats": "analysis.stats",
    "Imatrix": "checkpoints.imatrix_file",
    "Inputs": "media.inputs",
    "LanguageModel": "api.language_model",
    "ModelConfig": "nn.config",
    "QuantizeReport": "compress.report",
    "RouterConfig": "kernels",
    "Trace": "inference.trace",
    "Yarn": "nn.config",
    "balance_experts": "parallel.placement",
    "compare": "api.analysing",
    "expert_stats": "api.analysing",
    "finetune": "api.training",
    "imatrix": "api.compressing",
    "init": "api.loading",
    "load": "api.loading",
    "quantize": "api.compressing",
    "rounded": "quant.rounding",
    "run": "runs.running",
}


def __getattr__(name: str) -> Any:
    if name in ("models", "nn"):
        return import_module(f"moejax.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'moejax' has no attribute {name!r}")
    return getattr(import_module(f"moejax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
