import io
import json
import subprocess
import sys

import numpy as np
import pytest

import moejax
from moejax.cli import main
from moejax.cli.options import Reply
from moejax.text import Tokenizer
from tests.support.models import LOPSIDED, byte_vocabulary, tensor_values, write_gguf
from tests.support.numpy_model import forward, softmax
from tests.support.tiny import TINY, Gained

GREEDY = "--max-tokens", 6, "--temperature", 0
TEXT = "Packed weights stay packed, even for é.\n" * 3


@pytest.fixture
def run(capsys):
    def command(*arguments):
        main([str(argument) for argument in arguments])
        return capsys.readouterr()

    return command


def test_generate_prints_text_and_timings_apart(run, packed_file, lm):
    want = lm.generate([{"role": "user", "content": "-1 + 2?"}], max_tokens=6, temperature=0, enable_thinking=False)
    printed = run("generate", packed_file, "--prompt", "-1 + 2?", "--no-thinking", *GREEDY)
    assert printed.out == want.text + "\n"
    assert f"prefill: {len(want.prompt_ids)} tokens" in printed.err


def test_generate_as_json(run, packed_file, exact_lm):
    want = exact_lm.route(experts_per_token=1).generate("hi", max_tokens=6, temperature=0)
    flags = "--raw", "--json", "--backend", "reference", "--dtype", "float32", "--experts-per-token", 1
    got = json.loads(run("generate", packed_file, "--prompt", "hi", *flags, *GREEDY).out)
    assert (got["text"], got["token_ids"], got["finish_reason"]) == (want.text, want.token_ids, "length")
    assert got["kernels"] == {"attention": "reference", "experts": "reference", "matmul": "reference"}
    assert got["expert_paths"] == ["fused"] * 2
    assert min(got["prefill_tokens_per_second"], got["decode_tokens_per_second"]) > 0


@pytest.mark.slow
def test_generate_with_a_draft_model(run, small_file):
    asked = "generate", small_file, "--prompt", "hi", "--raw", *GREEDY, "--draft"
    plain, drafted = run(*asked, "none"), run(*asked, small_file)
    assert drafted.out == plain.out
    assert ("drafted tokens accepted" in drafted.err, "drafted" in plain.err) == (True, False)


def test_chat_remembers_until_cleared(run, packed_file, lm, monkeypatch):
    def answer(*turns):
        roles = ["user", "assistant", "user"]
        messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
        return lm.generate(messages, max_tokens=6, temperature=0, enable_thinking=True).text

    monkeypatch.setattr(sys, "stdin", io.StringIO("one\r\n\ntwo\n/clear\ntwo\n/exit\nunread\n"))
    want = [answer("one"), answer("one", answer("one"), "two"), answer("two")]
    assert run("chat", packed_file, "--thinking", *GREEDY).out == "".join(f"{text}\n" for text in want)


@pytest.mark.parametrize(("said", "kept"), [("Hm.\n</think>\n\nYes", "Yes"), ("Hm, cut off", "")])
def test_chat_forgets_reasoning_that_the_prompt_opened(run, data_folder, tmp_path, script, monkeypatch, said, kept):
    vocabulary = *byte_vocabulary(300), (data_folder / "Qwen3.5-4B.jinja").read_text()
    path, prompts = write_gguf(tmp_path / "model.gguf", mix="Q4_K_M", vocabulary=vocabulary), []
    encode = Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda *given, **how: prompts.append(given[1]) or encode(*given, **how))
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\ntwo\n"))
    script(said.encode())
    run("chat", path)
    assert prompts[-1].split("<|im_start|>")[2::2] == [f"assistant\n{kept}<|im_end|>\n", "assistant\n<think>\n"]


def test_inspect(run, packed_file):
    assert json.loads(run("inspect", packed_file, "--json").out)["config"]["expert_count"] == 10
    assert "Q4_K                13 tensors" in run("inspect", packed_file).out


def test_bench_runs_on_fast_kernels(run, packed_file):
    got = json.loads(
        run("bench", packed_file, "--prompt-tokens", 20, "--new-tokens", 3, "--depth", 9, "--runs", 3, "--json").out
    )
    assert got["decode_tokens_per_second"] == sorted(got["decode_runs"])[1] > 0
    assert got["prefill_tokens_per_second"] == sorted(got["prefill_runs"])[1] > 0
    assert "reference" not in str(got["kernels"])


@pytest.mark.parametrize("saved_as", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}], ids=["clean", "notepad"])
def test_perplexity_kl_and_top1_follow_their_definitions(run, packed_file, tmp_path, saved_as):
    (path := tmp_path / "text.txt").write_text(TEXT, **saved_as)
    chunks, values = np.array(list(TEXT.encode())[:90]).reshape(3, 30), tensor_values(LOPSIDED, "Q4_K_M")
    q, p = (np.concatenate([softmax(forward(LOPSIDED, values, row, k))[15:29] for row in chunks]) for k in (2, 3))
    losses = -np.log(q[np.arange(42), chunks[:, 16:].ravel()])
    flags = "--context", 30, "--chunks", 3, "--experts-per-token", 2, "--backend", "reference", "--dtype", "float32"
    got = json.loads(run("perplexity", packed_file, "--text", path, "--reference", packed_file, *flags, "--json").out)
    assert got["perplexity"] == pytest.approx(np.exp(losses.mean()), rel=1e-4)
    assert got["perplexity_error"] == pytest.approx(got["perplexity"] * losses.std() / 41**0.5, rel=1e-4)
    assert got["kl"] == pytest.approx((p * np.log(p / q)).sum(1).mean(), rel=1e-3)
    assert got["top1"] == pytest.approx(np.mean(p.argmax(1) == q.argmax(1)))


def test_a_swap_applies_to_the_reference_only_if_it_was_saved_with_one(run, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT)
    lm = moejax.init(TINY, tokenizer="bytes")
    lm.save(plain := tmp_path / "plain")
    lm.swap("mlp$", Gained).save(gained := tmp_path / "gained")
    flags = "--text", text, "--context", 32, "--swap", "mlp$=tests.support.tiny:Gained", "--json"
    got = json.loads(run("perplexity", gained, "--reference", plain, *flags).out)
    assert got["reference_perplexity"] == pytest.approx(moejax.compare(lm, None, text, context=32).perplexity)
    assert got["kl"] > 0
    assert json.loads(run("perplexity", gained, "--reference", gained, *flags).out)["kl"] == 0


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("generate --prompt hi", "either a MODEL or --which"),
        ("generate {model} --which 30b --prompt hi", "either a MODEL or --which"),
        ("generate {model}", "--prompt is missing\n"),
        ("generate {model} --prompt hi --draft lokup", "--draft takes auto, lookup"),
        ("generate absent.gguf --prompt hi", "absent.gguf"),
        ("generate {model} --prompt hi --experts-per-token 11", "with 10 experts"),
        ("generate {model} --prompt hi --context 8", "too many for the context of 8"),
        ("generate {model} --prompt hi --context 4096", "context must be a whole number from 1 to 2,048"),
        ("generate {model} --prompt hi --top-p 2", "top_p"),
        ("generate {model} --prompt hi --max-tokens many", "many"),
        ("generate {model} --prompt hi --template low", "as in reasoning_effort=low"),
        ("generate {model} --prompt hi --template enable_thinking=no", "true or false"),
        ("perplexity {model} --text absent.txt", "absent.txt: No such file"),
        ("perplexity {model} --text {model}", "not UTF-8"),
        ("perplexity {model} --text {text}", "too few for one chunk"),
        ("perplexity {model} --text {text} --context 16 --reference {other}", "vocabulary"),
        ("bench {model} --runs 0", "runs"),
        ("bench {model} --depth 2000", "too many for the context"),
    ],
)
def test_a_mistake_gets_one_line(run, capsys, packed_file, tmp_path, arguments, complaint):
    (text := tmp_path / "text.txt").write_text(TEXT)
    other = "{other}" in arguments and write_gguf(tmp_path / "other.gguf", LOPSIDED | {"vocab_size": 280}, "Q4_K_M")
    with pytest.raises(SystemExit) as caught:
        run(*(word.format(model=packed_file, text=text, other=other) for word in arguments.split()))
    printed = capsys.readouterr()
    assert caught.value.code
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert complaint in printed.err


def test_help_does_not_import_jax():
    code = "import sys, moejax.cli; moejax.cli.main(['generate', '--help']); sys.exit('jax' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert "--experts-per-token" in done.stdout


def test_template_variables_keep_their_types():
    flags = Reply(template=["effort=low", "keep=true", "think=False", "budget=3", 'name="3"', "sum=a=b"])
    want = {"effort": "low", "keep": True, "think": False, "budget": 3, "name": "3", "sum": "a=b"}
    assert json.dumps(flags.settings()) == json.dumps({"template": want})
