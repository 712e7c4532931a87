"""The safetensors container. Its own library gives no offsets, which we need to read one expert at a time."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np

from moejax.checkpoints.output import Table, Write, flush, require_space, write_at, write_json
from moejax.checkpoints.tensors.stored import ELEMENT_TYPES, RawTensor
from moejax.errors import CheckpointError
from moejax.settings import (
    MAX_HEADER_BYTES,
    open_file,
    parse_json,
    printable,
    read_json,
    refuse_placeholder,
)

INDEX = "model.safetensors.index.json"


def read_shard(path: Path) -> list[RawTensor]:
    with open_file(path) as file:
        start, file_size = file.read(64), path.stat().st_size
        refuse_placeholder(path, start)
        header_size = int.from_bytes(start[:8], "little")
        if header_size > MAX_HEADER_BYTES:
            raise CheckpointError(f"{path} is not a safetensors file: it starts with {start[:16]!r}")
        if 8 + header_size > file_size:
            raise CheckpointError(f"{path} is cut short: it ends inside its header, at byte {file_size:,}")
        file.seek(8)
        header = parse_json(path, file.read(header_size))
    tensors = []
    for name in header.values:
        if name == "__metadata__" or name.endswith("rotary_emb.inv_freq"):
            continue
        entry = header.table(name)
        shape, offsets = tuple(entry.get_list("shape", int)), entry.get_list("data_offsets", int)
        if len(offsets) != 2 or len(shape) > 8 or min([*offsets, *shape]) < 0:
            raise CheckpointError(f"{path} is damaged: tensor {printable(name)} has an impossible shape or position")
        tensor = RawTensor(printable(name), entry.get("dtype", str), shape, path, 8 + header_size + offsets[0])
        if tensor.type_name not in ELEMENT_TYPES:
            raise tensor.error(f"has type {tensor.type_name!r:.60}, which moejax does not know")
        if tensor.size != offsets[1] - offsets[0]:
            raise CheckpointError(
                f"{path} is damaged: the bytes of tensor {tensor.name} do not match its shape, {shape}"
            )
        tensors.append(tensor)
    return tensors


def shards_in(folder: Path) -> list[Path]:
    """Returns the files that hold a model's weights: those that its index lists, or else every model*.safetensors."""
    index_path, shards = folder / INDEX, sorted(folder.glob("model*.safetensors"))
    if index_path.exists():
        index = read_json(index_path)
        names = index.get("weight_map", dict).values()
        if not all(isinstance(name, str) and Path(name).name == name for name in names):
            raise index.error("weight_map", "must name files in its own folder")
        listed = [folder / name for name in sorted(set(names))]
        missing = [shard for shard in listed if not os.path.exists(shard)]
        # A conversion may carry its source's index along, which then lists none of the files.
        if missing != listed or not shards:
            if missing:
                raise CheckpointError(f"{missing[0]} is missing: {index_path.name} lists it")
            shards = listed
    if not shards:
        raise CheckpointError(f"{folder} has no model.safetensors; pickled .bin and .pt files are never loaded")
    return shards


def read_safetensors(folder: Path) -> list[RawTensor]:
    return [tensor for shard in shards_in(folder) for tensor in read_shard(shard)]


# Writing safetensors files a piece at a time, which their library cannot.

SHARD_BYTES = 4 * 10**9  # unless one tensor is larger


def _bytes(type_name: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * ELEMENT_TYPES[type_name].itemsize


def _size(table: Table) -> int:
    return sum(_bytes(*entry) for entry in table.values())


def _lay_out(path: Path, table: Table) -> dict[str, tuple[Path, int]]:
    """Writes the header. Returns where each tensor starts."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    for name, (type_name, shape) in table.items():
        starts[name], end = end, end + _bytes(type_name, shape)
        header[name] = {"dtype": type_name, "shape": shape, "data_offsets": [starts[name], end]}
    text = json.dumps(header, separators=(",", ":"), default=int).encode()
    text += b" " * (-len(text) % 8)  # for readers that map the file
    first = path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, first + end)
    return {name: (path, first + start) for name, start in starts.items()}


@contextmanager
def writing_files(folder: Path, files: Mapping[str, Table]) -> Iterator[Write]:
    """Writes into a folder from `writing_folder`. In a job, only process 0 writes."""
    if jax.process_index():
        yield lambda *_: None
        return

    def write(name: str, start: int, data: np.ndarray) -> None:
        path, first = places[name]
        write_at(path, first + start, data)

    folder.mkdir(parents=True, exist_ok=True)
    require_space("the folder", sum(map(_size, files.values())), folder)
    places = {name: place for file, table in files.items() for name, place in _lay_out(folder / file, table).items()}
    yield write
    flush(folder / file for file in files)


def _shards(table: Table) -> dict[str, Table]:
    shards: list[dict[str, tuple[str, tuple[int, ...]]]] = []
    room = 0
    for name, entry in table.items():
        if (size := _bytes(*entry)) > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name], room = entry, room - size
    if len(shards) == 1:
        return {"model.safetensors": table}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


@contextmanager
def writing_shards(folder: Path, table: Table) -> Iterator[Write]:
    """Writes a model's tensors, with an index if they need several files."""
    with writing_files(folder, files := _shards(table)) as write:
        yield write
    if len(files) > 1:
        homes = {name: file for file, shard in files.items() for name in shard}
        write_json(folder / INDEX, {"metadata": {"total_size": _size(table)}, "weight_map": homes})
