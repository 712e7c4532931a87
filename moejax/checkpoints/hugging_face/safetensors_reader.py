"""The safetensors container. Its library gives no offsets, which reading one expert at a time needs."""

from pathlib import Path

from moejax.checkpoints.opening import open_file, printable, refuse_placeholder
from moejax.checkpoints.settings import MAX_HEADER_BYTES, parse_json, read_json
from moejax.checkpoints.tensors.raw import RawTensor
from moejax.checkpoints.tensors.stored import ELEMENT_TYPES
from moejax.errors import CheckpointError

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
            raise CheckpointError(f"{path} is damaged: tensor {name} has an impossible shape or position")
        tensor = RawTensor(printable(name), entry.get("dtype", str), shape, path, 8 + header_size + offsets[0])
        if tensor.type_name not in ELEMENT_TYPES:
            raise tensor.error(f"has type {tensor.type_name!r:.60}, which moejax does not know")
        if tensor.size != offsets[1] - offsets[0]:
            raise CheckpointError(f"{path} is damaged: the bytes of tensor {name} do not match its shape, {shape}")
        tensors.append(tensor)
    return tensors


def read_safetensors(folder: Path) -> list[RawTensor]:
    index_path, shards = folder / INDEX, sorted(folder.glob("model*.safetensors"))
    if index_path.exists():
        index = read_json(index_path)
        names = index.get("weight_map", dict).values()
        if not all(isinstance(name, str) and Path(name).name == name for name in names):
            raise index.error("weight_map", "must name files in its own folder")
        listed = [folder / name for name in sorted(set(names))]
        missing = [shard for shard in listed if not shard.exists()]
        # A conversion may carry its source's index along, which then lists none of the files.
        if missing != listed or not shards:
            if missing:
                raise CheckpointError(f"{missing[0]} is missing: {index_path.name} lists it")
            shards = listed
    if not shards:
        raise CheckpointError(f"{folder} has no model.safetensors; pickled .bin and .pt files are never loaded")
    return [tensor for shard in shards for tensor in read_shard(shard)]
