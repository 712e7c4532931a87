"""A model reads text, renders chats and stops alike from a folder and from GGUF, whichever it came from."""

import json

import gguf
import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

import moejax
from moejax import CheckpointError
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.splitting import SPLITTING
from tests.support.folders import write_hugging_face
from tests.support.models import CONTROL_TOKENS, GRANITE, SMALL, write_gguf

ONE_LAYER = SMALL | {"num_hidden_layers": 1, "mlp_only_layers": [], "eos_token_id": [7, 9, 11, 258]}
TEXTS = ["cafe\u0301 caf\xe9", "a,  1", "<|im_start|><think>ab<|endoftext|>", ""]
CHAT, TOOLS = [{"role": "user", "content": "Hi"}], [{"type": "function", "function": {"name": "f"}}]
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
TEMPLATES = {
    "default": "\n{{ sep_token }}" + TURNS + "{{ eos_token }} \n",
    "tool_use": "{{ tools | tojson }}" + TURNS + "\n  ",
    "rag": "Unused",
}
PROMPTS = ["\n<|im_start|>user: Hi<|im_end|> ", json.dumps(TOOLS) + "user: Hi  "]


def make_bpe(nfc=True, gpt2=False, marked=None):
    vocabulary = {char: byte for byte, char in gguf.vocab.bytes_to_unicode().items()}
    vocabulary |= {token: 256 + n for n, token in enumerate([*CONTROL_TOKENS, "<think>", "ab", "ĠĠ"])}
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b"), ("Ġ", "Ġ")]))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(False) if gpt2 else SPLITTING["qwen2"].splitter()
    bpe.decoder, bpe.normalizer = tokenizers.decoders.ByteLevel(), normalizers.NFC() if nfc else None
    bpe.add_special_tokens(CONTROL_TOKENS)
    bpe.add_tokens(["<think>"])
    if marked:
        bpe.post_processor = processors.TemplateProcessing(marked, special_tokens=[("<|endoftext|>", 256)])
    return bpe


def make_folder(folder, bpe, config=ONE_LAYER, **settings):
    write_hugging_face(folder, config)
    bpe.save(str(folder / "tokenizer.json"))
    named = {"eos_token": "<|im_end|>", "bos_token": "<|endoftext|>", "sep_token": "<|im_start|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | settings))
    (folder / "additional_chat_templates").mkdir()
    for name, source in TEMPLATES.items():
        (
            folder / ("chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja")
        ).write_text(source)
    return folder


@pytest.mark.parametrize(
    ("bpe", "config"),
    [
        (make_bpe(), ONE_LAYER),
        (make_bpe(nfc=False, marked="<|endoftext|> $A"), ONE_LAYER),
        (make_bpe(nfc=False, gpt2=True), ONE_LAYER | GRANITE | {"moe_intermediate_size": 512}),
    ],
    ids=["qwen", "begun", "granite"],
)
def test_through_gguf_a_saved_folder_and_back(tmp_path, bpe, config):
    moejax.quantize(make_folder(tmp_path / "source", bpe, config), tmp_path / "first.gguf", "F32")
    moejax.load(tmp_path / "first.gguf").save(tmp_path / "second.gguf")
    moejax.load(tmp_path / "second.gguf").save(tmp_path / "saved")
    moejax.load(tmp_path / "saved").save(tmp_path / "exported", "safetensors")
    for name in ("source", "first.gguf", "second.gguf", "saved", "exported"):
        tokenizer = (checkpoint := open_checkpoint(tmp_path / name)).load_tokenizer()
        assert [tokenizer.encode(text) for text in TEXTS] == [bpe.encode(text).ids for text in TEXTS]
        assert [tokenizer.apply_chat_template(CHAT, tools) for tools in (None, TOOLS)] == PROMPTS
        assert tokenizer.decode([257, 259], skip_special=True) == "<think>"
        assert checkpoint.end_ids | tokenizer.end_ids == {7, 9, 11, 256, 258}
    written = json.loads((tmp_path / "exported/tokenizer_config.json").read_text())["chat_template"]
    assert {each["name"]: each["template"] for each in written} == TEMPLATES


def test_another_tools_gguf_of_qwen_normalises_as_qwens_folders_do(lm):
    assert lm.tokenizer.encode("e\u0301") == list("\xe9".encode())


def test_a_ggufs_name_and_licence_come_through_a_saved_folder(tmp_path):
    write_gguf(tmp_path / "first.gguf", SMALL, edit=lambda writer, _: writer.add_license("apache-2.0"))
    moejax.load(tmp_path / "first.gguf").save(tmp_path / "saved")
    assert open_checkpoint(tmp_path / "saved").metadata["general.license"].value == "apache-2.0"


@pytest.mark.parametrize(
    ("marked", "settings", "named"),
    [
        (None, {"split_special_tokens": True}, "split_special_tokens"),
        (None, {"add_prefix_space": True}, "add_prefix_space"),
        (None, {"add_bos_token": True}, "add_bos_token"),
        (None, {"add_eos_token": True}, "add_eos_token"),
        ("$A <|endoftext|>", {}, "post_processor"),
    ],
)
def test_a_folders_rule_that_cannot_be_honoured_is_named(tmp_path, marked, settings, named):
    with pytest.raises(CheckpointError, match=named):
        open_checkpoint(make_folder(tmp_path, make_bpe(marked=marked), **settings)).load_tokenizer()


@pytest.mark.parametrize("key", ["add_eos_token", "add_space_prefix", "remove_extra_whitespaces"])
def test_a_ggufs_rule_that_cannot_be_honoured_is_named(tmp_path, key):
    path = write_gguf(tmp_path / "m.gguf", SMALL, edit=lambda writer, _: writer.add_bool(f"tokenizer.ggml.{key}", True))
    with pytest.raises(CheckpointError, match=key):
        open_checkpoint(path).load_tokenizer()


def test_a_rule_that_gguf_cannot_hold_is_not_dropped(tmp_path):
    bpe = make_bpe()
    bpe.normalizer = normalizers.Lowercase()
    with pytest.raises(CheckpointError, match="GGUF cannot hold this tokenizer's normalizer"):
        moejax.quantize(make_folder(tmp_path / "source", bpe), tmp_path / "model.gguf", "F32")


def test_tokens_that_only_the_older_files_name(tmp_path):
    folder = make_folder(tmp_path, make_bpe(), additional_special_tokens=["<|b|>"])
    (folder / "added_tokens.json").write_text(json.dumps({"<|b|>": 263, "<a>": 262}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<|b|>"}}))
    tokenizer = open_checkpoint(folder).load_tokenizer()
    assert (tokenizer.encode("<a><|b|>"), tokenizer.eos_id) == ([262, 263], 263)
