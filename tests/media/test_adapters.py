"""PEFT's `all-linear` adapts the encoders too."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import moejax
from tests.media.test_checkpoints import SEEN, encoded
from tests.support.multimodal import encoder_values, write_multimodal
from tests.support.weights import nmse

VALUES = encoder_values("vl")
MODULES = [
    name.removesuffix(".weight") for name in VALUES if name.endswith(("0.attn.qkv.weight", "r.linear_fc2.weight"))
]


def write_adapter(folder, lm, size, modules=MODULES):
    """Gives what it adds to each weight of the encoder. Its part for the text adds nothing."""
    shapes = {module: VALUES.get(f"{module}.weight", np.ones((4, 4))).shape for module in modules}
    shapes["model.language_model.layers.0.self_attn.v_proj"] = lm.tensors(r"0\.attn_v")["blk.0.attn_v.weight"].shape
    rng, tensors, added = np.random.default_rng(0), {}, {}
    for module, (rows, columns) in shapes.items():
        a, b = (
            np.float32(rng.normal(0, 0.3, (2, columns))),
            np.float32(rng.normal(0, size * (module in modules), (rows, 2))),
        )
        tensors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
        added[f"{module}.weight"] = 3 * b @ a
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return {name: added[name] for name in added if name in VALUES}


@pytest.mark.slow
def test_it_is_applied_and_saved_with_the_model(vl, vl_folder, tmp_path):
    added = write_adapter(tmp_path / "lora", vl, 0.1)
    assert len(added) == 2
    merged = write_multimodal(tmp_path / "merged", edit=lambda own: own.update({n: own[n] + added[n] for n in added}))
    want, lm = encoded(moejax.load(merged), SEEN), moejax.load(vl_folder, adapter=tmp_path / "lora")
    lm.save(tmp_path / "saved")
    assert nmse(encoded(vl, SEEN), want) > 1e-3
    assert max(nmse(encoded(each, SEEN), want) for each in (lm, moejax.load(tmp_path / "saved"))) < 1e-10
    with pytest.raises(moejax.MoejaxError, match="only `save` can keep it all"):
        lm.save_adapter(tmp_path / "lora.gguf")


def test_one_that_was_trained_on_text_alone_can_be_saved_again(vl, vl_folder, tmp_path):
    write_adapter(tmp_path / "lora", vl, 0)
    moejax.load(vl_folder, adapter=tmp_path / "lora").save_adapter(tmp_path / "lora.gguf")
    assert moejax.load(vl_folder, adapter=tmp_path / "lora.gguf").tensors("lora_").keys() == {
        f"blk.0.attn_v.weight.lora_{factor}" for factor in "ab"
    }


def test_an_update_for_no_layer_of_the_encoder_is_refused(vl, vl_folder, tmp_path):
    write_adapter(tmp_path / "lora", vl, 0.1, ["model.visual.blocks.99.attn.qkv"])
    with pytest.raises(moejax.CheckpointError, match=r"blocks\.99.* has no place"):
        moejax.load(vl_folder, adapter=tmp_path / "lora")
