"""What the operations call."""

from moejax.kernels.mosaic_tpu import generation
from moejax.kernels.mosaic_tpu.attention import attend
from moejax.kernels.mosaic_tpu.product import multiply_tiles, multiply_transposed, sum_outer_products, unsupported

__all__ = ["attend", "generation", "multiply_tiles", "multiply_transposed", "sum_outer_products", "unsupported"]
