"""Writes a sample of each of moejax's own formats into a new folder: python tests/samples/make.py FOLDER.

The samples of a version that has been released are never made again. They stand for what users have stored.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import moejax
from moejax.checkpoints.encoder_files import EncoderTensor, StoredEncoders
from moejax.checkpoints.live import in_memory
from moejax.checkpoints.mmproj.writer import write_mmproj
from moejax.cli import main
from moejax.media.config import VisionConfig
from moejax.quant.synthetic import random_weight

BASE = moejax.ModelConfig(
    vocabulary_size=259, hidden_size=32, layer_count=2, head_count=2, key_head_count=1, head_size=16,
    max_positions=64, expert_count=4, experts_per_token=2, expert_width=32,
    router=moejax.RouterConfig(scoring="sigmoid"),
)  # fmt: skip
TEXT = "Experts stay packed, whatever is done to them."
RUN = """\
model: {source: saved, backend: reference}
data: {text: text.txt}
steps:
  - finetune: {data: text, steps: 2, lora_rank: 2, targets: [experts], sequence_length: 16, learning_rate: 0.05}
  - stats: {data: text, context: 16}
  - prune: {fraction: 0.34}
  - evaluate: {data: text, context: 16}
"""
rng = np.random.default_rng(0)


def last_logits(lm, prompt):
    return np.asarray(lm.logits(prompt))[-1, :16].tolist()


def saved_folder(home):
    """With uneven experts, packed weights, an adapter and a tokenizer."""
    lm = moejax.init(BASE, tokenizer="bytes", backend="reference")
    lm = lm.replace(lm.tensors("_exps"), quantize="Q4_0").replace(lm.tensors("attn_|embd|^output"), quantize="Q8_0")
    lm = lm.prune([(1, 2)]).lora(rank=2, match="attn_v|down_exps")
    lm = lm.replace({name: rng.normal(0, 0.1, b.shape) for name, b in lm.tensors("lora_b").items()})
    lm.save(home / "saved")
    chat = lm.tokenizer.apply_chat_template([{"role": "user", "content": "é"}])
    return {"types": lm.types, "logits": last_logits(lm, "Experts"), "chat": chat}


def own_blocks(home):
    """Types from safetensors checkpoints, whose blocks moejax lays out itself, and the arrays beside them."""
    config = replace(BASE, vocabulary_size=16, hidden_size=64, layer_count=1, expert_count=2, tied_embeddings=True)
    lm = moejax.init(config, backend="reference")
    weights = dict(lm.model.weights())
    types = {
        "query": "AFFINE3_G32", "key": "AFFINE4_G64_F16", "value": "FP8_BLOCK", "output": "MXFP8",
        "gate": "INT4_G32_F16", "up": "NVFP4", "down": "INT3_G32_F32",
    }  # fmt: skip
    for role, kind in types.items():
        weights[0, role] = random_weight(rng, weights[0, role].shape, kind, 0.1)
    weights[0, "gate"] = replace(weights[0, "gate"], column_order=np.int32([rng.permutation(64) for _ in range(2)]))
    weights[0, "up"] = replace(weights[0, "up"], multipliers=np.float32([0.5, 3]))
    lm = replace(lm, model=lm.model.with_weights(weights))
    lm.save(home / "own_blocks")
    return {"types": lm.types, "logits": last_logits(lm, [1, 2, 3])}


def gguf_files(home):
    """A model and its encoder with settings that llama.cpp has no keys for, and a plan of types for that model."""
    config = replace(BASE, family="qwen3vlmoe", vocabulary_size=16, layer_count=1, rope_sections=(4, 2, 2))
    lm = moejax.init(config, backend="reference")
    replace(lm.replace(lm.tensors(), quantize="Q8_0"), _end_ids={7, 8, 9}).save(path := home / "model.gguf")
    vision = VisionConfig(
        layer_count=1, width=8, head_count=2, mlp_width=8, output_size=32, norm_epsilon=1e-6, patch_size=2,
        table_side=2, image_pixels=(16, 64), fps=3.0,
    )  # fmt: skip
    tensors = {}
    for name, shape in vision.shapes.items():
        values = np.float32(rng.normal(0, 0.5, shape))
        tensors[name] = EncoderTensor(in_memory(name, values.reshape(-1, shape[-1])), lambda _, own=values: own)
    markers = {"image": 12, "video": 13, "vision_start": 14, "vision_end": 15}
    write_mmproj(home / "mmproj-model.gguf", StoredEncoders(path, vision, None, tensors, markers))
    plan = ["--allow-requantize", "--dry-run", "--save-types", str(home / "types.json")]
    main(["quantize", str(path), str(home / "unwritten.gguf"), "Q5_0", *plan])
    pixels = np.linspace(-1, 1, 96, dtype=np.float32).reshape(4, 24)
    prompt = moejax.Inputs(np.array([14, 12, 15, 1]), pixels, np.array([[1, 2, 2]]))
    return {"logits": last_logits(moejax.load(path, backend="reference"), prompt)}


def run_folder(home):
    """Its first step holds a fine-tuning's checkpoint."""
    (home / "text.txt").write_text(TEXT)
    (home / "run.yaml").write_text(RUN)
    (row,) = moejax.run(home / "run.yaml", [f"output={home / 'run'}"]).rows
    for path in [*home.glob("run/*/*.png"), home / "run/.partial-lock"]:
        path.unlink()
    settings = {"lora_rank": 2, "targets": ["experts"], "sequence_length": 16, "learning_rate": 0.05}
    longer = moejax.finetune(moejax.load(home / "saved", backend="reference"), TEXT, steps=4, **settings)
    return {"row": row, "losses_of_four_steps": longer.history.losses}


def reference_cache(home):
    lm = moejax.load(home / "saved", backend="reference")
    moejax.compare(lm, lm, TEXT, context=16, cache=home / "reference_cache")
    found = moejax.compare(lm.route(mask=[(0, 1)]), lm, TEXT, context=16)
    return {name: getattr(found, name) for name in ("reference_perplexity", "kl", "routing_changes")}


def hide_paths(home):
    for path in [home / "run/run.json", home / "run/config.yaml", *home.rglob("commit_success.txt")]:
        path.write_text(path.read_text().replace(str(home), "SAMPLES_FOLDER"))


if __name__ == "__main__":
    (folder := Path(sys.argv[1]).resolve()).mkdir()
    makers = saved_folder, own_blocks, gguf_files, run_folder, reference_cache
    (folder / "expected.json").write_text(json.dumps({make.__name__: make(folder) for make in makers}, indent=1))
    hide_paths(folder)
