"""From files, or the hub, to a model."""

from moejax.checkpoints.checkpoint import Checkpoint
from moejax.checkpoints.sources import open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
