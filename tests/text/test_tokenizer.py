import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moejax
from moejax import MoejaxError
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.gguf.vocabulary import tokenizer_as_gguf
from moejax.checkpoints.hugging_face.vocabulary import tokenizer_as_files, tokenizer_from_folder
from moejax.checkpoints.vocabulary import byte_tokenizer
from tests.support.chats import THAI
from tests.support.folders import write_hugging_face
from tests.support.models import DENSE, LOPSIDED, SMALL, TEMPLATE, byte_vocabulary, write_gguf
from tests.support.qwen_vocabulary import THAI_IDS, llama_cpp_cases, qwen_vocabulary


@pytest.fixture(scope="module")
def qwen(data_folder, tmp_path_factory):
    template = (data_folder / "Qwen-Qwen3-0.6B.jinja").read_text()
    path = tmp_path_factory.mktemp("qwen") / "model.gguf"
    return open_checkpoint(
        write_gguf(path, LOPSIDED, "Q4_K_M", vocabulary=(*qwen_vocabulary(data_folder), template))
    ).load_tokenizer()


def test_qwen_ids_equal_llama_cpps(qwen, data_folder):
    texts, ids = llama_cpp_cases(data_folder, "qwen2")
    assert len(texts) == 46
    assert [qwen.encode(text) for text in texts] == ids
    assert [qwen.decode(row) for row in ids] == texts


def test_qwen_added_tokens(qwen):
    assert qwen.encode("<|im_start|><think></think>") == [151644, 151667, 151668]
    assert qwen.encode("<think><|im_end|>", parse_special=False) == [151667, 27, 91, 318, 6213, 91, 29]
    assert qwen.decode([151644, 151667, 151900], skip_special=True) == "<think>"
    assert (qwen.end_ids, qwen._end_of_text) == ({151643, 151645}, [151643])


def test_a_gguf_normalises_as_qwens_own_tokenizer_does(qwen):
    assert qwen.encode("cafe\u0301") == qwen.encode("caf\u00e9") == [924, 58858]


def test_qwen3_splits_at_combining_marks(qwen):
    assert qwen.encode(THAI) == THAI_IDS["qwen2"]


def test_qwen_thinking_switch(qwen):
    hello, opening = [{"role": "user", "content": "Hi"}], "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert qwen.apply_chat_template(hello) == opening
    assert qwen.apply_chat_template(hello, enable_thinking=False) == opening + "<think>\n\n</think>\n\n"


@given(text=st.text())
def test_any_text_comes_back(lm, text):
    assert lm.tokenizer.decode(lm.tokenizer.encode(text)) == text


def test_bytes_merges_and_control_tokens(lm):
    assert lm.tokenizer.encode("é ab<|im_end|>") == [0xC3, 0xA9, 32, 260, 258]


def test_half_a_surrogate_pair_is_refused(lm):
    with pytest.raises(MoejaxError, match="not valid Unicode at character 1"):
        lm.tokenizer.encode("a\udcff")


def test_a_beginning_token_is_added_if_the_file_asks(tmp_path):
    def ask(writer, _):
        writer.add_bos_token_id(256)
        writer.add_add_bos_token(True)

    tokenizer = open_checkpoint(write_gguf(tmp_path / "model.gguf", mix="Q4_K_M", edit=ask)).load_tokenizer()
    assert (tokenizer.encode("x"), tokenizer.encode("x", add_bos=False)) == ([256, 120], [120])


def with_a_marked_letter(path, pre):
    """Token 261 is an x and the first byte of a combining mark, which only `qwen35` leaves in one word."""
    tokens, types, merges = byte_vocabulary(LOPSIDED["vocab_size"])
    tokens[261] = "x" + tokens[0xCC]
    vocabulary = tokens, types, [*merges, f"x {tokens[0xCC]}"], TEMPLATE, pre
    return open_checkpoint(write_gguf(path, mix="Q4_K_M", vocabulary=vocabulary))


def write_tokenizer(folder, tokenizer, **changes):
    text, settings = tokenizer_as_files(tokenizer)
    (folder / "tokenizer.json").write_text(text)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | changes))


@pytest.mark.parametrize(("pre", "ids"), [("qwen2", [120, 0xCC, 0x81]), ("qwen35", [261, 0x81])])
def test_splitting_survives_a_folder_and_a_gguf(tmp_path, pre, ids):
    checkpoint = with_a_marked_letter(tmp_path / "model.gguf", pre)
    write_tokenizer(tmp_path, original := checkpoint.load_tokenizer())
    copy = tokenizer_from_folder(tmp_path)
    assert original.encode("x\u0301") == copy.encode("x\u0301") == ids
    assert tokenizer_as_gguf(copy, checkpoint.config)["tokenizer.ggml.pre"] == pre


@pytest.mark.parametrize("older_files", [False, True])
@pytest.mark.parametrize(
    ("model_type", "class_", "joined"),
    [
        ("qwen3_5_moe", "Qwen2Tokenizer", True),
        ("qwen3_5_moe_text", "TokenizersBackend", True),
        ("qwen3_moe", "Qwen3_5Tokenizer", True),
        ("qwen3_next", "Qwen2Tokenizer", False),
    ],
)
def test_qwen35s_folders_split_its_way_whatever_their_files_say(tmp_path, model_type, class_, joined, older_files):
    tokenizer = with_a_marked_letter(tmp_path / "model.gguf", "qwen2").load_tokenizer()
    write_tokenizer(tmp_path, tokenizer, tokenizer_class=class_, pretokenize_regex=".+")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    if older_files:
        bpe = json.loads((tmp_path / "tokenizer.json").read_text())["model"]
        (tmp_path / "vocab.json").write_text(json.dumps(bpe["vocab"]))
        (tmp_path / "merges.txt").write_text("\n".join(map(" ".join, bpe["merges"])))
        (tmp_path / "tokenizer.json").unlink()
    assert (261 in tokenizer_from_folder(tmp_path).encode("x\u0301")) == joined


def test_either_end_token_stops_a_reply_though_a_checkpoint_names_one(lm, script, tmp_path):
    """As with Qwen3.5, the GGUF file names <|im_end|> and the folder <|endoftext|>."""
    folder = write_hugging_face(tmp_path, SMALL | DENSE | {"eos_token_id": 256, "num_hidden_layers": 1})
    write_tokenizer(folder, lm.tokenizer, eos_token=None)
    for model in (lm, moejax.load(folder)):
        for end in (256, 258):
            script([97, end, 98, 98])
            reply = model.generate("x", max_tokens=3)
            assert (reply.text, reply.finish_reason) == ("a", "stop")


@pytest.mark.parametrize("token_id", [-1, 2**32, 2**64])
def test_decoding_an_impossible_id_is_refused(token_id):
    with pytest.raises(MoejaxError, match=str(token_id)):
        byte_tokenizer().decode([token_id])
