"""What the schemes share: their settings, and the planes in which a quantized matrix comes."""

import fnmatch
import math
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple, Self, TypeVar

import numpy as np
from jaxtyping import Int, Shaped, UInt32

from moejax.checkpoints.patterns import first_matches
from moejax.checkpoints.tensors.stored import (
    RawTensor,
    StoredTensor,
    TensorPool,
    take_activation_scales,
    warn_of_activations,
)
from moejax.checkpoints.tensors.views import Transposed, View
from moejax.quant import FORMATS
from moejax.quant.formats import FLOAT8_NAMES
from moejax.quant.packed import FLOAT_TYPES
from moejax.settings import Settings


class Scheme:
    """In every scheme, a matrix that was left unquantized is plain floats."""

    def __init__(self, pool: TensorPool, settings: Settings) -> None:
        self.pool, self.settings = pool, settings

    def has(self, name: str) -> bool:
        """`name` is that of the float weight, here and below."""
        return name in self.pool

    def has_stack(self, name: str) -> bool:
        """Says whether a layer's experts are in one tensor of this name."""
        return name in self.pool

    def stack_shape(self, name: str) -> tuple[int, ...]:
        return self.pool.take(name).shape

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


# Small integers in a little-endian stream of 32-bit words, which here runs down the first axis.


def from_words(
    words: UInt32[np.ndarray, "words streams"], bits: int, places: Int[np.ndarray, " count"]
) -> UInt32[np.ndarray, "count streams"]:
    word, shift = np.divmod(np.uint32(bits * places), np.uint32(32))
    values, split = words[word], shift + bits > 32
    values >>= shift[:, None]
    values[split] |= words[word[split] + 1] << 32 - shift[split, None]
    values &= 2**bits - 1
    return values


def to_words(values: UInt32[np.ndarray, "count streams"], bits: int) -> UInt32[np.ndarray, "words streams"]:
    """Undoes `from_words`. The number of values must be a multiple of 32."""
    runs = values.reshape(-1, 32, values.shape[1])
    words = np.zeros((len(runs), bits, values.shape[1]), np.uint32)
    for place in range(32):
        word, shift = divmod(place * bits, 32)
        words[:, word] |= runs[:, place] << shift
        if shift + bits > 32:
            words[:, word + 1] |= runs[:, place] >> 32 - shift
    return words.reshape(-1, values.shape[1])


# The tensors in which a quantized matrix comes, its planes, and the view that joins them into blocks.

WHOLE = 1 << 62  # as the side of a tile


@dataclass(frozen=True)
class Joined(View):
    """Packed matrices whose sources are their planes: codes, scales and so on."""

    @abstractmethod
    def _fields(self, matrix: int, rows: range, blocks: range) -> list[Shaped[np.ndarray, "rows ..."]]:
        """Returns the fields of these blocks, in the order of a block's bytes."""

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        size = FORMATS[self.type_name].block_bytes
        rows, blocks = range(row, row + len(out)), range(byte // size, (byte + out.shape[1]) // size)
        by_block, at = out.reshape(len(rows), len(blocks), size), 0
        for field in self._fields(matrix, rows, blocks):
            width = field.nbytes // (len(rows) * len(blocks))
            whole = np.dtype((np.void, width))  # NumPy copies one element far quicker than a row of a few bytes
            flat = np.ascontiguousarray(field).reshape(-1).view(np.uint8).view(whole)
            by_block[..., at : at + width].view(whole)[..., 0] = flat.reshape(len(rows), len(blocks))
            at += width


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
        """Checks that a plane has an entry for each tile of a matrix of this shape. A single entry may have no axes."""
        grid = self.grid(shape)
        plane = replace(plane, shape=grid) if math.prod(plane.shape) == math.prod(grid) == 1 else plane
        require_plane(plane, types, grid, codes)
        return plane

    def spread(
        self, plane: StoredTensor, matrix: int, rows: range, columns: range
    ) -> Shaped[np.ndarray, "rows columns"]:
        """Reads from such a plane the entry for each of these weights."""
        bands, groups = np.arange(rows.start, rows.stop) // self.rows, np.array(columns) // self.columns
        return plane.window(matrix, range(bands[0], bands[-1] + 1), range(plane.shape[-1]))[bands - bands[0]][:, groups]


# The lists by which configs name modules. Each library has its own kind of pattern.

T = TypeVar("T")
_DEEPEST = 16  # parts of a module's name that are looked at; real ones have up to 9


def matched_from_start(settings: Settings, key: str, patterns: Sequence[str], modules: Sequence[str]) -> dict[str, int]:
    """For each module that has one, the first of the regular expressions that matches how its name begins."""
    found = first_matches(settings, key, list(patterns), modules, whole=False)
    return {module: index for module, index in zip(modules, found, strict=True) if index is not None}


def by_parts(settings: Settings, key: str, modules: Sequence[str]) -> set[str]:
    """An entry is whole parts of a name, so "mlp.gate" is not "mlp.gate_proj"; or a pattern for its start."""
    entries = settings.get_list(key, str, [])
    plain = {tuple(entry.strip(".").split(".")) for entry in entries if re.fullmatch(r"[\w.]*", entry)}
    patterns = [
        fnmatch.translate(entry) if entry.startswith("*") else rf"(?:{entry})(?:(?<=\.)|(?=\.|$))"
        for entry in entries
        if not re.fullmatch(r"[\w.]*", entry)
    ]

    def is_named(module: str) -> bool:
        parts = tuple(module.split(".", _DEEPEST))
        return any(parts[first:end] in plain for first, end in combinations(range(len(parts) + 1), 2))

    return {*filter(is_named, modules if plain else ()), *matched_from_start(settings, key, patterns, modules)}


def by_wildcards(settings: Settings, key: str, modules: Sequence[str]) -> set[str]:
    """Selects modules by shell patterns. These are joined into one expression, since there may be hundreds."""
    either = "|".join(map(fnmatch.translate, settings.get_list(key, str, [])))
    return set(matched_from_start(settings, key, [either] if either else [], modules))


def by_targets(settings: Settings, key: str, targets: Mapping[str, T], modules: Sequence[str]) -> dict[str, T]:
    """As compressed-tensors chooses: by a module's name, or else by a pattern after "re:", or else by its class."""
    patterns = sorted(target for target in targets if target.startswith("re:"))
    matched = matched_from_start(settings, key, [pattern.removeprefix("re:") for pattern in patterns], modules)

    def target_of(module: str) -> str:
        if module in targets:
            return module
        if module in matched:
            return patterns[matched[module]]
        return "Embedding" if module.endswith("embed_tokens") else "Linear"

    return {module: targets[target] for module in modules if (target := target_of(module)) in targets}


# What the methods in a `quantization_config` share.


def require_understood(settings: Settings, keys: Collection[str]) -> None:
    settings.refuse_others(keys, "moejax does not implement it, so the weights might come out wrong")


class Method(Scheme, ABC):
    """A module's tensors tell whether it is packed, since libraries pass over some that no config lists."""

    KEYS: Collection[str]  # those that are honoured, or that change no weight
    FUSES_EXPERTS = False

    def __init__(self, pool: TensorPool, settings: Settings) -> None:
        super().__init__(pool, settings)
        require_understood(settings, {"quant_method", *self.KEYS})
        self._modules = dict.fromkeys(name.rpartition(".")[0] for name in pool)
        self._listed_in: dict[str, str] = {}
        self._decoded: list[str] = []
        self._activations = take_activation_scales(pool)

    @property
    def modules(self) -> list[str]:
        return list(self._modules)

    def leave_out(self, key: str, modules: Iterable[str]) -> None:
        self._listed_in |= dict.fromkeys(modules, key)

    def note_activations(self, settings: Settings, *keys: str) -> None:
        """Any of these keys, if it is set, asks for rounded activations."""
        self._activations[:0] = [key for key in keys if settings.values.get(key)]

    def plane(self, module: str, name: str) -> RawTensor:
        return self.pool.take(f"{module}.{name}", f"{module} is quantized, and needs it")

    def has(self, name: str) -> bool:
        return name in self.pool or name.removesuffix(".weight") in self._modules

    @abstractmethod
    def _packed(self, module: str, columns: int, transposed: bool) -> StoredTensor: ...

    def matrices(self, name: str, columns: int, transposed: bool = False) -> StoredTensor:
        if not self.has(name) or (name in self.pool and self.pool.take(name).type_name in FLOAT_TYPES):
            return super().matrices(name, columns, transposed)
        if key := self._listed_in.get(module := name.removesuffix(".weight")):
            raise self.settings.error(key, f"says that {module} is not quantized, but it has no float weight")
        if module == name and not self.FUSES_EXPERTS:
            raise self.pool.take(name).error(
                "holds a layer's experts, which moejax reads in this format only one by one"
            )
        packed = self._packed(module, columns, transposed)
        if packed.type_name in FLOAT_TYPES:
            self._decoded.append(module)
        return packed

    def report(self) -> None:
        warn_of_activations(self.pool.origin, self._activations)
        if self._decoded:
            warnings.warn(
                f"{self.pool.origin}: {len(self._decoded)} matrices are held as float32, at four times the size, since "
                f"their blocks' width is no multiple of {min(FLOAT8_NAMES)}",
                stacklevel=2,
            )
