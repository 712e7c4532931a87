"""llama.cpp's importance matrices: the GGUF form, read and written, and the older .dat, read."""

import math
import os
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float64

from moejax.checkpoints.gguf.container import read_gguf
from moejax.checkpoints.gguf.writer import typed, write_arrays
from moejax.checkpoints.sketch import GGUF_KEY, Sketch
from moejax.checkpoints.tensors.stored import TensorPool
from moejax.checkpoints.tensors.validation import require_whole
from moejax.errors import CheckpointError, MoejaxError
from moejax.paths import local_path
from moejax.settings import open_file, printable, refuse_placeholder

_LEGACY_CHUNK = 512  # which those files do not record
_MAX_LEGACY_ENTRIES, _MAX_NAME = 1 << 16, 1 << 12


class Entry(NamedTuple):
    """The `sums` of one weight's squared inputs, and the `counts` of tokens in them."""

    sums: Float64[np.ndarray, "matrices columns"]
    counts: Float64[np.ndarray, " matrices"]

    @property
    def importance(self) -> Float64[np.ndarray, "matrices columns"]:
        """The mean squared input. It is 1 throughout for an expert that saw no token."""
        counts = self.counts[:, None]
        return np.divide(self.sums, counts, out=np.ones_like(self.sums), where=counts > 0)


@dataclass(frozen=True, eq=False, repr=False)
class Imatrix:
    """How much each input of each weight matters. `a + b` merges two.

    Attributes:
        entries: An `Entry` for each tensor, by name.
        chunks, chunk_size, datasets: What it was measured on.
    """

    entries: Mapping[str, Entry]
    chunks: int
    chunk_size: int
    datasets: tuple[str, ...] = ()
    _base: Sketch | None = None  # of the model that was measured, unless another tool did that

    def __repr__(self) -> str:
        return f"<moejax imatrix: {len(self.entries)} weights, {self.chunks} chunks of {self.chunk_size} tokens>"

    def __add__(self, other: "Imatrix") -> "Imatrix":
        if not isinstance(other, Imatrix):
            return NotImplemented
        entries = dict(self.entries)
        for name, entry in other.entries.items():
            if (own := entries.get(name)) and own.sums.shape != entry.sums.shape:
                raise MoejaxError(
                    f"the imatrices are of different models: {name} has shape {own.sums.shape} and {entry.sums.shape}"
                )
            entries[name] = Entry(own.sums + entry.sums, own.counts + entry.counts) if own else entry
        if self._base and other._base and (label := self._base.difference(other._base)):
            raise MoejaxError(f"the imatrices are of different models, or prunings: {label} differs")
        chunks = self.chunks + round(other.chunks * other.chunk_size / self.chunk_size)
        return Imatrix(entries, chunks, self.chunk_size, self.datasets + other.datasets, self._base or other._base)

    def rare_experts(self, fewer_than: int = 32) -> dict[tuple[int, int], int]:
        """Returns the token count of each (layer, expert) that saw fewer tokens than this."""
        return {
            (int(name.split(".")[1]), int(expert)): int(entry.counts[expert])
            for name, entry in self.entries.items()
            if re.fullmatch(r"blk\.\d{1,9}\.ffn_down_exps\.weight", name)
            for expert in np.flatnonzero(entry.counts < fewer_than)
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a GGUF file, whatever the path's suffix."""
        arrays = {}
        for name, (sums, counts) in self.entries.items():
            pair = (sums, counts[:, None]) if len(counts) > 1 else (sums[0], counts)
            arrays[f"{name}.in_sum2"], arrays[f"{name}.counts"] = pair
        keys = {"datasets": list(self.datasets or ["text"]), "chunk_count": self.chunks, "chunk_size": self.chunk_size}
        own = {"general.type": "imatrix", GGUF_KEY: self._base and self._base.to_json()}
        metadata = typed(own | {f"imatrix.{key}": value for key, value in keys.items()})
        write_arrays(local_path(path), metadata, arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Imatrix":
        """Reads a file in either of llama.cpp's forms, GGUF or the older `.dat`."""
        with open_file(path := local_path(path)) as file:
            refuse_placeholder(path, start := file.read(64))
        found = _read_gguf(path) if start.startswith(b"GGUF") else _read_legacy(path)
        for name, entry in found.entries.items():
            if not all((np.isfinite(array) & (array >= 0)).all() for array in entry):
                raise CheckpointError(f"{path}: the entry for {name} has negative or non-finite values")
        return found


def _read_gguf(path: Path) -> Imatrix:
    settings, tensors = read_gguf(path)
    if (kind := settings.get("general.type", str, "model")) != "imatrix":
        raise CheckpointError(f"{path} is not an imatrix: its general.type is {kind!r:.40}")
    require_whole(tensors)
    pool, entries = TensorPool(path, tensors), {}
    for name in [name.removesuffix(".in_sum2") for name in pool if name.endswith(".in_sum2")]:
        sums, counts = pool.take(f"{name}.in_sum2"), pool.take(f"{name}.counts")
        matrices = math.prod(sums.shape[:-1])
        if (
            {sums.type_name, counts.type_name} != {"F32"}
            or counts.size != 4 * matrices
            or not sums.size
            or not sums.shape
        ):
            raise sums.error(f"is {sums.type_name} of shape {sums.shape}, with counts of shape {counts.shape}")
        entries[name] = Entry(
            np.asarray(sums.read(), float).reshape(matrices, -1), np.asarray(counts.read(), float).ravel()
        )
    for name in pool:  # newer versions of llama-imatrix keep more about each weight, for their own statistics
        if name.rpartition(".")[0] in entries:
            pool.take(name)
    pool.require_all_taken()
    sizes = [settings.get(f"imatrix.chunk_{key}", int) for key in ("count", "size")]
    datasets = tuple(settings.get_list("imatrix.datasets", str, []))
    return Imatrix(entries, max(0, sizes[0]), max(1, sizes[1]), datasets, Sketch.in_gguf(settings))


def _legacy_values(path: Path) -> dict[str, tuple[int, np.ndarray]]:
    """Returns for each weight the number of chunks, and the importance multiplied by that number."""
    found = {}
    with open_file(path) as file:
        size = path.stat().st_size

        def take(count: int) -> bytes:
            if file.tell() + count > size:
                raise CheckpointError(f"{path} is cut short, or is not an imatrix")
            return file.read(count)

        def number(limit: int) -> int:
            if not 0 < (value := struct.unpack("<i", take(4))[0]) <= limit:
                raise CheckpointError(f"{path} is not an imatrix, in either of llama.cpp's forms")
            return value

        for _ in range(number(_MAX_LEGACY_ENTRIES)):
            name, calls = printable(take(number(_MAX_NAME)).decode(errors="replace")), number(2**31)
            found[name] = calls, np.frombuffer(take(4 * number(2**31)), "<f4").astype(float)
    return found


def _read_legacy(path: Path) -> Imatrix:
    """The .dat format has no count for each expert, so all experts that saw a token get the same count."""
    found, entries = _legacy_values(path), {}
    for name, (calls, values) in found.items():
        layer, experts = name.partition("ffn_")[0], 1
        if "_exps" in name and (gate := found.get(f"{layer}ffn_gate_exps.weight")):
            router = found.get(f"{layer}ffn_gate_inp.weight") or found.get(f"{layer}attn_q.weight") or gate
            experts = math.gcd(len(gate[1]) // len(router[1]), len(values))
        rows = values.reshape(experts, -1)
        seen = (rows != calls).any(axis=1)  # it writes importance 1 for the others
        entries[name] = Entry(rows * _LEGACY_CHUNK * seen[:, None], float(calls * _LEGACY_CHUNK) * seen)
    return Imatrix(entries, max(calls for calls, _ in found.values()), _LEGACY_CHUNK, (path.name,))
