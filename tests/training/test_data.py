import json
from itertools import pairwise

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moejax
from moejax.checkpoints.vocabulary import byte_tokenizer
from moejax.data.forms import Chat, pair_of, prompt_of
from moejax.data.tokens import Tokenizing
from moejax.text import ChatTemplate
from moejax.training.data import Dataset, Preferences, Reading, chosen_for
from moejax.training.settings import Training
from tests.support.chats import turn

TOKENIZER = byte_tokenizer()
CHAT = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "aébc", strict=True)]
SHAREGPT = [{"from": role, "value": text} for role, text in zip(["human", "gpt"] * 2, "aébc", strict=True)]
LINES = [json.dumps({"messages": CHAT}, ensure_ascii=False), json.dumps({"text": "x\u2028y"}, ensure_ascii=False)]
END = "<|endoftext|>"


def dataset(data, tokenizer=TOKENIZER, context=128, **settings):
    return Dataset.read(
        data, Reading(Tokenizing(lambda: tokenizer, 259), context), Training(**settings).with_defaults()
    )


def sequences(data, longest=128, tokenizer=TOKENIZER, packing=False):
    """What is read, and what is scored."""
    batches = dataset(data, tokenizer, sequence_length=longest, packing=packing).validation(None).batches
    rows = ((each.batch.ids[0, : each.batch.stops[0]], each.targets[each.targets >= 0]) for each in batches)
    return [(tokenizer.decode(read), tokenizer.decode(scored)) for read, scored in rows]


def test_texts_are_cut_each_by_itself_unless_they_are_to_be_joined():
    texts = ["abc", {"text": "de"}]
    assert sequences(texts, 2) == [("ab", "bc"), ("c", END), ("de", f"e{END}")]
    assert sequences(texts, 4, packing="joined") == [(f"abc{END}", f"bc{END}d"), ("de", f"e{END}")]
    assert sequences([97, 98, 99]) == sequences(np.array([[97, 98, 99]])) == [("ab", "bc")]


@pytest.mark.parametrize(
    ("record", "same_as"),
    [
        ({"conversations": SHAREGPT}, CHAT),
        (SHAREGPT, CHAT),
        ({"text": "", "conversations": SHAREGPT}, CHAT),
        ({"conversations": CHAT, "system": "S", "id": 3}, [turn("system", "S"), *CHAT]),
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]),
        ({"prompt": CHAT[:1], "completion": "é"}, CHAT[:2]),
        ({"prompt": "a", "completion": CHAT[1:2]}, CHAT[:2]),
        ({"prompt": "a", "completion": "é", "system": "S"}, [turn("system", "S"), *CHAT[:2]]),
        ({"instruction": "a", "input": "", "output": "é"}, CHAT[:2]),
        ({"instruction": "a", "input": "b", "output": "é"}, [turn("user", "a\n\nb"), CHAT[1]]),
        ({"input_ids": [0, 97, 98], "attention_mask": [0, 1, 1]}, [97, 98]),
        ({"messages": CHAT, "chosen": CHAT, "rejected": CHAT[:2]}, CHAT),
    ],
)
def test_the_forms_in_which_records_are_published(record, same_as):
    assert sequences([record]) == sequences([same_as])


def test_of_a_prompt_and_its_completion_only_the_second_is_scored():
    end = TOKENIZER.decode(TOKENIZER.eos_id)
    assert sequences({"prompt": "ab", "completion": "cd"}) == [("abcd", f"cd{end}")]
    assert sequences({"prompt": "ab", "completion": f"cd{END}"}) == [("abcd", f"cd{END}")]
    assert sequences({"input_ids": [97, 98, 99, 100], "labels": [97, -100, 99, -100], "text": "z"}) == [("abc", "c")]


def test_sharegpts_calls_and_their_results():
    call, tokenizer = (
        {"name": "clock", "arguments": {"zone": 1}},
        with_template(
            "{% for m in messages %}{{ m.role }}\n{{ m.content }}"
            "{{ m.tool_calls[0].function | tojson if m.tool_calls }}"
            "<|im_end|>{% endfor %}{{ 'assistant\n' if add_generation_prompt }}"
        ),
    )
    turns = [{"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "noon"}]
    ((read, scored),) = sequences([SHAREGPT[0], *turns, SHAREGPT[1]], tokenizer=tokenizer)
    assert scored == f"{json.dumps(call)}<|im_end|>é<|im_end|>"
    assert "tool\nnoon" in read


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": CHAT[:1], "chosen": CHAT[1:2], "rejected": CHAT[3:]},
        {"chosen": CHAT[:2], "rejected": [CHAT[0], CHAT[3]]},
        {"prompt": "a", "chosen": CHAT[:2], "rejected": [CHAT[0], CHAT[3]], "messages": CHAT[:2]},
        {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": SHAREGPT[3]},
        {"instruction": "a", "input": "", "chosen": "é", "rejected": "c"},
    ],
)
def test_the_forms_of_a_preference(record):
    assert pair_of(record) == (Chat(CHAT[:2], None, {}), Chat([CHAT[0], CHAT[3]], None, {}))


def test_a_prompt_that_is_only_implied_is_found_and_one_under_another_name_is_not_lost():
    assert pair_of({"chosen": "Q: 1 A: 2", "rejected": "Q: 1 A: 3"}) == (("Q: 1 A: ", "2"), ("Q: 1 A: ", "3"))
    with pytest.raises(moejax.MoejaxError, match="its 'question' would be left out"):
        pair_of({"question": "Which?", "chosen": "The one", "rejected": "The other"})


def test_both_replies_are_scored_from_where_their_tokens_part():
    """The end of this prompt is a token's beginning, which only the chosen completes."""
    pair = {"chosen": "a<|im_start|>", "rejected": "a<|im_s"}
    (batch,) = (
        Preferences.read(pair, Reading(Tokenizing(lambda: TOKENIZER, 259), 128), Training()).validation(None).batches
    )
    scored = [
        TOKENIZER.decode(batch.targets[(batch.values["sign"] == sign) & (batch.targets >= 0)]) for sign in (1, -1)
    ]
    assert [text.removesuffix(TOKENIZER.decode(TOKENIZER.eos_id)) for text in scored] == ["<|im_start|>", "<|im_s"]


def test_the_forms_of_a_prompt():
    assert prompt_of("ab") == prompt_of({"prompt": "ab", "answer": 3}) == "ab"
    assert prompt_of(CHAT[:1]) == prompt_of({"conversations": SHAREGPT[:1]}) == Chat(CHAT[:1], None, {})
    with pytest.raises(moejax.MoejaxError, match="has its reply already"):
        prompt_of({"messages": CHAT})


TOOLS = [[{"name": "clock", "zone": "UTC"}], [{"name": "map", "scale": 2}]]


@pytest.mark.parametrize("kind", ["dataset", "stream", "numpy", "parquet", "list", "indented", "lines"])
def test_tables_and_files_give_the_records_that_went_in(tmp_path, kind):
    """A table gives each tool the other's keys."""
    records = [{"messages": CHAT[:2], "tools": tools} for tools in TOOLS]
    tokenizer = with_template(
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}\n{{ m.content }}\n{% endfor %}"
        "{{ 'assistant\n' if add_generation_prompt }}"
    )
    table, path = datasets.Dataset.from_list(records), tmp_path / ("data.parquet" if kind == "parquet" else "data.json")
    texts = {"list": json.dumps(records), "indented": json.dumps(records, indent=2)}
    path.write_text("\ufeff" + texts.get(kind, "\n".join(map(json.dumps, records))))
    if kind == "parquet":
        table.to_parquet(path)
    tables = {"dataset": table, "stream": table.to_iterable_dataset(), "numpy": table.with_format("numpy")}
    assert sequences(tables.get(kind, path), tokenizer=tokenizer) == sequences(records, tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"text": "a"},\n{"txt": "a"}\n]', "a.json, record 2: a record is"),
        ("a.json", '[\n{"text": "a"},\n]', "a.json, line [23] is not JSON"),
        ("a.json", '[{"text": "a", "text": "b"}]', "a.json: the key 'text' appears twice"),
        ("a.parquet", "text,label", "cannot be read as Parquet"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(moejax.MoejaxError, match=message):
        sequences(tmp_path / name)


def test_a_data_sets_splits_are_not_taken_for_a_record():
    with pytest.raises(moejax.MoejaxError, match="has the splits train; pass one"):
        sequences(datasets.DatasetDict(train=datasets.Dataset.from_list([{"text": "a"}])))


@given(st.lists(st.integers(2, 200), min_size=1, max_size=30), st.integers(1, 100), st.booleans(), st.integers(1, 3))
def test_packing_keeps_every_record_whole_and_apart(sizes, length, shuffle, height):
    records = [{"input_ids": [id_] * size, "labels": [id_] * size} for id_, size in enumerate(sizes)]
    data, found = dataset(records, context=256, sequence_length=length, shuffle=shuffle, batch_size=height), []
    for batch, _, targets, *_ in data.validation(None).batches:
        assert batch.ids.shape[1] in data.lengths
        for ids, positions, stop, wanted in zip(
            batch.ids, np.asarray(batch.positions), batch.stops, targets, strict=True
        ):
            assert wanted[wanted >= 0].tolist() == ids[:stop].tolist()
            edges = [*np.flatnonzero(positions[:stop] == 0), stop]
            found += [ids[start:end].tolist() for start, end in pairwise(edges)]
    assert sorted(found) == [[id_] * (size - 1) for id_, size in enumerate(sizes)]


@pytest.mark.parametrize("count", [50, 1000])
def test_short_chats_leave_little_padding(count, rng):
    chats = [[turn("user", "a" * size), turn("assistant", "b" * 7)] for size in rng.integers(5, 120, count)]
    batches = [each.batch for each in dataset(chats, context=2048).validation(None).batches]
    assert sum(batch.stops.sum() for batch in batches) > 0.9 * sum(batch.ids.size for batch in batches)


def test_a_batch_for_a_loop_of_ones_own(small):
    records = [{"input_ids": [1, 2, 3], "labels": [1, -100, 3]}, [4, 5]]
    assert np.array(small.batch(records)).tolist() == [
        [[1, 2, 3], [4, 5, 0]],
        [[1, 1, 1], [1, 1, 0]],
        [[0, 0, 1], [0, 1, 0]],
    ]
    ids, segments, scored = small.batch(records, sequence_length=6)
    assert (ids.tolist(), segments.tolist()) == ([[1, 2, 3, 4, 5, 0]], [[1, 1, 1, 2, 2, 0]])
    assert ids[scored].tolist() == [3, 5]


def test_only_replies_are_scored():
    ((read, scored),) = sequences(CHAT)
    assert read == TOKENIZER.apply_chat_template(CHAT, add_generation_prompt=False)[:-1]
    assert scored == "é<|im_end|>c<|im_end|>"


def test_a_template_that_rewrites_earlier_turns_gives_a_sequence_for_each_reply(data_folder):
    tokenizer = byte_tokenizer()
    tokenizer._template = ChatTemplate((data_folder / "Qwen-Qwen3-0.6B.jinja").read_text())
    found = sequences(CHAT, tokenizer=tokenizer)
    assert [scored for _, scored in found] == [f"<think>\n\n</think>\n\n{reply}<|im_end|>" for reply in "éc"]
    assert found[1][0].startswith(tokenizer.apply_chat_template(CHAT[:3]))


def test_each_epoch_has_every_row_in_a_new_order_and_the_last_step_is_short():
    settings = Training(epochs=2, batch_size=2, accumulation=3, seed=3)
    steps = [chosen_for(number, 10, settings) for number in range(1, settings.step_count(10) + 1)]
    first, second = np.concatenate(steps).reshape(2, 10).tolist()
    assert list(map(len, steps)) == [6, 6, 6, 2]
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


@pytest.mark.parametrize(("name", "lines"), [("data.JSONL", LINES), ("data.txt", ["one", "twö"])])
def test_files_as_people_save_them_read_the_same(tmp_path, name, lines):
    (path := tmp_path / name).write_text("\n".join(lines))
    want, blank = sequences(path), "\r\n \r\n" if "JSONL" in name else "\r\n"
    path.write_bytes(f"\ufeff\r\n{blank.join(lines)}\r\n\r\n".encode())
    assert sequences(path) == want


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
        ('{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}', "label 1 is 2, and its token 1; .* not shifted"),
        ('{"input_ids": [1, 2, 3], "labels": [1, 2]}', "labels must be a list with a whole number for each"),
        ('{"prompt": "a", "chosen": "b", "rejected": "c"}', "which only `dpo` takes"),
        ('{"prompt": "a", "completion": "b", "label": false}', "the key 'label' is not supported"),
        ('{"prompt": "a", "completion": "b", "label": 0}', "the key 'label' is not supported"),
        ('{"prompt": "a", "input": "z", "completion": "b"}', "the key 'input' is not supported"),
        ('{"instruction": "a", "context": "z", "output": "b"}', "the key 'context' is not supported"),
        ('{"prompt": "a", "completion": 4}', "the completion must be text or a list of messages"),
        ('{"conversations": [{"from": "bot", "value": "a"}]}', "the role 'bot' is unknown"),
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
    batches = dataset([CHAT, list(range(33))], context=2048, sequence_length=32).validation(None).batches
    assert [each.batch.ids.shape[-1] for each in batches] == [64, 32]


def test_a_reply_of_weight_zero_is_read_and_not_learnt():
    assert sequences([CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]) == [(sequences(CHAT)[0][0], "c<|im_end|>")]


def test_a_rendered_chat_has_its_control_tokens():
    text = TOKENIZER.apply_chat_template(CHAT, add_generation_prompt=False)
    data = dataset({"text": text})
    assert np.bincount(data.validation(None).batches[0].batch.ids.ravel())[257:].tolist() == [4, 4]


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
    data = dataset(chat, tokenizer)
    targets = data.validation(None).batches[0].targets
    assert targets[targets >= 0].tolist() == [258]
