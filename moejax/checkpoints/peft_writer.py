"""Writing an adapter as PEFT's folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from moejax.checkpoints.adapter_file import Adapter
from moejax.checkpoints.atomic import write_json
from moejax.checkpoints.hugging_face_export import family_in_transformers
from moejax.checkpoints.hugging_face_names import Names, mixture_of
from moejax.checkpoints.peft_config import CONFIG, settings_for
from moejax.checkpoints.peft_layout import WEIGHTS, Target, fused_targets
from moejax.checkpoints.safetensors_writer import writing_files
from moejax.checkpoints.saving import writing_folder
from moejax.model import ModelConfig, weight_shapes
from moejax.quant import LowRank


def _joined(gate: LowRank | None, up: LowRank | None) -> LowRank | None:
    """One update for gate's rows and then up's. Each keeps ranks of its own, which add nothing to the other's rows."""
    if not (halves := {half: update for half, update in enumerate((gate, up)) if update}):
        return None
    scale, blocks = next(iter(halves.values())).scale, []
    for half, update in halves.items():
        rows = update.b.shape[1]
        blocks.append(
            np.pad(update.b * np.float32(update.scale / scale), [(0, 0), (half * rows, (1 - half) * rows), (0, 0)])
        )
    factors: Any = np.concatenate([update.a for update in halves.values()], axis=1), np.concatenate(blocks, axis=2)
    return LowRank(factors[0], factors[1], scale)


def _targets(config: ModelConfig, adapter: Adapter) -> Iterator[tuple[Target, LowRank]]:
    names, mixture, shapes = Names(), mixture_of(family_in_transformers(config)), weight_shapes(config)
    for (layer, role), update in adapter.items():
        # In PEFT, a tied head does not see the embedding's update.
        roles = [role, "head"] if role == "embedding" and config.tied_embeddings else [role]
        for each in roles if len(shape := shapes[layer, role]) == 2 else ():
            yield Target(names.single(layer, each, mixture)[-1], shape, each == "router", each == "embedding"), update
    for layer in config.sparse_layers:
        gate, up, down = (adapter.get((layer, role)) for role in ("gate", "up", "down"))
        weights = names.fused(layer, mixture)[0]
        updates = {weight: own for weight, own in zip(weights, (_joined(gate, up), down), strict=True) if own}
        yield from (
            (target, updates[target.weight]) for target in fused_targets(weights, shapes[layer, "down"], updates)
        )


def write_peft(path: Path, config: ModelConfig, adapter: Adapter) -> None:
    """As float32, for the model that `writing_hugging_face` would write. In a job, every process calls this."""
    updates = dict(_targets(config, adapter))
    modules = {target.name: update for target, update in updates.items() if not target.is_parameter}
    parameters = {target.name: update for target, update in updates.items() if target.is_parameter}
    tied = config.tied_embeddings and (None, "embedding") in adapter
    table = {
        name: ("F32", shape)
        for target, update in updates.items()
        for name, shape in zip(target.tensors, target.shapes(update.rank), strict=True)
    }
    with writing_folder(path) as folder, writing_files(folder, {WEIGHTS: table}) as write:
        write_json(folder / CONFIG, settings_for(modules, parameters) | {"ensure_weight_tying": tied})
        for target, update in updates.items():
            for name, factor in zip(target.tensors, target.stored(update), strict=True):
                write(name, 0, np.asarray(factor, np.float32))
