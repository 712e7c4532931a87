"""Writing GGUF files: all at once or not at all, and in any order."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import jax
import numpy as np
from gguf import GGUFValue, GGUFValueType, WriterState

from moejax.checkpoints.disk import Table, Write, flush, require_space, write_at
from moejax.checkpoints.gguf.container import read_part
from moejax.errors import CheckpointError
from moejax.quant.packed import stored_bytes

_TYPES = {bool: GGUFValueType.BOOL, int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32, str: GGUFValueType.STRING}


def typed(values: Mapping[str, Any]) -> dict[str, GGUFValue]:
    """With the types that llama.cpp expects. None and empty lists are left out."""
    plain = {key: value.item() if isinstance(value, np.generic) else value for key, value in values.items()}
    return {
        key: GGUFValue(value, _TYPES.get(type(value), GGUFValueType.ARRAY))
        for key, value in plain.items()
        if value is not None and value != []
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
            kind = gguf.GGMLQuantizationType[type_name]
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
        """Tensors that are there already stay."""
        folder.mkdir(exist_ok=True)
        taken = sum(512 * part.stat().st_blocks for part in folder.iterdir())
        require_space(self._path, self.size - taken, self._path.parent)
        for final, header, end in zip(self.paths, self._headers, self._ends, strict=True):
            (part := folder / final.name).touch()
            write_at(part, 0, np.frombuffer(header.getbuffer(), np.uint8))
            os.truncate(part, end)

    @contextmanager
    def opened(self, kept: Path | None = None) -> Iterator[Write]:
        """The file grows in a temporary folder, or in one that is `kept` if the work stops."""

        def write(name: str, start: int, data: np.ndarray) -> None:
            part, first = self._places[name]
            write_at(Path(folder, part), first + start, data)

        try:
            home = nullcontext(kept) if kept else TemporaryDirectory(prefix=".moejax-partial-", dir=self._path.parent)
            with home as folder:
                self._lay_out(Path(folder))
                yield write
                flush(Path(folder, final.name) for final in self.paths)
                for final in reversed(self.paths):
                    Path(folder, final.name).replace(final)
        except OSError as error:
            raise CheckpointError(f"cannot write {self._path}: {error.strerror}") from error


def write_arrays(
    path: Path, metadata: Mapping[str, GGUFValue], arrays: Mapping[str, Any], sources: Iterable[Path] = ()
) -> None:
    """As float32. In a job, only process 0 writes."""
    require_writable(path, metadata["general.type"].value, sources)
    if jax.process_index():
        return
    with GGUFOutput(path, metadata, {name: ("F32", array.shape) for name, array in arrays.items()}).opened() as write:
        for name, array in arrays.items():
            write(name, 0, np.asarray(array, np.float32))
