"""Runs in mlx-lm's own environment: a JSON request on standard input, the answer in a JSON file."""

import json
import sys
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx_lm
from mlx_lm import utils
from mlx_lm.models.switch_layers import SwitchLinear


def _decoded(stack):
    """MLX multiplies by weights with a global scale only on a GPU, but decodes them anywhere."""
    plain, experts = SwitchLinear(1, 1, 1, bias=False), zip(stack.weight, stack.scales, stack.global_scale, strict=True)
    decode = partial(mx.dequantize, mode="nvfp4", dtype=mx.float32)
    plain.weight = mx.stack([decode(codes, scales, global_scale=scale) for codes, scales, scale in experts])
    return plain


def write_and_score(source, folder, ids, dtype="bfloat16", widths=None, **quantization):
    """`widths` overrides the settings of modules whose paths end so. The logits are from the files, in float32."""
    model, config = utils.load_model(Path(source))
    model.set_dtype(getattr(mx, dtype))

    def by_path(path, _):
        return next((settings for end, settings in widths.items() if path.endswith(end)), True)

    if quantization:
        settings = {"group_size": None, "bits": None, "quant_predicate": by_path if widths else None} | quantization
        model, config = utils.quantize_model(model, config, **settings)
    utils.save_model(Path(folder), model)
    utils.save_config(config, Path(folder) / "config.json")
    model, _ = utils.load_model(Path(folder))
    model.set_dtype(mx.float32)
    for _, module in model.named_modules():
        for name, stack in list(module.items()):
            if getattr(stack, "global_scale", None) is not None:
                module[name] = _decoded(stack)
    return model(mx.array([ids]))[0].tolist()


def convert(source, folder):
    mlx_lm.convert(source, folder, quantize=True, q_bits=4)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(globals()[sys.argv[1]](**json.load(sys.stdin))))
