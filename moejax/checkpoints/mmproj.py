"""llama.cpp's `mmproj`: a GGUF file with a model's encoders."""

import json
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path, PurePosixPath
from typing import Any

import jax
import numpy as np

from moejax.checkpoints.checkpoint import Checkpoint
from moejax.checkpoints.encoder_files import (
    EncoderFiles,
    EncoderTensor,
    StoredEncoders,
    flattened,
    require_dimensions,
    stated_ids,
)
from moejax.checkpoints.gguf.container import PART_SUFFIX, read_gguf
from moejax.checkpoints.gguf.model import OF_ANY_FILE
from moejax.checkpoints.gguf.names import OWN_SETTINGS, OWN_VERSION
from moejax.checkpoints.gguf.writer import GGUFOutput, typed
from moejax.checkpoints.live import in_memory
from moejax.checkpoints.selection import gguf_models, names_in
from moejax.checkpoints.tensors.stored import RawTensor, TensorPool, held_open
from moejax.errors import CheckpointError
from moejax.media.config import AS_OMNI, AudioConfig, VisionConfig
from moejax.media.towers import sinusoids
from moejax.quant import GGUF_FORMATS
from moejax.quant.packed import FLOAT_TYPES
from moejax.settings import Settings, judge_unread, parse_json, require_fixed

PROJECTORS = {"vision": "qwen3vl_merger", "audio": "qwen3a"}
SIZE_KEYS = {
    "layer_count": "block_count",
    "width": "embedding_length",
    "head_count": "attention.head_count",
    "mlp_width": "feed_forward_length",
    "output_size": "projection_dim",
}
EPSILON_KEY = "attention.layer_norm_epsilon"
HIDDEN_FROM_LLAMA_CPP = "moejax."  # a prefix for Omni's DeepStack tensors, or llama.cpp would refuse the file
SINUSOIDS = "a.position_embd.weight"


def _sizes(clip: Settings, sense: str) -> dict[str, Any]:
    own = clip.under(f"clip.{sense}.")
    names_projector = own if own.get("projector_type", str, "") else clip
    names_projector.choice("projector_type", [PROJECTORS[sense]])
    require_fixed(own, {"attention.head_count_kv": [own.get(SIZE_KEYS["head_count"], int)]})
    return {name: own.get(key, int) for name, key in SIZE_KEYS.items()} | {"norm_epsilon": own.get(EPSILON_KEY, float)}


def _vision(clip: Settings, pool: TensorPool, omni: bool) -> VisionConfig:
    own, config = clip.under("clip.vision."), VisionConfig(**_sizes(clip, "vision"))
    # The tensors say which blocks have DeepStack, since `is_deepstack_layers` may name blocks that have none.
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


# Which `mmproj` file goes with a GGUF model. Only names say: one made for another model may fit by shape.

_TYPE = re.compile(r"(^|[-._])(ud-)?(b?f16|f32|fp16|[it]?q\d\w*|mxfp4\w*|nvfp4)(?=$|[-.])")
_PREFERRED = ("bf16", "f16", "f32")  # the published encoders are bfloat16, so the others hold no more


def _stem(name: str) -> str:
    return re.sub(r"(?i)\.gguf$", "", PART_SUFFIX.sub("", PurePosixPath(name).name))


def mmproj_name(model: str) -> str:
    """Returns the name of the mmproj file that we write beside this model."""
    return f"mmproj-{_stem(model)}.gguf"


def _model_named(name: str) -> str:
    """Strips the type and punctuation from a file's name. Nothing is left of one such as mmproj-model-f16.gguf."""
    return re.sub(r"[\W_]|mmproj", "", _TYPE.sub("", _stem(name).lower())).removeprefix("model")


def _preference(name: str) -> tuple[int, str]:
    return next((rank for rank, kind in enumerate(_PREFERRED) if kind in name.lower()), len(_PREFERRED)), name


def _is_mmproj(name: str) -> bool:
    return name.lower().endswith(".gguf") and re.match(r"(?!\.).*mmproj", _stem(name).lower()) is not None


def _candidates(model: str, names: Sequence[str], folder: PurePosixPath) -> tuple[list[str], bool]:
    """The files in one folder that may be the model's, the best first, and whether their names settle it."""
    here = [name for name in names if PurePosixPath(name).parent == folder]
    found = sorted(filter(_is_mmproj, here), key=_preference)
    if exact := [name for name in found if PurePosixPath(name).name == mmproj_name(model)]:
        return exact, True
    own = _model_named(model)
    if namesakes := [name for name in found if own and _model_named(name) == own]:
        return namesakes, True
    # If this folder serves a model below it, then it may serve any of those.
    neighbours = here if model in here else [name for name in names if folder in PurePosixPath(name).parents]
    others = set(map(_model_named, gguf_models(neighbours)))
    unclaimed = [name for name in found if _model_named(name) not in others - {""}]
    unnamed = set(map(_model_named, unclaimed)) == {""}
    return unclaimed, unnamed and others <= {own, *map(_model_named, found)}


def select_mmproj(model: str, names: Iterable[str]) -> tuple[str | None, bool]:
    """Returns the model's mmproj file, if any, and whether the names make that certain.

    `model` is among the `names`. Its mmproj is in its own folder or in one above it.
    """
    names = sorted(names)
    doubtful: list[str] = []
    for folder in PurePosixPath(model).parents:
        found, sure = _candidates(model, names, folder)
        if sure and (_model_named(found[0]) or not doubtful):  # one that names no model yields to a nearer file
            return found[0], True
        doubtful = doubtful or found
    if len(set(map(_model_named, doubtful))) > 1:
        raise CheckpointError(f"any of {', '.join(doubtful[:8])} may go with {model}; choose with mmproj= or --mmproj")
    return (doubtful[0] if doubtful else None), False


def mmproj_in_repository(model: str, names: Iterable[str], fetch: Callable[[str], Path]) -> StoredEncoders | None:
    """A repository is one model in several types, so its only mmproj is that model's, whatever they are called."""
    name, _ = select_mmproj(model, names)
    return read_mmproj(fetch(name)) if name else None


def _has_own_folder(model: Path) -> bool:
    """Publishers put a split model in a folder such as Q4_K_M or NAME-Q4_K_M, and its mmproj one above."""
    return bool(_TYPE.search(model.parent.name.lower())) or model.parent.name == _stem(model.name)


def _stated_name(path: Path) -> str:
    """llama.cpp's converter gives a model and its mmproj the same `general.name`."""
    return read_gguf(path)[0].get("general.name", str, "")


def mmproj_in_folder(model: Path, within: Path) -> StoredEncoders | None:
    """`within` is the folder that the user gave, or else the model's. Both paths are absolute."""
    folder = within.parent if within == model.parent and _has_own_folder(model) else within
    name, sure = select_mmproj(model.relative_to(folder).as_posix(), names_in(folder))
    if name is None:
        return None
    if not sure and not ((stated := _stated_name(model)) and stated == _stated_name(folder / name)):
        raise CheckpointError(
            f"{folder / name} may be another model's than {model.name}; if it is this one's, give it with mmproj= or "
            f"--mmproj, or name it {mmproj_name(model.name)}"
        )
    return read_mmproj(folder / name)


def given_mmproj(path: Path, checkpoint: Checkpoint) -> EncoderFiles:
    """Opens the file that the user named. Its header is checked now, before the model is read."""
    stored, config = read_mmproj(path.absolute()), checkpoint.config
    if not config.rope_sections:
        raise CheckpointError(
            f"{checkpoint.path} is a model of text alone, without M-RoPE, so {path} cannot go with it"
        )
    for encoder in (stored.vision, stored.audio):
        if encoder and encoder.output_size != config.hidden_size:
            raise CheckpointError(
                f"{path} is another model's: it makes rows of {encoder.output_size:,}, and {checkpoint.path} takes "
                f"{config.hidden_size:,}"
            )
    return EncoderFiles(lambda: stored, stated=checkpoint.encoders.stated)


# Writing a model's encoders as an `mmproj` file, which llama.cpp loads too. No weight is rounded.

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
