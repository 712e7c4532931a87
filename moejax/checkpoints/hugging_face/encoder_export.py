"""Encoders as they are published for transformers: the inverse of `encoders`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from moejax.checkpoints.encoder_files import StoredEncoders
from moejax.checkpoints.hugging_face.encoders import AUDIO_KEYS, PATCH_KERNEL, VISION_KEYS, published_name
from moejax.media.config import FRAMES_PER_PATCH, AudioConfig, VisionConfig
from moejax.media.towers import HOP, SAMPLING_RATE, WINDOW
from moejax.text import Tokenizer
from moejax.text.markers import MARKERS

Published = tuple[tuple[int, ...], Callable[[], np.ndarray]]  # a shape, and what reads the values
# Omni's processor asks its tokenizer for these.
_TOKEN_NAMES = {
    "vision_start": "vision_bos",
    "vision_end": "vision_eos",
    "audio_start": "audio_bos",
    "audio_end": "audio_eos",
}


def _both_frames(encoders: StoredEncoders) -> np.ndarray:
    return np.stack([encoders.tensors[f"v.patch_embd.weight{frame}"].floats() for frame in ("", ".1")], axis=2)


def encoder_tensors(encoders: StoredEncoders) -> dict[str, Published]:
    vision_prefix = "thinker.visual." if encoders.is_omni else "model.visual."
    tensors: dict[str, Published] = {}
    for prefix, config in [(vision_prefix, encoders.vision), ("thinker.audio_tower.", encoders.audio)]:
        if not config:
            continue
        for own, shape in config.shapes.items():
            name = published_name(own, encoders.vision, encoders.is_omni)
            if name == PATCH_KERNEL:
                tensors[prefix + name] = (*shape[:2], FRAMES_PER_PATCH, *shape[2:]), partial(_both_frames, encoders)
            else:
                tensors[prefix + name] = shape, encoders.tensors[own].floats
    return tensors


def _vision_keys(config: VisionConfig) -> dict[str, Any]:
    return {key: getattr(config, name) for name, key in VISION_KEYS.items()} | {
        "hidden_act": "gelu_pytorch_tanh",
        "in_channels": 3,
        "temporal_patch_size": FRAMES_PER_PATCH,
        "num_position_embeddings": config.table_side**2,
        "deepstack_visual_indexes": config.deepstack,
    }


def _audio_keys(config: AudioConfig) -> dict[str, Any]:
    windows = {"n_window": config.chunk_frames // 2, "n_window_infer": config.chunk_frames * config.window_chunks}
    return {key: getattr(config, name) for name, key in AUDIO_KEYS.items()} | windows


def encoder_keys(encoders: StoredEncoders, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Returns the keys of config.json that stand beside `text_config`."""
    assert encoders.vision
    named = {marker: tokenizer._added_id(token) for marker, token in MARKERS.items()} if tokenizer else {}
    ids = {f"{marker}_token_id": id_ for marker, id_ in (named | dict(encoders.token_ids)).items() if id_ is not None}
    keys: dict[str, Any] = ids | {"vision_config": _vision_keys(encoders.vision)}
    if encoders.audio:
        rate = encoders.vision.positions_per_second
        keys["position_id_per_seconds"] = int(rate) if rate == int(rate) else rate
        keys["audio_config"] = _audio_keys(encoders.audio)
    return keys


def token_names(encoders: StoredEncoders, tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns the entries that tokenizer_config.json needs for the media markers."""
    known = {marker: token for marker, token in MARKERS.items() if tokenizer._added_id(token) is not None}
    named = {f"{_TOKEN_NAMES.get(marker, marker)}_token": token for marker, token in known.items()}
    return {"extra_special_tokens": named} if encoders.is_omni else {}


def processor_files(encoders: StoredEncoders) -> dict[str, dict[str, Any]]:
    vision, audio = encoders.vision, encoders.audio
    assert vision

    def sized(areas: tuple[int, ...]) -> dict[str, Any]:
        return {
            "size": dict(zip(("shortest_edge", "longest_edge"), areas, strict=True)),
            "patch_size": vision.patch_size,
            "temporal_patch_size": FRAMES_PER_PATCH,
            "merge_size": vision.merge_size,
            "image_mean": vision.mean,
            "image_std": vision.deviation,
            "processor_class": "Qwen3OmniMoeProcessor" if audio else "Qwen3VLProcessor",
        }

    images = sized(vision.image_pixels) | {"image_processor_type": "Qwen2VLImageProcessor"}
    if audio:
        sounds = {"feature_size": audio.mel_bins, "sampling_rate": SAMPLING_RATE, "n_fft": WINDOW, "hop_length": HOP}
        return {"preprocessor_config.json": images | sounds | {"feature_extractor_type": "WhisperFeatureExtractor"}}
    videos = {"video_processor_type": "Qwen3VLVideoProcessor", "fps": vision.fps}
    videos |= dict(zip(("min_frames", "max_frames"), vision.video_frames, strict=True))
    return {"preprocessor_config.json": images, "video_preprocessor_config.json": sized(vision.video_pixels) | videos}
