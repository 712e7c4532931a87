"""Writing GGUF files: all at once or not at all, and in any order."""

import glob
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any, cast

import gguf
import jax
import numpy as np
from gguf import GGUFValue, GGUFValueType, WriterState

from moejax.checkpoints.gguf.container import read_part
from moejax.checkpoints.gguf.names import ONLY_FOR_US, OWN_VERSION
from moejax.checkpoints.output import Table, Write, clear_leftovers, flush, require_space, staging, write_at
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.errors import CheckpointError
from moejax.quant.formats import GGML_TYPE_IDS
from moejax.quant.packed import stored_bytes

_TYPES = {bool: GGUFValueType.BOOL, int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32, str: GGUFValueType.STRING}


def typed(values: Mapping[str, Any]) -> dict[str, GGUFValue]:
    """Gives each value the GGUF type that llama.cpp expects. None and empty lists are left out."""
    plain = {key: value.item() if isinstance(value, np.generic) else value for key, value in values.items()}

    def entry(value: Any) -> GGUFValue:
        if isinstance(value, np.ndarray):  # a list's numbers would have 32 bits
            return GGUFValue(value.tolist(), GGUFValueType.ARRAY, GGUFValueType[value.dtype.name.upper()])
        return GGUFValue(value, _TYPES.get(type(value), GGUFValueType.ARRAY))

    return {
        key: entry(value)
        for key, value in plain.items()
        if value is not None and (not isinstance(value, list) or value)
    }


def _kind_of(path: Path) -> str:
    try:
        return read_part(path)[0].get("general.type", str, "model")
    except CheckpointError:
        return "model"  # perhaps of a type that only another program reads


def require_writable(path: Path, kind: str, sources: Iterable[Path] = ()) -> None:
    """Only an older GGUF file of this `general.type` is ever replaced, and never a source of the new one."""
    try:
        if not path.parent.is_dir():
            raise CheckpointError(f"cannot write {path}: there is no folder {path.parent}")
        if not path.exists():
            return
        if any(source.exists() and path.samefile(source) for source in sources):
            raise CheckpointError(f"{path} is the source, which is never overwritten; choose another name")
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(4)
            if not start or (start == b"GGUF" and _kind_of(path) == kind):
                return
    except OSError as error:
        raise CheckpointError(f"cannot write {path}: {error.strerror}") from error
    raise CheckpointError(f"{path} exists and is not a GGUF {kind} file, so it is not replaced; choose another name")


def _padded(size: int) -> int:
    return gguf.GGUFWriter.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT)


def padded_bytes(type_name: str, shape: tuple[int, ...]) -> int:
    return _padded(stored_bytes(type_name, shape))


class GGUFOutput:
    def __init__(self, path: Path, metadata: Mapping[str, GGUFValue], table: Table, split_bytes: int = 0) -> None:
        self._path, writer = path, gguf.GGUFWriter(None, "")
        writer.kv_data = [{key: entry for key, entry in metadata.items() if entry.value != []}]
        writer.split_max_size = split_bytes
        for name, (type_name, shape) in table.items():
            kind = cast(gguf.GGMLQuantizationType, GGML_TYPE_IDS[type_name])  # gguf-py's list lacks the newest
            writer.add_tensor_info(name, shape, np.dtype(np.float32), stored_bytes(type_name, shape), kind)
        writer.split_max_size = 0  # or it complains of a model that fits in one part
        self.paths = writer.format_shard_names(path)
        self._headers = [BytesIO() for _ in self.paths]
        writer.fout, writer.state = self._headers, WriterState.EMPTY  # type: ignore[assignment]
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        self._places, self._ends = {}, []
        for part, header, tensors in zip(self.paths, self._headers, writer.tensors, strict=True):
            end = _padded(header.tell())
            for name in tensors:
                self._places[name] = part.name, end
                end += padded_bytes(*table[name])
            self._ends.append(end)
        self.size = sum(self._ends)

    @property
    def layout(self) -> list[tuple[str, int]]:
        """Each tensor's part, and where it starts."""
        return list(self._places.values())

    def _lay_out(self, folder: Path) -> None:
        """Writes each part's header and sets its size. Tensors that are there already stay."""
        folder.mkdir(exist_ok=True)
        taken = sum(512 * part.stat().st_blocks for part in folder.iterdir())
        require_space(self._path, self.size - taken, self._path.parent)
        for final, header, end in zip(self.paths, self._headers, self._ends, strict=True):
            (part := folder / final.name).touch()
            write_at(part, 0, np.frombuffer(header.getbuffer(), np.uint8))
            os.truncate(part, end)

    def other_splits(self) -> list[Path]:
        """The files of an older output of this name that had another number of parts."""
        parts = self._path.parent.glob(f"{glob.escape(self._path.stem)}-{'[0-9]' * 5}-of-{'[0-9]' * 5}.gguf")
        return [path for path in (self._path, *sorted(parts)) if path.is_file() and path not in self.paths]

    @contextmanager
    def opened(
        self,
        kept: Path | None = None,
        write_companions: Callable[[Path], list[Path]] = lambda folder: [],
        obsolete: Sequence[Path] = (),
    ) -> Iterator[Write]:
        """The file grows in a temporary folder, or in one that is `kept` if the work stops.

        Args:
            write_companions: is given that folder last, and returns the files that it wrote there. They and the
                parts replace their older versions together, or not at all.
            obsolete: older files that must go at the same time.
        """

        def write(name: str, start: int, data: np.ndarray) -> None:
            part, first = self._places[name]
            write_at(folder / part, first + start, data)

        with staging(self._path) as attempt:
            clear_leftovers(self._path.parent)
            self._lay_out(folder := kept or attempt.folder)
            yield write
            flush(parts := [folder / final.name for final in self.paths])
            attempt.publish([*parts, *write_companions(folder)], obsolete)


def write_arrays(
    path: Path, metadata: Mapping[str, GGUFValue], arrays: Mapping[str, Any], sources: Iterable[Path] = ()
) -> None:
    """Writes the arrays as float32. In a job, only process 0 writes."""
    require_writable(path, metadata["general.type"].value, sources)
    if jax.process_index():
        return
    with GGUFOutput(path, metadata, {name: ("F32", array.shape) for name, array in arrays.items()}).opened() as write:
        for name, array in arrays.items():
            write(name, 0, np.asarray(array, np.float32))


def write_tensors(path: Path, kind: str, tensors: Mapping[str, StoredTensor]) -> None:
    """Copies the tensors' bytes into a file of our own `kind`. In a job, only process 0 writes."""
    if jax.process_index():
        return
    keys = typed({"general.architecture": ONLY_FOR_US + kind, "general.type": kind, OWN_VERSION: 1})
    table = {name: (tensor.type_name, tensor.shape) for name, tensor in tensors.items()}
    with GGUFOutput(path, keys, table).opened() as write:
        for name, tensor in tensors.items():
            for start, data in tensor.in_pieces():
                write(name, start, data)
