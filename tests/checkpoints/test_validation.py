"""Each fault in the experts' weights, through each family's loader, in each form that can have that fault."""

import re

import numpy as np
import pytest

import moejax
from tests.support import schemes
from tests.support.folders import write_hugging_face
from tests.support.models import LOPSIDED, OMNI, VARIANTS, VL, write_gguf

TINY = {"num_hidden_layers": 1, "num_experts": 5, "num_local_experts": 5, "hidden_size": 128, "vocab_size": 264}
TINY |= {"moe_intermediate_size": 256, "intermediate_size": 256}
FAMILIES = {"qwen3": LOPSIDED | TINY, "vl": VL | TINY, "omni": OMNI | TINY, "granite": VARIANTS["granite"] | TINY}
FORMS = {
    "separate": {"layout": "separate"},
    "fused": {"layout": "fused"},
    "transposed": {"layout": "transposed"},
    "mlx": {"layout": "stacked", "scheme": schemes.mlx()},
    "mlx-separate": {"layout": "separate", "scheme": schemes.mlx()},
    "fp8": {"layout": "separate", "scheme": schemes.fp8()},
    "gptq": {"layout": "separate", "scheme": schemes.gptq()},
    "awq": {"layout": "separate", "scheme": schemes.awq()},
    "compressed": {"layout": "separate", "scheme": schemes.compressed(symmetric=False, actorder="group")},
    "nvfp4": {"layout": "separate", "scheme": schemes.nvfp4()},
}
MLX, SEPARATE = ["mlx", "mlx-separate"], ["separate", "mlx-separate", "fp8"]
UP = r"(2|switch_mlp)\.up_proj\."


def lose(array):
    return None


def cut(axis, size):
    return lambda array: array.take(range(size), axis)


# The forms; which tensors are spoilt, and how; and what the message must say.
FAULTS = {
    "no biases": (MLX, UP + "biases", lose, UP + "biases is missing: .* needs its biases"),
    "no scales": ([*MLX, "gptq", "awq"], UP + "scales", lose, UP + "scales is missing"),
    "no FP8 scales": (["fp8"], UP + "weight_scale", lose, UP + "weight_scale_inv is missing: .* F8_E4M3"),
    "no codes": (MLX, UP + "weight", lose, UP + "weight is missing"),
    "impossible bits": (MLX, UP + "weight", cut(-1, 14), UP + r"weight has shape .* 3\.5 bits .* MLX has 1, 2, 3"),
    "impossible GPTQ bits": (["gptq"], UP + "qweight", cut(0, 14), UP + r"qweight .* \(14, 256\), .* \(16, 256\)"),
    "impossible group": (MLX, UP + "(scales|biases)", cut(-1, 3), UP + r"weight .* groups of 42\.6.* 32, 64, 128"),
    "scales disagree": (MLX, UP + "scales", cut(-2, 200), UP + r"scales is BF16 of shape .*200, 4\), .*256, 4\)"),
    "biases disagree": (MLX, UP + "biases", cut(-1, 2), UP + r"biases is BF16 of shape .*256, 2\), .*256, 4\)"),
    "biases of another type": (MLX, UP + "biases", np.float32, UP + "biases is F32 .* needs BF16"),
    "FP8 scales disagree": (["fp8"], UP + "weight_scale", cut(0, 1), r"scale_inv is F32 of shape \(1, 1\), .*\(2, 1\)"),
    "zeros disagree": (["gptq", "awq"], UP + "qzeros", cut(1, 31), UP + r"qzeros .* shape \(1, 31\), .*\(1, 32\)"),
    "no zero points": (["compressed"], UP + "weight_zero", lose, UP + "weight_zero_point is missing"),
    "no order": (["compressed"], UP + "weight_g_idx", lose, UP + "weight_g_idx is missing"),
    "no scale for the matrix": (["nvfp4"], UP + "weight_scale_2", lose, UP + "weight_scale_2 is missing"),
    "short rows": (["compressed", "nvfp4"], UP + "weight(_packed)?$", cut(1, 8), UP + r"weight.* shape \(256, 8\)"),
    "up is narrower": (["separate", *MLX], r"up_proj\.", cut(-2, 128), r"up_proj\.weight .* its width is 128, not 256"),
    "down is narrower": (
        MLX, r"down_proj\.", lambda array: array[..., : array.shape[-1] // 2],
        r"down_proj\.weight .* 2 bits in groups of 64 .* wrong number of columns",
    ),
    "down has fewer experts": (
        ["fused", "transposed", "mlx"], "down_proj|output_linear", cut(0, 4),
        "(down_proj|output_linear).* its expert count is 4, not 5",
    ),
    "a gap": (
        [*SEPARATE, "gptq"], r"experts\.2\.", lose,
        r"experts\.2\.gate_proj\.weight is missing: the experts are numbered 0 to 1, 3 to 4, .* give 0 to 4",
    ),
    "unequal experts": (SEPARATE, UP + "(weight|scales|biases)$", cut(0, 200), UP + "weight .* is 200, not 256"),
    "unequal types": (["separate"], UP, np.float16, UP + r"weight is F16, where .*0\.up_proj.* is F32"),
    "a short router": (FORMS, r"\.gate\.|router", cut(0, 4), r"(gate|layer)\.weight .* expert count is 4, not 5"),
}  # fmt: skip


@pytest.fixture(autouse=True)
def nothing_is_read(request, monkeypatch):
    if "width_limit" not in request.node.name:
        monkeypatch.setattr("moejax.parallel.Partition.place", lambda *_: pytest.fail("a weight was read"))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("fault", "form"), [(fault, form) for fault in FAULTS for form in FAULTS[fault][0]])
def test_a_fault_is_named(tmp_path, family, fault, form):
    _, names, spoil, complaint = FAULTS[fault]

    def edit(tensors):
        for name in [name for name in tensors if re.search(names, name)]:
            if (spoilt := spoil(tensors.pop(name))) is not None:
                tensors[name] = spoilt

    with pytest.raises(moejax.CheckpointError, match=f"{tmp_path}.*{complaint}"):
        moejax.load(write_hugging_face(tmp_path, FAMILIES[family], edit=edit, **FORMS[form]))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("spare", ["{}5.up_proj.weight", "{}0.up_proj.bias", "{}0.up_proj.scales"])
def test_a_tensor_that_nothing_uses(tmp_path, family, spare):
    def add(tensors):
        first = next(name for name in tensors if name.endswith("experts.0.up_proj.weight"))
        tensors[spare.format(first.removesuffix("0.up_proj.weight"))] = tensors[first]

    with pytest.raises(moejax.CheckpointError, match=spare.format("experts.") + " has no place"):
        moejax.load(write_hugging_face(tmp_path, FAMILIES[family], layout="separate", edit=add))


@pytest.mark.parametrize("family", ["qwen3", "vl", "granite"])
@pytest.mark.parametrize(
    ("name", "shape", "complaint"),
    [
        ("ffn_up_exps", (5, 128, 128), "its width is 128, not 256"),
        ("ffn_down_exps", (4, 128, 256), "its expert count is 4, not 5"),
        ("ffn_gate_inp", (6, 128), "its expert count is 6, not 5"),
        ("ffn_gate_up_exps", (5, 256, 128), "its width is 256, not 512"),
    ],
)
def test_a_fault_in_gguf_is_named(tmp_path, family, name, shape, complaint):
    def edit(_, table):
        table[f"blk.0.{name}"] = shape, "Q8_0"

    with pytest.raises(moejax.CheckpointError, match=f"blk.0.{name}.weight has shape .*{complaint}"):
        moejax.load(write_gguf(tmp_path / "model.gguf", FAMILIES[family], edit=edit))


@pytest.mark.parametrize("family", [*FAMILIES, "dense"])
def test_the_fused_width_limit_holds_for_every_family(tmp_path, family):
    config = FAMILIES.get(family, VARIANTS["dense"] | TINY)
    write_hugging_face(tmp_path, config, **FORMS["mlx"])
    within, past = (moejax.load(tmp_path, fused_max_width=limit) for limit in (256, 255))
    np.testing.assert_allclose(within.logits([1, 2]), past.logits([1, 2]), atol=0.05)
    assert (within.expert_paths, within.kernels["experts"][:3]) == (["fused"], "cpu")
    assert past.expert_paths[0].endswith("is past fused_max_width, 255")
    assert "experts" not in past.kernels
