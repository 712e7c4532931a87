"""NVIDIA's ModelOpt: NVFP4, or FP8 with a scale for each matrix, or each in some modules."""

from moejax.checkpoints.schemes.float4 import nvfp4_matrix
from moejax.checkpoints.schemes.float8 import float8_matrices
from moejax.checkpoints.schemes.method import Method, require_understood
from moejax.checkpoints.schemes.module_lists import by_wildcards
from moejax.checkpoints.schemes.planes import WHOLE, Tile
from moejax.checkpoints.settings import Settings
from moejax.checkpoints.tensors.pool import TensorPool
from moejax.checkpoints.tensors.stored import StoredTensor

_LISTS = "ignore", "exclude_modules"
_FOR_THE_CACHE = "kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quantized_layers"
_ALGORITHMS, _MIXED = ("NVFP4", "W4A16_NVFP4", "FP8"), "MIXED_PRECISION"


def _algorithm(settings: Settings, *others: str) -> str:
    algorithm: str = settings.choice("quant_algo", [*_ALGORITHMS, *others])
    if algorithm.endswith("NVFP4"):
        settings.choice("group_size", [16], 16)
    return algorithm


class ModelOpt(Method):
    KEYS = (
        *_LISTS, *_FOR_THE_CACHE, "quant_algo", "group_size", "quantized_layers", "kv_cache_schema_version",
        "kv_cache_deployment_supported", "producer", "quant_library",
        "config_groups",  # which says again what the others do
    )  # fmt: skip

    def __init__(self, pool: TensorPool, settings: Settings) -> None:
        self._algorithms = {"": _algorithm(settings, _MIXED)}  # by a module, or by one that holds it
        super().__init__(pool, settings)
        if self._algorithms[""] == _MIXED:
            listed = settings.table("quantized_layers")
            self._algorithms = {module: _algorithm(listed.table(module)) for module in listed.values}
            for module in listed.values:
                require_understood(listed.table(module), ("quant_algo", "group_size"))
        rounds_inputs = any("A16" not in algorithm for algorithm in self._algorithms.values())
        signs = ("quant_algo", *_FOR_THE_CACHE) if rounds_inputs else _FOR_THE_CACHE
        self.note_activations(settings, *signs)
        for key in _LISTS:
            self.leave_out(key, by_wildcards(settings, key, self.modules))

    def _algorithm_of(self, module: str) -> str:
        holder = module
        while holder and holder not in self._algorithms:
            holder = holder.rpartition(".")[0]
        if holder not in self._algorithms:
            raise self.settings.error("quantized_layers", f"leaves out {module}, which has no float weight")
        return self._algorithms[holder]

    def _packed(self, module: str, columns: int, transposed: bool) -> StoredTensor:
        codes, scales = self.plane(module, "weight"), self.plane(module, "weight_scale")
        if self._algorithm_of(module) == "FP8":
            return float8_matrices(codes, scales, Tile(WHOLE, WHOLE))
        return nvfp4_matrix(codes, scales, columns, self.pool.take_multipliers(f"{module}.weight_scale_2", ()))
