"""The one trained model that is small enough to test on."""

import json
import re
from pydoc_data.topics import topics

import numpy as np
import pytest
from safetensors import safe_open

import moejax
from moejax.checkpoints import open_checkpoint
from moejax.cli import main
from tests.support import granite, jobs, peers
from tests.support.chats import CHATS, TEXTS, assert_same_as_transformers
from tests.support.qwen_vocabulary import llama_cpp_cases
from tests.support.weights import GGUF_PY_TYPES, assert_decodes_bit_for_bit, nmse

pytestmark = [pytest.mark.granite, pytest.mark.peers]


@pytest.fixture(scope="module")
def q4_k_m(tmp_path_factory):
    path = granite.write_q4_k_m(tmp_path_factory.mktemp("granite") / "granite.gguf")
    yield path
    path.unlink()


@pytest.fixture
def perplexity(capsys):
    def measure(*arguments):
        main(["perplexity", *map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    return measure


@pytest.mark.parametrize("quantize_on_load", [False, True])
def test_it_answers_a_question_and_stops(q4_k_m, quantize_on_load):
    lm = moejax.load("granite", quantize="Q8_0") if quantize_on_load else moejax.load(q4_k_m)
    reply = lm.generate([{"role": "user", "content": "What is the capital of France?"}], temperature=0, max_tokens=200)
    assert "Paris" in reply.text
    assert reply.finish_reason == "stop"


@pytest.mark.exhaustive
def test_converted_to_4_bits_by_mlx_lm_it_still_answers(tmp_path):
    peers.mlx("convert", source=granite.download(), folder=tmp_path / "mlx")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = moejax.load(tmp_path / "mlx").generate(question, temperature=0, max_tokens=200)
    assert ("Paris" in reply.text, reply.finish_reason) == (True, "stop")


def test_logits_equal_transformers():
    lm = moejax.load(granite.download(), backend="reference", dtype="float32")
    ids = lm.tokenizer.encode(topics["assert"])[:40]
    want = peers.transformers("logits", folder=granite.download(), ids=ids)
    assert np.median(nmse(lm.logits(ids), want, -1)) < 1e-7  # in float32, transformers is up to 2e-9 from its float64


def test_prompts_and_ids_equal_transformers(q4_k_m):
    want = peers.transformers("tokenize", folder=granite.download(), texts=TEXTS, chats=CHATS)
    assert_same_as_transformers(open_checkpoint(granite.download()).load_tokenizer(), want, TEXTS)
    from_gguf = open_checkpoint(q4_k_m).load_tokenizer()
    assert [from_gguf.apply_chat_template(**chat) for chat in CHATS] == want["prompts"]


def test_prompt_ids_equal_llama_cpps(q4_k_m, tmp_path):
    tokenizer = open_checkpoint(q4_k_m).load_tokenizer()
    for chat in CHATS:
        (tmp_path / "prompt").write_text(prompt := tokenizer.apply_chat_template(**chat))
        printed = peers.llama_cpp("llama-tokenize", "-m", q4_k_m, "-f", tmp_path / "prompt", "--ids", "--no-escape")
        assert tokenizer.encode(prompt) == json.loads(printed.partition("\n")[0])


def test_ids_equal_llama_cpps(q4_k_m, data_folder):
    texts, ids = llama_cpp_cases(data_folder, "refact")
    tokenizer = open_checkpoint(q4_k_m).load_tokenizer()
    assert [tokenizer.encode(text) for text in texts] == ids


@pytest.mark.exhaustive
def test_perplexity_is_close_to_llama_cpps(q4_k_m, perplexity, tmp_path):
    (text := tmp_path / "text").write_text(re.sub(r"[^a-zA-Z.,]+", " ", topics["execmodel"]))
    printed = peers.llama_cpp("llama-perplexity", "-m", q4_k_m, "-f", text, "-c", 256, "--chunks", 4)
    want = float(re.search(r"Final estimate: PPL = ([\d.]+)", printed)[1])
    assert perplexity(q4_k_m, "--text", text, "--context", 256, "--chunks", 4)["perplexity"] == pytest.approx(
        want, rel=0.03
    )


def test_perplexity_on_wikitext(q4_k_m, perplexity, data_folder):
    got = perplexity(q4_k_m, "--text", data_folder / "wiki.test.txt", "--chunks", 4, "--reference", granite.download())
    assert got["perplexity"] == pytest.approx(8.92, rel=0.01)  # midway between llama.cpp and transformers on this file
    assert got["reference_perplexity"] == pytest.approx(8.618, abs=0.001)  # transformers in float32
    assert got["kl"] < 0.072


@pytest.mark.exhaustive
def test_two_processes_give_the_same_tokens_and_each_loads_its_share(q4_k_m, tmp_path):
    command = "generate", q4_k_m, "--prompt", "What is the capital of France?", "--temperature", 0, "--max-tokens", 8
    (alone, (whole,)), (together, peaks) = (jobs.run_measured(tmp_path, count, *command, "--json") for count in (1, 2))
    assert "Paris" in json.loads(alone)["text"]
    assert json.loads(together)["token_ids"] == json.loads(alone)["token_ids"]
    assert max(peaks) < whole - 0.3 * q4_k_m.stat().st_size


def test_a_placement_from_one_text_balances_another(q4_k_m):
    lm = moejax.load(q4_k_m)
    measured, unseen = (lm.trace(lm.tokenizer.encode(topics[name])[:2048]).loads for name in ("types", "compound"))

    def imbalance(placement):
        totals = np.array([np.bincount(homes, loads) for homes, loads in zip(placement, unseen, strict=True)])
        return np.mean(totals.max(axis=1) / totals.mean(axis=1))

    contiguous, balanced = imbalance([np.arange(32) // 4] * 24), imbalance(moejax.balance_experts(measured, 8))
    assert contiguous > 1.4
    assert balanced < 1.25


@pytest.mark.parametrize("name", GGUF_PY_TYPES)
def test_real_blocks_from_ggmls_quantizer_decode_bit_for_bit(name):
    with safe_open(granite.download() / "model.safetensors", "numpy") as tensors:
        rows = tensors.get_slice("model.layers.5.block_sparse_moe.input_linear.weight")[4, :64]
    assert_decodes_bit_for_bit(peers.ggml_quantize(np.float32(rows), name), name)


@pytest.mark.exhaustive
def test_steering_and_pruning_give_the_perplexities_of_transformers(q4_k_m, data_folder):
    """Those were measured on the same weights, decoded."""
    lm, floats = (moejax.load(path, backend="reference") for path in (q4_k_m, granite.download()))
    text, stats = data_folder / "wiki.test.txt", moejax.expert_stats(lm, data_folder / "wiki.valid.txt", chunks=4)
    views = [lm.route(6), lm.route(4), lm.prune(stats.lowest("reap", 0.25)), lm.route(zero=[(5, 4)])]
    *found, zeroed = (moejax.compare(view, None, text, chunks=4).perplexity for view in views)
    found.append(moejax.compare(lm, floats, text, chunks=4, replay=True).perplexity)
    print(found, zeroed, stats, sep="\n")
    assert found == pytest.approx([9.78, 16.18, 12.62, 8.877], rel=0.03)
    assert zeroed > 100


@pytest.mark.exhaustive
def test_dpo_starts_at_log_2_and_grpos_ratios_are_exactly_1(q4_k_m):
    lm, question = moejax.load(q4_k_m), [{"role": "user", "content": "Name a prime."}]
    pairs = [{"prompt": question, "chosen": "Seven.", "rejected": "Nine is a prime."}] * 2
    assert moejax.dpo(lm, pairs, steps=1).history.losses == [float(np.float32(np.log(2)))]
    history = moejax.grpo(lm, [question], lambda _, reply: len(reply.text), 4, 16, steps=2, accumulation=1).history
    assert [(row["ratio_gap"], row["tied_groups"]) for row in history.rows] == [(0, 0), (0, 0)]


@pytest.mark.exhaustive
def test_lora_lowers_the_held_out_loss_here_and_in_llama_cpp(q4_k_m, data_folder, tmp_path):
    lm, train, test = moejax.load(q4_k_m), data_folder / "wiki.valid.txt", (data_folder / "wiki.test.txt").read_text()
    tuned = moejax.finetune(lm, train, steps=10, sequence_length=128, learning_rate=3e-4)
    tuned.save_adapter(tmp_path / "lora.gguf")
    (text := tmp_path / "text").write_text(test[:8000])
    ours = [moejax.compare(each, None, text, context=64, chunks=2).perplexity for each in (lm, tuned)]
    options = "-m", q4_k_m, "-f", text, "-c", 64, "-b", 64, "--chunks", 2
    logs = [peers.llama_cpp("llama-perplexity", *options, *more) for more in ([], ["--lora", tmp_path / "lora.gguf"])]
    theirs = [float(re.search(r"PPL = (\S+)", log)[1]) for log in logs]
    held_out = moejax.compare(tuned, lm, test, chunks=2)
    print(ours, theirs, held_out)
    assert held_out.perplexity_ratio < 1 - 2 * held_out.perplexity_ratio_error
    assert ours == pytest.approx(theirs, rel=0.05)  # few tokens, since conda's llama.cpp is slow
