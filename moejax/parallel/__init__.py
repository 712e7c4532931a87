"""Everything that involves more than one device. No other package has a collective."""

from moejax.parallel.on_mesh import MeshPartition
from moejax.parallel.partition import CacheIndex, Partition
from moejax.parallel.rules import Shard, Splits, WeightSpec

__all__ = ["CacheIndex", "MeshPartition", "Partition", "Shard", "Splits", "WeightSpec"]
