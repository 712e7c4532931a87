"""Writing safetensors files a piece at a time, which their library cannot."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np

from moejax.checkpoints.atomic import write_json
from moejax.checkpoints.disk import Table, Write, flush, require_space, write_at
from moejax.checkpoints.hugging_face.safetensors_reader import INDEX
from moejax.quant.packed import stored_bytes

SHARD_BYTES = 4 * 10**9  # unless one tensor is larger


def _size(table: Table) -> int:
    return sum(stored_bytes(*entry) for entry in table.values())


def _lay_out(path: Path, table: Table) -> dict[str, tuple[Path, int]]:
    """Writes the header. Returns where each tensor starts."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    for name, (type_name, shape) in table.items():
        starts[name], end = end, end + stored_bytes(type_name, shape)
        header[name] = {"dtype": type_name, "shape": shape, "data_offsets": [starts[name], end]}
    text = json.dumps(header, separators=(",", ":"), default=int).encode()
    text += b" " * (-len(text) % 8)  # for readers that map the file
    first = path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, first + end)
    return {name: (path, first + start) for name, start in starts.items()}


@contextmanager
def writing_files(folder: Path, files: Mapping[str, Table]) -> Iterator[Write]:
    """Into a folder from `writing_folder`. In a job, only process 0 writes."""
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
        if (size := stored_bytes(*entry)) > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name], room = entry, room - size
    if len(shards) == 1:
        return {"model.safetensors": table}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


@contextmanager
def writing_shards(folder: Path, table: Table) -> Iterator[Write]:
    """A model's tensors, with an index if they need several files."""
    with writing_files(folder, files := _shards(table)) as write:
        yield write
    if len(files) > 1:
        homes = {name: file for file, shard in files.items() for name in shard}
        write_json(folder / INDEX, {"metadata": {"total_size": _size(table)}, "weight_map": homes})
