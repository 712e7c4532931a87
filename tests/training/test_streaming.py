"""Data that is read as the training goes."""

import gzip
import json
from collections import Counter
from itertools import takewhile

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import moejax
from moejax.checkpoints.vocabulary import byte_tokenizer
from moejax.data import corpus, files
from moejax.data.records import read_items
from moejax.data.tokens import Tokenizing
from moejax.training import streaming
from moejax.training.data import Dataset, Reading
from moejax.training.settings import Training
from tests.support.tiny import TINY

TOKENIZER = byte_tokenizer()


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """So that a few hundred records make many parts and windows."""
    monkeypatch.setattr(corpus, "_PART_BYTES", {".jsonl": 700, ".parquet": 2000})
    monkeypatch.setattr(corpus, "_TEXT_PART_BYTES", 100)
    monkeypatch.setattr(streaming, "_OPEN_PARTS", 4)
    monkeypatch.setattr(streaming, "_LEAST_WINDOW_TOKENS", 600)
    monkeypatch.setattr(streaming, "_LEAST_WINDOW_ROWS", 1)


def new_reading():
    return Reading(Tokenizing(lambda: TOKENIZER, 259), 256)


def records(name, count):
    return [{"text": f"{name} {number} é" + "." * (number % 23)} for number in range(count)]


def as_lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows).encode()


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=16)
    elif path.suffix == ".zst":
        with pyarrow.CompressedOutputStream(str(path), "zstd") as file:
            file.write(as_lines(rows))
    elif path.suffix == ".ndjson":  # as Notepad saves it
        path.write_bytes(b"\xef\xbb\xbf" + as_lines(rows, "\r\n\r\n").strip())
    else:
        content = json.dumps(rows, indent=1).encode() if path.suffix == ".json" else as_lines(rows)
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def streamed(given, **settings):
    return streaming.Streamed(
        moejax.Stream(given), new_reading, Training(**{"sequence_length": 64} | settings).with_defaults()
    )


def sequences(step):
    """Each as the tokens that are fed, and as those that are scored."""
    for examples in step.batches:
        batch, columns = examples.batch, examples.columns
        for row, stop in enumerate(batch.stops):
            targets = np.full(batch.ids.shape[1], -1)
            targets[slice(None) if columns is None else columns[row]] = examples.targets[row]
            firsts = np.zeros(stop, int) if batch.packing is None else batch.packing.firsts[row, :stop]
            for first in np.unique(firsts):
                own = np.flatnonzero(firsts == first)
                yield tuple(batch.ids[row, own].tolist()), tuple(targets[own].tolist())


def steps_of(source, count=10**6):
    return (source.step(number, None) for number in range(1, count + 1))


def epochs(source, count):
    found = [[] for _ in range(count)]
    for step in takewhile(lambda step: step.measures["epoch"] < count, steps_of(source)):
        found[step.measures["epoch"]] += sequences(step)
    return found


def texts(step):
    return [TOKENIZER.decode(ids) for ids, _ in sequences(step)]


@pytest.mark.parametrize("suffix", [".jsonl", ".ndjson", ".json", ".json.gz", ".jsonl.zst", ".parquet"])
def test_each_epoch_has_every_record_once_in_a_new_order(tmp_path, suffix):
    shards = [records(name, count) for name, count in zip("abcde", (150, 1, 40, 90, 7), strict=True)]
    for number, rows in enumerate(shards):
        write(tmp_path / f"part-{number}/data{suffix}", rows)
    (tmp_path / "README.md").write_text("No data.")
    first, second = epochs(streamed(tmp_path), 2)
    encoded = (TOKENIZER.encode(row["text"]) for rows in shards for row in rows)
    want = sorted((tuple(ids), (*ids[1:], *TOKENIZER._end_of_text)) for ids in encoded)
    assert sorted(first) == sorted(second) == want
    assert first != second
    assert [item.given for item in read_items(tmp_path)] == [row for rows in shards for row in rows]


def test_chats_are_scored_as_they_are_from_memory(tmp_path):
    chats = [[{"role": "user", "content": "?" * n}, {"role": "assistant", "content": f"It is {n}."}] for n in range(90)]
    path = write(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    held = Dataset.read(chats, new_reading(), Training(sequence_length=64).with_defaults()).validation(None)
    assert sorted(epochs(streamed(path), 1)[0]) == sorted(sequences(held))


def test_a_long_text_is_cut_between_lines_and_ends_once(tmp_path):
    text = "".join(f"Line {number}.\n" + "\n" * (number % 3) for number in range(200)).strip()
    (path := tmp_path / "book.txt").write_text(f"\n\n{text}\n", newline="\r\n")
    (found,) = epochs(streamed(path, shuffle=False, packing=False, sequence_length=256), 1)
    assert len(found) > 10
    assert [token for ids, targets in found for token in (ids[0], *targets)] == [
        *TOKENIZER.encode(text),
        *TOKENIZER._end_of_text,
    ]


def test_sources_fill_their_shares_of_the_rows(tmp_path):
    paths = [write(tmp_path / f"{name}.jsonl", records(name, count)) for name, count in [("a", 20), ("b", 500)]]
    source = streamed(dict(zip(paths, (0.75, 0.25), strict=True)), batch_size=4, packing=False)
    assert Counter(text[0] for step in steps_of(source, 50) for text in texts(step)) == {"a": 150, "b": 50}


@pytest.mark.parametrize("packing", [True, "joined"])
def test_it_resumes_at_the_same_record_after_any_step_and_with_any_batch(tmp_path, packing):
    mixture = {write(tmp_path / "a.jsonl", records("a", 100)): 2, write(tmp_path / "b.jsonl.gz", records("b", 60)): 1}
    source, want, positions = streamed(mixture, batch_size=3, packing=packing), [], []
    for step in steps_of(source, 45):
        want.append(texts(step))
        positions.append(json.dumps(source.position))
    assert step.measures["epoch"] >= 1
    for done in range(1, 44):
        (again := streamed(mixture, batch_size=6, packing=packing)).seek(json.loads(positions[done - 1]))
        assert texts(again.step(done + 1, None)) == want[done] + want[done + 1]


def test_a_larger_corpus_has_no_more_read_before_the_first_step(tmp_path, monkeypatch):
    read, lines_in = [], files._lines_in
    monkeypatch.setattr(files, "_lines_in", lambda *operands: read.append(operands[0]) or lines_in(*operands))
    for number in range(40):
        write(tmp_path / f"{number}.jsonl", records("a", 300))
    (source := streamed(tmp_path / "*.jsonl")).step(1, None)
    source.close()
    assert (
        0 < sum(path.parent == tmp_path for path in read) <= 2 * 4
    )  # this window's parts and the next one's, of some 600


@pytest.mark.slow
def test_a_bad_record_is_named_and_costs_no_step(tmp_path):
    rows, lm, seen = records("a", 120), moejax.init(TINY, tokenizer="bytes"), []
    path = write(tmp_path / "data/a.jsonl", [*rows[:100], {"test": rows[100]["text"]}, *rows[101:]])
    settings = {
        "steps": 14,
        "batch_size": 4,
        "sequence_length": 64,
        "shuffle": False,
        "checkpoint_dir": tmp_path / "run",
    }
    with pytest.raises(moejax.MoejaxError, match=r"a\.jsonl, line 101: a record is"):
        moejax.finetune(lm, path.parent, callback=seen.append, **settings)
    assert (tmp_path / f"run/step_{len(seen)}").exists()
    write(path, rows)
    with pytest.raises(moejax.CheckpointError, match="differs in its data"):
        moejax.finetune(lm, path.parent, **settings)
    got = moejax.finetune(lm, path.parent, allow_mismatch=True, **settings)
    assert got.history.losses == moejax.finetune(lm, path.parent, **settings | {"checkpoint_dir": False}).history.losses


@pytest.mark.parametrize(
    ("names", "given", "settings", "complaint"),
    [
        (["train-0.jsonl", "test-0.jsonl"], "", {}, "holds several splits"),
        (["a.jsonl", "b.parquet"], "", {}, r"several kinds \(.jsonl, .parquet\)"),
        (["a.jsonl"], "*.parquet", {}, "has 0 files"),
        (["a.jsonl"], "b.jsonl", {}, "b.jsonl: No such file"),
        (["a.jsonl"], "", {"epochs": 1}, "give steps and not epochs"),
        (["a.txt"], "", {}, "begins with a JSON record"),
    ],
)
def test_mistakes(tmp_path, names, given, settings, complaint):
    for name in names:
        write(tmp_path / name, records("a", 30))
    with pytest.raises(moejax.MoejaxError, match=complaint):
        streamed(tmp_path / given, **settings).step(1, None)


def test_files_with_nothing_in_them_or_cut_short_are_refused(tmp_path):
    with pytest.raises(moejax.MoejaxError, match="nothing to learn"):
        streamed(write(tmp_path / "empty.jsonl", [])).step(1, None)
    (cut := tmp_path / "cut.jsonl.gz").write_bytes(gzip.compress(as_lines(records("a", 50)))[:-20])
    with pytest.raises(moejax.MoejaxError, match=r"cut\.jsonl\.gz: Compressed file ended"):
        epochs(streamed(cut), 1)


@pytest.mark.parametrize("given", [{}, {"a": 0}, {"a": "1"}, [], 3, [{"text": "a"}]])
def test_a_stream_takes_names_and_weights(given):
    with pytest.raises(moejax.MoejaxError, match=r"stream|weight of a"):
        moejax.Stream(given)
