"""A stale answer of a peer would make the tests against it worthless."""

from tests.support.peer_cache import remembered


def test_a_peer_runs_again_only_if_something_that_it_reads_has_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEJAX_TEST_CACHE", str(tmp_path / "cache"))
    runs = []

    def ask(name, text, version="1", times=2):
        (home := tmp_path / name / "in").mkdir(parents=True)
        (home / "text").write_text(text)
        folder, file = tmp_path / name / "out", tmp_path / name / "file"

        def run():
            runs.append(name)
            folder.mkdir()
            for path in (folder / "result", file):
                path.write_text(text * times)
            return [len(text)]

        answer = remembered(version, {"source": str(home), "to": [folder, file], "times": times}, run)
        return answer, (folder / "result").read_text(), file.read_text()

    assert ask("first", "a") == ask("again", "a") == ask("newer", "a", version="2") == ([1], "aa", "aa")
    assert ask("changed", "b") == ([1], "bb", "bb")
    assert ask("asked otherwise", "a", times=1) == ([1], "a", "a")
    assert runs == ["first", "newer", "changed", "asked otherwise"]
