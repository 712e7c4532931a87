"""What the operations call."""

from moejax.kernels.mosaic_gpu import generation
from moejax.kernels.mosaic_gpu.attention import attend, attend_in_parts, merge_parts
from moejax.kernels.mosaic_gpu.attention_gradients import attention_gradients
from moejax.kernels.mosaic_gpu.between import add_and_norm, choose, prepare_heads
from moejax.kernels.mosaic_gpu.delta_step import Gating, convolve, recur_once
from moejax.kernels.mosaic_gpu.gradients import multiply_transposed, sum_outer_products, sum_transposed
from moejax.kernels.mosaic_gpu.permuting import combine, permute
from moejax.kernels.mosaic_gpu.primitives import LINE
from moejax.kernels.mosaic_gpu.product import multiply_tiles, partial_products, unpack_matrix, unsupported
from moejax.kernels.mosaic_gpu.recurrence import carry_memory

__all__ = [
    "LINE",
    "Gating",
    "add_and_norm",
    "attend",
    "attend_in_parts",
    "attention_gradients",
    "carry_memory",
    "choose",
    "combine",
    "convolve",
    "generation",
    "merge_parts",
    "multiply_tiles",
    "multiply_transposed",
    "partial_products",
    "permute",
    "prepare_heads",
    "recur_once",
    "sum_outer_products",
    "sum_transposed",
    "unpack_matrix",
    "unsupported",
]
