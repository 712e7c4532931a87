"""Exactly which model this is, for work on disk that holds for that model alone.

Weights are hashed where they lie, in their backend's layout, since undoing that would take longer than loading them.
To compare with an identity from another backend, they are brought into that one's layout first. So stored identities
depend on the layouts: whoever changes one must keep the old one here, under its old name.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from moejax.digests import array_digest, digest, unusual_fields
from moejax.errors import MoejaxError
from moejax.model.decoder import Decoder
from moejax.model.edit_function import EditFunction
from moejax.model.inputs import Tokens
from moejax.model.weights import SLOTS, weight_shapes
from moejax.parallel import Partition, WeightSpec
from moejax.quant import CPU_TILES, GPU_TILES, TPU_TILES, AdaptedWeight, AnyWeight, PackedWeight, TileLayout
from moejax.quant.adapted import base_of
from moejax.quant.converting import on_host, to_layout
from moejax.quant.packed import type_name

LAYOUTS: dict[str, TileLayout | None] = {"file": None} | {each.name: each for each in (CPU_TILES, GPU_TILES, TPU_TILES)}
Identity = dict[str, Any]  # JSON data
Shapes = Sequence[tuple[int, int]]  # rows and tokens
_IN_GENERATING = ((1, 32), (1, 1))


def _on_host(partition: Partition, arrays: Any, slots: np.ndarray | None) -> Any:
    """With experts in their own order."""

    def fetched(array: Any) -> np.ndarray:
        is_there = len(array.devices()) == 1 and partition.device.platform == "cpu"
        values = partition.to_host(array if is_there else array.copy())  # JAX keeps what it fetches with the array
        return values if slots is None else values[slots]

    return jax.tree.map(lambda array: fetched(array) if isinstance(array, jax.Array) else array, arrays)


def _arrays(
    partition: Partition, spec: WeightSpec, weight: AnyWeight, slots: np.ndarray | None, layout: TileLayout | None
) -> Iterator[np.ndarray]:
    """The same on any mesh."""
    base: Any = base_of(weight)
    if isinstance(base, PackedWeight) and base.layout != layout:
        base = _on_host(partition, partition.unplace(spec, base, slots), None)
        base = jax.device_get(to_layout(on_host(base), layout)) if layout else base
    else:
        base = _on_host(partition, base, slots)
    rows = spec.shape[0]  # a mesh may have added some to a packed vocabulary, and to its adapter
    if isinstance(base, PackedWeight) and base.ndim == 2:
        tiles = -(-rows // layout.tile_rows) if layout else rows
        base = replace(base, planes=tuple(plane[:tiles] for plane in base.planes))
    yield from jax.tree.leaves(base)
    if isinstance(weight, AdaptedWeight):
        a, b = _on_host(partition, (weight.update.a, weight.update.b), slots)
        yield from (a, b[:rows], np.asarray(weight.update.scale, np.float32))


def _weights_digest(model: Decoder, layout: TileLayout | None) -> str:
    weights, partition, pending = model.weights(), model.setup.partition, {}
    with ThreadPoolExecutor() as pool:
        for (layer, role), shape in weight_shapes(model.config).items():
            weight, slots = weights[layer, role], weights.get((layer, SLOTS)) if len(shape) == 3 else None
            spec = WeightSpec(role, type_name(base_of(weight)), shape)
            arrays = _arrays(partition, spec, weight, None if slots is None else np.asarray(slots), layout)
            pending[f"{layer} {role} {spec.type_name}"] = [pool.submit(array_digest, array) for array in arrays]
    return digest({name: [each.result() for each in futures] for name, futures in pending.items()})


def _edits_digest(model: Decoder, shapes: Shapes) -> str:
    """The model is traced, and not run, to learn what each function computes."""
    edits = tuple(replace(edit, function=EditFunction(edit.function.structure)) for edit in model.edits)
    unreplayed = model.with_edits(edits).with_routing(replace(model.routing, replay=None)).placed()
    for shape in shapes:
        jax.eval_shape(lambda model, ids: model.run(Tokens(ids))[0].x, unreplayed, np.zeros(shape, np.int32))
    facts = []
    for edit in edits:
        if any(each.is_opaque for each in edit.function.traces.values()):
            raise MoejaxError(
                f"the edit of {edit.point!r} calls back into Python, so stored work could not tell it from another; "
                "do without the cache or the checkpoints, or write it in JAX"
            )
        computations = sorted(each.digest for each in edit.function.traces.values())
        facts.append([edit.point, edit.layers, computations, *map(array_digest, jax.tree.leaves(edit))])
    return digest(facts)


def model_identity(model: Decoder, layout: str | None = None, shapes: Shapes = _IN_GENERATING) -> Identity:
    """The same on any mesh, and wherever the files lie. In a job, every process calls this.

    Args:
        layout: one of `LAYOUTS`, from an identity to compare with. Unless given, the model's own.
        shapes: of the tokens that edits will be shown, since a function may act on some alone.
    """
    if layout is None:
        layouts = (base.layout for base in map(base_of, model.weights().values()) if isinstance(base, PackedWeight))
        layout = getattr(next(layouts, None), "name", "file")
    routing = [model.routing.counts(model.config), *map(array_digest, jax.tree.leaves(model.routing))]
    return {
        "config": digest(unusual_fields(model.config)),
        "weights": _weights_digest(model, LAYOUTS[layout]),
        "layout": layout,
        "routing": digest(routing),
        "edits": _edits_digest(model, shapes) if model.edits else None,
        "backend": model.setup.kernels.backend,
        "dtype": model.setup.dtype.name,
    }


def differences(stored: Identity, own: Identity) -> str:
    """In words, such as "weights and routing"; empty if there are none."""
    keys = (key for key in own | stored if not key.endswith("layout"))
    return " and ".join(key for key in keys if stored.get(key) != own.get(key))
