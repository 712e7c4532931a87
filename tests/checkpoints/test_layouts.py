"""The ways in which one model's weights are named, merged and transposed."""

import json

import gguf
import jax
import numpy as np
import pytest

import moejax
from moejax.checkpoints import open_checkpoint
from moejax.quant import dequantize
from tests.support.folders import LAYOUTS, write_hugging_face
from tests.support.models import LOPSIDED, OMNI, VARIANTS, VL, tensor_bytes, tensor_values, write_gguf
from tests.support.numpy_model import forward
from tests.support.weights import nmse

IDS = np.random.default_rng(1).integers(0, 300, 21)
ONE_LAYER = {"num_hidden_layers": 1}


def assert_holds(source, config, mix="F32"):
    tensors, values = open_checkpoint(source).tensors, tensor_values(config, mix)
    names = {role: f"ffn_{role}_exps" for role in ("gate", "up", "down")}
    for role, name in (names | {"query": "attn_q", "key": "attn_k", "value": "attn_v"}).items():
        np.testing.assert_array_equal(dequantize(tensors[0, role].read()), np.float32(values[f"blk.0.{name}"]))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [96, 128, 256], ids=["lopsided", "square gate_up", "square down"])
def test_every_expert_layout(tmp_path, layout, width):
    config = LOPSIDED | ONE_LAYER | {"moe_intermediate_size": width}
    assert_holds(write_hugging_face(tmp_path, config, layout=layout), config)


@pytest.mark.parametrize("variant", ["plain", "granite"])
def test_merged_tensors_in_gguf(tmp_path, variant):
    config = VARIANTS[variant] | ONE_LAYER
    merged = {
        "blk.0.attn_qkv": ["attn_q", "attn_k", "attn_v"],
        "blk.0.ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"],
    }
    plain = gguf.GGUFReader(write_gguf(tmp_path / "plain.gguf", config, "Q4_K"))
    apart = {tensor.name: tensor.data for tensor in plain.tensors}

    def merge(_, table):
        for name, parts in merged.items():
            shapes = [table.pop(f"blk.0.{part}")[0] for part in parts]
            table[name] = (*shapes[0][:-2], sum(shape[-2] for shape in shapes), 256), "Q4_K"

    def source(name, *rest):
        parts = [apart[f"blk.0.{part}.weight"] for part in merged.get(name, [])]
        return np.concatenate(parts, axis=-2) if parts else tensor_bytes(name, *rest)

    assert_holds(write_gguf(tmp_path / "merged.gguf", config, "Q4_K", edit=merge, source=source), config, "Q4_K")


def test_an_index_left_over_from_before_a_conversion(tmp_path):
    write_hugging_face(tmp_path, LOPSIDED | ONE_LAYER, shards=2)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("-of-00002", "-of-00013"))
    assert_holds(tmp_path, LOPSIDED | ONE_LAYER)


@pytest.mark.parametrize(
    ("config", "others", "said"),
    [
        (VL, ["model.visual.blocks.0.attn.qkv.weight", "model.visual.merger.norm.bias"], "visual"),
        (
            OMNI,
            [
                "thinker.visual.x",
                "thinker.audio_tower.x",
                "code2wav.x",
                "talker.model.layers.0.mlp.experts.77.up_proj.weight",
            ],
            "audio_tower, code2wav, talker, visual",
        ),
    ],
)
def test_parts_that_cannot_run_are_skipped_and_the_user_is_told_once(tmp_path, config, others, said):
    extra = {name: np.zeros((2, 2, 2, 2, 2), np.int64) for name in others}
    write_hugging_face(tmp_path, config, layout="transposed", edit=lambda tensors: tensors.update(extra))
    with pytest.warns(UserWarning, match=f"skipping {said} ") as caught:
        logits = moejax.load(tmp_path).logits(IDS)
    assert len(caught) == 1
    assert nmse(logits, forward(config, tensor_values(config), IDS)) < 1e-9


def test_a_wrong_tie_in_the_inner_config_does_not_hide_a_lost_head(tmp_path):
    write_hugging_face(tmp_path, VL | {"tie_word_embeddings": True})
    outer = json.loads((tmp_path / "config.json").read_text()) | {"tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    with pytest.raises(moejax.CheckpointError, match=r"lm_head\.weight is missing"):
        open_checkpoint(tmp_path)


def test_three_axes_of_positions_survive_gguf_and_saving(rng, tmp_path):
    moejax.load(write_gguf(tmp_path / "model.gguf", VL)).save(tmp_path / "saved")
    model, positions = moejax.load(tmp_path / "saved").model, rng.integers(0, 500, (3, 3, len(IDS)))
    run = jax.jit(lambda model, ids, positions: model(ids, positions=positions).logits)
    want = [forward(VL, tensor_values(VL), IDS, positions=positions[:, row]) for row in range(3)]
    assert nmse(run(model, IDS, positions[:, 0]), want[0]) < 1e-8
    assert nmse(run(model, np.tile(IDS, (3, 1)), positions), want) < 1e-8
    # For three sequences, three rows are one each.
    plain = forward(VL, tensor_values(VL), IDS, positions=positions[0, 1])
    assert nmse(run(model, np.tile(IDS, (3, 1)), positions[0])[1], plain) < 1e-8


def test_three_axes_need_a_model_that_has_them(lm):
    with pytest.raises(moejax.MoejaxError, match="M-RoPE"):
        lm.model([1, 2], positions=np.zeros((3, 2), int))


def test_a_speech_decoder_is_left_out_of_a_save_only_on_request(tmp_path):
    extra = {"talker.x": np.zeros(2, np.float32)}
    write_hugging_face(tmp_path / "omni", OMNI | ONE_LAYER, edit=lambda tensors: tensors.update(extra))
    with pytest.warns(UserWarning, match="skipping talker"):
        lm = moejax.load(tmp_path / "omni").lora()
    with pytest.raises(moejax.CheckpointError, match=r"speech decoder cannot be written.*speech=False"):
        lm.save(tmp_path / "saved")
    lm.save(tmp_path / "saved", speech=False)
    assert moejax.load(tmp_path / "saved").types == lm.types
