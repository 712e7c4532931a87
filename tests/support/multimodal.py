"""Random models with encoders, as Hugging Face folders and as mmproj files. They share no code with moejax's."""

import json
import re
import zlib

import gguf
import numpy as np
import tokenizers
from safetensors.numpy import load_file, save_file

from tests.support.folders import write_hugging_face
from tests.support.hybrid_folders import write_hybrid_folder
from tests.support.hybrids import QWEN35, TINY
from tests.support.models import CONTROL_TOKENS, SMALL
from tests.support.schemes import FLOATS

MARKERS = ["vision_start", "vision_end", "image_pad", "video_pad", "audio_start", "audio_end", "audio_pad"]
IDS = {f"{name.removesuffix('_pad')}_token_id": 259 + index for index, name in enumerate(MARKERS)}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}{% elif m.role == 'system' %}"
    "{% elif p.type == 'audio' %}<|audio_start|><|audio_pad|><|audio_end|>"
    "{% else %}<|vision_start|><|{{ p.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = SMALL | {"mlp_only_layers": [], "mrope_section": [4, 2, 2], "max_position_embeddings": 4096}
DECODERS = {
    "vl": TEXT | {"model_type": "qwen3_vl_moe"},
    "omni": TEXT | {"model_type": "qwen3_omni_moe"},
    "3.5": QWEN35 | TINY | {"max_position_embeddings": 4096},
}
# As in the real ones, a head is no power of two and the MLP no multiple of 32.
VISION = {
    "depth": 4, "hidden_size": 96, "num_heads": 4, "intermediate_size": 80, "out_hidden_size": 96, "patch_size": 16,
    "num_position_embeddings": 49, "deepstack_visual_indexes": [0, 2],
}  # fmt: skip
AUDIO = {
    "encoder_layers": 2, "d_model": 64, "encoder_attention_heads": 4, "encoder_ffn_dim": 72, "output_dim": 96,
    "downsample_hidden_size": 6, "num_mel_bins": 128, "n_window": 50, "n_window_infer": 800,
}  # fmt: skip
PIXELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.3, 0.4], "patch_size": 16}
IMAGE_AREAS = {"shortest_edge": 4096, "longest_edge": 1 << 24}


def _encoder_shapes(kind):
    """By module, as published."""
    width, inner, omni = VISION["hidden_size"], VISION["intermediate_size"], kind == "omni"
    vision = {"patch_embed.proj": (width, 3, 2, 16, 16), "pos_embed": (VISION["num_position_embeddings"], width)}
    parts = {"norm1": (width,), "norm2": (width,), "attn.qkv": (3 * width, width), "attn.proj": (width, width)}
    parts |= {"mlp.linear_fc1": (inner, width), "mlp.linear_fc2": (width, inner)}
    vision |= {f"blocks.{n}.{part}": shape for n in range(VISION["depth"]) for part, shape in parts.items()}
    members = ("ln_q", "mlp.0", "mlp.2") if omni else ("norm", "linear_fc1", "linear_fc2")
    deep = [f"{'' if omni else 'deepstack_'}merger_list.{n}" for n in range(2 * (kind != "3.5"))]
    for merger in ("merger", *deep):
        shapes = (width if merger == "merger" else 4 * width,), (4 * width, 4 * width), (96, 4 * width)
        vision |= {f"{merger}.{member}": shape for member, shape in zip(members, shapes, strict=True)}
    if not omni:
        return {f"model.visual.{name}": shape for name, shape in vision.items()}
    width, inner = AUDIO["d_model"], AUDIO["encoder_ffn_dim"]
    audio = {"conv2d1": (6, 1, 3, 3), "conv2d2": (6, 6, 3, 3), "conv2d3": (6, 6, 3, 3), "conv_out": (width, 96)}
    audio |= {"ln_post": (width,), "proj1": (width, width), "proj2": (96, width)}
    parts = {f"self_attn.{part}_proj": (width, width) for part in ("q", "k", "v", "out")}
    parts |= {
        "self_attn_layer_norm": (width,),
        "final_layer_norm": (width,),
        "fc1": (inner, width),
        "fc2": (width, inner),
    }
    audio |= {f"layers.{n}.{part}": shape for n in range(2) for part, shape in parts.items()}
    towers = {"visual": vision, "audio_tower": audio}
    return {f"thinker.{tower}.{name}": shape for tower in towers for name, shape in towers[tower].items()}


def encoder_values(kind):
    values = {}
    for module, shape in _encoder_shapes(kind).items():
        rng = np.random.default_rng(zlib.crc32(module.encode()))
        weight = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape) if shape[1:] else rng.uniform(0.5, 1.5, shape)
        values[f"{module}.weight"] = np.float32(weight)
        if not module.endswith(("pos_embed", "conv_out")):
            values[f"{module}.bias"] = np.float32(rng.normal(0, 0.2, shape[0]))
    return values


def write_tokenizer(folder):
    vocabulary = {char: byte for byte, char in gguf.vocab.bytes_to_unicode().items()}
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    bpe.pre_tokenizer, bpe.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    bpe.add_special_tokens([*CONTROL_TOKENS, *(f"<|{name}|>" for name in MARKERS)])
    bpe.model = tokenizers.models.BPE(bpe.get_vocab() | {"ÿþ": 266}, [("ÿ", "þ")])  # llama.cpp needs a merge
    bpe.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))


def write_multimodal(folder, kind="vl", edit=lambda tensors: None, scheme=FLOATS):
    def add(tensors):
        tensors |= encoder_values(kind)
        edit(tensors)

    if kind == "3.5":
        write_hybrid_folder(folder, DECODERS[kind], edit=add)
    else:
        write_hugging_face(
            folder,
            DECODERS[kind],
            edit=add,
            scheme=scheme,
            layout="separate" if kind == "omni" else "fused" if scheme is FLOATS else "stacked",
        )
    config = json.loads((folder / "config.json").read_text())
    outer = config.get("thinker_config", config)
    outer |= IDS | {"vision_config": VISION | ({"deepstack_visual_indexes": []} if kind == "3.5" else {})}
    if kind == "omni":
        outer |= {"audio_config": AUDIO, "position_id_per_seconds": 13}
        config["enable_audio_output"] = False
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(PIXELS | {"size": IMAGE_AREAS}))
    write_tokenizer(folder)
    return folder


_IN_MMPROJ = [
    (r".*visual\.", "v."), (r".*audio_tower\.", "a."), (r"\.(blocks|layers)\.", ".blk."),
    (r"merger_list\.1", "merger_list.2"), (r"(deepstack_)?merger_list", "deepstack"),
    (r"v\.merger\.(norm|ln_q)", "v.post_ln"), (r"v\.merger\.(linear_fc1|mlp\.0)", "mm.0"),
    (r"v\.merger\.(linear_fc2|mlp\.2)", "mm.2"), (r"mlp\.linear_fc1|(?<=\d\.)fc1", "ffn_up"),
    (r"mlp\.linear_fc2|(?<=\d\.)fc2", "ffn_down"), ("linear_fc1|mlp\\.0", "fc1"), ("linear_fc2|mlp\\.2", "fc2"),
    ("ln_q", "norm"), ("norm1|self_attn_layer_norm", "ln1"), ("norm2|final_layer_norm", "ln2"),
    (r"attn\.qkv", "attn_qkv"), (r"attn\.proj", "attn_out"), (r"self_attn\.(\w+)_proj", r"attn_\1"),
    (r"patch_embed\.proj", "patch_embd"), ("pos_embed", "position_embd"), (r"conv2d(\d)", r"conv2d.\1"),
    ("ln_post", "post_ln"), (r"a\.proj(\d)", r"mm.a.mlp.\1"),
]  # fmt: skip


def _add_keys(writer, omni):
    sizes = {"vision": [VISION[key] for key in ("depth", "hidden_size", "intermediate_size", "num_heads")]}
    if omni:
        sizes["audio"] = [
            AUDIO[key] for key in ("encoder_layers", "d_model", "encoder_ffn_dim", "encoder_attention_heads")
        ]
        writer.add_uint32("clip.audio.num_mel_bins", 128)
    for sense, numbers in sizes.items():
        writer.add_bool(f"clip.has_{sense}_encoder", True)
        writer.add_string(
            f"clip.{f'{sense}.' * omni}projector_type", "qwen3a" if sense == "audio" else "qwen3vl_merger"
        )
        writer.add_float32(f"clip.{sense}.attention.layer_norm_epsilon", 1e-5 if sense == "audio" else 1e-6)
        keys = "block_count", "embedding_length", "feed_forward_length", "attention.head_count", "projection_dim"
        for key, number in zip(keys, [*numbers, 96], strict=True):
            writer.add_uint32(f"clip.{sense}.{key}", number)
    for key, number in {"patch_size": 16, "spatial_merge_size": 2, "image_size": 16 * 7}.items():
        writer.add_uint32(f"clip.vision.{key}", number)
    writer.add_vision_image_mean(PIXELS["image_mean"])
    writer.add_vision_image_std(PIXELS["image_std"])
    writer.add_array("clip.vision.is_deepstack_layers", [True, False, True, False])


def write_mmproj(path, folder, type_name="F32", without="nothing"):
    """As llama.cpp's converter lays it out. Returns the values that it holds, by their names in the folder."""
    writer, held = gguf.GGUFWriter(path, "clip"), {}
    stored = {
        name: t for name, t in load_file(folder / "model.safetensors").items() if re.search("visual|audio_t", name)
    }
    writer.add_type("mmproj")
    _add_keys(writer, omni := any("audio" in name for name in stored))
    for theirs, values in stored.items():
        name, held[theirs] = theirs, values
        for pattern, replacement in _IN_MMPROJ:
            name = re.sub(pattern, replacement, name)
        if values.ndim == 5:
            writer.add_tensor(name, values[:, :, 0].copy())
            writer.add_tensor(f"{name}.1", values[:, :, 1].copy())
        elif without not in name:
            packs = values.ndim == 2 and "position" not in name and type_name != "F32"
            kind = gguf.GGMLQuantizationType["F32" if not packs else "F16" if values.shape[1] % 32 else type_name]
            data = gguf.quantize(values[:, None, None] if re.search("conv2d.*bias", name) else values, kind)
            held[theirs] = gguf.dequantize(data, kind).reshape(values.shape)
            writer.add_tensor(name, data, raw_dtype=kind)
    if omni:
        writer.add_tensor("a.position_embd.weight", np.zeros((1500, AUDIO["d_model"]), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return held


def change_tensors(folder, changes):
    save_file(load_file(file := folder / "model.safetensors") | changes, file, {"format": "pt"})
