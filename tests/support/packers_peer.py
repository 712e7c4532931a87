"""Packs a float checkpoint with each format's own library. Runs in their environment, as `transformers_peer` does.

A packer takes the matrices by module, and gives their planes, the library's decoding of them, and its config.
Scales are widened before decoding, since the libraries round their results to the scales' type.
"""

import fnmatch
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file


def _linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight.clone()
    return layer


def _projections(matrices):
    return {module: weight for module, weight in matrices.items() if module.endswith("_proj")}


def _range_of_groups(weight, groups, bits, symmetric):
    """Scales and zero points, [rows, groups]. One zero point is at each end of the range."""
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low, high = (torch.stack([edge(each, dim=1) for each in members], dim=1) for edge in (torch.amin, torch.amax))
    if symmetric:
        return (torch.maximum(-low, high) / 2 ** (bits - 1)).half().float(), torch.full_like(low, 2 ** (bits - 1))
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = (-low / scales).round().clamp(0, 2**bits - 1)
    zeros[2, 0], zeros[5, 0] = 0, 2**bits - 1
    return scales, zeros


def awq(matrices, group_size, modules_to_not_convert=None):
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.module import exclude_layers_to_not_quantize
    from awq.utils.packing_utils import dequantize_gemm

    planes, decoded = {}, {}
    for module, weight in exclude_layers_to_not_quantize(_projections(matrices), modules_to_not_convert).items():
        groups = torch.arange(weight.shape[1]) // group_size
        scales, zeros = _range_of_groups(weight, groups, 4, symmetric=False)
        within = weight.clamp((-zeros * scales)[:, groups], ((15 - zeros) * scales)[:, groups])
        layer = WQLinear_GEMM.from_linear(_linear(within), 4, group_size, scales=scales.T, zeros=zeros.T)
        planes[module] = layer.state_dict()
        decoded[module] = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group_size).T
    config = AwqConfig(q_group_size=group_size, version="GEMM", modules_to_not_convert=modules_to_not_convert)
    return planes, decoded, config.to_transformers_dict()


def gptq(matrices, **settings):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import GPTQConfig
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module

    config, planes, decoded = GPTQConfig(**settings, offload_to_disk=False), {}, {}
    for module, weight in (
        _projections(matrices) | ({"lm_head": matrices["lm_head"]} if config.lm_head else {})
    ).items():
        if config.dynamic_get(module) is False:
            continue
        own = {
            key: config.dynamic_get(module, key, getattr(config, key))
            for key in ("bits", "group_size", "sym", "desc_act")
        }
        rows, columns = weight.shape
        places = torch.randperm(columns) if own["desc_act"] else torch.arange(columns)
        groups = (places // (columns if own["group_size"] == -1 else own["group_size"])).int()
        layer = TorchLinear(**own, in_features=columns, out_features=rows)
        layer.pack_original(_linear(weight), *_range_of_groups(weight, groups, own["bits"], own["sym"]), groups)
        if config.format == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, config)
        planes[module] = {name: getattr(layer, name).clone() for name in ("qweight", "qzeros", "scales", "g_idx")}
        if config.format == "gptq":
            convert_gptq_v1_to_v2_format_module(layer, own["bits"], torch.int32)
        layer.scales = layer.scales.float()
        decoded[module] = layer.dequantize_weight().T
    return planes, decoded, config.to_dict()


def fp8(matrices, **settings):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers.quantizers_utils import should_convert_module

    quantizer = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config(**settings))
    planes, decoded = {}, {}
    for module, weight in _projections(matrices).items():
        if should_convert_module(module, settings.get("modules_to_not_convert")):
            codes, scales = Fp8Quantize(quantizer).convert({"x.weight": weight}).values()
            planes[module] = {"weight": codes, "weight_scale_inv": scales}
            decoded[module] = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    return planes, decoded, quantizer.quantization_config.to_dict()


def modelopt(matrices, own_file=False, **settings):
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    planes, decoded = {}, {}
    for module, weight in matrices.items():
        if any(fnmatch.fnmatch(module, pattern) for pattern in ["*embed_tokens", *settings["exclude_modules"]]):
            continue
        listed = (own for holder, own in settings.get("quantized_layers", {}).items() if module.startswith(holder))
        if next(listed, settings)["quant_algo"] == "FP8":
            codes, scale = FP8QTensor.quantize(weight)
            scales, decoded[module] = {"weight_scale": scale}, codes.dequantize(scale=scale)
        else:
            codes, scale, whole = NVFP4QTensor.quantize(weight, 16)
            scales = {"weight_scale": scale, "weight_scale_2": whole}
            decoded[module] = codes.dequantize(scale=scale, double_scale=whole, block_sizes={-1: 16})
        planes[module] = {"weight": codes._quantized_data, "input_scale": torch.tensor(0.5), **scales}
    config = {"producer": {"name": "modelopt"}, "quantization": settings}
    return planes, decoded, config if own_file else convert_hf_quant_config_format(config)


def _as_modules(matrices):
    root = torch.nn.Module()
    for module, weight in matrices.items():
        (*parents, leaf), parent = module.split("."), root
        for name in parents:
            parent = parent._modules.setdefault(name, torch.nn.Module())
        parent.add_module(leaf, torch.nn.Embedding.from_pretrained(weight) if "embed" in leaf else _linear(weight))
    return root


def _calibrate(layer):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weights, weight = layer.quantization_scheme.weights, layer.weight.data
    rows, columns = weight.shape
    tile = weights.block_structure or (rows if weights.strategy == "tensor" else 1, weights.group_size or columns)
    high, low = (sign * torch.max_pool2d(sign * weight[None], tile, ceil_mode=True)[0] for sign in (1, -1))
    whole = generate_gparam(low.min(), high.max()) if weights.strategy == "tensor_group" else None
    scales, zeros = calculate_qparams(low, high, weights, whole)
    found = {"weight_scale": scales, "weight_zero_point": zeros, "weight_global_scale": whole}
    for name, parameter in layer.named_parameters():
        if name != "weight":
            parameter.copy_(found[name].reshape(parameter.shape) if name in found else 1)


def _decompressed(layer):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    scheme, state = layer.quantization_scheme, layer.state_dict()
    state["weight_scale"] = state["weight_scale"].float()
    if "weight_global_scale" not in state:
        return BaseCompressor.get_value_from_registry(scheme.format.value).decompress(state, scheme)["weight"]
    rows, pairs = state["weight_packed"].shape  # its own `decompress` is these two calls, in bfloat16
    values = unpack_fp4_from_uint8(state["weight_packed"], rows, 2 * pairs, torch.float32)
    return dequantize(values, state["weight_scale"], args=scheme.weights, global_scale=state["weight_global_scale"])


def compressed_tensors(matrices, dtype="bfloat16", **settings):
    import tempfile

    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = _as_modules(matrices).to(getattr(torch, dtype))
    apply_quantization_config(model, config := QuantizationConfig(**settings), show_progress=False)
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "quantization_scheme")}
    for layer in layers.values():
        _calibrate(layer)
    (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
    compressor.quantization_config.ignore = config.ignore  # as patterns, which it had spelt out
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        written = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    planes = {module: layer.state_dict() for module, layer in layers.items()}
    return planes, {module: _decompressed(layer) for module, layer in layers.items()}, written


def _write(source, folder, tensors):
    shutil.copytree(source, folder)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


@torch.no_grad()
def _pack_and_score(source, folder, ids, packer, settings):
    torch.manual_seed(0)
    tensors = load_file(source / "model.safetensors")
    matrices = {name.removesuffix(".weight"): weight for name, weight in tensors.items() if weight.ndim == 2}
    planes, decoded, stated = globals()[packer](matrices, **settings)
    kept = {name: tensor for name, tensor in tensors.items() if name.removesuffix(".weight") not in planes}
    _write(source, folder / "packed", kept | {f"{m}.{name}": t for m in planes for name, t in planes[m].items()})
    _write(source, folder / "decoded", kept | {f"{module}.weight": weight for module, weight in decoded.items()})
    if "quantization" in stated:
        (folder / "packed/hf_quant_config.json").write_text(json.dumps(stated))
    else:
        config = json.loads((source / "config.json").read_text()) | {"quantization_config": stated}
        (folder / "packed/config.json").write_text(json.dumps(config))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "decoded", dtype=torch.float32)
    return {"logits": model(torch.tensor([ids])).logits[0].tolist(), "modules": len(planes)}


def pack_and_score(source, folder, ids, cases):
    """For the price of one start. Each case is a packer's name and its settings, and gets a folder of its own."""
    return {name: _pack_and_score(Path(source), Path(folder, name), ids, *case) for name, case in cases.items()}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(globals()[sys.argv[1]](**json.load(sys.stdin))))
