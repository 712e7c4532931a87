"""Quantizing with a text, on models whose rows are short, so that few searches are compiled."""

import json
import re
from pathlib import Path

import gguf
import jax
import numpy as np
import pytest

import moejax
from moejax import MoejaxError
from moejax.api.quantizing import calibration_pass
from moejax.checkpoints import open_checkpoint
from moejax.cli import main
from moejax.compress import calibrated
from moejax.compress.calibration import embedded, pass_layer
from moejax.compress.recipe import gguf_names
from moejax.compress.sensitivity import measure_costs
from moejax.data.tokens import equal_shares
from tests.support.models import SMALL, tensor_bytes, write_gguf

TEXT = "".join(np.random.default_rng(0).choice(list("etaoin shr"), 1024))
UNSEEN = "".join(np.random.default_rng(1).choice(list("etaoin shr"), 512))
UP = "blk.0.ffn_up_exps.weight"
MATRIX = re.compile(r"(_[qkv]|output|gate|up|down|exps)\.weight")
EXACT = {"token_embd.weight": "F32"}  # nothing can make up for its errors


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


@pytest.fixture(scope="module")
def plan(small_file):
    return {name: "IQ4_NL" for name in gguf_names(open_checkpoint(small_file)).values() if MATRIX.search(name)} | EXACT


@pytest.fixture(scope="module")
def compensated(small_file, plan, tmp_path_factory):
    moejax.quantize(
        small_file, path := tmp_path_factory.mktemp("compensated") / "out.gguf", types=plan, calibration=TEXT
    )
    return path


def divergence(path, base):
    return moejax.compare(moejax.load(path, backend="reference", dtype="float32"), base, UNSEEN).kl


def contents(path):
    return {tensor.name: (tensor.tensor_type.name, tensor.data.tobytes()) for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.slow
def test_compensation_beats_an_imatrix_on_unseen_text(small_file, small, plan, compensated, out):
    moejax.quantize(small_file, out, types=plan, imatrix=moejax.imatrix(small, TEXT))
    assert out.stat().st_size == pytest.approx(compensated.stat().st_size, abs=200)
    assert divergence(compensated, small) < 0.7 * divergence(out, small)
    assert [path.name for path in compensated.parent.iterdir()] == ["out.gguf"]


@pytest.mark.slow
def test_a_stopped_run_resumes_and_writes_the_same_file(small_file, plan, compensated, out, monkeypatch):
    passed = []

    def stop_once(walk, layer, *rest):
        passed.append(layer)
        if passed == [0, 1, 2]:
            raise KeyboardInterrupt
        return pass_layer(walk, layer, *rest)

    monkeypatch.setattr(calibrated, "pass_layer", stop_once)
    with pytest.raises(KeyboardInterrupt):
        moejax.quantize(small_file, out, types=plan, calibration=TEXT)
    assert not out.exists()
    report = moejax.quantize(small_file, out, types=plan, calibration=TEXT, threads=1)
    assert passed == [0, 1, 2, 2, None]
    assert out.read_bytes() == compensated.read_bytes()
    assert all(tensor.error > 0 for tensor in report.tensors if tensor.type == "IQ4_NL")
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.slow
def test_work_for_another_text_is_not_resumed(small_file, plan, compensated, out, monkeypatch):
    monkeypatch.setattr(calibrated, "pass_layer", lambda *given: 1 / 0 if given[1] else pass_layer(*given))
    with pytest.raises(ZeroDivisionError):
        moejax.quantize(small_file, out, types=plan, calibration=TEXT[::-1])
    monkeypatch.undo()
    moejax.quantize(small_file, out, types=plan, calibration=TEXT)
    assert out.read_bytes() == compensated.read_bytes()
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.slow
def test_variances_are_those_of_the_loaded_model_and_an_unvisited_expert_takes_its_layers(small_file, small):
    walk = calibration_pass(open_checkpoint(small_file), [ids := np.array([5, 9] * 8)], 512)
    found = {(roles[0], expert): each for roles, expert, each in pass_layer(walk, 0, walk.read(0), embedded(walk))}
    trace = small.trace(ids, record=["mlp_in"])
    x, chosen, weights = (np.asarray(trace[point, 0]) for point in ("mlp_in", "expert_ids", "expert_weights"))
    assert len(np.unique(chosen)) < 10
    for expert in range(10):
        squares = np.square(weights * (chosen == expert)).sum(axis=1)
        own, layer = (each / (each.mean() or 1) for each in (squares @ x**2, (x**2).sum(axis=0)))
        tokens = squares.sum() ** 2 / (np.square(squares).sum() or 1)
        mixed, feedback = (tokens * own + 512 * layer) / (tokens + 512), found["gate", expert]
        got = feedback.variance.reshape(-1, 32)[np.argsort(feedback.order.ravel())].ravel()[:96]
        np.testing.assert_allclose(got, mixed + (0.2 + 96 / 64) * (mixed + 1), rtol=1e-3)


@pytest.mark.exhaustive
def test_estimated_costs_follow_the_true_divergence(tmp_path, out):
    source = write_gguf(tmp_path / "dense.gguf", SMALL | {"model_type": "qwen3"}, "BF16")  # no routing to flip
    checkpoint, base = open_checkpoint(source), moejax.load(source, backend="reference", dtype="float32")
    rng, names = np.random.default_rng(0), gguf_names(checkpoint)
    options = {name: ["Q4_0", "Q8_0"] if len(t.shape) > 1 else ["F32"] for name, t in checkpoint.tensors.items()}
    costs = measure_costs(calibration_pass(checkpoint, [rng.integers(0, 256, 8192)], 8192), options)
    ids = rng.integers(0, 256, (8, 256))
    want = jax.nn.log_softmax(base.logits(ids))
    for name, compensated_share in {
        (0, "value"): 0.45,
        (1, "down"): 0.8,
        (2, "gate"): 0.55,
        (None, "head"): 0.55,
    }.items():
        moejax.quantize(source, out, "F32", tensor_types={f"^{names[name]}": "Q4_0"})
        got = jax.nn.log_softmax(moejax.load(out, backend="reference", dtype="float32").logits(ids))
        true = float((np.exp(want) * (want - got)).sum(axis=-1).mean())
        assert costs[name]["Q4_0"] / compensated_share == pytest.approx(true, rel=0.2), name


@pytest.mark.slow
def test_a_size_from_the_command_line_and_its_plan_again(small_file, tmp_path, out, capsys):
    (text := tmp_path / "text.txt").write_text(TEXT)
    saved, again, calibration = tmp_path / "plan.json", tmp_path / "again.gguf", ["--calibration", str(text)]
    pinned = ["--tensor-type", "blk.[12]|attn=Q8_0", "--tensor-type", "ffn_(gate|down)=IQ4_NL"]
    main(["quantize", str(small_file), str(out), "--size", "540kB", "--save-types", str(saved), *calibration, *pinned])
    assert 0.98 * 540_000 <= out.stat().st_size <= 540_000
    capsys.readouterr()
    main(["quantize", str(small_file), str(again), "--types", str(saved), *calibration, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["bytes"] == again.stat().st_size
    assert contents(again) == contents(out)
    assert {"format_version": 1} | {name: kind for name, (kind, _) in contents(out).items()} == json.loads(
        saved.read_text()
    )
    assert report["types"]["blk.0.attn_v.weight"] == "Q8_0"


@pytest.mark.exhaustive
def test_bytes_go_where_errors_cost_most(tmp_path, out):
    def source(name, shape, type_name):
        data = tensor_bytes(name, shape, type_name)
        return (data.view(np.float32) / 100).view(np.uint8) if name == "blk.2.ffn_down_exps" else data

    path = write_gguf(tmp_path / "model.gguf", SMALL, source=source)
    types = moejax.quantize(path, out, size="520kB", calibration=TEXT, dry_run=True).types
    assert (types["blk.2.ffn_up_exps.weight"], types["blk.0.attn_v.weight"]) == ("IQ4_NL", "Q8_0")
    assert not out.exists()


@pytest.mark.exhaustive
def test_a_hybrid_model(hybrid_file, hybrid, out, tmp_path):
    size = hybrid_file.stat().st_size // 4
    report = moejax.quantize(hybrid_file, out, size=size, calibration=TEXT, tensor_types=EXACT)
    moejax.quantize(hybrid_file, plain := tmp_path / "plain.gguf", types=report.types)
    assert divergence(out, hybrid) < 0.7 * divergence(plain, hybrid)


@pytest.mark.exhaustive
def test_a_step_of_a_run(small_file, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT[:512])
    (tmp_path / "b.txt").write_text(TEXT[512:])
    (config := tmp_path / "config.yaml").write_text(
        f"output: {tmp_path / 'run'}\nmodel: {{source: {small_file}}}\ndata: {{a: a.txt, b: b.txt}}\n"
        "steps:\n  - quantize: {size: 520kB, calibration: [a, b]}\n"
    )
    assert 0.98 * 520_000 <= moejax.run(config).rows[0]["quantize.bytes"] <= 520_000
    step, texts = tmp_path / "run/0-quantize", [TEXT[:512], TEXT[512:]]
    moejax.quantize(small_file, tmp_path / "want.gguf", types=step / "types.json", calibration=texts)
    assert contents(step / "model.gguf") == contents(tmp_path / "want.gguf")


def test_a_plan_writes_what_its_preset_writes(small_file, tmp_path, out):
    report = moejax.quantize(small_file, out, "Q8_0")
    edited = {name: kind.lower() for name, kind in report.types.items() if kind != "F32"}
    (path := tmp_path / "plan.json").write_text(json.dumps(edited, indent=1), encoding="utf-8-sig")
    moejax.quantize(small_file, tmp_path / "again.gguf", types=path)
    assert (tmp_path / "again.gguf").read_bytes() == out.read_bytes()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({UP: None}, f"the types lack {UP}"),
        ({"blk.0.ffn_up_exp.weight": "Q8_0"}, "blk.0.ffn_up_exp.weight"),
        ({UP: "Q4_K_M"}, f"for {UP}, the type 'Q4_K_M' is not supported"),
        ({UP: 4}, f"for {UP}, the type '4' is not supported"),
        ({UP: "Q4_K"}, "rows of 96 are not whole blocks"),
        ({"output_norm.weight": "Q8_0"}, "is always F32"),
        ({"format_version": 2}, "format_version"),
    ],
)
def test_a_spoiled_plan(small_file, plan, tmp_path, out, change, complaint):
    (path := tmp_path / "plan.json").write_text(
        json.dumps({key: kind for key, kind in (plan | change).items() if kind})
    )
    with pytest.raises(MoejaxError, match=rf"plan\.json.*{complaint}"):
        moejax.quantize(small_file, out, types=path)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({}, "exactly one of"),
        ({"preset": "Q8_0", "size": "1MB", "calibration": TEXT}, "exactly one of"),
        ({"size": "1MB"}, "a size needs calibration text"),
        ({"preset": "Q8_0", "calibration": TEXT, "imatrix": "imatrix.gguf"}, "give only one of them"),
        ({"preset": "Q8_0", "calibration": [TEXT, ""]}, "is empty"),
        ({"preset": "Q8_0", "calibration": []}, "is empty"),
        ({"preset": "Q8_0", "calibration": "too short"}, "has only 9 tokens"),
        ({"preset": "Q8_0", "calibration": __file__}, "for a file pass a pathlib.Path"),
        ({"preset": "Q8_0", "calibration": Path("absent.txt")}, "absent.txt"),
        ({"preset": "Q8_0", "calibration": [1, 300] * 20}, "token id 300 is outside"),
        ({"preset": "Q8_0", "calibration": TEXT, "calibration_tokens": 0}, "calibration_tokens must be"),
    ],
)
def test_bad_requests_leave_nothing(small_file, out, settings, complaint):
    with pytest.raises(MoejaxError, match=complaint):
        moejax.quantize(small_file, out, **settings)
    assert not list(out.parent.iterdir())


def test_a_plan_is_saved_over_nothing_but_a_plan(small_file, tmp_path, out, capsys):
    (notes := tmp_path / "config.json").write_text("{}")
    with pytest.raises(SystemExit):
        main(["quantize", str(small_file), str(out), "Q8_0", "--save-types", str(notes)])
    assert "is not a plan" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [notes]


def test_texts_get_equal_shares_from_all_their_length():
    long, longer, short = np.arange(1000), np.arange(10_000, 20_000), np.arange(-10, 0)
    taken = equal_shares([long, longer, short], 210, 20)
    assert len(taken) == len(set(taken)) == 210
    assert [np.isin(taken, text).sum() for text in (long, longer, short)] == [100, 100, 10]
    assert {0, 999, 10_000, 19_999} <= set(taken)
    assert (np.diff(taken[:200].reshape(10, 20)) == 1).all()
