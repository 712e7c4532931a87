"""How safetensors checkpoints store a matrix: as floats, or quantized into several tensors that we join into blocks."""

from moejax.checkpoints.pool import TensorPool
from moejax.checkpoints.schemes.fp8 import BlockFP8
from moejax.checkpoints.schemes.gptq import GPTQ
from moejax.checkpoints.schemes.mlx import MLX
from moejax.checkpoints.schemes.scheme import Scheme
from moejax.checkpoints.settings import Settings

_METHODS = {"fp8": BlockFP8, "gptq": GPTQ, "mlx": MLX}


def choose_scheme(pool: TensorPool, *configs: Settings) -> Scheme:
    """By the first config that names one. MLX's names no method."""
    for config in configs:
        for key in ("quantization", "quantization_config"):
            if config.get(key, dict, {}):
                settings = config.table(key)
                return settings.one_of("quant_method", _METHODS, "mlx")(pool, settings)
    return Scheme(pool, configs[0])


__all__ = ["Scheme", "choose_scheme"]
