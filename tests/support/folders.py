"""The random models as Hugging Face folders, written by safetensors."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support.models import LOPSIDED, tensor_table, tensor_values
from tests.support.schemes import FLOATS
from tests.support.weights import FLOAT_TYPES

LAYOUTS = ["separate", "stacked", "fused", "transposed"]
# The decoder's prefix and the head's, as published and as MLX has them.
_PREFIXES = {
    "qwen3_vl_moe": [("model.language_model.", ""), ("language_model.model.", "language_model.")],
    "qwen3_omni_moe": [("thinker.model.", "thinker."), ("thinker.language_model.model.", "thinker.language_model.")],
}


def _expert_tensors(config, layout, pattern, gate, up, down):
    """`pattern` is the name of one expert's matrix."""
    granite = config["model_type"] == "granitemoe"
    prefix, stacks = pattern.partition("mlp")[0] + ("block_sparse_moe" if granite else "mlp"), (gate, up, down)
    named = dict(zip(("gate_proj", "up_proj", "down_proj"), stacks, strict=True))
    if layout == "separate":
        return {f"{prefix}.experts.{e}.{role}.weight": w for role in named for e, w in enumerate(named[role])}
    if layout == "stacked":
        return {f"{prefix}.switch_mlp.{role}.weight": stack for role, stack in named.items()}
    names = (
        ("input_linear.weight", "output_linear.weight") if granite else ("experts.gate_up_proj", "experts.down_proj")
    )
    pair = zip(names, (np.concatenate([gate, up], axis=1), down), strict=True)
    return {f"{prefix}.{name}": stack.swapaxes(1, 2) if layout == "transposed" else stack for name, stack in pair}


def _float_tensors(config, mix, layout):
    values, tensors = tensor_values(config, mix), {}
    for ours, theirs, shape in tensor_table(config):
        if len(shape) < 3:
            tensors[f"{theirs}.weight"] = values[ours]
        elif "down" in ours:
            stacks = [values[ours.replace("down", role)] for role in ("gate", "up", "down")]
            tensors |= _expert_tensors(config, layout, theirs, *stacks)
    return tensors


def text_config(config):
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": config["mrope_section"]}
    usual = {"rope_scaling": rope, "mlp_only_layers": [], "decoder_sparse_step": 1}
    return usual | {key: value for key, value in config.items() if key not in ("model_type", "mrope_section")}


def _nested(config):
    if (kind := config["model_type"]) not in _PREFIXES:
        return config
    inner = {"text_config": text_config(config) | {"model_type": f"{kind}_text"}}
    return {"model_type": kind} | (inner if kind == "qwen3_vl_moe" else {"thinker_config": inner})


def write_hugging_face(
    folder, config=LOPSIDED, mix="F32", *, stored_as="F32", shards=1, edit=None, layout=None, scheme=FLOATS
):
    """`edit(tensors)` may spoil them."""
    layout = layout or ("fused" if config["model_type"] == "granitemoe" else "separate")
    body, head = _PREFIXES.get(config["model_type"], [("model.", "")] * 2)["quantization" in scheme.config]
    tensors = {}
    for name, values in _float_tensors(config, mix, layout).items():
        name = head + name if name.startswith("lm_head") else body + name.removeprefix("model.")
        tensors |= (scheme if values.ndim > 1 else FLOATS).pack(name, values)[0]
    if scheme is FLOATS:
        tensors = {name: tensor.astype(FLOAT_TYPES[stored_as]) for name, tensor in tensors.items()}
    if edit:
        edit(tensors)
    folder.mkdir(exist_ok=True)
    files = (
        [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    homes = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        own = {name: np.asarray(tensors[name], order="C") for name in tensors if homes[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    (folder / "config.json").write_text(json.dumps(_nested(config) | scheme.config))
    return folder
