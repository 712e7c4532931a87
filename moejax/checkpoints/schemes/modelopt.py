"""NVIDIA's ModelOpt: NVFP4, or FP8 with a scale for each matrix."""

from moejax.checkpoints.pool import TensorPool
from moejax.checkpoints.schemes.float4 import nvfp4_matrix
from moejax.checkpoints.schemes.float8 import float8_matrices
from moejax.checkpoints.schemes.method import Method
from moejax.checkpoints.schemes.module_lists import by_wildcards
from moejax.checkpoints.schemes.planes import WHOLE, Tile
from moejax.checkpoints.settings import Settings
from moejax.checkpoints.stored import StoredTensor

_LISTS = "ignore", "exclude_modules"
_FOR_THE_CACHE = "kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quantized_layers"


class ModelOpt(Method):
    KEYS = (
        *_LISTS, *_FOR_THE_CACHE, "quant_algo", "group_size", "kv_cache_schema_version",
        "kv_cache_deployment_supported", "producer", "quant_library",
        "config_groups",  # which says again what quant_algo does
    )  # fmt: skip

    def __init__(self, pool: TensorPool, settings: Settings) -> None:
        self._algorithm = settings.one_of("quant_algo", {name: name for name in ("NVFP4", "W4A16_NVFP4", "FP8")})
        super().__init__(pool, settings)
        if self._algorithm != "FP8":
            settings.one_of("group_size", {16: None}, 16)
        self.note_activations(settings, *["quant_algo"] * ("A16" not in self._algorithm), *_FOR_THE_CACHE)
        for key in _LISTS:
            self.leave_out(key, by_wildcards(settings, key, self.modules))

    def _packed(self, module: str, columns: int, transposed: bool) -> StoredTensor:
        codes, scales = self.plane(module, "weight"), self.plane(module, "weight_scale")
        if self._algorithm == "FP8":
            return float8_matrices(codes, scales, Tile(WHOLE, WHOLE))
        return nvfp4_matrix(codes, scales, columns, self.pool.take_multipliers(f"{module}.weight_scale_2", ()))
