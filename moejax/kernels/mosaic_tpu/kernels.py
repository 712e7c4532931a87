"""What the operations call."""

from moejax.kernels.mosaic_tpu import generation
from moejax.kernels.mosaic_tpu.attention import attend
from moejax.kernels.mosaic_tpu.attention_gradients import attention_gradients
from moejax.kernels.mosaic_tpu.delta_rule import carry_memory
from moejax.kernels.mosaic_tpu.gradients import multiply_transposed, sum_outer_products
from moejax.kernels.mosaic_tpu.product import multiply_tiles, unsupported

__all__ = [
    "attend",
    "attention_gradients",
    "carry_memory",
    "generation",
    "multiply_tiles",
    "multiply_transposed",
    "sum_outer_products",
    "unsupported",
]
