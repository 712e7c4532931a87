"""Reading llama.cpp's `mmproj`: a GGUF file with a model's encoders."""

import warnings
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from moejax.checkpoints.encoder_files import EncoderTensor, StoredEncoders, flattened, require_dimensions, stated_ids
from moejax.checkpoints.gguf.container import read_gguf
from moejax.checkpoints.gguf.keys import OF_ANY_FILE
from moejax.checkpoints.gguf.names import OWN_SETTINGS, OWN_VERSION
from moejax.checkpoints.settings import Settings, parse_json
from moejax.checkpoints.tensors.pool import TensorPool
from moejax.checkpoints.tensors.raw import RawTensor, held_open
from moejax.checkpoints.unread_keys import judge_unread, require_fixed
from moejax.errors import CheckpointError
from moejax.media.config import AS_OMNI, AudioConfig, VisionConfig
from moejax.quant.packed import FLOAT_TYPES

PROJECTORS = {"vision": "qwen3vl_merger", "audio": "qwen3a"}
SIZE_KEYS = {
    "layer_count": "block_count",
    "width": "embedding_length",
    "head_count": "attention.head_count",
    "mlp_width": "feed_forward_length",
    "output_size": "projection_dim",
}
EPSILON_KEY = "attention.layer_norm_epsilon"
HIDDEN_FROM_LLAMA_CPP = "moejax."  # before the names of Omni's DeepStack, for which it would refuse the file
SINUSOIDS = "a.position_embd.weight"


def _sizes(clip: Settings, sense: str) -> dict[str, Any]:
    own = clip.under(f"clip.{sense}.")
    names_projector = own if own.get("projector_type", str, "") else clip
    names_projector.choice("projector_type", [PROJECTORS[sense]])
    require_fixed(own, {"attention.head_count_kv": [own.get(SIZE_KEYS["head_count"], int)]})
    return {name: own.get(key, int) for name, key in SIZE_KEYS.items()} | {"norm_epsilon": own.get(EPSILON_KEY, float)}


def _vision(clip: Settings, pool: TensorPool, omni: bool) -> VisionConfig:
    own, config = clip.under("clip.vision."), VisionConfig(**_sizes(clip, "vision"))
    # By the tensors, since the key that should say may be set where there are none.
    parts = [name.split(".")[2] for name in pool if name.startswith("v.deepstack.")]
    patch = own.get("patch_size", int)
    least, most = AS_OMNI["image_pixels"] if omni else config.image_pixels
    return replace(
        config,
        image_pixels=(own.get("image_min_pixels", int, least), own.get("image_max_pixels", int, most)),
        positions_per_second=AS_OMNI["positions_per_second"] if omni else 0.0,
        patch_size=patch,
        merge_size=own.get("spatial_merge_size", int, config.merge_size),
        table_side=own.get("image_size", int) // max(1, patch),
        deepstack=tuple(block for block in range(config.layer_count) if str(block) in parts),
        mean=tuple(own.get_list("image_mean", float, config.mean)),
        deviation=tuple(own.get_list("image_std", float, config.deviation)),
    )


def _audio(clip: Settings, pool: TensorPool) -> AudioConfig:
    kernel_shape = pool.take("a.conv2d.1.weight").shape
    channels = kernel_shape[0] if kernel_shape else 0
    return AudioConfig(**_sizes(clip, "audio"), mel_bins=clip.get("audio.num_mel_bins", int), channels=channels)


def _with_own_settings(config: Any, own: Settings, sense: str) -> Any:
    if not config or not own.get(sense, dict, {}):
        return config
    table = own.table(sense)
    table.refuse_others([each.name for each in fields(config)], "is not a known setting")
    try:
        return replace(config, **{k: tuple(v) if isinstance(v, list) else v for k, v in table.values.items()})
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{own.path}: {OWN_SETTINGS} is damaged: {error}") from None


def _tensor(raw: RawTensor, shape: tuple[int, ...]) -> EncoderTensor:
    if len(shape) == 1:
        require_dimensions(raw, shape, (*shape, 1, 1))  # as a convolution's bias is stored
    else:
        require_dimensions(raw, shape)
    if len(raw.shape) <= 2:
        return EncoderTensor(raw)
    if raw.type_name not in FLOAT_TYPES:
        raise raw.error(f"is {raw.type_name}, where floats are needed")
    return flattened(raw, lambda values: values.reshape(shape))


def read_mmproj(path: Path) -> StoredEncoders:
    settings, stored = read_gguf(path)
    settings.require_version(1, OWN_VERSION, default=1)
    if (kind := settings.get("general.architecture", str)) != "clip":
        raise settings.error("general.architecture", f"is {kind!r:.60}, so this is not an mmproj file")
    clip, own = settings.under("clip."), parse_json(path, settings.get(OWN_SETTINGS, str, "{}"))
    kept = (tensor for tensor in held_open(stored) if tensor.name != SINUSOIDS)
    pool = TensorPool(path, (replace(each, name=each.name.removeprefix(HIDDEN_FROM_LLAMA_CPP)) for each in kept))
    sees, hears = (clip.get(f"has_{sense}_encoder", bool, False) for sense in PROJECTORS)
    with settings.blamed():
        vision = _with_own_settings(_vision(clip, pool, omni=hears) if sees else None, own, "vision")
        audio = _with_own_settings(_audio(clip, pool) if hears else None, own, "audio")
    require_fixed(clip, {"use_gelu": [True]})
    judge_unread(clip, ["projector_type", "vision.is_deepstack_layers", "audio.max_pos_emb"], strict=["*"])
    judge_unread(settings, [*OF_ANY_FILE, "clip.*"])
    shapes = {name: shape for config in (vision, audio) if config for name, shape in config.shapes.items()}
    tensors = {name: _tensor(pool.take(name), shape) for name, shape in shapes.items()}
    pool.require_all_taken()
    if vision and audio and not vision.deepstack and not own.values:
        message = f"{path} lacks Omni's DeepStack, as llama.cpp's do: on images and video it differs from the original"
        warnings.warn(message, stacklevel=2)
    return StoredEncoders(path, vision, audio, tensors, stated_ids(own))
