"""How safetensors checkpoints store a matrix: as floats, or quantized into several tensors that we join into blocks."""

from collections.abc import Callable

from moejax.checkpoints.schemes.awq_gptq import AWQ, GPTQ
from moejax.checkpoints.schemes.compressed_tensors import CompressedTensors
from moejax.checkpoints.schemes.fp8 import FP8, ModelOpt
from moejax.checkpoints.schemes.method import Scheme
from moejax.checkpoints.schemes.mlx import MLX
from moejax.checkpoints.schemes.mxfp4 import MXFP4
from moejax.checkpoints.tensors.stored import TensorPool
from moejax.settings import Settings, read_json

_METHODS: dict[str, Callable[[TensorPool, Settings], Scheme]] = {
    "awq": AWQ, "compressed-tensors": CompressedTensors, "fp8": FP8, "gptq": GPTQ, "mlx": MLX,
    "modelopt": ModelOpt, "mxfp4": MXFP4,
    "awq_marlin": AWQ, "gptq_marlin": GPTQ, "modelopt_fp4": ModelOpt,  # which name vLLM's kernels, and not a layout
}  # fmt: skip


def choose_scheme(pool: TensorPool, *configs: Settings) -> Scheme:
    """Follows the first config that has quantization settings.

    MLX's settings name no method, and ModelOpt's may be in a file of their own.
    """
    tables = (c.table(key) for c in configs for key in ("quantization", "quantization_config") if c.get(key, dict, {}))
    settings, own = next(tables, None), read_json(pool.origin / "hf_quant_config.json", optional=True)
    stated = settings.values if settings else {}
    if (
        own.values
        and stated.get("quant_method", "modelopt") == "modelopt"
        and not (stated.get("quant_algo") or "bits" in stated)
    ):
        return ModelOpt(pool, own.table("quantization"))
    return settings.look_up("quant_method", _METHODS, "mlx")(pool, settings) if settings else Scheme(pool, configs[0])


__all__ = ["Scheme", "choose_scheme"]
