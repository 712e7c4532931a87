"""What the schemes share, which is also all that a float checkpoint needs."""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from jaxtyping import Shaped

from moejax.checkpoints.pool import TensorPool
from moejax.checkpoints.settings import Settings
from moejax.checkpoints.stored import StoredTensor
from moejax.checkpoints.views import Transposed, View
from moejax.quant import FORMATS
from moejax.quant.packed import FLOAT_TYPES


@dataclass(frozen=True)
class Joined(View):
    """Packed matrices whose sources are their planes: codes, scales and so on."""

    @abstractmethod
    def _fields(self, matrix: int, rows: range, blocks: range) -> list[Shaped[np.ndarray, "rows ..."]]:
        """In the order of a block's bytes."""

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        size = FORMATS[self.type_name].block_bytes
        rows, blocks = range(row, row + len(out)), range(byte // size, (byte + out.shape[1]) // size)
        shape = len(rows), len(blocks), -1
        fields = [np.ascontiguousarray(field).view(np.uint8) for field in self._fields(matrix, rows, blocks)]
        np.concatenate([field.reshape(shape) for field in fields], axis=2, out=out.reshape(shape))


def scaled(blocks: range, factor: int) -> range:
    return range(blocks.start * factor, blocks.stop * factor)


def require_plane(
    plane: StoredTensor, types: Collection[str], shape: tuple[int, ...] | None, beside: StoredTensor
) -> None:
    """`beside` is the plane that decides what this one must be."""
    if plane.type_name not in types or plane.shape != (shape or plane.shape):
        needs = "it needs" if plane is beside else f"{beside.name}, {beside.type_name} of shape {beside.shape}, needs"
        wanted = " or ".join(types) + (f" of shape {shape}" if shape else "")
        raise plane.error(f"is {plane.type_name} of shape {plane.shape}, where {needs} {wanted}")


class Scheme:
    """In every scheme, a matrix that was left unquantized is plain floats."""

    def __init__(self, pool: TensorPool, settings: Settings) -> None:
        self.pool, self.settings = pool, settings

    def has(self, name: str) -> bool:
        """`name` is that of the float weight, here and below."""
        return name in self.pool

    def floats(self, name: str) -> StoredTensor:
        if (tensor := self.pool.take(name)).type_name not in FLOAT_TYPES:
            raise tensor.error(
                f"has type {tensor.type_name}, where {' or '.join(FLOAT_TYPES)} is needed: "
                f"{self.settings.path.name} names no quantization that has such a tensor"
            )
        return tensor

    def matrices(self, name: str, columns: int, transposed: bool = False) -> StoredTensor:
        """`columns` is how many the settings give it, which packed codes do not reveal."""
        return Transposed.of(self.floats(name)) if transposed else self.floats(name)

    def report(self) -> None:
        """Warns of what was odd but did not stop the loading."""
