"""The random hybrid models as Hugging Face folders."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support.hybrids import hybrid_table, hybrid_values, is_next, joined
from tests.support.schemes import FLOATS


def _published_tensors(config, mix):
    values = hybrid_values(config, mix)
    for ours, theirs, shape in hybrid_table(config):
        own, kind = values[ours], ours.rpartition(".")[2]
        if len(shape) == 3 and is_next(config):
            yield from ((f"{theirs.format(expert)}.weight", matrix) for expert, matrix in enumerate(own))
        elif kind == "ffn_gate_exps":
            ups = values[ours.replace("gate", "up")]
            yield theirs.replace("{}.gate", "gate_up"), np.concatenate([own, ups], axis=1)
        elif kind == "ffn_down_exps":
            yield theirs.replace("{}.", ""), own
        elif kind == "attn_qkv" and is_next(config):
            yield f"{theirs}z.weight", joined(config, own, values[ours.replace("qkv", "gate")])
        elif kind != "ffn_up_exps" and not (kind == "attn_gate" and is_next(config)):
            yield theirs + ".weight" * (kind not in ("ssm_a", "bias")), own[:, None] if "conv" in kind else own


def _published_config(config):
    if is_next(config):
        return config
    rope = {key: config[key] for key in ("rope_theta", "partial_rotary_factor", "mrope_section")}
    text = {key: value for key, value in config.items() if key not in (*rope, "norm_topk_prob")}
    if config["model_type"] == "qwen3_5":
        text = {key: value for key, value in text.items() if "expert" not in key}
    text |= {"model_type": f"{config['model_type']}_text", "rope_parameters": rope | {"rope_type": "default"}}
    return {key: config[key] for key in ("model_type", "tie_word_embeddings")} | {"text_config": text}


def draft_tensors(config, numbered=False):
    """A whole draft head as published. Its layer has the weights of the model's last, which must be of attention."""
    last, hidden, rng = (
        f"model.layers.{config['num_hidden_layers'] - 1}.",
        config["hidden_size"],
        np.random.default_rng(5),
    )
    layout = config | {"model_type": "qwen3_next"} if numbered else config
    head = {
        name.replace(last, "mtp.layers.0."): t for name, t in _published_tensors(layout, "F32") if name.startswith(last)
    }
    head["mtp.fc.weight"] = rng.normal(0, 0.1, (hidden, 2 * hidden))
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        head[f"mtp.{norm}.weight"] = rng.normal(0, 0.1, hidden)
    return {name: np.float32(values) for name, values in head.items()}


def write_hybrid_folder(folder, config, mix="F32", edit=lambda tensors: None, scheme=FLOATS):
    """In the published layout."""
    body, tensors = "model." if is_next(config) else "model.language_model.", {}
    for name, values in _published_tensors(config, mix):
        name = body + name.removeprefix("model.") if name.startswith("model.") else name
        packs = "_proj" in name and values.ndim == 2 and len(values) % 32 == 0
        tensors |= scheme.pack(name, values)[0] if packs else {name: np.float32(values)}
    edit(tensors)
    folder.mkdir(exist_ok=True)
    save_file(
        {name: np.asarray(t, order="C") for name, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    (folder / "config.json").write_text(json.dumps(_published_config(config) | scheme.config))
    return folder
