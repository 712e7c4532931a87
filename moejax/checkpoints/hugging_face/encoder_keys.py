"""The keys of the encoders' and their processors' configs that no field of ours holds."""

from typing import Any

from moejax.checkpoints.hugging_face.keys import HARMLESS
from moejax.checkpoints.settings import Settings
from moejax.checkpoints.unread_keys import judge_unread, require_fixed
from moejax.media.config import FRAMES_PER_PATCH, AudioConfig, VisionConfig
from moejax.media.spectrogram import HOP, SAMPLING_RATE, WINDOW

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
    """Of images or of video, which are cut and normalised alike."""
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
