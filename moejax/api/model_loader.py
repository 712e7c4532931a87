"""Choosing a model's devices and kernels, and bringing its weights there."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from moejax.decoder import Decoder
from moejax.decoder.building import default_dtype, runtime_for
from moejax.errors import MoejaxError, require_one_of
from moejax.inference.kv_cache import ROW_TOKENS, doublings
from moejax.inference.runner import SMALLEST_CACHE, largest_chunk
from moejax.inference.step import as_table, whole_step
from moejax.jax_settings import numpy_rules
from moejax.kernels import BACKENDS, Kernels
from moejax.kernels.check.self_check import SelfCheck
from moejax.kernels.dispatch import Target, devices_for, first_local
from moejax.kernels.memory import total_bytes
from moejax.models.family import Outline
from moejax.nn.block import Runtime
from moejax.nn.cache import LayerState, mixer_of
from moejax.nn.config import ModelConfig
from moejax.nn.tree import bound
from moejax.parallel import MeshPartition, Partition, Shard, Splits
from moejax.parallel.job import from_any_process, from_every_process, wait_for_all
from moejax.parallel.mesh import AUTO, EXPERT, expert_maps, make_mesh, slice_size
from moejax.roles import EXPERT_MAP, WeightName

MeshSizes = Mapping[str, int] | str | None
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
        self.partition().require_memory(size // self.kernels.target.peers, repository, _ADVICE)

    def read(
        self,
        outline: Outline,
        read: Callable[[WeightName, Shard | None], Any],
        what: str,
        placement: Any = None,
        context: int | None = None,
    ) -> tuple[Runtime, dict[WeightName, Any]]:
        """A tensor at a time, and of each only what this process's devices hold."""
        config, partition, backend = outline.config, self.partition(outline), self.kernels.backend
        if placement is not None:
            if not isinstance(partition, MeshPartition):
                raise MoejaxError("a placement needs a mesh")
            partition = replace(partition, has_placement=True)
        expert_map = {} if self.mesh is None else _expert_maps(config, placement, partition.splits.devices)
        sizes = outline.weight_bytes(backend, partition.splits)
        cache = outline.cache_bytes(backend, partition.splits, 1, context or 0, self.dtype)
        total = sum(sizes.values())
        advice = f"{_ADVICE}, or a shorter context" if context else _ADVICE
        partition.require_memory(total + max(cache, *sizes.values()), what, advice)
        weights = {(layer, EXPERT_MAP): partition.replicate(row) for layer, row in expert_map.items()}
        with tqdm(desc="Loading", total=total, unit="B", unit_scale=True, delay=2, leave=False, disable=None) as bar:
            for name, spec in outline.specs.items():
                order = expert_map.get(name[0]) if len(spec.shape) == 3 else None
                weights[name] = partition.place(spec, partial(read, name), order)
                bar.update(sizes[name])
                if self.mesh is not None and len(spec.shape) > 1:
                    wait_for_all()  # so that a host with a slow disk is never far enough behind to time out
        return runtime_for(config, weights, partition, self.dtype), weights


@numpy_rules()
def check_kernels(model: Decoder) -> Decoder:
    """Has those that generating needs checked now, by tracing its steps. Any other is when it is first needed."""
    runtime = model.runtime
    if not (runtime.kernels.inspector and runtime.kernels.support):
        return model
    partition = replace(runtime.partition, kernels=runtime.kernels.for_checking())
    checking = bound(model, replace(runtime, partition=partition))
    layers = list({jax.tree.structure(layer): layer for layer in checking.hooked_layers()}.values())
    sizes = partition.splits, 1, SMALLEST_CACHE, runtime.cache_dtype
    mixers = (mixer_of(layer.layer) for layer in layers)
    states = tuple(LayerState(None if mixer is None else mixer._state_shapes(*sizes)) for mixer in mixers)
    heights = doublings(largest_chunk(partition.device.platform) // ROW_TOKENS)
    tables = [as_table([], 1, 1), *(as_table([], height, ROW_TOKENS) for height in heights)]
    for table in tqdm(tables, desc="Checking kernels", unit="step", delay=2, leave=False, disable=None):
        jax.eval_shape(whole_step, checking, layers, states, table, table[:1, 0])
    return model
