"""Writing an adapter as PEFT's folder."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from moejax.checkpoints.checkpoint import Adapter
from moejax.checkpoints.encoder_files import StoredEncoders
from moejax.checkpoints.hugging_face.export import family_in_transformers
from moejax.checkpoints.hugging_face.safetensors_file import writing_files
from moejax.checkpoints.hugging_face.weights import Names
from moejax.checkpoints.output import write_json, write_text, writing_folder
from moejax.checkpoints.peft.layout import CONFIG, WEIGHTS, Target, fused_targets, settings_for
from moejax.checkpoints.sketch import FILE_NAME, Sketch
from moejax.checkpoints.tensors.published import from_published, home_of, rows_when_fused
from moejax.models.family import quirks_of, weight_shapes
from moejax.nn.config import ModelConfig
from moejax.quant import LowRank
from moejax.roles import FEED_FORWARD


def _joined(rows: int, parts: list[tuple[LowRank, Any]]) -> LowRank:
    """Joins updates of different rows into one. Each keeps its own ranks, which are zero in the other rows."""
    scale, blocks = parts[0][0].scale, []
    for update, places in parts:
        blocks.append(np.zeros((*update.b.shape[:-2], rows, update.rank), np.float32))
        blocks[-1][..., places, :] = update.b * np.float32(update.scale / scale)
    factors: Any = np.concatenate([update.a for update, _ in parts], axis=-2), np.concatenate(blocks, axis=-1)
    return LowRank(factors[0], factors[1], scale)


def _targets(config: ModelConfig, adapter: Adapter, names: Names) -> Iterator[tuple[Target, LowRank, Any]]:
    """Each update with the rows of its target that it is for."""
    mixture, shapes = family_in_transformers(config)._quirks.mixture, weight_shapes(config)
    for (layer, role), update in adapter.items():
        if len(shape := shapes[layer, role]) == 3:
            inward, outward = weights = names.fused(layer, mixture)[0]
            chosen = [outward if each == "down" else inward for each in FEED_FORWARD if (layer, each) in adapter]
            fused = fused_targets(weights, shapes[layer, "down"], chosen)
            yield fused[-1 if role == "down" else 0], update, rows_when_fused(config, role, shape[1])
            continue
        home, form = home_of(config, role, shape), from_published(config, role).inverse
        update = replace(update, a=form.of_array(update.a, "a"), b=form.of_array(update.b, "b"))
        # In PEFT, a tied head does not see the embedding's update.
        for each in [role, "head"] if role == "embedding" and config.tied_embeddings else [home.role]:
            weight = names.single(layer, each, mixture)[-1]
            target = Target(weight, home.shape, is_parameter=each == "router", is_table=each == "embedding")
            yield target, update, slice(None) if home.rows is None else home.rows


def write_peft(
    path: Path, config: ModelConfig, adapter: Adapter, encoders: StoredEncoders | None, base: Sketch
) -> None:
    """Writes float32 factors for the model that `writing_hugging_face` writes. In a job, every process calls this."""
    names, parts = Names.of_modules(encoders.is_omni) if encoders else Names(), defaultdict(list)
    for target, update, rows in _targets(config, adapter, names.in_family(quirks_of(config))):
        parts[target].append((update, rows))
    updates = {target: _joined(target.shape[-2], own) for target, own in parts.items()}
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
        write_text(folder / FILE_NAME, base.to_json())
        for target, update in updates.items():
            for name, factor in zip(target.tensors, target.stored(update), strict=True):
                write(name, 0, np.asarray(factor, np.float32))
