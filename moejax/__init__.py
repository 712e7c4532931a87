"""Quantized Qwen3-MoE as an ordinary Flax model. `__init__.pyi` lists the public names."""

import lazy_loader

from moejax.version import __version__ as __version__

# Each is imported at its first use, so that `moejax --help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
