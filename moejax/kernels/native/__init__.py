"""The `cpu` backend's support: the C++ library, and weights in the form that it reads."""

from moejax.kernels.native.formulas import FORMULAS
from moejax.kernels.native.library import kernel, label, places, unavailable
from moejax.kernels.native.weights import call_with_weights, place, unsupported

__all__ = ["FORMULAS", "call_with_weights", "kernel", "label", "place", "places", "unavailable", "unsupported"]
