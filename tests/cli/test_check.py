import json

import pytest

from moejax.cli import main
from moejax.kernels import check
from moejax.kernels.check.cases import Shape
from moejax.kernels.matmul import cpu


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(check, "shape_for", lambda target: Shape(4, 2, 256, 256, 12, 128, 1))
    monkeypatch.setattr(check, "measure_limits", lambda target: check.Limits(1e12, 1e14))


@pytest.mark.parametrize(
    ("flags", "backend"),
    [
        ("--backend cpu", "cpu ("),
        pytest.param("--backend tpu --interpret", "tpu (interpreted)", marks=pytest.mark.exhaustive),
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
        assert row["nmse"] < 2e-4
        assert (row["share_of_limit"] is None) == ("interpret" in flags)


@pytest.mark.parametrize("fault", [1.1, float("nan")])
def test_a_mismatch_fails(small, capsys, monkeypatch, fault):
    working = cpu.run
    monkeypatch.setattr(cpu, "run", lambda *operands: [fault * result for result in working(*operands)])
    monkeypatch.setattr(check, "common_cases", lambda shape: [])
    with pytest.raises(SystemExit, match="1"):
        main(["check", "--backend", "cpu", "--types", "Q8_0"])
    printed = capsys.readouterr()
    assert printed.out.count("MISMATCH") == 4
    assert "such as dense_decode on Q8_0" in printed.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--types Q4_X", "'Q4_X' is not supported"), ("--interpret", "gpu, tpu"), ("--backend reference", "against")],
)
def test_mistakes(capsys, flags, message):
    with pytest.raises(SystemExit, match="1"):
        main(["check", *flags.split()])
    assert message in capsys.readouterr().err
