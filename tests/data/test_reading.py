"""Data means the same to every function, and only what is used is read."""

import io
import json
from itertools import count
from pathlib import Path

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moejax
from moejax.api.quantizing import _with_a_share_each
from moejax.checkpoints import open_checkpoint
from moejax.data import files
from moejax.data.forms import Text, content_of, pair_of
from moejax.data.tokens import Tokenizing
from tests.support.models import LOPSIDED, write_gguf
from tests.support.qwen_vocabulary import qwen_vocabulary
from tests.support.tiny import TEXT, TINY

CHAT = [{"role": "user", "content": "Привет?"}, {"role": "assistant", "content": "Мир."}]
RENDERED = "<|im_start|>user\nПривет?<|im_end|>\n<|im_start|>assistant\nМир.<|im_end|>\n"
CHAT_IDS = [257, *"user\nПривет?".encode(), 258, 10, 257, *"assistant\nМир.".encode(), 258, 10]
RECORDS = [{"messages": CHAT}, {"text": RENDERED, "id": 2, "output": "Мир."}, {"text": ""}, {"text": "é\n"}]
IDS = [*CHAT_IDS, 256, *CHAT_IDS, 256, *"é\n".encode()]


@pytest.fixture(scope="module")
def tiny():
    return moejax.init(TINY, tokenizer="bytes")


def calibrated(lm, data, folder):
    return moejax.quantize(lm, folder / "out.gguf", "Q4_0", calibration=data).files[0].read_bytes()


@pytest.mark.parametrize(
    "measure",
    [
        lambda lm, data, _: moejax.compare(lm, None, data, context=32).perplexity,
        lambda lm, data, _: moejax.expert_stats(lm, data, context=32).load.tolist(),
        lambda lm, data, _: moejax.imatrix(lm, data, context=32).entries["blk.0.attn_q.weight"].sums.tolist(),
        pytest.param(calibrated, marks=pytest.mark.slow),
    ],
    ids=["compare", "expert_stats", "imatrix", "calibration"],
)
def test_records_are_the_same_tokens_to_every_function(tiny, tmp_path, measure):
    (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    assert measure(tiny, path, tmp_path) == measure(tiny, RECORDS, tmp_path) == measure(tiny, IDS, tmp_path)


def test_many_documents_are_one_data_set_to_calibrate_on():
    documents = [f"Document {number}." for number in range(100)]
    assert _with_a_share_each(documents, 32768) == [documents]
    assert _with_a_share_each(documents[:3], 32768) == documents[:3]


def test_statistics_take_each_chat_of_a_file_whole(tiny, tmp_path):
    (path := tmp_path / "chats.jsonl").write_text(2 * (json.dumps(RECORDS[0]) + "\n"))
    np.testing.assert_array_equal(moejax.expert_stats(tiny, path).load, 2 * tiny.trace(CHAT_IDS).loads)


def test_only_what_is_used_is_read(tiny, tmp_path):
    numbers = count()
    endless = ({"text": f"{number:31}"} for number in numbers)
    assert moejax.compare(tiny, None, endless, context=32, chunks=2).chunks == 2
    assert next(numbers) == 3
    (path := tmp_path / "long.txt").write_bytes(TEXT.encode() * 2000 + b"\xff")
    assert moejax.expert_stats(tiny, path, context=32, chunks=2).tokens == 64
    with pytest.raises(moejax.MoejaxError, match="not UTF-8"):
        moejax.expert_stats(tiny, path, context=512)


@pytest.fixture(scope="module")
def qwen(data_folder, tmp_path_factory):
    path, vocabulary = tmp_path_factory.mktemp("qwen") / "model.gguf", (*qwen_vocabulary(data_folder), "")
    return open_checkpoint(write_gguf(path, LOPSIDED, "Q4_K_M", vocabulary=vocabulary)).load_tokenizer()


WORDS = ["a", "The", "ing", "'s", "12", " ", "  ", "\n", "\n\n", ".", "_", "中文", "。", "，", "e\u0301", "<|im_end|>"]


@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=40).map("".join), st.integers(1, 12))
def test_a_text_in_pieces_has_the_tokens_of_the_whole(qwen, text, size):
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    found = Tokenizing(lambda: qwen, 1 << 20).of_content(Text(pieces))
    assert np.concatenate(list(found)).tolist() == qwen.encode(text)


@given(st.text("a\n", max_size=12))
def test_a_file_in_pieces_is_the_file(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "pieces.txt").write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "PIECE", 2)
        assert "".join(files.text_pieces(path)) == text.strip("\n")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("notes", "looks like the name of some data"),
        (["a text", "notes"], "looks like the name of some data"),
        ("data/absent.jsonl", "looks like the name of some data"),
        ("owner/data-set", "looks like the name of some data"),
        (["a text", "absent.jsonl"], "looks like the name of some data"),
        (io.StringIO('{"text": "a"}'), "is an open file"),
        (pandas.DataFrame({"text": [TEXT]}), "is a table"),
        ({"text": "Question", "completion": "Answer"}, "the key 'completion' is not supported"),
        ("hf://datasets/owner/name", "looks like the name of some data"),
        ({"messages": CHAT, "label": False}, "the key 'label' is not supported"),
        (Path("notes"), r"name it \*\.jsonl"),
        (Path("table.CSV"), "is a table"),
        (Path("az://bucket/text.txt"), "is a az:// address"),
        (Path("gs://bucket/text.txt"), "needs gcsfs"),  # which the tests hide
        ([], "too few|is empty|nothing to"),
    ],
)
def test_what_is_hardly_meant_as_prose_is_refused(tiny, tmp_path, monkeypatch, data, message):
    monkeypatch.chdir(tmp_path)
    Path("notes").write_text(json.dumps({"id": 1, "text": TEXT}))
    for call in (moejax.finetune, moejax.expert_stats, moejax.imatrix, lambda lm, data: moejax.compare(lm, None, data)):
        with pytest.raises(moejax.MoejaxError, match=message):
            call(tiny, data)


def test_one_recording_is_not_replayed_over_several_chunks(tiny):
    view = tiny.route(replay=tiny.trace(IDS))
    for call in (
        lambda: moejax.compare(view, None, IDS, context=32),
        lambda: moejax.compare(tiny, view, IDS, context=32),
        lambda: moejax.finetune(view, IDS, sequence_length=32),
    ):
        with pytest.raises(moejax.MoejaxError, match="replays the routing of one sequence"):
            call()


@pytest.mark.parametrize(
    ("read", "record"),
    [
        (content_of, {"prompt": np.array(CHAT), "completion": "a"}),
        (content_of, {"text": np.array(["a", "b"])}),
        (pair_of, {"prompt": np.array(CHAT), "chosen": "a", "rejected": "b"}),
    ],
)
def test_an_array_where_text_or_messages_belong_is_refused(read, record):
    with pytest.raises(moejax.MoejaxError, match=r"not .*array\("):
        read(record)
