"""Choosing a model's devices and kernels, and bringing its weights there."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from moejax.api.offloading import (
    choose_residence,
    crowds_out_its_file,
    obstacle_to_offloading,
    offloaded_weight,
    open_store,
    store_for,
)
from moejax.api.starting import compile_until
from moejax.checkpoints import Checkpoint
from moejax.checkpoints.tensors.reading import Readers, Reading, needs_no_python
from moejax.checkpoints.tensors.table import left_on_disk
from moejax.compress.on_load import read_weight
from moejax.decoder import Decoder
from moejax.decoder.building import Weights, default_dtype, runtime_for
from moejax.errors import MoejaxError, require_one_of
from moejax.inference.residence import Residence
from moejax.kernels import BACKENDS, Kernels
from moejax.kernels.check.self_check import SelfCheck
from moejax.kernels.dispatch import Target, devices_for, first_local
from moejax.kernels.memory import free_host_bytes, total_bytes
from moejax.models.family import Outline
from moejax.nn.block import Runtime
from moejax.nn.config import ModelConfig
from moejax.parallel import MeshPartition, Partition, Shard, Splits
from moejax.parallel.job import from_any_process, from_every_process, wait_for_all
from moejax.parallel.mesh import AUTO, EXPERT, expert_maps, make_mesh, slice_size
from moejax.progress import progress
from moejax.roles import EXPERT_MAP, FEED_FORWARD, TABLE, WeightName
from moejax.sizes import in_words

MeshSizes = Mapping[str, int] | str | None
_WORTH_OVERLAPPING = 1 << 29  # bytes of weights. Fewer are read before anything could be compiled
_ADVICE = "try a smaller quantization, or more devices on the mesh's expert axis"


def _expert_maps(config: ModelConfig, placement: Any, devices: int) -> dict[int | None, Any]:
    if not config.expert_counts:
        table: Any = expert_maps(placement, len(config.sparse_layers), config.expert_count, devices)
    elif placement is None:
        table = [expert_maps(None, 1, count, devices)[0] for count in config.expert_counts]
    else:
        raise MoejaxError("a placement needs as many experts in every layer")
    return dict(zip(config.sparse_layers, table, strict=True))


def _automatic_mesh(backend: str, outline: Outline | None) -> dict[str, int]:
    devices = devices_for(backend)
    if outline is None:
        return {EXPERT: len(devices)}
    own = first_local(devices)
    memory = total_bytes(own) // (jax.local_device_count("cpu") if own.platform == "cpu" else 1)
    least = min(map(int.from_bytes, from_every_process(memory.to_bytes(8))))  # so that all choose alike
    return outline.default_mesh(
        own.platform if backend == "auto" else backend, len(devices), slice_size(devices), least
    )


@dataclass(frozen=True)
class ModelLoader:
    """Where a model is to run, settled before anything is downloaded or read."""

    kernels: Kernels
    mesh: Mesh | None
    dtype: DTypeLike

    @classmethod
    def choose(
        cls, backend: str, sizes: MeshSizes, dtype: Any, outline: Outline | None = None, **fusing: Any
    ) -> "ModelLoader":
        """An automatic mesh depends on the `outline`. Until that is known, it is the one that holds the most."""
        require_one_of("backend", backend, BACKENDS)
        wanted: Any = _automatic_mesh(backend, outline) if sizes == AUTO else sizes
        mesh = None if sizes is None else make_mesh(wanted, devices_for(backend))
        device = first_local(devices_for(backend) if mesh is None else mesh.devices.flat)
        target, inspector = Target(device, peers=1 if mesh is None else mesh.shape[EXPERT]), None
        if backend != "reference" and (target.backend or device.platform) != "cpu":
            inspector = SelfCheck() if mesh is None else SelfCheck(from_any_process)
        kernels = Kernels(backend, target, inspector=inspector, **fusing)
        if dtype is None:
            dtype = default_dtype(kernels)
        # Never float16: real experts emit values near its limit.
        require_one_of("dtype", getattr(dtype, "__name__", str(dtype)), ("float32", "bfloat16"))
        return cls(kernels, mesh, dtype)

    @classmethod
    def of(cls, model: Decoder) -> "ModelLoader":
        partition = model.runtime.partition
        return cls(
            partition.kernels, partition.mesh if isinstance(partition, MeshPartition) else None, model.runtime.dtype
        )

    def partition(self, outline: Outline | None = None) -> Partition:
        if self.mesh is None:
            return Partition(self.kernels)
        splits = outline.splits(self.kernels.backend, self.mesh.shape[EXPERT]) if outline else Splits()
        return MeshPartition(self.kernels, splits, mesh=self.mesh)

    def require_room_for_download(self, repository: str, size: int) -> None:
        """Unless experts can be left on disk."""
        if obstacle := obstacle_to_offloading(self.kernels):
            self.partition().require_memory(size // self.kernels.target.peers, repository, f"{obstacle}; {_ADVICE}")

    def read(
        self,
        outline: Outline,
        read: Callable[[WeightName, Shard | None], Any],
        what: str,
        kept: Weights | None = None,
    ) -> tuple[Runtime, Weights]:
        """Weights that are made, and not read from files, so all must fit. Those `kept` are placed already."""
        partition = self.partition(outline)
        if kept and isinstance(partition, MeshPartition):  # they bring their layers' maps
            partition = replace(partition, has_placement=True)
        sizes = outline.weight_bytes(self.kernels.backend, partition.splits)
        new = [size for name, size in sizes.items() if name not in (kept or {})]
        partition.require_memory(sum(new) + max(new), what, _ADVICE)
        weights = _place_all(outline, partition, read, None, kept or {})
        return runtime_for(outline.config, weights, partition, self.dtype), weights

    def _partition_with(self, outline: Outline, placement: Any) -> Partition:
        partition = self.partition(outline)
        if placement is None:
            return partition
        if not isinstance(partition, MeshPartition):
            raise MoejaxError("a placement needs a mesh")
        return replace(partition, has_placement=True)

    def _residence(
        self, checkpoint: Checkpoint, outline: Outline, partition: Partition, context: int | None, memory: int | None
    ) -> Residence:
        backend, what = self.kernels.backend, str(checkpoint.path)
        cached = outline.cache_bytes(backend, partition.splits, 1, context or 0, self.dtype)
        sizes = outline.weight_bytes(backend, partition.splits)
        residence = choose_residence(outline, partition, memory, cached, what)
        advice = f"{_ADVICE}, or a shorter context" if context else _ADVICE
        stacks = [(layer, role) for layer in residence.offloaded_layers for role in FEED_FORWARD]
        obstacle = obstacle_to_offloading(self.kernels)
        if any(name not in outline.types for name in stacks):
            obstacle = "experts cannot be offloaded once a module of your own has dropped some"
        elif any(outline.types[name] != checkpoint.tensors[name].type_name for name in stacks):
            obstacle = "experts that are quantized as they load cannot be offloaded, so `quantize` to a file first"
        if stacks and obstacle:
            partition.require_memory(sum(sizes.values()) + max(cached, *sizes.values()), what, f"{obstacle}; {advice}")
            raise MoejaxError(f"{what} takes {in_words(sum(sizes.values()))}, more than its memory, and {obstacle}")
        largest = max(size for name, size in sizes.items() if name not in stacks)
        partition.require_memory(residence.device_bytes + max(cached, largest), what, advice)
        return residence

    def read_checkpoint(
        self, checkpoint: Checkpoint, outline: Outline, placement: Any, context: int | None, memory: int | None
    ) -> tuple[Runtime, Weights]:
        """Experts that find no room are offloaded."""
        partition = self._partition_with(outline, placement)
        residence = self._residence(checkpoint, outline, partition, context, memory)
        store = store_for(residence, checkpoint.tensors, partition) if residence.offloaded_layers else None

        ahead: dict[WeightName, Reading] = {}

        def is_copied(name: WeightName) -> bool:
            return len(checkpoint.tensors[name].shape) > 1 and checkpoint.tensors[name].type_name == outline.types[name]

        def read(name: WeightName, part: Shard | None) -> Any:
            tensor = checkpoint.tensors[name]
            if name[1] == TABLE:
                return left_on_disk(tensor)
            if store and len(tensor.shape) == 3 and name[0] in residence.offloaded_layers:
                return offloaded_weight(store, name, tensor, part)
            if is_copied(name):
                return (ahead.pop(name, None) or readers.start(tensor, part)).result()
            return read_weight(checkpoint, outline, name, part)

        is_plain = (
            not (store or self.mesh or checkpoint.adapter or outline.config.ngrams) and outline == checkpoint.outline
        )
        tensors, for_cpu = checkpoint.tensors.values(), self.kernels.backend == "cpu"
        overlaps = residence.device_bytes >= _WORTH_OVERLAPPING and (needs_no_python(tensors) or not for_cpu)
        with Readers(tensors, for_cpu, crowds_out_its_file(residence, partition)) as readers:
            if is_plain and overlaps:
                # A CPU keeps what is read. On its way to an accelerator, it may take half of the host's memory.
                room = math.inf if partition.device.platform == "cpu" else free_host_bytes() / 2
                for name in filter(is_copied, outline.specs):
                    if (room := room - checkpoint.tensors[name].size) > 0:
                        ahead[name] = readers.start(checkpoint.tensors[name])
                compile_until(lambda: all(map(Reading.is_done, ahead.values())), checkpoint, partition, self.dtype)
            weights = _place_all(outline, partition, read, placement, {})
        if store:
            open_store(store, residence, outline.config, partition.device.platform)
        return runtime_for(outline.config, weights, partition, self.dtype), weights


def _place_all(
    outline: Outline,
    partition: Partition,
    read: Callable[[WeightName, Shard | None], Any],
    placement: Any,
    kept: Weights,
) -> Weights:
    """A tensor at a time, and of each only what this process's devices hold."""
    on_mesh, sizes = (
        isinstance(partition, MeshPartition),
        outline.weight_bytes(partition.kernels.backend, partition.splits),
    )
    expert_map = _expert_maps(outline.config, placement, partition.splits.devices) if on_mesh else {}
    expert_map |= {layer: np.asarray(row) for (layer, role), row in kept.items() if role == EXPERT_MAP}
    weights = {(layer, EXPERT_MAP): partition.replicate(row) for layer, row in expert_map.items()}
    total = sum(sizes.values())
    with progress(desc="Loading", total=total, unit="B", unit_scale=True, delay=2) as bar:
        for name, spec in outline.specs.items():
            order = expert_map.get(name[0]) if len(spec.shape) == 3 else None
            weights[name] = kept[name] if name in kept else partition.place(spec, partial(read, name), order)
            bar.update(sizes[name])
            if on_mesh and len(spec.shape) > 1:
                wait_for_all()  # so that a host with a slow disk is never far enough behind to time out
    return weights
