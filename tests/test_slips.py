"""What newcomers type: it works, or is refused in words that name the cause."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

import moejax
from moejax import MoejaxError, cli

CONFIG = moejax.ModelConfig(
    vocabulary_size=259, hidden_size=32, layer_count=2, head_count=2, key_head_count=1, head_size=16,
    max_positions=64, expert_count=8, experts_per_token=2, expert_width=32, dense_layers=(0,), dense_width=32,
)  # fmt: skip
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def tiny():
    return moejax.init(CONFIG, tokenizer="bytes")


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    tiny.save(path := tmp_path_factory.mktemp("tiny") / "model")
    return path


def test_a_config_takes_numpys_numbers_and_lists():
    sizes = {name: np.int64(value) for name, value in asdict(CONFIG).items() if type(value) is int}
    given = replace(CONFIG, **sizes | {"dense_layers": [np.int32(0)]}, router=moejax.RouterConfig(groups=np.int64(1)))
    assert repr(given) == repr(CONFIG)


def test_generating_takes_numpys_numbers(tiny, saved):
    settings = {"max_tokens": 3, "seed": 1, "top_k": 5, "experts_per_token": 1}
    lm, given = moejax.load(saved, context=np.int64(64)), {name: np.int64(value) for name, value in settings.items()}
    want = tiny.generate("a", **settings).token_ids
    assert lm.generate("a", **given).token_ids == want
    assert lm.generate_batch(["a"] * 3, batch_size=np.int64(1), **given)[2].token_ids == want
    assert lm.tokenizer.decode(np.int64(104)) == lm.tokenizer.decode([104])


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda lm: replace(CONFIG, router={"scoring": "sigmoid"}), "router must be a moejax.RouterConfig"),
        (lambda lm: replace(CONFIG, yarn={"factor": 2}), "yarn must be a moejax.Yarn"),
        (lambda lm: moejax.init(asdict(CONFIG)), "config must be a moejax.ModelConfig"),
        (lambda lm: moejax.finetune(lm, "text", optimizer="adam"), "optimizer must be one of optax's"),
        (lambda lm: moejax.rounded("Q8_0", np.ones(32)), "the type .* is not supported"),
        (lambda lm: lm.tokenizer.encode(["a"]), "the text must be a str"),
        (lambda lm: lm.tokenizer.decode(np.ones((2, 2), int)), "one sequence of token ids"),
        (lambda lm: lm.edit("residual", lambda x: x), r"called as fn\(x, at\)"),
        (lambda lm: lm.edit("residual", lambda x, at: x, state=0), r"called as fn\(x, at, state\)"),
        (lambda lm: lm.generate(CHAT[0]), "a list of messages"),
        (lambda lm: lm.generate(Path("a.txt")), "a prompt is a str"),
        (lambda lm: lm.generate(["a", "b"]), "`generate_batch` takes a list"),
        (lambda lm: lm.generate_batch(CHAT), "`generate_batch` takes a list of those"),
        (lambda lm: lm.generate("a", experts_per_token=0), "from 1 to 8, not 0"),
    ],
)
def test_a_slip_is_named(tiny, slip, message):
    with pytest.raises(MoejaxError, match=message):
        slip(tiny)


def test_a_files_name_in_place_of_its_path_is_refused(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("words.txt").write_text("Far longer than its name is")
    with pytest.raises(MoejaxError, match=r"for a file pass a pathlib\.Path"):
        moejax.expert_stats(tiny, "words.txt")
    assert moejax.expert_stats(tiny, {"text": "words.txt"}).tokens == len("words.txt")


def test_a_fraction_that_prunes_nothing_gets_a_warning(tiny):
    with pytest.warns(UserWarning, match="rounds to none"):
        assert tiny.prune(0.01).config.expert_count == 8


def test_masked_experts_can_be_pruned_and_the_rest_saved(tiny, tmp_path):
    masked = tiny.route(mask=[(1, 3)])
    masked.prune([(1, 3)]).save(tmp_path / "pruned")
    np.testing.assert_allclose(moejax.load(tmp_path / "pruned").logits("abc"), masked.logits("abc"), atol=1e-6)


def test_an_adapter_for_a_pruned_model_says_so(tiny, saved, tmp_path):
    tiny.prune(0.25).lora().save_adapter(tmp_path / "lora.gguf")
    with pytest.raises(MoejaxError, match="another number of experts"):
        moejax.load(saved, adapter=tmp_path / "lora.gguf")


def test_a_missing_flag_is_called_missing(saved, capsys):
    with pytest.raises(SystemExit):
        cli.main(["perplexity", str(saved)])
    assert "--text is missing" in capsys.readouterr().err


def test_perplexity_takes_a_model_with_a_short_context(saved, tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("abcd" * 32)
    cli.main(["perplexity", str(saved), "--text", str(text)])
    assert "in 2 chunks" in capsys.readouterr().out
