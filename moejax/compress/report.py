"""What quantizing did, or would do."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TensorReport:
    name: str
    type: str
    weights: int
    bytes: int
    error: float  # the root mean square, relative to the weights' and weighted by importance. 0 in a dry run


@dataclass(frozen=True, repr=False)
class QuantizeReport:
    """Printing it gives a table by kind of tensor."""

    files: list[Path]
    tensors: list[TensorReport]
    bytes: int  # of the files, headers and all
    written: bool

    @property
    def types(self) -> dict[str, str]:
        """By GGUF's names: the plan that `quantize` takes as `types`."""
        return {tensor.name: tensor.type for tensor in self.tensors}

    def __repr__(self) -> str:
        kinds = defaultdict(list)
        for tensor in self.tensors:
            kinds[tensor.name.split(".")[-2], tensor.type].append(tensor)
        heading = f"{'tensor':<16}{'type':<9}{'count':>6}{'MB':>12}{'bits':>7}"
        lines = [f"{heading}{'error':>9}" if self.written else heading]
        for (kind, type_name), tensors in [*sorted(kinds.items()), (("all", ""), self.tensors)]:
            size, weights = sum(t.bytes for t in tensors), sum(t.weights for t in tensors)
            line = f"{kind:<16}{type_name:<9}{len(tensors):>6}{size / 1e6:>12,.1f}{8 * size / weights:>7.2f}"
            if self.written:
                line += f"{math.sqrt(sum(t.weights * t.error**2 for t in tensors) / weights):>9.4f}"
            lines.append(line)
        return "\n".join(lines)
