"""Steps of the user's own, runs that grow, and opening them again."""

import csv
import json
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest

import moejax
from moejax import MoejaxError, RunResults
from moejax.runs import metrics, running
from tests.support.tiny import TEXT, TINY

OWN = """
import numpy as np

def note(line):
    with open("calls.txt", "a") as file:
        print(line, file=file)

def narrow(lm, data, k):
    note(f"narrow {k}")
    return lm.route(k), {"k": np.int32(k)}

def measure(lm, data, x=0, seed=0):
    note(f"measure {x} {seed}")
    top_k = lm.model.routing.counts(lm.config)[0]
    return {"y": top_k * x + seed**2, "size": len(data["text"].read_text()), "history": "mine", "odd": np.nan}

def halve(lm, data):
    return lm.prune(0.5)

def unrepeatable(lm, data):
    note("unrepeatable")
    return lm.prune(0.5, seed=len(open("calls.txt").read()))

def wrong(lm, data):
    return 3
"""
NARROW, MEASURE = {"python": {"call": "own.py:narrow", "with": {"k": 3}}}, {"python": {"call": "own.py:measure"}}
X, SEED = "steps.1.python.with.x", "steps.1.python.with.seed"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (home := tmp_path / "project").mkdir()
    monkeypatch.chdir(home)
    Path("own.py").write_text(OWN)
    Path("text.txt").write_text(TEXT)


def run(steps=(NARROW, MEASURE), sweep=None, **more):
    model = {"init": {key: value for key, value in vars(TINY).items() if isinstance(value, int)}}
    return moejax.run({"model": model, "data": {"text": Path("text.txt")}, "steps": steps, "sweep": sweep} | more)


def calls():
    """Since it was last asked."""
    lines = (path := Path("calls.txt")).read_text().splitlines()
    path.write_text("")
    return lines


def test_a_function_gives_a_model_and_measures_and_is_called_once_for_all_the_points_that_share_it():
    results = run(sweep={X: np.arange(1, 3)})
    assert calls() == ["narrow 3", "measure 1 0", "measure 2 0"]
    own = {"1-python.y": 6, "1-python.size": len(TEXT), "1-python.history": "mine", "1-python.odd": None}
    assert results.rows[1] == {X: 2, "0-python.k": 3} | own
    assert RunResults.load(results.folder) == results
    assert moejax.run(results.folder / "config.yaml", [f"output={results.folder}"]) == results
    assert calls() == []
    Path("own.py").write_text(OWN + "# changed")
    with pytest.raises(MoejaxError, match=r"own\.py:narrow has changed"):
        run(sweep={X: [1, 2]})


@pytest.mark.parametrize("output", [{}, {"output": "out"}])
def test_a_sweep_grows_and_a_run_gets_more_steps_without_redoing_any(output):
    first = run(sweep={X: [1, 3]}, **output)
    calls()
    grown = run(sweep={X: [1, 2, 3], SEED: [0]}, steps=[NARROW, MEASURE], output="other")
    calls()
    wider = run(sweep={X: [3, 2, 1]}, **output)
    assert calls() == ["narrow 3", "measure 2 0"]
    assert wider.folder == first.folder
    assert [row["1-python.y"] for row in wider.rows[::-1]] == [row["1-python.y"] for row in grown.rows] == [3, 6, 9]

    last = {"python": {"call": "own.py:measure", "with": {"x": 10}}}
    longer = run([NARROW, MEASURE, last], {X: [3, 2, 1]}, **output)
    assert calls() == ["narrow 3", *["measure 10 0"] * 3]
    assert run(sweep={X: [1, 3]}, **output).rows == first.rows  # the first config still has its results
    assert calls() == []
    assert RunResults.load(first.folder).rows == longer.rows
    assert len(list(csv.DictReader((first.folder / "results.csv").open()))) == 3
    assert len((first.folder / "metrics.jsonl").read_text().splitlines()) == 7


def test_one_point_becomes_a_sweep_over_files_even_after_a_move(monkeypatch, tmp_path):
    Path("short.txt").write_text("short")
    first = run()
    run(sweep={"data.text": ["short.txt", "text.txt"]})
    monkeypatch.chdir(Path.cwd().rename(tmp_path / "moved"))
    calls()
    again = run(sweep={"data.text": ["text.txt", "short.txt"]})
    assert (again.folder, calls()) == (first.folder, [])
    assert [row["1-python.size"] for row in again.rows] == [len(TEXT), 5]


def test_a_grown_config_whose_data_has_changed_inherits_nothing():
    first = run(sweep={X: [1]})
    Path("text.txt").write_text("other")
    grown = run(sweep={X: [1, 2]})
    assert grown.folder != first.folder
    assert [row["1-python.size"] for row in grown.rows] == [5, 5]
    with pytest.raises(MoejaxError, match=r"text\.txt has changed"):
        run(sweep={X: [1, 2]}, output=str(first.folder))


@pytest.mark.parametrize("output", [{}, {"output": "out"}])
def test_a_mistake_in_an_added_step_can_be_mended(output):
    first = run([MEASURE], **output)
    with pytest.raises(MoejaxError, match="experts"):
        run([MEASURE, {"route": {"experts_per_token": 99}}], **output)
    Path("late.py").write_text("def step(lm, data): return {'a': 1 / 0}")
    steps = [MEASURE, {"route": {"experts_per_token": 3}}, {"python": {"call": "late.py:step"}}]
    with pytest.raises(ZeroDivisionError):
        run(steps, **output)
    Path("late.py").write_text("def step(lm, data): return {'a': 1 / 2}")
    mended = run(steps, **output)
    assert (mended.folder, mended.rows[0]["2-python.a"], calls()) == (first.folder, 0.5, ["measure 0 0"])


def test_a_function_that_gives_another_model_when_it_is_called_again_is_refused():
    steps = [{"python": {"call": "own.py:unrepeatable"}}, MEASURE]
    run(steps, {X: [1]})
    with pytest.raises(MoejaxError, match="differs in its weights"):
        run(steps, {X: [1, 2]})


def test_a_part_of_a_run_takes_no_step_on_inputs_that_the_folder_does_not_record():
    steps = [{"route": {"experts_per_token": 3}}, MEASURE]
    with pytest.raises(MoejaxError, match="experts"):
        run(steps, {"steps.route.experts_per_token": [99, 3]}, output="out")
    Path("text.txt").write_text("other")
    with pytest.raises(MoejaxError, match=r"text\.txt has changed"):
        run(steps, output="out")


def test_what_a_function_imports_from_beside_it_is_an_input_and_is_read_anew(monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    Path("outer.py").write_text("from inner_of_a_run import A\ndef step(lm, data): return {'a': A}")
    Path("inner_of_a_run.py").write_text("A = 1")
    steps = [{"python": {"call": "outer.py:step"}}]
    assert run(steps).rows == [{"python.a": 1}]
    Path("inner_of_a_run.py").write_text("A = 2")
    with pytest.raises(MoejaxError, match="has changed"):
        run(steps)
    assert run(steps, output="new").rows == [{"python.a": 2}]


def test_only_runs_that_differ_in_nothing_but_their_seeds_are_averaged():
    for seed, later in enumerate([[], [], ["route"]]):
        run([{"python": {"call": "own.py:measure", "with": {"seed": seed}}}, *later], output=f"seed{seed}")
    rows = RunResults.load("seed0", "seed1", "seed2").over_seeds().rows
    assert [(row["steps"], row["seeds"], row["python.y"]) for row in rows] == [
        ("python", 2, 0.5),
        ("python, route", 1, 4),
    ]
    texts = RunResults(Path(), ["seed"], [{"seed": seed, "generate.text": f"text {seed}"} for seed in (0, 1)])
    assert "text 1" in repr(texts)


def test_a_sweep_that_loses_points_as_it_gains_others_is_refused():
    run(sweep={X: [1, 2]}, output="out")
    with pytest.raises(MoejaxError, match="differs in its sweep"):
        run(sweep={X: [1, 3, 4]}, output="out")


@pytest.mark.slow
def test_a_training_is_lengthened_from_its_checkpoint_only_in_a_folder_that_is_named():
    def steps(count):
        training = {"data": "text", "steps": count, "sequence_length": 32, "schedule": "constant"}
        return [{"finetune": training}, {"evaluate": {"data": "text", "context": 32}}]

    first, fresh = run(steps(2)), run(steps(4))
    assert fresh.folder != first.folder
    before = {path: path.read_bytes() for path in first.folder.glob("*/result.json")}
    (row,) = run(steps(4), output=str(first.folder)).rows
    assert row == fresh.rows[0] | {"finetune.continues": "0-finetune"}
    assert {path: path.read_bytes() for path in before} == before
    old, new = (
        json.loads((first.folder / name / "result.json").read_text()) for name in ("0-finetune", "0-finetune-2")
    )
    assert new["history"][:2] == old["history"]  # with their seconds, so they were not taken again
    assert run(steps(5), output=str(first.folder)).rows[0]["finetune.continues"] == "0-finetune"
    with pytest.raises(MoejaxError, match=r"differs in steps\.0\.finetune\.steps"):
        run(steps(3), output=str(first.folder))


def test_seeds_are_averaged_with_their_standard_errors():
    results = run(sweep={X: [2, 1], SEED: [0, 1, 2]})
    error = statistics.stdev([0, 1, 4]) / 3**0.5
    first = results.over_seeds().rows[0]
    assert (first[X], first["seeds"], first["1-python.y"]) == (2, 3, pytest.approx(6 + 5 / 3))
    assert first["1-python.y_error"] == pytest.approx(error)
    assert "7.6667 +/- 1.2" in repr(results)
    panel = next(axes for axes in results.plot().axes if axes.get_title() == "1-python.y")
    assert (panel.get_xlabel(), panel.lines[0].get_xdata().tolist()) == ("x", [1, 2])
    assert np.ptp(panel.collections[0].get_segments()[0][:, 1]) == pytest.approx(2 * error)


def test_runs_are_compared_by_the_settings_in_which_they_differ():
    run(sweep={X: [1, 2]}, output="three")
    run([{"python": {"call": "own.py:narrow", "with": {"k": 1}}}, MEASURE], {X: [1, 2]}, output="one")
    shutil.rmtree("one/1-python-point1")
    both = RunResults.load("three", "one")
    assert both.swept == ["run", "steps.0.python.with.k", X]
    want = [("three", 3, 3), ("three", 3, 6), ("one", 1, 1), ("one", 1, None)]
    assert [(row["run"], row["steps.0.python.with.k"], row.get("1-python.y")) for row in both.rows] == want
    assert [text.get_text() for text in both.plot().axes[0].get_legend().texts] == ["k 3", "k 1"]


def test_what_a_sweep_writes_is_linear_in_its_points(monkeypatch):
    written = []
    for module in (metrics, running):
        monkeypatch.setattr(module, "write_text", lambda path, text: written.append(len(text)))
    monkeypatch.setattr(running, "_SHARE_FOR_THE_TABLE", 1e-12)
    results = run(sweep={X: range(40)})
    assert sum(written) < 2 * len(results._to_csv())


@pytest.mark.parametrize(
    ("steps", "complaint"),
    [
        ([{"python": {"call": "own.py:wrong"}}], "must return a model, a dict of measures, or both, not 3"),
        ([{"python": {"call": "own.py:mesure"}}], "did you mean 'measure'"),
        ([{"python": {"call": "own.py:measure", "wih": {}}}], "did you mean 'with'"),
        ([{"python": {"call": "__main__:absent"}}], "__main__"),
        ([{"python": {"call": print}}], "only plain data"),
        (
            [{"stats": {"data": "text"}}, {"python": {"call": "own.py:halve"}}, {"prune": {"fraction": 0.5}}],
            "stats step",
        ),
    ],
)
def test_mistakes(steps, complaint):
    with pytest.raises(MoejaxError, match=complaint):
        run(steps)
