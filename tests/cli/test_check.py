import json
from dataclasses import replace

import pytest

from moejax.cli import main
from moejax.inference import report
from moejax.kernels.check import running
from moejax.kernels.check.suite import Shape
from moejax.kernels.matmul import cpu


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(running, "shape_for", lambda target: Shape(4, 2, 256, 256, 12, 128, 1))
    monkeypatch.setattr(running, "measure_limits", lambda target: running.Limits(1e12, 1e14))


@pytest.mark.parametrize(
    ("flags", "backend"),
    [
        ("--backend cpu", "cpu ("),
        pytest.param("--backend tpu --interpret", "tpu (interpreted)", marks=pytest.mark.exhaustive),
        pytest.param("--backend gpu --interpret", "gpu (interpreted)", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.slow
def test_every_kernel_is_reported(small, capsys, flags, backend):
    main(f"check {flags} --types q4_k --json".split())
    results = json.loads(capsys.readouterr().out)["results"]
    assert {"fused_decode", "input_gradient", "attention_prefill", "router_grouped"} < {
        row["kernel"] for row in results
    }
    for row in results:
        assert row["backend"].startswith(backend)
        assert row["nmse"] < 3e-4
        assert (row["share_of_limit"] is None) == ("interpret" in flags)


@pytest.mark.parametrize("fault", [1.1, float("nan")])
def test_a_mismatch_fails(small, capsys, monkeypatch, fault):
    working = cpu.run
    monkeypatch.setattr(cpu, "run", lambda *operands: [fault * result for result in working(*operands)])
    monkeypatch.setattr(running, "weightless_checks", lambda shape: [])
    with pytest.raises(SystemExit, match="1"):
        main(["check", "--backend", "cpu", "--types", "Q8_0"])
    printed = capsys.readouterr()
    assert printed.out.count("FAILED") == 4
    assert "such as indexed_product on Q8_0: it gives wrong values" in printed.err


@pytest.fixture
def small_model(small, monkeypatch):
    sizes = {"vocabulary_size": 512, "hidden_size": 256, "layer_count": 2, "expert_count": 8, "expert_width": 256}
    monkeypatch.setattr(report, "_CONFIG", replace(report._CONFIG, **sizes))
    monkeypatch.setattr(running, "weightless_checks", lambda shape: [])


@pytest.mark.slow
def test_a_report_grows_as_it_goes_and_survives_a_failure(small_model, tmp_path, monkeypatch, capsys):
    path, working, seen = tmp_path / "report.json", cpu.run, []

    def watching(target, x, weights, ids):
        seen.append(json.loads(path.read_text()))
        if seen[-1]["running"] == "grouped_product on Q6_K":
            raise NotImplementedError("no such instruction")
        return working(target, x, weights, ids)

    monkeypatch.setattr(cpu, "run", watching)
    with pytest.raises(SystemExit, match="1"):
        main(["check", "--types", "Q4_K,Q6_K,IQ4_XS", "--report", str(path)])
    assert "grouped_product on Q6_K: it does not compile (NotImplementedError: no such" in capsys.readouterr().err
    assert (seen[0]["running"], len(seen[0]["results"])) == ("indexed_product on Q4_K", 2)
    during_the_model = next(facts for facts in seen if facts["running"] == "the whole model")
    assert {row["type"] for row in during_the_model["results"]} == {"Q4_K", "Q6_K"}
    facts = json.loads(path.read_text())
    assert (facts["format_version"], facts["running"], facts["errors"], facts["skipped"]) == (1, None, {}, [])
    assert [row["passed"] for row in facts["results"]].count(False) == 1
    assert set(facts["expert_layer_microseconds"]["IQ4_XS"]) == {"1", "12"}
    assert facts["model"]["layers"] == 2
    assert min(value for key, value in facts["model"].items() if key.endswith("per_second")) > 0


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0, 1e9])
def test_a_report_tries_tile_sizes_if_there_is_time(small_model, tmp_path, monkeypatch, seconds):
    monkeypatch.setattr(report, "BUDGET_SECONDS", seconds)
    monkeypatch.setattr(running.Checker, "every_kernel", lambda *_: [])
    main(["check", "--backend", "tpu", "--interpret", "--types", "BF16", "--report", str(tmp_path / "report.json")])
    facts = json.loads((tmp_path / "report.json").read_text())
    tried = [(row["tiling"]["tokens"], row["tiling"]["streams"]) for row in facts["tilings"] if row["passed"]]
    assert (tried, len(facts["skipped"])) == (([(32, 2), (16, 1), (16, 4)] * 2, 0) if seconds else ([], 6))


def test_a_report_says_why_a_device_has_no_kernels(tmp_path):
    with pytest.raises(SystemExit, match="1"):
        main(["check", "--backend", "gpu", "--report", str(tmp_path / "report.json")])
    facts = json.loads((tmp_path / "report.json").read_text())
    assert (facts["device"], facts["errors"]) == (
        "cpu",
        {"backend": "backend 'gpu' cannot run: JAX finds no such device"},
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--types Q4_X", "'Q4_X' is not supported"),
        ("--interpret", "gpu, tpu"),
        ("--report /proc/report.json", "cannot write /proc/report.json"),
        ("--backend reference", "against"),
    ],
)
def test_mistakes(capsys, flags, message):
    with pytest.raises(SystemExit, match="1"):
        main(["check", *flags.split()])
    assert message in capsys.readouterr().err
