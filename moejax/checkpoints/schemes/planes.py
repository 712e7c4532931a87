"""The tensors in which a quantized matrix comes, its planes, and the view that joins them into blocks."""

import math
from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Shaped

from moejax.checkpoints.settings import Settings
from moejax.checkpoints.tensors.raw import RawTensor
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.checkpoints.tensors.views import View
from moejax.quant import FORMATS

WHOLE = 1 << 62  # as the side of a tile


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


def require_plane(plane: StoredTensor, types: Collection[str], shape: tuple[int, ...], beside: StoredTensor) -> None:
    """`beside` is the plane that decides what this one must be."""
    if plane.type_name not in types or plane.shape != shape:
        needs = "it needs" if plane is beside else f"{beside.name}, {beside.type_name} of shape {beside.shape}, needs"
        wanted = f"{' or '.join(types)} of shape {shape}"
        raise plane.error(f"is {plane.type_name} of shape {plane.shape}, where {needs} {wanted}")


class Tile(NamedTuple):
    """The weights that share a scale. The last tiles of a matrix may be cut short."""

    rows: int
    columns: int

    @classmethod
    def stated(cls, settings: Settings, key: str) -> Self:
        if len(sides := settings.get_list(key, int)) != 2 or min(sides) < 1:
            raise settings.error(key, f"is {sides!r:.60}, where a number of rows and a number of columns belong")
        return cls(*(min(side, WHOLE) for side in sides))

    def grid(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], *(-(-size // side) for size, side in zip(shape[-2:], self, strict=True)))

    def checked(
        self, plane: RawTensor, types: Collection[str], shape: tuple[int, ...], codes: StoredTensor
    ) -> RawTensor:
        """A plane with an entry for each tile of such a matrix. A single entry may have no axes."""
        grid = self.grid(shape)
        plane = replace(plane, shape=grid) if math.prod(plane.shape) == math.prod(grid) == 1 else plane
        require_plane(plane, types, grid, codes)
        return plane

    def spread(
        self, plane: StoredTensor, matrix: int, rows: range, columns: range
    ) -> Shaped[np.ndarray, "rows columns"]:
        """From that plane, the entries for these weights."""
        bands, groups = np.arange(rows.start, rows.stop) // self.rows, np.array(columns) // self.columns
        return plane.window(matrix, range(bands[0], bands[-1] + 1), range(plane.shape[-1]))[bands - bands[0]][:, groups]
