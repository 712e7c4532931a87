"""Choosing a block's scales and codes, in JAX: the same search for every format and device."""

from moejax.quant.search.fitting import EFFORTS, search

__all__ = ["EFFORTS", "search"]
