import json

import numpy as np
import pytest

import moejax
from moejax.checkpoints.vocabulary import byte_tokenizer
from moejax.text import ChatTemplate
from moejax.training.data import Dataset
from moejax.training.records import read_records

TOKENIZER = byte_tokenizer()
CHAT = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "aébc", strict=True)]
LINES = [json.dumps({"messages": CHAT}, ensure_ascii=False), json.dumps({"text": "x\u2028y"}, ensure_ascii=False)]


def sequences(data, longest=128, count=1, tokenizer=TOKENIZER):
    """What is read, and what is scored."""
    batch = Dataset(read_records(data), lambda: tokenizer, 259, longest).batch(0, (1, count), None)
    rows = zip(*(array[0] for array in batch), strict=True)
    return [(tokenizer.decode(ids[:n]), tokenizer.decode(targets[targets >= 0])) for ids, targets, n in rows]


def test_texts_are_joined_cut_and_repeated():
    end = "<|endoftext|>"
    first = f"abc{end}", f"bc{end}d"
    assert sequences(["abc", {"text": "de"}], 4, 3) == [first, ("de", f"e{end}"), first]
    assert sequences([97, 98, 99]) == sequences(np.array([[97, 98, 99]])) == [("ab", "bc")]


def test_only_replies_are_scored():
    ((read, scored),) = sequences(CHAT)
    assert read == TOKENIZER.apply_chat_template(CHAT, add_generation_prompt=False)[:-1]
    assert scored == "é<|im_end|>c<|im_end|>"


def test_a_template_that_rewrites_earlier_turns_gives_a_sequence_for_each_reply(data_folder):
    tokenizer = byte_tokenizer()
    tokenizer._template = ChatTemplate((data_folder / "Qwen-Qwen3-0.6B.jinja").read_text())
    found = sequences(CHAT, count=2, tokenizer=tokenizer)
    assert [scored for _, scored in found] == [f"<think>\n\n</think>\n\n{reply}<|im_end|>" for reply in "éc"]
    assert found[1][0].startswith(tokenizer.apply_chat_template(CHAT[:3]))


def test_each_epoch_has_every_sequence_in_a_new_order():
    data = Dataset(read_records(list(range(11))), None, 259, 1)
    epochs = [data.batch(step, (2, 5), 3).ids.ravel().tolist() for step in (0, 1)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10))
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize(("name", "lines"), [("data.JSONL", LINES), ("data.txt", ["one", "twö"])])
def test_files_as_people_save_them_read_the_same(tmp_path, name, lines):
    (path := tmp_path / name).write_text("\n".join(lines))
    want, blank = sequences(path, count=2), "\r\n \r\n" if "JSONL" in name else "\r\n"
    path.write_bytes(f"\ufeff\r\n{blank.join(lines)}\r\n\r\n".encode())
    assert sequences(path, count=2) == want


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"', "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ('{"txt": "a"}', "a record is"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no reply from the assistant"),
        ('{"messages": [{"role": "user", "content": 1}, {"role": "assistant"}]}', "content must be text"),
        ("[1, 259]", "token id 259 is outside"),
        ("[1, 1e99]", "a record is"),
        (f"[1, {10**30}]", "a record is"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, line, message):
    (path := tmp_path / "data.jsonl").write_text(f"{LINES[0]}\n\n{line}\n")
    with pytest.raises(moejax.MoejaxError, match=f"data.jsonl, line 3.*{message}"):
        sequences(path)


def test_chats_that_are_cut_are_reported():
    with pytest.warns(UserWarning, match="1 chats are cut at 24 tokens"):
        assert sequences(CHAT, 24)[0][1] == "é<|im_end|>"
    with pytest.warns(UserWarning, match="cut"), pytest.raises(moejax.MoejaxError, match="within sequence_length"):
        sequences(CHAT, 8)
