"""Packed weights: block formats, their layouts in memory, decoding and encoding."""

from moejax.quant.adapted import AdaptedWeight, AnyWeight, LowRank
from moejax.quant.blocks import BlockFormat
from moejax.quant.converting import dequantize, take_rows
from moejax.quant.formats import FORMATS, GGUF_FORMATS
from moejax.quant.layouts import CPU_TILES, GPU_TILES, TPU_TILES, TileLayout
from moejax.quant.packed import PackedWeight, Weight

__all__ = [
    "CPU_TILES",
    "FORMATS",
    "GGUF_FORMATS",
    "GPU_TILES",
    "TPU_TILES",
    "AdaptedWeight",
    "AnyWeight",
    "BlockFormat",
    "LowRank",
    "PackedWeight",
    "TileLayout",
    "Weight",
    "dequantize",
    "take_rows",
]
