"""Compiled programs are kept from one process to the next, and JAX's settings stay the user's."""

import os
import subprocess
import sys
import zlib

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

import moejax
from moejax import program_cache
from moejax.api import model_loader, starting
from moejax.decoder.programs import call_program
from tests.support.compiling import compilations

_START = """
import sys, jax, moejax
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))
jax.devices()
load, before = moejax.load, dict(jax.config.values)
lm = load(sys.argv[1])
reply = lm.generate([1, 2, 3], max_tokens=3, temperature=0)
assert dict(jax.config.values) == before
jax.jit(lambda x: 2 * x + 1)(1.0)
print(events.count("cache_misses"), events.count("cache_hits"), *reply.token_ids)
"""


@pytest.mark.slow
def test_a_second_start_compiles_nothing_and_a_kill_spoils_nothing(small_file, tmp_path):
    def start():
        own = {name: value for name, value in os.environ.items() if "CACHE" not in name}
        command, environment = [sys.executable, "-c", _START, small_file], own | {"XDG_CACHE_HOME": str(tmp_path)}
        done = subprocess.run(command, env=environment, check=True, capture_output=True, text=True)
        assert not done.stderr
        return list(map(int, done.stdout.split()))

    written, _, *tokens = start()
    entries = sorted((tmp_path / "moejax/programs").glob("*-cache"))
    assert len(entries) == written > 4
    assert not any("lambda" in entry.name for entry in entries)  # the user's own
    entries[0].write_bytes(entries[0].read_bytes()[:100])
    entries[1].write_bytes(b"")
    assert start() == [2, written - 2, *tokens]
    assert start() == [0, written, *tokens]


@pytest.fixture
def our_folder(tmp_path, monkeypatch):
    """As for a user who has named none."""
    before = jax.config.jax_compilation_cache_dir
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    jax.config.update("jax_compilation_cache_dir", None)
    reset_cache()
    yield tmp_path / "moejax/programs"
    jax.config.update("jax_compilation_cache_dir", before)
    reset_cache()


def test_a_folder_that_the_user_names_is_used_even_if_it_is_named_late(our_folder, tmp_path):
    call_program(lambda _, x: x + 1, None, np.ones(3))
    assert len(list(our_folder.glob("*-cache"))) == 1
    assert our_folder.stat().st_mode & 0o077 == 0
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "theirs"))
    call_program(lambda _, x: x + 2, None, np.ones(3))
    assert [len(list(folder.glob("*-cache"))) for folder in (our_folder, tmp_path / "theirs")] == [1, 1]


def test_a_full_disk_costs_only_a_warning(our_folder, monkeypatch):
    monkeypatch.setattr(program_cache, "_LEAST_FREE_BYTES", 1 << 60)
    with pytest.warns(UserWarning, match="its disk is nearly full"):
        assert call_program(lambda _, x: x + 3, None, np.ones(1)) == 4
    assert not list(our_folder.glob("*-cache"))


@pytest.mark.parametrize(("limit", "value"), [("MOST_FILES", 3), ("MOST_BYTES", 3500)])
def test_the_least_lately_used_go_first(tmp_path, monkeypatch, rng, limit, value):
    monkeypatch.setattr(program_cache, limit, value)
    (tmp_path / "tidied").touch()
    for number in range(6):
        (entry := tmp_path / f"{number}-cache").write_bytes(zlib.compress(rng.bytes(1000)))
        os.utime(entry, (100 if number == 0 else number, number))
    program_cache.tidy(tmp_path)
    assert sorted(entry.name for entry in tmp_path.glob("*-cache")) == ["0-cache", "4-cache", "5-cache"]


def test_the_programs_that_are_compiled_during_a_load_are_those_of_a_first_reply(lm, packed_file, monkeypatch):
    preparations = starting._preparations
    monkeypatch.setattr(model_loader, "_WORTH_OVERLAPPING", 0)
    monkeypatch.setattr(starting, "_preparations", lambda model: [prepare() for prepare in preparations(model)][:0])
    loaded, want = moejax.load(packed_file), lm.generate([1, 2, 3], max_tokens=3, seed=0)
    with compilations() as seen:
        assert loaded.generate([1, 2, 3], max_tokens=3, seed=0).token_ids == want.token_ids
    assert not seen
