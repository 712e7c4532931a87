"""Data that is read as the training goes."""

import gzip
import json
import os
import shutil
from collections import Counter
from itertools import takewhile
from pathlib import Path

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


@pytest.mark.parametrize("name", ["book.txt", "book.txt.gz"])
def test_a_long_text_is_cut_between_lines_and_ends_once(tmp_path, monkeypatch, name):
    for module in ("files", "records"):
        monkeypatch.setattr(f"moejax.data.{module}.PIECE", 60)
    text = "".join(f"Line {number}.\n" + "\n" * (number % 3) for number in range(200)) + "A long last line. " * 8
    content = f"\n\n{text}\n".replace("\n", "\r\n").encode()
    (path := tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    (found,) = epochs(streamed(path, shuffle=False, packing=False, sequence_length=256), 1)
    assert len(found) > 10
    assert [token for ids, targets in found for token in (ids[0], *targets)] == [
        *TOKENIZER.encode(text),
        *TOKENIZER._end_of_text,
    ]


def test_only_what_is_plainly_no_data_is_passed_over_and_links_are_followed(tmp_path):
    names = ["_0.jsonl", "licenses-0.jsonl", "linked/0.jsonl", "readmes/0.jsonl"]
    write(tmp_path / "elsewhere/0.jsonl", [])
    (tmp_path / "data").mkdir()
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    for name in [*names, "LICENSE", "_SUCCESS", ".cache/0.jsonl"]:
        write(tmp_path / "data" / name, [])
    assert [file.path for file in corpus.files_in([tmp_path / "data"])] == [tmp_path / "data" / name for name in names]


def test_many_small_files_still_fill_their_rows(tmp_path):
    for number in range(200):
        (tmp_path / f"{number}.txt").write_text("Ten bytes.")
    assert max(len(texts(step)) for step in steps_of(streamed(tmp_path, sequence_length=200), 2)) == 20


@pytest.mark.parametrize("few_bytes", [0, 1 << 26])
def test_an_edit_that_keeps_a_files_size_makes_other_data(tmp_path, monkeypatch, few_bytes):
    monkeypatch.setattr(corpus, "_FEW_BYTES", few_bytes)
    paths = [write(tmp_path / f"data/{number:02}.jsonl", records("a", 3)) for number in range(20)]
    os.utime(paths[1], (0, 0))
    before = streamed(tmp_path / "data").identity
    assert streamed(shutil.copytree(tmp_path / "data", tmp_path / "copy")).identity == before
    write(paths[1], records("b", 3))
    assert streamed(tmp_path / "data").identity != before


@pytest.mark.parametrize("held_out", ["b/0.jsonl", "b", "b/*.jsonl"])
def test_held_out_data_is_never_streamed(tmp_path, held_out):
    for name in "ab":
        write(tmp_path / f"{name}/0.jsonl", records(name, 3))
    with pytest.raises(moejax.MoejaxError, match="also among the files to train on"):
        moejax.finetune(moejax.init(TINY, tokenizer="bytes"), tmp_path, validation=tmp_path / held_out)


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
def test_a_bad_record_is_named_and_costs_no_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    moejax.init(TINY, tokenizer="bytes").save("model.gguf")
    Path("run.yaml").write_text(
        "model: {source: model.gguf}\ndata: {text: data}\n"
        "steps: [finetune: {data: text, steps: 14, batch_size: 4, sequence_length: 64, shuffle: false}]"
    )
    rows = records("a", 120)
    path = write(tmp_path / "data/a.jsonl", [*rows[:100], {"test": rows[100]["text"]}, *rows[101:]])
    with pytest.raises(moejax.MoejaxError, match=r"a\.jsonl, line 101: a record is.* Step \d+ is saved"):
        moejax.run("run.yaml")
    (folder,) = Path("runs").iterdir()
    assert (folder / f"0-finetune/checkpoints/step_{len((folder / 'metrics.jsonl').read_text().splitlines())}").exists()
    write(path, rows)
    with pytest.raises(moejax.MoejaxError, match="has changed since"):
        moejax.run("run.yaml")
    got = moejax.run("run.yaml", ["steps.finetune.allow_mismatch=true"])
    assert (got.folder, got.rows) == (folder, moejax.run("run.yaml", ["output=whole"]).rows)


@pytest.mark.parametrize(
    ("names", "given", "settings", "complaint"),
    [
        (["train-0.jsonl", "test-0.jsonl"], "", {}, "hold several splits"),
        (["part-0.jsonl", "held/valid.jsonl"], "", {}, "hold several splits"),
        (["a.jsonl"], "**.jsonl", {}, "must stand alone"),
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
