"""A checkpoint's tensors by name. Each must be taken, so that none is silently ignored."""

from collections.abc import Iterable, Iterator, KeysView
from dataclasses import replace
from pathlib import Path

from moejax.checkpoints.tensors.raw import RawTensor
from moejax.errors import CheckpointError
from moejax.quant.packed import FLOAT_TYPES


class TensorPool:
    def __init__(self, origin: Path, tensors: Iterable[RawTensor]) -> None:
        self.origin = origin
        self._tensors: dict[str, RawTensor] = {}
        for tensor in tensors:
            if self._tensors.setdefault(tensor.name, tensor) is not tensor:
                raise CheckpointError(f"{origin}: tensor {tensor.name} appears twice")
        self._left = dict.fromkeys(self._tensors)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def take(self, name: str, needed_by: str = "") -> RawTensor:
        if name not in self._tensors:
            reason = f": {needed_by}" if needed_by else ""
            raise CheckpointError(f"{self.origin}: tensor {name} is missing{reason}")
        self._left.pop(name, None)
        return self._tensors[name]

    def take_multipliers(self, name: str, weight_shape: tuple[int, ...]) -> RawTensor:
        """A float for each matrix of a weight."""
        tensor, shape = self.take(name), weight_shape[:-2] or (1,)
        if (tensor.shape or (1,)) != shape or tensor.type_name not in FLOAT_TYPES:
            raise tensor.error(f"is {tensor.type_name} of shape {tensor.shape}, where floats of shape {shape} belong")
        return replace(tensor, shape=(*shape, 1))

    def left(self) -> KeysView[str]:
        """The names that have not been taken."""
        return self._left.keys()

    def require_all_taken(self) -> None:
        if spare := list(self._left):
            others = f" (and {len(spare) - 1} more)" if len(spare) > 1 else ""
            raise CheckpointError(f"{self.origin}: tensor {spare[0]}{others} has no place in this model")
