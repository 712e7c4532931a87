"""gpt-oss's MXFP4, in which a layer's experts are a tensor of codes and one of scales."""

from dataclasses import replace

from moejax.checkpoints.schemes.codes import float4_matrices
from moejax.checkpoints.schemes.method import Scheme, require_plane, require_understood
from moejax.checkpoints.tensors.stored import StoredTensor, TensorPool
from moejax.quant import FORMATS
from moejax.settings import Settings

_BLOCK = FORMATS["MXFP4"].block_size


class MXFP4(Scheme):
    def __init__(self, pool: TensorPool, settings: Settings) -> None:
        super().__init__(pool, settings)
        require_understood(settings, {"quant_method", "modules_to_not_convert", "dequantize"})

    def has_stack(self, name: str) -> bool:
        return any(each in self.pool for each in (name, f"{name}_blocks", f"{name}_scales"))

    def stack_shape(self, name: str) -> tuple[int, ...]:
        """Codes are never transposed, so theirs need not be known."""
        return super().stack_shape(name) if name in self.pool else (0, 0, 0)

    def matrices(self, name: str, columns: int, transposed: bool = False) -> StoredTensor:
        if name in self.pool or not self.has_stack(name):
            return super().matrices(name, columns, transposed)
        codes, scales = (self.pool.take(f"{name}_{plane}") for plane in ("blocks", "scales"))
        blocks = (*(*codes.shape, 1, 1)[:2], columns // _BLOCK)
        require_plane(codes, ["U8"], (*blocks, _BLOCK // 2), codes)
        require_plane(scales, ["U8"], blocks, codes)
        return float4_matrices("MXFP4", replace(codes, shape=(*blocks[:2], columns // 2)), scales, columns, None)
