"""From an outline and a source of weights to a model on its devices."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from moejax.errors import MoejaxError, require_one_of
from moejax.inference.survey import survey_kernels
from moejax.kernels import BACKENDS, Kernels
from moejax.kernels.check.self_check import SelfCheck
from moejax.kernels.dispatch import Target, devices_for, first_local
from moejax.model import Decoder, ModelConfig
from moejax.model.outline import Outline
from moejax.model.weights import SLOTS, WeightName
from moejax.parallel import MeshPartition, Part, Partition, Splits
from moejax.parallel.job import from_any_process, wait_for_all
from moejax.parallel.mesh import EXPERT, make_mesh
from moejax.parallel.placement import expert_slots

_ADVICE = "try a smaller quantization, or more devices on the mesh's expert axis"


def _slots_by_layer(config: ModelConfig, placement: Any, devices: int) -> dict[int | None, Any]:
    if not config.expert_counts:
        table: Any = expert_slots(placement, len(config.sparse_layers), config.expert_count, devices)
    elif placement is None:
        table = [expert_slots(None, 1, count, devices)[0] for count in config.expert_counts]
    else:
        raise MoejaxError("a placement needs as many experts in every layer")
    return dict(zip(config.sparse_layers, table, strict=True))


@dataclass(frozen=True)
class Site:
    """Where a model is to run, settled before anything is downloaded or read."""

    kernels: Kernels
    mesh: Mesh | None
    dtype: DTypeLike

    @classmethod
    def choose(cls, backend: str, sizes: Mapping[str, int] | None, dtype: Any, **fusing: Any) -> "Site":
        require_one_of("backend", backend, BACKENDS)
        mesh = None if sizes is None else make_mesh(sizes, devices_for(backend))
        device = first_local(devices_for(backend) if mesh is None else mesh.devices.flat)
        target, inspector = Target(device, peers=1 if mesh is None else mesh.shape[EXPERT]), None
        if backend != "reference" and (target.backend or device.platform) != "cpu":
            inspector = SelfCheck() if mesh is None else SelfCheck(from_any_process)
        kernels = Kernels(backend, target, inspector=inspector, **fusing)
        if dtype is None:
            dtype = jnp.float32 if kernels.target.device.platform == "cpu" else jnp.bfloat16
        # Never float16: real experts emit values near its limit.
        require_one_of("dtype", getattr(dtype, "__name__", str(dtype)), ("float32", "bfloat16"))
        return cls(kernels, mesh, dtype)

    @classmethod
    def of(cls, model: Decoder) -> "Site":
        partition = model.setup.partition
        return cls(
            partition.kernels, partition.mesh if isinstance(partition, MeshPartition) else None, model.setup.dtype
        )

    def partition(self, outline: Outline | None = None) -> Partition:
        if self.mesh is None:
            return Partition(self.kernels)
        splits = outline.splits(self.kernels.backend, self.mesh.shape[EXPERT]) if outline else Splits()
        return MeshPartition(self.kernels, splits, mesh=self.mesh)

    def require_room_for_download(self, repository: str, size: int) -> None:
        self.partition().require_memory(size // self.kernels.target.peers, repository, _ADVICE)

    def assemble(
        self,
        outline: Outline,
        read: Callable[[WeightName, Part | None], Any],
        what: str,
        placement: Any = None,
        context: int | None = None,
    ) -> Decoder:
        """A tensor at a time, and of each only what this process's devices hold."""
        config, partition, backend = outline.config, self.partition(outline), self.kernels.backend
        if self.mesh is None and placement is not None:
            raise MoejaxError("a placement needs a mesh")
        slots = {} if self.mesh is None else _slots_by_layer(config, placement, partition.splits.devices)
        sizes = outline.weight_bytes(backend, partition.splits)
        cache = outline.cache_bytes(backend, partition.splits, 1, context or 0, self.dtype)
        total = sum(sizes.values())
        advice = f"{_ADVICE}, or a shorter context" if context else _ADVICE
        partition.require_memory(total + max(cache, *sizes.values()), what, advice)
        weights = {(layer, SLOTS): partition.replicate(row) for layer, row in slots.items()}
        with tqdm(desc="Loading", total=total, unit="B", unit_scale=True, delay=2, leave=False, disable=None) as bar:
            for name, spec in outline.specs.items():
                order = slots.get(name[0]) if len(spec.shape) == 3 else None
                weights[name] = partition.place(spec, partial(read, name), order)
                bar.update(sizes[name])
                if self.mesh is not None and len(spec.shape) > 1:
                    wait_for_all()  # so that a host with a slow disk is never far enough behind to time out
        survey_kernels(model := Decoder(config, weights, partition, self.dtype))
        return model
