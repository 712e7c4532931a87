import pytest
from hypothesis import given
from hypothesis import strategies as st

from moejax import MoejaxError
from moejax.checkpoints import open_checkpoint
from tests.support.models import LOPSIDED, write_gguf
from tests.support.qwen_vocabulary import llama_cpp_cases, qwen_vocabulary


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
    assert qwen.end_ids == {151643, 151645}


def test_a_gguf_does_not_normalise(qwen):
    assert qwen.encode("cafe\u0301") == [924, 1859, 53839]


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
