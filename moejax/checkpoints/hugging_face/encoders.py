"""The encoders in a Hugging Face folder, as transformers or MLX writes them."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from moejax.checkpoints.encoder_files import (
    EncoderFiles,
    EncoderTensor,
    StoredEncoders,
    flattened,
    require_dimensions,
)
from moejax.checkpoints.held_files import TextCopies
from moejax.checkpoints.hugging_face.keys import HARMLESS
from moejax.checkpoints.schemes import Scheme
from moejax.checkpoints.tensors.stored import RawTensor, StoredTensor, TensorPool, held_open
from moejax.media.config import AS_OMNI, FRAMES_PER_PATCH, AudioConfig, VisionConfig
from moejax.media.towers import HOP, SAMPLING_RATE, WINDOW
from moejax.models.family import Family
from moejax.settings import Settings, judge_unread, require_fixed

# What the encoders' weights and settings are called in a Hugging Face folder.

VISION_KEYS = {
    "layer_count": "depth",
    "width": "hidden_size",
    "head_count": "num_heads",
    "mlp_width": "intermediate_size",
    "output_size": "out_hidden_size",
    "patch_size": "patch_size",
    "merge_size": "spatial_merge_size",
}
AUDIO_KEYS = {
    "layer_count": "encoder_layers",
    "width": "d_model",
    "head_count": "encoder_attention_heads",
    "mlp_width": "encoder_ffn_dim",
    "output_size": "output_dim",
    "mel_bins": "num_mel_bins",
    "channels": "downsample_hidden_size",
}
PATCH_KERNEL = "patch_embed.proj.weight"  # which holds both frames
_MODULES = {
    "v.patch_embd": "patch_embed.proj",
    "v.position_embd": "pos_embed",
    "a.conv_out": "conv_out",
    "a.post_ln": "ln_post",
    "mm.a.mlp.1": "proj1",
    "mm.a.mlp.2": "proj2",
} | {f"a.conv2d.{number}": f"conv2d{number}" for number in (1, 2, 3)}
_IN_VISION_BLOCKS = {
    "ln1": "norm1",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ln2": "norm2",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}
_IN_AUDIO_BLOCKS = {"ln1": "self_attn_layer_norm", "ln2": "final_layer_norm", "ffn_up": "fc1", "ffn_down": "fc2"} | {
    f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")
}


def _mergers(config: VisionConfig, as_omni: bool) -> dict[str, str]:
    members = ("ln_q", "mlp.0", "mlp.2") if as_omni else ("norm", "linear_fc1", "linear_fc2")
    deep_list = "merger_list" if as_omni else "deepstack_merger_list"
    deep = (f"{deep_list}.{index}" for index in range(len(config.deepstack)))
    mergers = zip(config.mergers, ("merger", *deep), strict=True)
    return {
        name: f"{module}.{member}" for names, module in mergers for name, member in zip(names, members, strict=True)
    }


def published_name(name: str, vision: VisionConfig | None, as_omni: bool) -> str:
    """Returns a tensor's published name, without its encoder's prefix. Omni has its own names for the mergers."""
    module, _, kind = name.removesuffix(".1").rpartition(".")
    if block := re.fullmatch(r"([va])\.blk\.(\d+)\.(\w+)", module):
        stack, parts = ("blocks", _IN_VISION_BLOCKS) if block[1] == "v" else ("layers", _IN_AUDIO_BLOCKS)
        return f"{stack}.{block[2]}.{parts[block[3]]}.{kind}"
    modules = _MODULES | _mergers(vision, as_omni) if vision else _MODULES
    return f"{modules[module]}.{kind}"


# The keys of the encoders' and their processors' configs that no field of ours holds.

_OF_ANY_PROCESSOR = ("_*", "*_type", "processor_class", "return_*", "device", "auto_map")
# Omni has both in one file.
_OF_PICTURES = (
    "size", "*_pixels", "image_mean", "image_std", "*patch_size", "merge_size", "do_*", "resample", "rescale_factor",
    "*data_format", "default_to_square", "disable_grouping", "cap_pixels_per_frame", "max_image_size",
)  # fmt: skip
_OF_SOUNDS = (
    "feature_size", "sampling_rate", "n_fft", "hop_length", "dither", "padding_*", "chunk_length", "n_samples",
    "nb_max_frames",
)  # fmt: skip
_BICUBIC = 3


def judge_vision(own: Settings, config: VisionConfig) -> None:
    fixed: dict[str, list[Any]] = {
        "hidden_act": ["gelu_pytorch_tanh"],
        "temporal_patch_size": [FRAMES_PER_PATCH],
        "spatial_patch_size": [config.patch_size],
        "in_channels": [3],
        "in_chans": [3],
        "apply_vit_abs_pos_embed": [True],
        "layer_norm_eps": [config.norm_epsilon],
        "num_hidden_layers": [config.layer_count],
        "num_attention_heads": [config.head_count],
    }
    require_fixed(own, fixed)
    if own.get("rope_parameters", dict, {}):
        require_fixed(rope := own.table("rope_parameters"), {"rope_type": ["axial", "default"], "rope_theta": [10000]})
        judge_unread(rope, strict=["*"])
    # Qwen3.5's class has no DeepStack, whatever its config lists.
    judge_unread(own, [*HARMLESS, "deepstack_visual_indexes", "image_size", "tokens_per_second", "skip_vision"])


def judge_audio(own: Settings, config: AudioConfig) -> None:
    require_fixed(own, {"activation_function": ["gelu"], "num_hidden_layers": [config.layer_count]})
    judge_unread(own, [*HARMLESS, "max_source_positions", "conv_chunksize"])


def judge_pictures(processor: Settings, config: VisionConfig) -> None:
    """Checks a processor for images or for video, which are cut and normalised alike."""
    fixed: dict[str, list[Any]] = {
        "patch_size": [config.patch_size],
        "merge_size": [config.merge_size],
        "temporal_patch_size": [FRAMES_PER_PATCH],
        "image_mean": [list(config.mean)],
        "image_std": [list(config.deviation)],
        "rescale_factor": [1 / 255],
        "resample": [_BICUBIC],
        "max_video_tokens": [768],
        "do_center_crop": [False],
    }
    require_fixed(processor, fixed | {f"do_{step}": [True] for step in ("resize", "rescale", "normalize")})
    judge_unread(processor, [*_OF_ANY_PROCESSOR, *_OF_PICTURES, *_OF_SOUNDS])


def judge_sounds(extractor: Settings, config: AudioConfig) -> None:
    fixed = {"sampling_rate": SAMPLING_RATE, "n_fft": WINDOW, "hop_length": HOP, "feature_size": config.mel_bins}
    require_fixed(extractor, {key: [value] for key, value in (fixed | {"dither": 0}).items()})
    judge_unread(extractor, [*_OF_ANY_PROCESSOR, *_OF_PICTURES, *_OF_SOUNDS])


NOT_TEXT = re.compile(
    r"(?:thinker\.)?(?:model\.)?(?:language_model\.)*(visual|vision_tower|audio_tower|talker|code2wav)\."
)
SENSES = {"visual": "vision", "vision_tower": "vision", "audio_tower": "audio"}
_ALL_PROCESSORS = "processor_config.json"
_PROCESSOR_FILES = {
    "image_processor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
}


def _processor(files: TextCopies, part: str) -> Settings:
    nested = files.json(_ALL_PROCESSORS)
    return nested.table(part) if nested.get(part, dict, {}) else files.json(_PROCESSOR_FILES[part])


def _areas(processor: Settings, usual: Sequence[int]) -> tuple[int, ...]:
    """Reads the least and the greatest number of pixels. Despite their names, the `*_edge` keys are areas too."""
    size = Settings(processor.path, processor.get("size", dict, {}), parents="size.")
    keys = zip(("min_pixels", "max_pixels"), ("shortest_edge", "longest_edge"), usual, strict=True)
    return tuple(
        processor.get(area, int, size.get(edge, int, size.get(area, int, plain))) for area, edge, plain in keys
    )


def _sizes(own: Settings, keys: Mapping[str, str], config: type) -> dict[str, Any]:
    """Reads an encoder's sizes. Those that have a default may be absent."""
    return {name: own.get(key, int) for name, key in keys.items() if key in own.values or not hasattr(config, name)}


def _vision(files: TextCopies, outer: Settings, family: Family) -> VisionConfig:
    own, omni = outer.table("vision_config"), bool(outer.get("audio_config", dict, {}))
    sizes = _sizes(own, VISION_KEYS, VisionConfig)
    deepstack = [] if family._quirks.hybrid else own.get_list("deepstack_visual_indexes", int, [8, 16, 24])
    side = math.isqrt(max(0, own.get("num_position_embeddings", int, VisionConfig.table_side**2)))
    with own.blamed():
        config = VisionConfig(**sizes, norm_epsilon=1e-6, table_side=side, deepstack=tuple(deepstack))
        if omni:
            rate = outer.get("position_id_per_seconds", float, AS_OMNI["positions_per_second"])
            config = replace(config, **AS_OMNI | {"positions_per_second": rate})
    images, videos = _processor(files, "image_processor"), _processor(files, "video_processor")
    judge_vision(own, config)
    with images.blamed():
        config = replace(
            config,
            mean=tuple(images.get_list("image_mean", float, config.mean)),
            deviation=tuple(images.get_list("image_std", float, config.deviation)),
            image_pixels=_areas(images, config.image_pixels),
        )
    judge_pictures(images, config)
    if omni:  # whose processor overrides what its files say of video
        return config
    with videos.blamed():
        fewest, most = config.video_frames
        frames = videos.get("min_frames", int, fewest), videos.get("max_frames", int, most)
        areas, fps = _areas(videos, config.video_pixels), videos.get("fps", float, config.fps)
        config = replace(config, video_pixels=areas, video_frames=frames, fps=fps)
    judge_pictures(videos, config)
    return config


def _audio(files: TextCopies, outer: Settings) -> AudioConfig:
    own, extractor = outer.table("audio_config"), _processor(files, "feature_extractor")
    sizes = _sizes(own, AUDIO_KEYS, AudioConfig)
    chunk = 2 * own.get("n_window", int, AudioConfig.chunk_frames // 2)
    window = own.get("n_window_infer", int, AudioConfig.window_chunks * AudioConfig.chunk_frames)
    with own.blamed():
        config = AudioConfig(**sizes, norm_epsilon=1e-5, chunk_frames=chunk, window_chunks=window // max(1, chunk))
    judge_audio(own, config)
    judge_sounds(extractor, config)
    return config


def _convolution(tensor: StoredTensor, shape: tuple[int, ...], pick: Any) -> EncoderTensor:
    """MLX has the channels last."""
    require_dimensions(tensor, shape, (shape[0], *shape[2:], shape[1]))
    order = range(len(shape)) if tensor.shape == shape else (0, len(shape) - 1, *range(1, len(shape) - 1))
    return flattened(tensor, lambda values: values.transpose(order)[pick])


def _tensor(scheme: Scheme, own: str, name: str, shape: tuple[int, ...]) -> EncoderTensor:
    if name.endswith(PATCH_KERNEL):
        frame = np.s_[:, :, 1 if own.endswith(".1") else 0]
        return _convolution(scheme.floats(name), (*shape[:2], FRAMES_PER_PATCH, *shape[2:]), frame)
    if len(shape) > 2:
        return _convolution(scheme.floats(name), shape, ...)
    tensor = scheme.matrices(name, shape[1]) if len(shape) == 2 else scheme.floats(name)
    require_dimensions(tensor, shape)
    return EncoderTensor(tensor)


def _open(
    files: TextCopies,
    scheme_for: Callable[[TensorPool], Scheme],
    outer: Settings,
    family: Family,
    raw: Mapping[str, list[RawTensor]],
) -> StoredEncoders:
    pool = TensorPool(files.folder, [tensor for tensors in raw.values() for tensor in tensors])
    scheme, tensors = scheme_for(pool), {}
    vision = _vision(files, outer, family) if "vision" in raw else None
    audio = _audio(files, outer) if "audio" in raw else None
    for sense, config in [("vision", vision), ("audio", audio)]:
        if config and (prefix := NOT_TEXT.match(raw[sense][0].name)):
            as_omni = f"{prefix[0]}merger.ln_q.weight" in pool
            for own, shape in config.shapes.items():
                tensors[own] = _tensor(scheme, own, prefix[0] + published_name(own, vision, as_omni), shape)
    pool.require_all_taken()
    return StoredEncoders(files.folder, vision, audio, tensors)


def encoders_in_folder(
    folder: Path,
    configs: Sequence[Settings],
    family: Family,
    parts: Mapping[str, list[RawTensor]],
    scheme_for: Callable[[TensorPool], Scheme],
) -> tuple[EncoderFiles, list[str]]:
    """Returns the encoders, and the names of the `parts` that are not an encoder described by the config."""
    outer = configs[-2] if len(configs) > 1 else configs[0]
    used = [part for part in parts if part in SENSES and outer.values.get(f"{SENSES[part]}_config")]
    files = EncoderFiles(stated=outer)
    if raw := {SENSES[part]: held_open(parts[part]) for part in used}:
        copies = TextCopies(folder, {_ALL_PROCESSORS, *_PROCESSOR_FILES.values()})
        files = replace(files, find=partial(_open, copies, scheme_for, outer, family, raw))
    elif family._quirks.multimodal:
        files = replace(files, absence=f"{folder} holds only the text decoder; give one with mmproj= or --mmproj")
    return files, sorted(parts.keys() - used)
