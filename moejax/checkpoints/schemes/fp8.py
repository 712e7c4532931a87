"""`quant_method: fp8`, as in Qwen's -FP8 releases: a scale for each block of rows and columns, or for each matrix."""

from moejax.checkpoints.schemes.float8 import float8_matrices
from moejax.checkpoints.schemes.method import Method
from moejax.checkpoints.schemes.module_lists import by_parts
from moejax.checkpoints.schemes.planes import WHOLE, Tile
from moejax.checkpoints.settings import Settings
from moejax.checkpoints.tensors.pool import TensorPool
from moejax.checkpoints.tensors.stored import StoredTensor

_LISTS = "modules_to_not_convert", "ignored_layers"


class FP8(Method):
    KEYS = (
        *_LISTS, "weight_block_size", "fmt", "expert_dtype", "activation_scheme", "kv_cache_scheme",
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
        for key in _LISTS:
            self.leave_out(key, by_parts(settings, key, self.modules))

    def _packed(self, module: str, columns: int, transposed: bool) -> StoredTensor:
        weight = self.pool.take(module if module in self.pool else f"{module}.weight")  # fused experts have no suffix
        scales = f"{weight.name}_scale"
        if scales not in self.pool:
            scales += "_inv"  # which multiplies too, despite the name
        why = f"{weight.name} is {weight.type_name}, and needs its scales"
        return float8_matrices(weight, self.pool.take(scales, why), self._tile, transposed)
