"""What every file format is read into."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFValue

from moejax.checkpoints.draft.head import DraftHead
from moejax.checkpoints.encoder_files import EncoderFiles, StoredEncoders, unwritable
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.checkpoints.tensors.views import Updated
from moejax.errors import CheckpointError
from moejax.kernels import RouterConfig
from moejax.models.family import Outline, family_of
from moejax.nn.config import PARTS, ModelConfig
from moejax.quant import FORMATS, LowRank, dequantize
from moejax.roles import TABLE, WeightName, is_packable, unpacked_type
from moejax.settings import Settings
from moejax.text import Tokenizer

# A `ModelConfig` from plain data, as `dataclasses.asdict` gives it.

_LATER_FIELDS = ("qkv_limit", "window", "swiglu", "latents", "streams", "indexer", "ngrams")
_LATER_IN_PARTS: dict[str, dict[str, Any]] = {
    "yarn": {"truncate": True, "mscale_all_dim": 0},
    "delta": {"gate": "silu"},
}


def _build(kind: Any, settings: Settings, **nested: Any) -> Any:
    known = {field.name: field for field in fields(kind)}
    for key in settings.values:
        if key not in known:
            raise settings.error(key, "is not a known setting")
        if known[key].type is bool:
            settings.get(key, bool)
    try:
        return kind(**{**settings.values, **nested})
    except TypeError as error:
        raise CheckpointError(f"{settings.path}: {error}") from None


def config_from_table(settings: Settings) -> ModelConfig:
    parts = {name: _build(kind, settings.table(name)) for name, kind in PARTS.items() if settings.get(name, dict, None)}
    config = _build(
        ModelConfig,
        settings,
        **dict.fromkeys(PARTS) | parts,
        router=_build(RouterConfig, settings.table("router")),
        dense_layers=tuple(settings.get_list("dense_layers", int)),
        expert_counts=tuple(settings.get_list("expert_counts", int, [])),
        rope_sections=tuple(settings.get_list("rope_sections", int, [])),
    )
    family_of(config)  # refuses an unknown family
    return config


def config_as_table(config: ModelConfig) -> dict[str, Any]:
    """Leaves out unused settings that version 1 of the formats lacks, so that most files stay at version 1."""

    def without_unused(table: dict[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in table.items() if key not in usual or value != usual[key]}

    table = without_unused(asdict(config), dict.fromkeys(_LATER_FIELDS))
    return table | {part: without_unused(table[part], usual) for part, usual in _LATER_IN_PARTS.items() if table[part]}


def needs_later_settings(config: ModelConfig) -> bool:
    table = config_as_table(config)
    in_parts = (table[part] and usual.keys() & table[part].keys() for part, usual in _LATER_IN_PARTS.items())
    return any(in_parts) or any(name in table for name in _LATER_FIELDS)


# What LoRA adapters share, whether their files are llama.cpp's or PEFT's.

Adapter = Mapping[WeightName, LowRank]  # in host memory


def factor_values(tensor: StoredTensor, shape: tuple[int, ...]) -> Any:
    if tensor.shape != shape:
        pruned = len(shape) == 3 and tensor.shape[1:] == shape[1:]
        hint = "; it was made for another number of experts, as after pruning" if pruned else ""
        raise tensor.error(f"has shape {tensor.shape}, where this model needs {shape}{hint}")
    tensor.require_whole()
    if not np.isfinite(values := np.asarray(dequantize(tensor.read()))).all():
        raise tensor.error("has NaN or infinite values")
    return values


ReadParameter = Callable[[Any], np.ndarray]  # given the shape and dtype that it must have
_OLLAMAS_ENCODER = ".vision."  # marks the metadata keys of an encoder inside Ollama's files


@dataclass(frozen=True)
class Checkpoint:
    """A model whose tensors have been checked against its settings, but not read yet."""

    path: Path
    config: ModelConfig
    tensors: Mapping[WeightName, StoredTensor]
    end_ids: frozenset[int]
    load_tokenizer: Callable[[], Tokenizer] | None
    metadata: Mapping[str, GGUFValue] = field(default_factory=dict)  # by GGUF's keys, to be carried into the next file
    read_from: frozenset[Path] = frozenset()  # for a model in memory, the files that it was loaded from
    adapter: Mapping[WeightName, LowRank] = field(default_factory=dict)
    encoders: EncoderFiles = field(default_factory=EncoderFiles)
    sampling: Mapping[str, Any] = field(default_factory=dict)  # its own defaults, under the names of `generate`
    draft: DraftHead | None = None  # which is read only to draft with, or to save
    unwritable: frozenset[str] = frozenset()  # parts that are neither run nor kept, by their keywords in `save`
    custom_modules: Mapping[str, str] = field(default_factory=dict)  # by path. Their code is never stored
    custom_parameters: Mapping[str, ReadParameter] = field(default_factory=dict)  # by path

    def merged(self) -> "Checkpoint":
        """Returns the checkpoint with its adapter merged into its weights."""
        updated = {name: Updated.of(self.tensors[name], update) for name, update in self.adapter.items()}
        return replace(self, tensors={**self.tensors, **updated}, adapter={})

    def encoders_to_keep(self) -> StoredEncoders | None:
        """Returns the encoders to save. Raises if the model has some that cannot be written."""
        encoders = self.encoders.to_keep()
        if not encoders and any(_OLLAMAS_ENCODER in key for key in self.metadata):
            raise unwritable("moejax cannot read those inside Ollama's files, but takes llama.cpp's with mmproj=")
        return encoders

    def without_encoders(self) -> "Checkpoint":
        metadata = {key: entry for key, entry in self.metadata.items() if _OLLAMAS_ENCODER not in key}
        return replace(self, encoders=EncoderFiles(), metadata=metadata)

    @property
    def outline(self) -> Outline:
        """A weight that should not have been packed is decoded as it loads."""
        types = {name: tensor.type_name for name, tensor in self.tensors.items()}
        decoded = [name for name, kind in types.items() if kind in FORMATS and not is_packable(name[1])]
        return Outline(self.config, types | {name: unpacked_type(name[1]) for name in decoded})

    @property
    def files(self) -> set[Path]:
        """The paths are absolute, since a model keeps them and its process may change directory."""
        return {path.absolute() for tensor in self.tensors.values() for path in tensor.files} | self.read_from

    def summary(self) -> dict[str, Any]:
        tensors, config = list(self.tensors.values()), self.config
        parameters = sum(math.prod(tensor.shape) for tensor in tensors)
        stacks = [tensor.shape for tensor in tensors if len(tensor.shape) == 3]
        idle = sum((experts - config.experts_per_token) * rows * columns for experts, rows, columns in stacks)
        idle += sum(math.prod(tensor.shape) for (_, role), tensor in self.tensors.items() if role == TABLE)
        size = sum(tensor.size for tensor in tensors)
        counts = Counter(tensor.type_name for tensor in tensors)
        return {
            "path": str(self.path),
            "files": len(self.files),
            "parameters": parameters,
            "active_parameters": parameters - idle,
            "bytes": size,
            "bits_per_weight": 8 * size / parameters,
            "has_tokenizer": self.load_tokenizer is not None,
            "config": config_as_table(config),
            "types": {
                name: {"tensors": count, "bytes": sum(tensor.size for tensor in tensors if tensor.type_name == name)}
                for name, count in counts.most_common()
            },
        }
