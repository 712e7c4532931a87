"""Writing a model's encoders as an `mmproj` file, which llama.cpp loads too. No weight is rounded."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moejax.checkpoints.encoder_files import EncoderTensor, StoredEncoders
from moejax.checkpoints.gguf.names import OWN_SETTINGS, OWN_VERSION
from moejax.checkpoints.gguf.writer import GGUFOutput, typed
from moejax.checkpoints.live import in_memory
from moejax.checkpoints.mmproj.reader import EPSILON_KEY, HIDDEN_FROM_LLAMA_CPP, PROJECTORS, SINUSOIDS, SIZE_KEYS
from moejax.media.audio import sinusoids
from moejax.quant import GGUF_FORMATS
from moejax.quant.packed import FLOAT_TYPES

_SINUSOID_ROWS = 1500


def deepstack_in_llama_cpp(encoders: StoredEncoders) -> tuple[int, ...]:
    return encoders.vision.deepstack if encoders.vision and not encoders.is_omni else ()


def _keys(encoders: StoredEncoders) -> dict[str, Any]:
    configs = {sense: config for sense in PROJECTORS if (config := getattr(encoders, sense))}
    clip: dict[str, Any] = {"use_gelu": True}
    for sense, config in configs.items():
        clip |= {f"has_{sense}_encoder": True, f"{sense}.{EPSILON_KEY}": float(config.norm_epsilon)}
        clip[f"{sense}.projector_type" if len(configs) > 1 else "projector_type"] = PROJECTORS[sense]
        clip |= {f"{sense}.{key}": getattr(config, name) for name, key in SIZE_KEYS.items()}
    if vision := encoders.vision:
        clip |= {
            "vision.patch_size": vision.patch_size,
            "vision.spatial_merge_size": vision.merge_size,
            "vision.image_size": vision.patch_size * vision.table_side,
            "vision.image_mean": list(map(float, vision.mean)),
            "vision.image_std": list(map(float, vision.deviation)),
            "vision.is_deepstack_layers": [n in deepstack_in_llama_cpp(encoders) for n in range(vision.layer_count)],
        }
    if encoders.audio:
        clip["audio.num_mel_bins"] = encoders.audio.mel_bins
    own: dict[str, Any] = {sense: asdict(config) for sense, config in configs.items()}
    own |= {f"{marker}_token_id": id_ for marker, id_ in encoders.token_ids.items()}
    general = {"general.architecture": "clip", "general.type": "mmproj", OWN_VERSION: 1, OWN_SETTINGS: json.dumps(own)}
    return general | {f"clip.{key}": value for key, value in clip.items()}


def _type_of(name: str, tensor: EncoderTensor, shape: tuple[int, ...]) -> str:
    """llama.cpp wants float32 in all but the matrices."""
    stored = tensor.stored
    known = stored.type_name in (*FLOAT_TYPES, *GGUF_FORMATS) and not stored.extras and not tensor.arrange
    return stored.type_name if known and len(shape) == 2 and "position_embd" not in name else "F32"


def write_mmproj(path: Path, encoders: StoredEncoders) -> None:
    """In a job, only process 0 writes."""
    if jax.process_index():
        return
    tensors, entries = dict(encoders.tensors), {}
    shapes = {name: shape for each in (encoders.vision, encoders.audio) if each for name, shape in each.shapes.items()}
    if encoders.audio:
        table = sinusoids(_SINUSOID_ROWS, encoders.audio.width).astype(np.float32)
        tensors[SINUSOIDS], shapes[SINUSOIDS] = EncoderTensor(in_memory(SINUSOIDS, table)), table.shape
    for name, shape in shapes.items():
        label = HIDDEN_FROM_LLAMA_CPP + name if encoders.is_omni and "deepstack" in name else name
        spread = (1, 1) if name.startswith("a.conv2d") and name.endswith("bias") else ()
        entries[label] = tensors[name], (_type_of(name, tensors[name], shape), (*shape, *spread))
    layout = {label: entry for label, (_, entry) in entries.items()}
    with GGUFOutput(path, typed(_keys(encoders)), layout).opened() as write:
        for label, (tensor, (type_name, _)) in entries.items():
            data: Any = tensor.floats().astype(np.float32) if type_name == "F32" else tensor.stored.read()
            write(label, 0, data if isinstance(data, np.ndarray) else data.planes[0])
