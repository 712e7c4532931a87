"""The draft head beside the published formula, in NumPy. Its weights are random, so it is seldom right."""

import numpy as np
import pytest

import moejax
from moejax import CheckpointError
from moejax.inference.drafts import HeadDrafter, from_model
from moejax.inference.kv_cache import KVCache
from moejax.inference.reply import Request
from tests.support.compiling import compilations
from tests.support.engines import GREEDY, answered
from tests.support.hybrid_folders import draft_tensors, write_hybrid_folder
from tests.support.hybrids import DENSE35, NEXT, QWEN35, TINY, hybrid_values
from tests.support.numpy_model import forward
from tests.support.weights import nmse

slow = pytest.mark.slow
SHORT = TINY | {"num_hidden_layers": 2, "num_experts": 4, "num_experts_per_tok": 2}
PROMPT = np.random.default_rng(0).integers(0, 256, 37).tolist()
ASKED = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


def write_with_head(folder, config, **changes):
    return write_hybrid_folder(folder, config, edit=lambda tensors: tensors.update(draft_tensors(config) | changes))


def norm(x, scale, config):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + config["rms_norm_eps"]) * (1 + scale)


def run(config, weights, ids, first_input=None):
    """The logits, and the output after the final norm."""
    residuals = []

    def edit(point, layer, x):
        if point == "residual":
            residuals.append(x)
        return first_input if (point, layer) == ("residual", 0) and first_input is not None else x

    logits = forward(config, weights, ids, edit=edit)
    return logits, norm(residuals[-1], weights["output_norm"], config)


def drafts_by_formula(config, text, count):
    """The logits of each drafted token: h' = norm(layer(fc([enorm(embed(x[t + 1])); hnorm(h[t])])))."""
    weights, head = hybrid_values(config), draft_tensors(config)
    one_layer = config | {"num_hidden_layers": 1, "full_attention_interval": 1}
    own = {name.replace("blk.1", "blk.0"): values for name, values in weights.items() if "blk.0" not in name}
    own["output_norm"] = head["mtp.norm.weight"]
    outputs, ids, found = run(config, weights, text[:-1])[1], text[1:], []
    for _ in range(count):
        embedded = norm(weights["token_embd"][ids], head["mtp.pre_fc_norm_embedding.weight"], config)
        both = np.concatenate([embedded, norm(outputs, head["mtp.pre_fc_norm_hidden.weight"], config)], -1)
        logits, own_outputs = run(one_layer, own, ids, both @ head["mtp.fc.weight"].T)
        found.append(logits[-1])
        outputs, ids = np.concatenate([outputs, own_outputs[-1:]]), [*ids, logits[-1].argmax()]
    return found


@pytest.fixture
def drafted(monkeypatch):
    """For each draft, of up to three tokens: the text before it, and the logits from which each token came."""
    drafts, logits, draft = [], [], HeadDrafter._draft

    class Watched(KVCache):
        def advance(self, rows, tokens):
            step = super().advance(rows, tokens)
            logits.append(np.asarray(step.logits)[len(rows) - 1])
            return step

    def noting(self, slots, lengths):
        first = len(logits) - 1
        tokens = draft(self, slots, lengths)
        drafts.append((slots[0].text.tolist(), logits[first:]))
        return tokens

    monkeypatch.setattr(from_model, "KVCache", Watched)
    monkeypatch.setattr(HeadDrafter, "_draft", noting)
    monkeypatch.setattr("moejax.inference.drafts.drafter.best_lengths", lambda chances, *_, **__: [len(chances[0][:3])])
    return drafts


def assert_drafts_by_formula(lm, config, drafted, tolerance=1e-9):
    assert lm.generate(PROMPT, draft="head", **ASKED).token_ids == lm.generate(PROMPT, draft=None, **ASKED).token_ids
    assert len(drafted) > 1
    for text, logits in drafted:
        assert max(map(nmse, logits, drafts_by_formula(config, text, len(logits)))) < tolerance
    assert len(drafted[0][1]) == 3


@pytest.mark.parametrize(
    ("config", "as_gguf"),
    [(QWEN35, False), *(pytest.param(each, True, marks=slow) for each in (QWEN35, NEXT, DENSE35))],
    ids=["3.5", "3.5-gguf", "next-gguf", "dense-gguf"],
)
def test_its_logits_are_the_formula_s(tmp_path, drafted, config, as_gguf):
    source = write_with_head(tmp_path / "source", config := config | SHORT)
    if as_gguf:
        moejax.load(source).save(source := tmp_path / "model.gguf")
    assert_drafts_by_formula(moejax.load(source), config, drafted)


@slow
def test_on_a_mesh(tmp_path, drafted):
    lm = moejax.load(write_with_head(tmp_path, QWEN35 | SHORT), mesh={"expert": 2})
    assert_drafts_by_formula(lm, QWEN35 | SHORT, drafted)


@slow
def test_it_drafts_in_batches_for_a_packed_and_pruned_model(tmp_path):
    lm = moejax.load(write_with_head(tmp_path, QWEN35 | SHORT), quantize="Q8_0").prune([(0, 0), (1, 3)])
    prompts = [PROMPT * 2, [*PROMPT * 2, 5], PROMPT[:3]]
    drafted, plain = (lm.generate_batch(prompts, batch_size=2, draft=draft, **ASKED) for draft in ("head", None))
    assert drafted[0].draft_tokens
    assert [each.token_ids for each in drafted] == [each.token_ids for each in plain]


@pytest.mark.exhaustive
def test_nothing_compiles_after_a_warm_up(tmp_path):
    engine = moejax.load(write_with_head(tmp_path, QWEN35 | SHORT))._session(draft="head").engine(1, 2048, True)
    engine.warm_up()
    with compilations() as compiled:
        (reply,) = answered(engine, Request(PROMPT * 30, 6, GREEDY, ignore_eos=True))
    assert (reply.draft_tokens > 0, compiled) == (True, [])


def test_a_head_that_does_not_fit_is_refused_only_when_it_is_asked_for(tmp_path):
    lm = moejax.load(write_with_head(tmp_path, QWEN35 | SHORT, **{"mtp.fc.weight": np.zeros((96, 96), np.float32)}))
    with pytest.raises(CheckpointError, match="the draft head does not fit the model"):
        lm.generate(PROMPT, draft="head")
