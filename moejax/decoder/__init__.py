"""Running a tree of blocks: the one way forward through its layers, the one way back, and what hooks into them."""

from moejax.decoder.decoder import Decoder, Output
from moejax.decoder.routing import Routing

__all__ = ["Decoder", "Output", "Routing"]
