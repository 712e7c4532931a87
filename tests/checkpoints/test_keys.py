"""A key that changes the computation is honoured or refused by name, and those of published files load."""

import json
import re

import gguf
import pytest

import moejax
from moejax import CheckpointError
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.mmproj import read_mmproj
from tests.support import multimodal
from tests.support.folders import write_hugging_face
from tests.support.models import GRANITE, SMALL, write_gguf
from tests.support.multimodal import write_mmproj, write_multimodal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PLAIN = SMALL | {"num_hidden_layers": 1, "mlp_only_layers": []}


@pytest.fixture(scope="module")
def open_with(tmp_path_factory):
    folder = write_hugging_face(tmp_path_factory.mktemp("keys"), PLAIN)

    def opened(keys):
        (folder / "config.json").write_text(json.dumps(PLAIN | keys))
        return open_checkpoint(folder)

    return opened


def add_keys(writer, keys):
    for key, value in keys.items():
        writer.add_key_value(key.replace("ARCH", writer.arch), value, gguf.GGUFValueType.get_type(value))


def gguf_with(tmp_path, keys, config=PLAIN):
    return open_checkpoint(write_gguf(tmp_path / "model.gguf", config, edit=lambda writer, _: add_keys(writer, keys)))


@pytest.mark.parametrize(
    ("key", "value"),
    {
        "is_causal": False,
        "attention_bias": True,
        "use_qk_norm": False,
        "partial_rotary_factor": 0.5,
        "layer_types": ["sliding_attention"],
        "attention_chunk_size": 64,
        "attention_multiplier": 0.1,
        "logits_scaling": 6.0,
        "final_logit_softcapping": 30.0,
        "flash_attn_softcap": 30.0,
        "clip_qkv": 8.0,
        "swiglu_limit": 7.0,
        "topk_method": "sampled",
        "no_rope_layers": [1],
        "per_layer_config": {"0": {"num_experts_per_tok": 1}},
        "auto_map": {"AutoModelForCausalLM": "modeling.Mine"},
        "rope_scaling": {"factor": 4.0},
        "rope_parameters": {"rope_type": "default", "type": "yarn", "factor": 4.0},
    }.items(),
)
def test_a_key_of_a_config_that_cannot_be_honoured_is_named(open_with, key, value):
    with pytest.raises(CheckpointError, match=key):
        open_with({key: value})


def test_the_keys_that_publishers_add_change_nothing(open_with):
    added = {
        "_name_or_path": "a/b", "attention_bias": False, "attention_dropout": 0.1, "initializer_range": 0.02,
        "max_window_layers": 48, "sliding_window": 64, "use_sliding_window": False, "output_router_logits": True,
        "router_aux_loss_coef": 0.001, "torch_dtype": "bfloat16", "use_cache": True, "use_qk_norm": True,
        "qkv_bias": False, "shared_expert_intermediate_size": 0, "unsloth_fixed": True, "model_name": "b",
        "layer_types": ["full_attention"], "is_causal": True, "rope_scaling": None, "transformers_version": "4.51.0",
        "mlx_lm_extra_tensors": {"mtp_file": "a"}, "is_decoder": True, "router_aux_coef": 0.01, "freeze_router": True,
        "tensor_parallel_size": 2, "mtplx_mtp_contract": {"a": 1}, "optiq_vision": {"sidecar": "a"},
    }  # fmt: skip
    assert open_with(added).config == open_with({}).config
    with pytest.warns(UserWarning, match="does not know: flavour"):
        open_with({"flavour": 3})


def test_the_keys_that_tools_add_to_a_tokenizer_change_nothing(tmp_path):
    multimodal.write_tokenizer(write_hugging_face(tmp_path, PLAIN))
    want, path = open_checkpoint(tmp_path).load_tokenizer().encode("Hi a"), tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps({"fix_mistral_regex": True, "trust_remote_code": True}))
    assert open_checkpoint(tmp_path).load_tokenizer().encode("Hi a") == want


def test_yarn_in_each_spelling(open_with):
    older = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    added_by_hand = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e3}, "rope_scaling": older}
    assert open_with(added_by_hand).config.yarn == moejax.Yarn(4.0, 512)
    # DeepSeek's distilled Qwen3 undoes the usual amplitude so.
    undone = open_with({"rope_scaling": older | {"attn_factor": 0.8782488562869419}}).config.yarn
    assert undone.attention_factor == pytest.approx(1)


@pytest.mark.parametrize(
    ("key", "value"),
    {
        "ARCH.attention.causal": False,
        "ARCH.attention.sliding_window": 64,
        "ARCH.attention.clamp_kqv": 8.0,
        "ARCH.attention.scale": 0.1,
        "ARCH.final_logit_softcapping": 30.0,
        "ARCH.pooling_type": 3,
        "ARCH.rope.scale_linear": 2.0,
        "ARCH.rope.scaling.attn_factor": 2.0,
        "ARCH.never_heard_of": 1,
        "ARCH.use_qk_norm": False,
        "ARCH.rope.use_rope": False,
        "ARCH.attention.flash_softcap": 30.0,
        "prism.hadamard.version": 1,
        "prism.hadamard.weight_names": ["output.weight"],
    }.items(),
)
def test_a_key_of_a_gguf_that_cannot_be_honoured_is_named(tmp_path, key, value):
    with pytest.raises(CheckpointError, match=re.escape(key.replace("ARCH", "qwen3moe"))):
        gguf_with(tmp_path, {key: value})


def test_granite_without_rope_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"rope\.scaling\.finetuned"):
        gguf_with(tmp_path, {"ARCH.rope.scaling.finetuned": False}, PLAIN | GRANITE | {"moe_intermediate_size": 512})


def test_a_ggufs_notes_load_and_its_router_and_end_tokens_are_honoured(tmp_path):
    keys = {
        "ARCH.attention.causal": True, "ARCH.vocab_size": 300, "ARCH.expert_shared_feed_forward_length": 0,
        "general.quantized_by": "Unsloth", "quantize.imatrix.chunks_count": 9, "mradermacher.convert_type": "hf",
        "ARCH.expert_weights_scale": 2.5, "ARCH.expert_weights_norm": False, "tokenizer.ggml.eos_token_ids": [7, 9],
        "ARCH.attention.sliding_window": 0, "ARCH.final_logit_softcapping": 0.0, "ARCH.use_parallel_residual": False,
    }  # fmt: skip
    checkpoint = gguf_with(tmp_path, keys)
    assert checkpoint.config.router == moejax.RouterConfig(scale=2.5, renormalise=False)
    assert checkpoint.end_ids == {7, 9, 258}


@pytest.fixture(scope="module")
def vl_folder(tmp_path_factory):
    return write_multimodal(tmp_path_factory.mktemp("vl"))


@pytest.mark.parametrize(
    ("file", "table", "key", "value"),
    [
        ("config.json", None, "is_causal", False),
        ("config.json", None, "rope_scaling", {"rope_type": "yarn", "factor": 4.0}),
        ("config.json", "text_config", "mrope_interleaved", False),
        ("config.json", "vision_config", "window_size", 112),
        ("config.json", "vision_config", "rope_parameters", {"rope_theta": 100.0}),
        ("preprocessor_config.json", None, "rescale_factor", 1.0),
        ("preprocessor_config.json", None, "do_resize", False),
        ("preprocessor_config.json", None, "resample", 0),
    ],
)
def test_the_keys_around_an_encoder_are_judged_too(vl_folder, file, table, key, value):
    values = json.loads(before := (vl_folder / file).read_text())
    place = values[table] if table else values
    (place["rope_scaling"] if key == "mrope_interleaved" else place)[key] = value
    (vl_folder / file).write_text(json.dumps(values))
    try:
        with pytest.raises(CheckpointError, match=key):
            open_checkpoint(vl_folder).encoders.config("vision")
    finally:
        (vl_folder / file).write_text(before)


def test_an_mmprojs_keys(vl_folder, tmp_path, monkeypatch):
    def read(keys, usual=multimodal._add_keys):
        monkeypatch.setattr(multimodal, "_add_keys", lambda writer, omni: [usual(writer, omni), add_keys(writer, keys)])
        write_mmproj(tmp_path / "mmproj.gguf", vl_folder)
        return read_mmproj(tmp_path / "mmproj.gguf")

    limits = {"clip.vision.image_min_pixels": 8192, "clip.vision.image_max_pixels": 99999, "clip.use_gelu": True}
    assert read(limits).vision.image_pixels == (8192, 99999)
    with pytest.raises(CheckpointError, match=r"clip\.use_silu"):
        read({"clip.use_silu": True})


@pytest.mark.parametrize(
    ("repeats", "tower"),
    [(3, "model.language_model.visual."), (3, "model.visual."), (1, "model.language_model.visual.")],
)
def test_the_prefixes_that_transformers_5_4_saved(tmp_path, repeats, tower):
    def rename(tensors):
        for name in list(tensors):
            new = name.replace("language_model.", "language_model." * repeats).replace("model.visual.", tower)
            tensors[new] = tensors.pop(name)

    got = open_checkpoint(write_multimodal(tmp_path / "renamed", "3.5", rename))
    want = open_checkpoint(write_multimodal(tmp_path / "published", "3.5"))
    assert all((got.tensors[name].read() == tensor.read()).all() for name, tensor in want.tensors.items())
    assert all((got.encoders.floats(name) == want.encoders.floats(name)).all() for name in want.encoders.stored.tensors)
