"""Checkpoints of 8-bit and 4-bit floats."""

from moejax.checkpoints.schemes.codes import float8_matrices, nvfp4_matrix
from moejax.checkpoints.schemes.method import WHOLE, Method, Tile, by_parts, by_wildcards, require_understood
from moejax.checkpoints.tensors.stored import StoredTensor, TensorPool
from moejax.settings import Settings

# `quant_method: fp8`, as in Qwen's -FP8 releases: a scale for each block of rows and columns, or for each matrix.

_FP8_LISTS = "modules_to_not_convert", "ignored_layers"


class FP8(Method):
    KEYS = (
        *_FP8_LISTS, "weight_block_size", "fmt", "expert_dtype", "activation_scheme", "kv_cache_scheme",
        "modules_to_convert", "scale_fmt", "dequantize", "weight_per_tensor", "act_per_tensor",
    )  # fmt: skip
    FUSES_EXPERTS = True

    def __init__(self, pool: TensorPool, settings: Settings) -> None:
        super().__init__(pool, settings)
        settings.choice("fmt", ["e4m3", "float8_e4m3fn"], "e4m3")
        settings.choice("expert_dtype", ["fp8"], "fp8")
        in_blocks = settings.values.get("weight_block_size") is not None
        self._tile = Tile.stated(settings, "weight_block_size") if in_blocks else Tile(WHOLE, WHOLE)
        self.note_activations(settings, "activation_scheme", "kv_cache_scheme")
        for key in _FP8_LISTS:
            self.leave_out(key, by_parts(settings, key, self.modules))

    def _packed(self, module: str, columns: int, transposed: bool) -> StoredTensor:
        weight = self.pool.take(module if module in self.pool else f"{module}.weight")  # fused experts have no suffix
        scales = f"{weight.name}_scale"
        if scales not in self.pool:
            scales += "_inv"  # which multiplies too, despite the name
        why = f"{weight.name} is {weight.type_name}, and needs its scales"
        return float8_matrices(weight, self.pool.take(scales, why), self._tile, transposed)


# NVIDIA's ModelOpt: NVFP4, or FP8 with a scale for each matrix, or each in some modules.

_MODELOPT_LISTS = "ignore", "exclude_modules"
_FOR_THE_CACHE = "kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quantized_layers"
_ALGORITHMS, _MIXED = ("NVFP4", "W4A16_NVFP4", "FP8"), "MIXED_PRECISION"


def _algorithm(settings: Settings, *others: str) -> str:
    algorithm: str = settings.choice("quant_algo", [*_ALGORITHMS, *others])
    if algorithm.endswith("NVFP4"):
        settings.choice("group_size", [16], 16)
    return algorithm


class ModelOpt(Method):
    KEYS = (
        *_MODELOPT_LISTS, *_FOR_THE_CACHE, "quant_algo", "group_size", "quantized_layers", "kv_cache_schema_version",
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
        for key in _MODELOPT_LISTS:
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
