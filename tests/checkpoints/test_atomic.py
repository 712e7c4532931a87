"""Outputs appear whole and together, finished work is never deleted, and unfinished work is."""

import errno
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import moejax
from moejax.checkpoints.gguf.writer import GGUFOutput, typed
from moejax.checkpoints.output import locked, staging, write_text, writing_folder

TABLE = dict.fromkeys("abc", ("F32", (64,)))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def write_model(folder, value, split=256):
    """Three parts, and a companion."""

    def companion(staged):
        (path := staged / "mmproj-m.gguf").write_text(str(value))
        return [path]

    output = GGUFOutput(folder / "m.gguf", typed({"general.type": "model"}), TABLE, split)
    with output.opened(write_companions=companion, obsolete=output.other_splits()) as write:
        for name in TABLE:
            write(name, 0, np.full(64, value, np.float32))


def kept_path(error):
    return Path(re.search("It is kept as (.*)", str(error.value))[1])


def test_a_finished_folder_outlives_a_failed_rename_and_later_saves(tmp_path):
    def disturbed():
        with writing_folder(tmp_path / "out") as new:
            write_text(new / "weights", "hours of work")
            write_text(tmp_path / "out/.DS_Store", "meanwhile")

    with pytest.raises(moejax.CheckpointError, match="It is kept as") as error:
        disturbed()
    (tmp_path / "out/.DS_Store").unlink()
    with pytest.warns(UserWarning, match="holds finished work"), writing_folder(tmp_path / "out") as new:
        write_text(new / "weights", "other work")
    assert (kept_path(error) / "weights").read_text() == "hours of work"


@pytest.mark.parametrize("failing", range(8))
def test_files_that_belong_together_are_replaced_together(tmp_path, monkeypatch, failing):
    write_model(tmp_path, 1)
    old, replace, calls = contents(tmp_path), Path.replace, iter(range(100))

    def flaky(source, destination):
        if next(calls) == failing:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        first = tmp_path / "m-00001-of-00003.gguf"
        assert not first.exists() or contents(tmp_path) == old  # a kill here would leave no mixture that opens
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", flaky)
    with pytest.raises(moejax.CheckpointError, match="Input/output error") as error:
        write_model(tmp_path, 2)
    assert contents(tmp_path) == old
    new = contents(kept_path(error).parent)
    assert new.keys() == old.keys()
    assert all(new[name] != old[name] for name in old)


def test_no_part_of_an_older_output_stays(tmp_path):
    write_model(tmp_path, 1)
    write_model(tmp_path, 2, split=0)
    assert sorted(os.listdir(tmp_path)) == ["m.gguf", "mmproj-m.gguf"]
    write_model(tmp_path, 3, split=512)
    assert sorted(os.listdir(tmp_path)) == ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "mmproj-m.gguf"]


def test_a_second_writer_is_refused_and_spoils_nothing(tmp_path):
    with writing_folder(tmp_path / "out") as new:
        write_text(new / "weights", "the first's")
        with (
            pytest.raises(moejax.CheckpointError, match="another process is writing"),
            writing_folder(tmp_path / "out"),
        ):
            pass
        write_model(tmp_path, 1)  # which looks for leftovers beside it
    assert (tmp_path / "out/weights").read_text() == "the first's"
    with staging(tmp_path / "m.gguf"), pytest.raises(moejax.CheckpointError, match="another process is writing"):
        write_model(tmp_path, 2)


def test_a_file_system_without_locks_is_still_written(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr("fcntl.flock", unsupported)
    with locked(tmp_path):
        write_text(tmp_path / "a", "text")
    assert contents(tmp_path) == {"a": b"text"}


def test_what_a_killed_writer_left_is_cleared(tmp_path):
    killed = (
        "import os, pathlib; from moejax.checkpoints.output import staging\n"
        "with staging(pathlib.Path('out')) as a, staging(pathlib.Path('other.gguf')) as b:\n"
        "    (a.folder / 'half').touch(), (b.folder / 'half').touch(), os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", killed], cwd=tmp_path).returncode == -signal.SIGKILL
    assert len(list(tmp_path.rglob("half"))) == 2
    with writing_folder(tmp_path / "out") as new:
        write_text(new / "weights", "whole")
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "weights"]


@pytest.mark.parametrize("kind", [str, Path])
def test_an_address_never_becomes_a_folder(small, small_file, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    address, ids = kind("gs://bucket/run"), list(range(32))
    for call in (
        lambda: small.save(address),
        lambda: small.lora().save_adapter(address, "peft"),
        lambda: moejax.quantize(small_file, address, "Q8_0"),
        lambda: moejax.compare(small, small, ids, cache=address),
        lambda: moejax.load(small_file, adapter=address),
    ):
        with pytest.raises(moejax.CheckpointError, match="is a gs:// address"):
            call()
    assert not os.listdir(tmp_path)
