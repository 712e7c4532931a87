"""What the encoders' weights and settings are called in a Hugging Face folder."""

import re

from moejax.media.config import VisionConfig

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
    """Within its encoder. Omni has its own names for the mergers."""
    module, _, kind = name.removesuffix(".1").rpartition(".")
    if block := re.fullmatch(r"([va])\.blk\.(\d+)\.(\w+)", module):
        stack, parts = ("blocks", _IN_VISION_BLOCKS) if block[1] == "v" else ("layers", _IN_AUDIO_BLOCKS)
        return f"{stack}.{block[2]}.{parts[block[3]]}.{kind}"
    modules = _MODULES | _mergers(vision, as_omni) if vision else _MODULES
    return f"{modules[module]}.{kind}"
