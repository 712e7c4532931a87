"""An adapter from PEFT's folder."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from moejax.checkpoints.checkpoint import Adapter, Checkpoint, factor_values
from moejax.checkpoints.encoder_files import EncoderFiles, EncoderTensor, StoredEncoders
from moejax.checkpoints.hugging_face.encoders import NOT_TEXT, SENSES, published_name
from moejax.checkpoints.hugging_face.safetensors_file import read_shard
from moejax.checkpoints.hugging_face.weights import MIXTURES, Names
from moejax.checkpoints.peft.layout import (
    CONFIG,
    PREFIX,
    WEIGHTS,
    Target,
    fused_targets,
    listed,
    ranks_and_scales,
    read_settings,
    require_known_layout,
    require_targeted,
)
from moejax.checkpoints.sketch import FILE_NAME, Sketch, rows_differ, tolerance_of
from moejax.checkpoints.tensors.published import from_published, home_of, rows_when_fused
from moejax.checkpoints.tensors.stored import StoredTensor, TensorPool
from moejax.checkpoints.tensors.views import Updated
from moejax.errors import CheckpointError
from moejax.models.family import quirks_of, weight_shapes
from moejax.nn.config import ModelConfig
from moejax.quant import LowRank
from moejax.quant.packed import FLOAT_TYPES
from moejax.roles import WeightName, is_matrix
from moejax.settings import Settings, read_text

_EMBEDDING: WeightName = (None, "embedding")
_HEAD: WeightName = (None, "head")
_COMPARED_ROWS = 4096  # at a time


def is_peft(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (".safetensors", ".json", ".bin")


def peft_files(path: Path) -> tuple[Path, Path]:
    """Returns the paths of the settings and the weights, given their folder or either file."""
    folder = path if path.is_dir() else path.parent
    return folder / CONFIG, folder / WEIGHTS if path in (folder, folder / CONFIG) else path


def encoder_prefix(tensor: str) -> re.Match[str] | None:
    return NOT_TEXT.match(tensor.removeprefix(PREFIX))


def open_weights(path: Path) -> tuple[Settings, TensorPool]:
    if not path.exists():
        raise CheckpointError(f"{path}: No such file or directory")
    config, file = peft_files(path)
    if path.suffix.lower() == ".json" and path not in (config, config.parent):
        raise CheckpointError(f"{path} is not an adapter's {CONFIG}")
    if not file.exists() or file.suffix.lower() == ".bin":
        raise CheckpointError(f"{path}: an adapter needs {WEIGHTS}; pickled .bin files are never loaded")
    settings, tensors = read_settings(config.parent), read_shard(file)
    for tensor in tensors:
        if tensor.type_name not in FLOAT_TYPES:
            raise tensor.error(f"is {tensor.type_name}, where one of {', '.join(FLOAT_TYPES)} belongs")
    return settings, TensorPool(file, tensors)


def _find(
    config: ModelConfig, settings: Settings, names: Names, pool: TensorPool
) -> Iterator[tuple[WeightName, list[Target]]]:
    """For each adapted weight, its target, or one for each expert. Two weights may have the same."""
    shapes, is_parameter = weight_shapes(config), listed(settings, "target_parameters")

    def choices(layer: int | None, role: str, shape: tuple[int, ...]) -> Iterator[list[Target]]:
        home = home_of(config, role, shape)
        if len(home.shape) == 2 and is_matrix(role):
            for weight in names.single(layer, home.role):
                is_table = role == "embedding" and not is_parameter(weight)
                yield [Target(weight, home.shape, is_parameter(weight), is_table)]
        elif len(shape) == 3:
            for mixture in MIXTURES:
                inward, outward = weights = names.fused(layer, mixture)[0]
                fused = fused_targets(weights, shapes[layer, "down"], list(filter(is_parameter, weights)))
                yield [target for target in fused if target.weight == (outward if role == "down" else inward)]
                # In transformers 4, each expert was a module.
                pattern = names.numbered(layer, mixture, role)
                yield [Target(pattern.format(expert), shape[1:], is_parameter=False) for expert in range(shape[0])]

    for name, shape in ({_HEAD: shapes[_EMBEDDING]} | shapes).items():
        if found := next((own for own in choices(*name, shape) if any(each.is_in(pool) for each in own)), None):
            yield name, found


def read_updates(settings: Settings, pool: TensorPool, targets: list[Target]) -> dict[Target, LowRank]:
    updates, sizes = {}, ranks_and_scales(settings, [target.name for target in targets])
    for target, (rank, scale) in zip(targets, sizes, strict=True):
        if len(target.shape) == 3:
            require_known_layout(settings, square=target.shape[1] == target.shape[2])
        first, second = map(factor_values, map(pool.take, target.tensors), target.shapes(rank))
        updates[target] = target.update(first, second, scale)
    return updates


def _stacked(experts: list[LowRank]) -> LowRank:
    """Stacks the experts' updates, padded to the highest rank and rescaled to the first one's scale."""
    rank, scale = max(update.rank for update in experts), experts[0].scale
    a: Any = np.stack([np.pad(own.a, [(0, rank - own.rank), (0, 0)]) for own in experts])
    b: Any = np.stack(
        [np.pad(own.b * np.float32(own.scale / scale), [(0, 0), (0, rank - own.rank)]) for own in experts]
    )
    return LowRank(a, b, scale)


def _for_weight(config: ModelConfig, role: str, shape: tuple[int, ...], updates: list[LowRank]) -> LowRank:
    if len(shape) > updates[0].a.ndim:
        return _stacked(updates)
    all_rows = rows_when_fused(config, role, shape[1]) if len(shape) == 3 else slice(None)
    rows, form, own = home_of(config, role, shape).rows, from_published(config, role), updates[0]
    b = own.b[..., all_rows if rows is None else rows, :]
    return replace(own, a=form.of_array(own.a, "a"), b=form.of_array(b, "b"))


def _require_tied(settings: Settings, embedding: LowRank | None, head: LowRank | None) -> None:
    """Our tied head is the embedding with its update. PEFT's has an update of its own."""
    if embedding and head:
        pairs = (embedding.a, head.a), (embedding.b, head.b), (embedding.scale, head.scale)
        if all(np.array_equal(*pair) for pair in pairs):
            return
    if embedding or head:
        raise CheckpointError(
            f"{settings.path.parent}: this model's lm_head is tied to its embed_tokens, so both need the same update "
            "(PEFT's ensure_weight_tying)"
        )


def _is_copy(copy: StoredTensor, own: StoredTensor) -> bool:
    """Says whether the two are equal, up to rounding to the type of the model's own tensor."""
    for first in range(0, own.shape[0], _COMPARED_ROWS):
        rows = range(first, min(first + _COMPARED_ROWS, own.shape[0]))
        if rows_differ(copy.float_rows(0, rows), own.float_rows(0, rows), tolerance_of(own.type_name)):
            return False
    return True


def _take_copies(checkpoint: Checkpoint, names: Names, pool: TensorPool) -> None:
    """PEFT saves the embedding and the head whole when it adapts either, and loads them over the model's."""
    for name in (_EMBEDDING, _HEAD):
        own, (weight,) = checkpoint.tensors.get(name, checkpoint.tensors[_EMBEDDING]), names.single(*name)
        labels = PREFIX + weight, f"{PREFIX}{weight.removesuffix('weight')}base_layer.weight"
        for copy in (pool.take(label) for label in labels if label in pool):
            if copy.shape != own.shape:
                raise copy.error(f"has shape {copy.shape}, where this model's {name[1]} has {own.shape}")
            if not _is_copy(copy, own):
                raise copy.error(f"would replace this model's {name[1]}, which an adapter cannot do")


def base_in_peft(path: Path) -> Sketch | None:
    """Reads the sketch of the adapter's base model. Folders from other tools have none."""
    record = peft_files(path)[0].with_name(FILE_NAME)
    return Sketch.from_json(record, read_text(record)) if record.exists() else None


def read_peft(path: Path, checkpoint: Checkpoint) -> Adapter:
    """Reads an adapter from its folder, or from either of its two files."""
    config, (settings, pool) = checkpoint.config, open_weights(path)
    names, shapes = Names.used_in([name.removeprefix(PREFIX) for name in pool]), weight_shapes(config)
    names = names.in_family(quirks_of(config))
    found = dict(_find(config, settings, names, pool))
    updates = read_updates(settings, pool, list(dict.fromkeys(each for own in found.values() for each in own)))
    adapter = {
        name: _for_weight(config, name[1], shapes.get(name, shapes[_EMBEDDING]), [updates[target] for target in own])
        for name, own in found.items()
    }
    if config.tied_embeddings:
        _require_tied(settings, adapter.get(_EMBEDDING), adapter.pop(_HEAD, None))
    chosen = (target for name in adapter for target in found[name])
    require_targeted(settings, [target.name for target in chosen if not target.is_parameter])
    _take_copies(checkpoint, names, pool)
    for_encoders = [pool.take(name) for name in pool if encoder_prefix(name)]  # `adapted_encoders` reads them
    pool.require_all_taken()
    if not adapter and not for_encoders:
        raise CheckpointError(f"{path} adapts no weight")
    return adapter


# The part of a PEFT adapter that is for the encoders, as `all-linear` makes one. It is merged as they are read.


def _targets(encoders: StoredEncoders, prefix: str, sense: str) -> dict[Target, str]:
    """Each linear layer of one encoder, under the names that it may have there, with our name for it."""
    shapes = getattr(encoders, sense).shapes
    return {
        Target(prefix + published_name(own, encoders.vision, as_omni), shape, is_parameter=False): own
        for own, shape in shapes.items()
        for as_omni in (False, True)
        if len(shape) == 2 and not encoders.tensors[own].arrange
    }


def adapted_encoders(path: Path, files: EncoderFiles) -> EncoderFiles:
    """An update for an encoder that the model lacks changes nothing, and is passed over."""
    settings, pool = open_weights(path)
    prefixes = {found[0]: SENSES.get(found[1]) for found in map(encoder_prefix, pool) if found}
    if not prefixes or not (encoders := files.stored):
        return files
    tensors, adapted = dict(encoders.tensors), False
    for prefix, sense in prefixes.items():
        if not sense or not getattr(encoders, sense):
            continue
        targets = {target: own for target, own in _targets(encoders, prefix, sense).items() if target.is_in(pool)}
        known = {name for target in targets for name in target.tensors}
        for name in (name for name in pool if name.startswith(PREFIX + prefix) and name not in known):
            raise pool.take(name).error("has no place in this model's encoder")
        for target, update in read_updates(settings, pool, list(targets)).items():
            if update.b.any():  # training on text alone leaves it at zero
                own, adapted = targets[target], True
                tensors[own] = EncoderTensor(Updated.of(tensors[own].stored, update))
    merged = replace(encoders, tensors=tensors)
    return EncoderFiles(lambda: merged, stated=files.stated, adapted=True) if adapted else files
