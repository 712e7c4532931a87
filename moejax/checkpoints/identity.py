"""Exactly which model this is, for work on disk that holds for that model alone.

Weights are hashed where they lie, in their backend's layout, since undoing that would take longer than loading them.
To compare with an identity from another backend, they are brought into that one's layout first. So stored identities
depend on the layouts: whoever changes one must keep the old one here, under its old name.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from moejax.checkpoints.live import custom_arrays, offloaded_tensor, spec_and_expert_map
from moejax.checkpoints.tensors.reading import Readers
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.decoder import Decoder, Routing
from moejax.decoder.building import custom_modules, has_packed, runtime_for
from moejax.decoder.edits import EditFunction
from moejax.digests import array_digest, bytes_digest, computation_of, digest, shapes_of, unusual_fields
from moejax.errors import MoejaxError
from moejax.kernels import NO_EXPERT, Kernels
from moejax.kernels.dispatch import LAYOUTS as BACKEND_LAYOUTS
from moejax.nn.batch import Batch
from moejax.nn.tree import bound, has_custom_code
from moejax.parallel import Partition, WeightSpec
from moejax.parallel.job import run_watched
from moejax.quant import CPU_TILES, GPU_TILES, TPU_TILES, AdaptedWeight, AnyWeight, PackedWeight, TileLayout
from moejax.quant.adapted import base_of
from moejax.quant.converting import on_host, to_layout
from moejax.quant.packed import DiskTable, OffloadedWeight, is_array, offloaded_in
from moejax.roles import EXPERT_MAP

LAYOUTS: dict[str, TileLayout | None] = {"file": None} | {each.name: each for each in (CPU_TILES, GPU_TILES, TPU_TILES)}
Identity = dict[str, Any]  # JSON data
Shapes = Sequence[tuple[int, int]]  # rows and tokens
_IN_GENERATING = ((1, 32), (1, 1))
_OPAQUE = (
    "calls back into Python, so stored work could not tell it from another; do without the cache or the checkpoints, "
    "or write it in JAX"
)


def _on_host(partition: Partition, arrays: Any, expert_map: np.ndarray | None) -> Any:
    """Copies arrays to the host, with the experts in their original order."""

    def fetched(array: Any) -> np.ndarray:
        is_there = len(array.devices()) == 1 and partition.device.platform == "cpu"
        values = partition.to_host(array if is_there else array.copy())  # JAX keeps what it fetches with the array
        return values if expert_map is None else values[expert_map]

    return jax.tree.map(lambda array: fetched(array) if isinstance(array, jax.Array) else array, arrays)


def _read_in(layout: TileLayout | None, tensor: StoredTensor) -> Any:
    with Readers([tensor], for_cpu=layout == CPU_TILES) as readers:
        weight = readers.start(tensor).result()
    if isinstance(weight, PackedWeight) and layout and weight.layout != layout:
        return jax.device_get(to_layout(on_host(weight), layout))
    return weight


def _arrays(
    partition: Partition, spec: WeightSpec, weight: AnyWeight, expert_map: np.ndarray | None, layout: TileLayout | None
) -> Iterator[np.ndarray]:
    """Yields the arrays to hash for one weight, which are the same on any mesh."""
    base: Any = base_of(weight)
    if isinstance(base, DiskTable):  # which no memory could hold
        yield np.frombuffer(b"".join(bytes_digest(data) for _, data in base.source.tensor.in_pieces()), np.uint8)
        return
    if isinstance(base, OffloadedWeight):
        base = _read_in(layout, offloaded_tensor(partition, base, expert_map))
    elif isinstance(base, PackedWeight) and base.layout != layout:
        base = _on_host(partition, partition.unplace(spec, base, expert_map), None)
        base = jax.device_get(to_layout(on_host(base), layout)) if layout else base
    else:
        base = _on_host(partition, base, expert_map)
    rows = spec.shape[0]  # a mesh may have added some to a packed vocabulary, and to its adapter
    if isinstance(base, PackedWeight) and base.ndim == 2:
        tiles = -(-rows // layout.tile_rows) if layout else rows
        base = replace(base, planes=tuple(plane[:tiles] for plane in base.planes))
    yield from jax.tree.leaves(base)
    if isinstance(weight, AdaptedWeight):
        a, b = _on_host(partition, (weight.update.a, weight.update.b), expert_map)
        yield from (a, b[:rows], np.asarray(weight.update.scale, np.float32))


def _weights_digest(model: Decoder, layout: TileLayout | None) -> str:
    weights, partition, pending = model.weights(), model.runtime.partition, {}
    with ThreadPoolExecutor() as pool:
        for (layer, role), shape in model.weight_shapes().items():
            weight = weights[layer, role]
            spec, expert_map = spec_and_expert_map(weights, (layer, role), shape)
            arrays = _arrays(partition, spec, weight, None if expert_map is None else np.asarray(expert_map), layout)
            hashing = [pool.submit(array_digest, array) for array in arrays]
            pending[f"{layer} {role} {spec.type_name}"] = hashing
            if offloaded_in(weight):  # so that only one such weight is in memory at a time
                wait(hashing)
    return digest({name: [each.result() for each in futures] for name, futures in pending.items()})


def _edits_digest(model: Decoder, shapes: Shapes) -> str:
    """The model is traced, and not run, to learn what each function computes."""
    edits = tuple(replace(edit, function=EditFunction(edit.function.structure)) for edit in model.edits)
    unreplayed = model.with_edits(edits).with_routing(replace(model.routing, replay=None)).placed()
    for shape in shapes:
        jax.eval_shape(lambda model, ids: model.run(Batch.of(ids))[0].x, unreplayed, np.zeros(shape, np.int32))
    facts = []
    for edit in edits:
        if any(each.is_opaque for each in edit.function.traces.values()):
            raise MoejaxError(f"the edit of {edit.point!r} {_OPAQUE}")
        computations = sorted(each.digest for each in edit.function.traces.values())
        facts.append([edit.point, edit.layers, computations, *map(array_digest, jax.tree.leaves(edit))])
    return digest(facts)


def _custom_digest(model: Decoder, shapes: Shapes) -> str:
    """Hashes the custom parameters, and the model's trace on the reference backend with floats on one device."""
    weights: dict[Any, Any] = {
        name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in model.weight_shapes().items()
    }
    weights |= {name: None for name in model.weights() if name[1] == EXPERT_MAP}
    runtime = runtime_for(model.config, {}, Partition(Kernels("reference")), np.float32)
    plain = shapes_of(bound(model.with_routing(Routing()).with_edits(()).with_weights(weights), runtime))
    computations = [computation_of(lambda model, ids: model(ids).logits, plain, np.zeros(s, np.int32)) for s in shapes]
    if any(computation.is_opaque for computation in computations):
        raise MoejaxError(f"a module {_OPAQUE}")
    arrays = {path: array_digest(array) for path, array in custom_arrays(model).items()}
    return digest([custom_modules(model), arrays, [computation.digest for computation in computations]])


def model_identity(model: Decoder, layout: str | None = None, shapes: Shapes = _IN_GENERATING) -> Identity:
    """The same on any mesh, and wherever the files lie. In a job, every process calls this.

    Args:
        layout: one of `LAYOUTS`, from an identity to compare with. Unless given, the model's own.
        shapes: of the tokens that edits will be shown, since a function may act on some alone.
    """
    if layout is None:
        layouts = (base.layout for base in map(base_of, model.weights().values()) if isinstance(base, PackedWeight))
        of_backend = BACKEND_LAYOUTS[model.runtime.kernels.backend] if has_packed(model.weights()) else None
        layout = getattr(next(layouts, of_backend), "name", "file")  # all that is packed may be offloaded
    routing = [model.routing.counts(model.config), *map(array_digest, jax.tree.leaves(model.routing))]
    is_custom = has_custom_code(model) or custom_modules(model)
    return ({"modules": _custom_digest(model, shapes)} if is_custom else {}) | {
        "config": digest(unusual_fields(model.config)),
        "weights": _weights_digest(model, LAYOUTS[layout]),
        "layout": layout,
        "routing": digest(routing),
        "edits": _edits_digest(model, shapes) if model.edits else None,
        "backend": model.runtime.kernels.backend,
        "dtype": model.runtime.dtype.name,
    }


def differences(stored: Identity, own: Identity) -> str:
    """Names what differs, such as "weights and routing". The text is empty if nothing does."""
    keys = (key for key in own | stored if not key.endswith("layout"))
    return " and ".join(key for key in keys if stored.get(key) != own.get(key))


@jax.jit
def _checksum(array: Array) -> Array:
    """The sum is the same on any mesh, since neither order nor padding with zeros changes it."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = array.astype(jnp.uint8) if array.dtype == bool else array
    return lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.dtype.itemsize}")).sum(dtype=jnp.uint32)


def fingerprint(model: Decoder, *, any_layout: bool = False) -> str:
    """How version 1 of the stored formats named a model. It serves only to open what was stored then.

    It is blind to the order of weights, to an edit's function and, with `any_layout`, to the values of packed weights.
    """

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, DiskTable):  # version 1 had none
            return leaf.type_name
        if isinstance(leaf, OffloadedWeight):
            leaf = model.runtime.kernels.place(offloaded_tensor(model.runtime.partition, leaf, None).read())
        if isinstance(leaf, PackedWeight):
            return [leaf.format.name, *([] if any_layout else map(describe, jax.tree.leaves(leaf)))]
        return int(run_watched(_checksum, leaf)) if leaf.size else 0

    weights = {
        str(name): [describe(leaf) for leaf in jax.tree.leaves(weight, lambda node: not is_array(node))]
        for name, weight in model.weights().items()
        if name[1] != EXPERT_MAP
    }
    numerics = [] if any_layout else [model.runtime.kernels.backend, model.runtime.dtype.name]
    replay = (own := model.routing.replay) and (own.ids, (own.ids == NO_EXPERT).all(axis=(0, 3)))
    steering = model.routing.counts(model.config), model.routing.steering, replay
    edits = [
        [edit.point, edit.layers, *map(describe, jax.tree.leaves((edit.arrays, edit.first_state)))]
        for edit in model.edits
    ]
    custom = [modules] if (modules := custom_modules(model)) else []  # version 1 had none, so these never match
    return digest([unusual_fields(model.config), weights, steering, numerics, edits, *custom])
