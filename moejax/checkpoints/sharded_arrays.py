"""Arrays of a whole mesh in one folder, on a disk or in a bucket. Each process writes and reads only its own shards.

They are Zarr 3 arrays in TensorStore's OCDBT database, which keeps a process's thousands of shards in a few files.
Orbax lays out its checkpoints in the same way, but cannot address s3://.
"""

import math
import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from moejax.errors import CheckpointError
from moejax.paths import in_bucket

_MANIFEST = "manifest.ocdbt"  # the last file of a database to be written
_CHUNK_BYTES = 1 << 24  # the largest chunk, of which any read fetches the whole
_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
_LONGEST_PAUSE = 2.0  # seconds between looks at what the other processes have written
_INDEX_BYTES = 1 << 28  # how much of a database is cached while it is read
_READERS = 8  # arrays at a time, to hide a bucket's delays


class OwnShards(NamedTuple):
    """What this process has to write of an array, in its host's memory."""

    shape: tuple[int, ...]
    dtype: np.dtype
    shard_shape: tuple[int, ...]
    shards: list[tuple[Any, np.ndarray]]  # each with its index


def own_shards(array: Array) -> OwnShards:
    """Copies the shards to the host, since the next step donates the array. Only the first replica is written."""
    is_ours = not array.is_fully_addressable or jax.process_index() == 0
    shards = [shard for shard in array.addressable_shards if is_ours and shard.replica_id == 0]
    for shard in shards:
        shard.data.copy_to_host_async()
    copies = [(shard.index, np.array(shard.data)) for shard in shards]
    return OwnShards(array.shape, array.dtype, array.sharding.shard_shape(array.shape), copies)


@contextmanager
def _failing_as(message: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # as TensorStore reports everything, with pages of detail in brackets
        raise CheckpointError(f"{message}: {str(error).partition(' [')[0][:300]}") from error


def _files(folder: Path) -> dict[str, Any]:
    if not in_bucket(folder):
        return {"driver": "file", "path": f"{folder.absolute()}/"}
    scheme, _, bucket, *path = os.fspath(folder).split("/")
    spec = {"driver": "gcs" if scheme == "gs:" else "s3", "bucket": bucket, "path": "/".join([*path, ""])}
    # For a store other than Amazon's. s3fs reads these by itself.
    if scheme == "s3:" and (endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")):
        spec["endpoint"] = endpoint.rstrip("/")
    return spec


def _database(folder: Path, context: Any = None) -> Any:
    import tensorstore

    config = {"manifest_kind": "single", "max_inline_value_bytes": 1024}
    spec = {"driver": "ocdbt", "base": _files(folder), "config": config, "assume_config": True}
    return tensorstore.KvStore.open(spec | {"target_data_file_size": 1 << 28}, context=context).result()


def _has_database(folder: Path) -> bool:
    import tensorstore

    return bool(tensorstore.KvStore.open(_files(folder)).result().read(_MANIFEST).result().state == "value")


def _chunk_shape(array: OwnShards) -> list[int]:
    """Chooses a shape that divides a shard, so that no two processes share a chunk."""
    shape = [max(1, size) for size in array.shard_shape]
    for axis in range(len(shape)):
        while shape[axis] % 2 == 0 and math.prod(shape) * array.dtype.itemsize > _CHUNK_BYTES:
            shape[axis] //= 2
    return shape


def write_own_shards(folder: Path, arrays: Mapping[str, OwnShards]) -> None:
    """Writes this process's shards into a database of its own, which appears whole or not at all."""
    import tensorstore

    with _failing_as(f"cannot write {folder}"), tensorstore.Transaction(atomic=True) as transaction:
        database, opening = _database(folder / f"process_{jax.process_index()}"), {}
        for name, array in arrays.items():  # all at once, since each asks the disk whether it is there
            grid = {"name": "regular", "configuration": {"chunk_shape": _chunk_shape(array)}}
            metadata = {"shape": array.shape, "data_type": array.dtype.name, "chunk_grid": grid, "codecs": _CODECS}
            spec = {"driver": "zarr3", "metadata": metadata, "store_data_equal_to_fill_value": True}
            opening[name] = tensorstore.open(spec, kvstore=database / f"{name}/", create=True, transaction=transaction)
        writes = [
            opening[name].result()[index].write(shard, can_reference_source_data_indefinitely=True)
            for name, array in arrays.items()
            for index, shard in array.shards
        ]
        for write in writes:
            write.result()
        for store in opening.values():  # also of the arrays of which this process has no share
            store.result()


def join_shards(folder: Path, given_up: threading.Event) -> None:
    """Waits for every process's database, and makes one that refers to their files. Only one process calls this."""
    import tensorstore

    with _failing_as(f"cannot write {folder}"), tensorstore.Transaction(atomic=True) as transaction:
        context = tensorstore.Context()  # only within one can a database refer to another's files
        joined, pause = _database(folder, context).with_transaction(transaction), 0.01
        for own in (folder / f"process_{number}" for number in range(jax.process_count())):
            while not _has_database(own):
                if given_up.wait(pause := min(2 * pause, _LONGEST_PAUSE)):
                    raise CheckpointError(f"{own} was never written")
            _database(own, context).experimental_copy_range_to(joined).result()


def read_shards(folder: Path, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Array]:
    """Reads onto any mesh. It also takes a folder of Zarr arrays without a database, as Orbax may write."""
    import tensorstore

    def read(name: str, store: Any) -> Array:
        like: Any = wanted[name]
        if (found := (store.dtype.numpy_dtype, store.shape)) != (like.dtype, like.shape):
            raise ValueError(f"{name} is {found[0]} of shape {found[1]}, and not {like.dtype} of {like.shape}")
        indices = like.sharding.addressable_devices_indices_map(like.shape)
        reads = {str(index): store[index].read() for index in {str(each): each for each in indices.values()}.values()}
        shards = [jax.device_put(reads[str(index)].result(), device) for device, index in indices.items()]
        return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)

    with _failing_as(f"{folder.parent} is damaged, or was made with another optimizer"):
        if _has_database(folder):
            files = _database(folder, tensorstore.Context({"cache_pool": {"total_bytes_limit": _INDEX_BYTES}}))
        else:
            files = tensorstore.KvStore.open(_files(folder)).result()
        spec = {"driver": "zarr3", "fill_missing_data_reads": False}  # a lost chunk would otherwise read as zeros
        # Rechecking would take two more requests for each chunk.
        spec |= {"recheck_cached_data": False, "recheck_cached_metadata": False}
        stores = {name: tensorstore.open(spec, kvstore=files / f"{name}/", read=True) for name in wanted}
        with ThreadPoolExecutor(_READERS) as pool:
            return dict(zip(stores, pool.map(lambda name: read(name, stores[name].result()), stores), strict=True))
