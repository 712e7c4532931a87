import json

import numpy as np
import pytest

import moejax
from moejax.checkpoints.vocabulary import byte_tokenizer
from moejax.data.records import read_records
from moejax.data.tokens import Tokenizing
from moejax.text import ChatTemplate
from moejax.training.data import Dataset

TOKENIZER = byte_tokenizer()
CHAT = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "aébc", strict=True)]
LINES = [json.dumps({"messages": CHAT}, ensure_ascii=False), json.dumps({"text": "x\u2028y"}, ensure_ascii=False)]


def sequences(data, longest=128, count=1, tokenizer=TOKENIZER):
    """What is read, and what is scored."""
    ((batch, targets),) = Dataset(read_records(data), Tokenizing(lambda: tokenizer, 259), longest, 128).batches(
        0, (1, count), None
    )
    rows = zip(batch.ids, targets, batch.stops, strict=True)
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
    data = Dataset(read_records(list(range(11))), Tokenizing(None, 259), 1, 128)
    epochs = [np.ravel([batch.ids for batch, _ in data.batches(step, (2, 5), 3)]).tolist() for step in (0, 1)]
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
        ('{"text": "a", "text": "b"}', "the key 'text' appears twice"),
        ('{"text": "a", "loss_mask": [0]}', "the key 'loss_mask' is not supported"),
        (json.dumps({"messages": CHAT, "completion": "z"}), "the key 'completion' is not supported"),
        (json.dumps({"messages": CHAT, "Tools": [{"name": "a"}]}), "did you mean 'tools'"),
        (json.dumps({"messages": [*CHAT[:3], CHAT[3] | {"role": "Assistant"}]}), "the role 'Assistant' is unknown"),
        (json.dumps({"messages": [CHAT[0], CHAT[1] | {"weight": 0.5}]}), "weight is 0 or 1"),
        (json.dumps({"messages": [CHAT[0], CHAT[1] | {"content": "a" * 128}]}), "too many for the model's context"),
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


def test_a_chat_is_learnt_whole_and_lengthens_only_its_own_step():
    assert sequences(CHAT, 8) == sequences(CHAT)
    data = Dataset(read_records([CHAT, list(range(33))]), Tokenizing(lambda: TOKENIZER, 259), 32, 2048)
    assert [data.batches(step, (1, 1), None)[0].batch.ids.shape[-1] for step in (0, 1)] == [64, 32]


def test_a_reply_of_weight_zero_is_read_and_not_learnt():
    assert sequences([CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]) == [(sequences(CHAT)[0][0], "c<|im_end|>")]


def test_a_rendered_chat_has_its_control_tokens():
    text = TOKENIZER.apply_chat_template(CHAT, add_generation_prompt=False)
    data = Dataset(read_records({"text": text}), Tokenizing(lambda: TOKENIZER, 259), 128, 128)
    assert np.bincount(data.batches(0, (1, 1), None)[0].batch.ids.ravel())[257:].tolist() == [4, 4]


def with_template(source):
    tokenizer = byte_tokenizer()
    tokenizer._template = ChatTemplate(source)
    return tokenizer


@pytest.mark.parametrize(
    ("keys", "start"),
    [
        ({"id": 7, "prompt": "a", "images": [], "tools": None}, "user"),
        ({"system": "S"}, "system:S\n"),
        ({"tools": [{"name": "clock"}]}, "clock"),
        ({"tools": '[{"name": "clock"}]'}, "clock"),
        ({"functions": [{"name": "clock"}]}, "clock"),
        ({"chat_template_kwargs": {"mood": "calm"}}, "calm"),
        ({"enable_thinking": False}, "False"),
    ],
)
def test_what_a_record_says_beside_its_messages_reaches_the_template(keys, start):
    tokenizer = with_template(
        "{{ mood }}{{ enable_thinking }}{% for tool in tools or [] %}{{ tool.name }}{% endfor %}"
        "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    assert sequences({"messages": CHAT} | keys, tokenizer=tokenizer)[0][0].startswith(start)


def test_a_prompt_and_its_reply_never_part_inside_a_token():
    tokenizer = with_template(
        "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{{ 'assistant\n<|im_start|>' if add_generation_prompt }}"
    )
    chat = [CHAT[0], {"role": "assistant", "content": ""}]
    data = Dataset(read_records(chat), Tokenizing(lambda: tokenizer, 259), 128, 128)
    targets = data.batches(0, (1, 1), None)[0].targets
    assert targets[targets >= 0].tolist() == [258]
