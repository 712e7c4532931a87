"""Every feature on every family. tests/references holds the families themselves to transformers and llama.cpp."""

import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moejax
from moejax import MoejaxError, nn
from moejax.api.model_loader import ModelLoader
from moejax.checkpoints.identity import model_identity
from moejax.models.family import built_in_families
from moejax.quant.packed import offloaded_in
from tests.support.accelerators import accelerator
from tests.support.families import CONFIGS, random_model
from tests.support.servers import in_this_process
from tests.support.weights import nmse

pytestmark = pytest.mark.slow
IDS = np.random.default_rng(0).integers(0, 256, 45).tolist()
TEXT = "".join(np.random.default_rng(1).choice(list("qwerty uiop,123"), 1100))
GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "draft": None}
_ALWAYS = ("qwen4exp",)  # which has the most kinds of block. The others are in `.ci/full models`


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in _ALWAYS)) for name in CONFIGS],
)
def folder(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("families") / request.param
    random_model(CONFIGS[request.param]).save(path, format="safetensors", dtype="float32")
    return path


_load = cache(moejax.load)


@pytest.fixture
def lm(folder):
    return _load(folder)


@pytest.fixture
def packed(folder):
    path = folder.with_name("packed.gguf")
    if not path.exists():
        moejax.quantize(folder, path, "Q8_0")
    return path


def test_the_table_has_every_architecture_with_experts():
    names = {family.name for family in built_in_families() if family._has_experts}
    assert names - CONFIGS.keys() == {"qwen3vlmoe"}  # whose decoder is Qwen3-MoE's


def assert_is_greedy(lm, reply, bound=1e-3):
    """By a pass over the whole text, with no cache."""
    logits = np.asarray(lm.logits(reply.prompt_ids + reply.token_ids))[len(reply.prompt_ids) - 1 : -1]
    chosen = jax.nn.log_softmax(logits)[np.arange(len(logits)), np.array(reply.token_ids)]
    np.testing.assert_allclose(reply.logprobs, chosen, atol=bound)
    np.testing.assert_allclose(chosen, jax.nn.log_softmax(logits).max(axis=-1), atol=bound)


def test_generation_in_a_batch_and_with_drafts(lm):
    prompts = [IDS, IDS[:3], IDS[:20] * 14]  # the last fills more than a page, and has drafts to look up
    replies = lm.generate_batch(prompts, **GREEDY)
    for reply in replies:
        assert_is_greedy(lm, reply)
    assert np.array_equal(lm.generate(IDS, **GREEDY).logprobs, replies[0].logprobs)
    close, contrary = lm.route(1), lm.edit("residual", lambda x, at: -x, layers=[1])
    drafted = [lm.generate(prompts[2], **GREEDY | {"draft": draft}) for draft in (close, contrary)]
    assert drafted[1].draft_tokens > drafted[1].accepted_draft_tokens
    assert all(np.array_equal(reply.logprobs, replies[2].logprobs) for reply in drafted)


def test_a_cache_that_grows(lm):
    prompts = [IDS[first:] * 22 for first in range(3)]
    for reply in [lm.generate(IDS, **GREEDY), *lm.generate_batch(prompts, **GREEDY)][::3]:
        assert_is_greedy(lm, reply)


def test_a_decoding_step_copies_no_cache(packed):
    lm, token = moejax.load(packed), np.array([[1]])
    step = jax.jit(lambda model, cache: model(token, cache=cache), donate_argnums=1)
    short, long = (
        step.lower(lm.model, lm.model.new_cache(length)).compile().memory_analysis().temp_size_in_bytes
        for length in (1024, 2048)
    )
    assert long - short < 4 * 1024


def test_the_server_and_its_cached_prefixes(lm):
    chat = [{"role": "user", "content": TEXT[:300]}]
    with in_this_process(lm, slots=2) as (client, _):
        for turn in range(2):
            answer = client.chat.completions.create(model="small", messages=chat, max_tokens=6, temperature=0)
            assert answer.choices[0].message.content == lm.generate(chat, max_tokens=6, temperature=0).text
            assert (answer.usage.prompt_tokens_details.cached_tokens > 200) == bool(turn)
            chat += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}]


def test_packed_and_padded_sequences_see_only_themselves(lm):
    segments = np.array([0] * 2 + [1] * 17 + [0] + [2] * 25)
    got = np.asarray(lm.logits(IDS, segments))
    for own in (segments == 1, segments == 2):
        assert nmse(got[own], lm.logits(np.array(IDS)[own])) < 1e-9


def test_traces_and_edits(lm):
    points = ["residual", "mixer_in", "queries", "keys", "values", "attention", "heads", "expert_outputs", "mlp_out"]
    trace, want = lm.trace(IDS, points), lm.logits(IDS)
    assert nmse(lm.unembed(trace["residual", 2]), want) < 1e-10
    routed = np.einsum("tkh,tk->th", trace["expert_outputs", 1], trace["expert_weights", 1])
    shared = lm.trace(IDS, "shared_out")["shared_out", 1] if lm.config.shared_width else 0
    assert nmse(routed + shared, trace["mlp_out", 1]) < 1e-10

    # Edited patterns take the kernel's place, with a cache and without.
    unchanged = lm.edit("attention", lambda patterns, at: patterns)
    assert nmse(unchanged.logits(IDS), want) < 1e-9
    halved = lm.edit("attention", lambda patterns, at: patterns / 2).edit("values", lambda values, at: 3 * values)
    assert nmse(halved.logits(IDS), want) > 1e-4
    assert_is_greedy(halved, halved.generate(IDS, **GREEDY))
    assert "layers" in repr(lm.model)


def test_statistics_and_pruning(lm):
    stats = moejax.expert_stats(lm, TEXT, context=64, chunks=2)
    assert (stats.load.sum(axis=1) == 128 * lm.config.experts_per_token).all()
    mask = [(layer, expert) for layer in lm.config.sparse_layers for expert in (1, 4)]
    pruned = lm.prune(mask)
    assert pruned.config.expert_count == 4
    assert nmse(pruned.logits(IDS), lm.route(mask=mask).logits(IDS)) < 1e-9
    assert nmse(pruned.logits(IDS), lm.logits(IDS)) > 1e-4


def test_lora_on_packed_weights(packed, tmp_path):
    lm = moejax.load(packed)
    settings = {"steps": 4, "learning_rate": 2e-2, "sequence_length": 64, "batch_size": 1}
    tuned = moejax.finetune(lm, [IDS], targets=["attention", "experts", "dense", "router"], **settings)
    assert tuned.trace(IDS).logprobs.sum() > lm.trace(IDS).logprobs.sum() + 10
    tuned.save_adapter(tmp_path / "adapter.gguf")
    np.testing.assert_array_equal(moejax.load(packed, adapter=tmp_path / "adapter.gguf").logits(IDS), tuned.logits(IDS))
    assert np.median(nmse(tuned.merge_adapter().logits(IDS), tuned.logits(IDS), axis=-1)) < 3e-3


@pytest.mark.exhaustive
def test_training_every_float(lm):
    tuned = moejax.finetune(lm, [IDS], lora_rank=0, steps=4, learning_rate=1e-3, sequence_length=64, batch_size=1)
    assert tuned.trace(IDS).logprobs.sum() > lm.trace(IDS).logprobs.sum() + 5
    before, after = lm.tensors("."), tuned.tensors(".")
    unchanged = {label for label in before if np.array_equal(before[label], after[label])}
    assert unchanged == {
        label for label in before if any(part in label for part in ("indexer", "per_layer", "probs_b"))
    }


def distance(lm, other):
    """With the same experts: if rounding changes an early token's choice, every later token sees it."""
    return np.median(nmse(other.route(replay=lm.trace(IDS)).logits(IDS), lm.logits(IDS), axis=-1))


def test_quantizing(lm, folder, packed):
    assert 1e-7 < distance(lm, moejax.load(packed)) < 3e-3
    assert distance(lm, moejax.load(folder, quantize="Q8_0")) < 3e-3
    assert_is_greedy(quantized := moejax.load(packed), quantized.generate(IDS, **GREEDY | {"max_tokens": 3}), bound=0.2)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:.*not whole blocks")
@pytest.mark.parametrize("way", ["imatrix", "calibration", "size"])
def test_quantizing_with_a_text(lm, folder, tmp_path, way):
    exact = {"tensor_types": {"^token_embd": "F32"}}  # no text helps the embedding, whose error would hide the rest
    plain = moejax.quantize(folder, tmp_path / "plain.gguf", "IQ4_NL", **exact)
    options = {"preset": "IQ4_NL", "calibration": TEXT}
    if way == "imatrix":
        options = {"preset": "IQ4_NL", "imatrix": moejax.imatrix(lm, TEXT, context=512)}
    elif way == "size":
        options = {"size": int(plain.bytes * 1.2), "calibration": TEXT}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the imatrix has no entry")
        moejax.quantize(folder, tmp_path / "guided.gguf", **options, **exact)
    ids = lm.tokenizer.encode(TEXT[:500])
    files = (moejax.load(tmp_path / f"{name}.gguf") for name in ("guided", "plain"))
    errors = [np.median(nmse(each.logits(ids), lm.logits(ids), axis=-1)) for each in files]
    assert errors[0] < errors[1] * (1.3 if way == "imatrix" else 1)


@pytest.mark.parametrize("name", ["folder", "model.gguf"])
def test_saving_keeps_every_bit(packed, tmp_path, name):
    lm = moejax.load(packed)
    lm.save(tmp_path / name)
    again = moejax.load(tmp_path / name)
    assert model_identity(again.model) == model_identity(lm.model)
    assert np.array_equal(again.logits(IDS), lm.logits(IDS))


@pytest.mark.parametrize(
    "mesh", [{"data": 2, "expert": 4}, pytest.param({"expert": 2}, marks=pytest.mark.exhaustive)], ids=str
)
def test_meshes(lm, folder, mesh):
    spread = moejax.load(folder, mesh=mesh)
    assert nmse(spread.logits([IDS, IDS[::-1]]), lm.logits([IDS, IDS[::-1]])) < 1e-9
    for reply in spread.generate_batch([IDS, IDS[:5]], **GREEDY | {"max_tokens": 4}):
        assert_is_greedy(lm, reply)


@pytest.mark.exhaustive
def test_training_on_a_mesh(folder, lm):
    settings = {"lora_rank": 0, "steps": 2, "learning_rate": 1e-3, "sequence_length": 64, "batch_size": 2}
    alone, spread = (
        moejax.finetune(each, [IDS, IDS[::-1]], **settings)
        for each in (lm, moejax.load(folder, mesh={"data": 2, "expert": 4}))
    )
    assert nmse(spread.logits(IDS), alone.logits(IDS)) < 1e-4 * nmse(lm.logits(IDS), alone.logits(IDS))


def test_offloading_changes_no_bit(packed):
    lm = moejax.load(packed)
    experts = sum(
        leaf.nbytes for weight in lm.model.weights().values() if weight.ndim == 3 for leaf in jax.tree.leaves(weight)
    )
    offloaded = moejax.load(packed, memory=sum(leaf.nbytes for leaf in jax.tree.leaves(lm)) - experts // 2)
    assert offloaded_in(offloaded)
    assert np.array_equal(offloaded.generate(IDS, **GREEDY).logprobs, lm.generate(IDS, **GREEDY).logprobs)


class Doubled(nnx.Module):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x, ctx: nn.Context):
        return 2 * self.inner(x, ctx)


@pytest.mark.exhaustive
def test_a_module_of_ones_own(lm):
    swapped = lm.swap(r"\.mlp$", Doubled)
    assert nmse(swapped.logits(IDS), lm.edit("mlp_out", lambda x, at: 2 * x).logits(IDS)) < 1e-10
    assert_is_greedy(swapped, swapped.generate(IDS, **GREEDY))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gpu", "tpu"])
def test_on_an_accelerators_kernels(packed, name, capfd, monkeypatch):
    """Emulated, or interpreted, and without the self-check. Tokens take every expert, so rounding flips no choice."""
    every_expert = moejax.load(packed).config.expert_count
    want = moejax.load(packed, experts_per_token=every_expert).logits(IDS[:21])
    with accelerator(name, capfd) as kernels:
        monkeypatch.setattr(ModelLoader, "choose", lambda *_, **__: ModelLoader(kernels, None, jnp.bfloat16))
        lm = moejax.load(packed, experts_per_token=every_expert)
        step = jax.jit(lambda model, ids, cache: model(ids, cache=cache))
        first = step(lm.model, np.array([IDS[:20]]), lm.model.new_cache(64))
        got = np.concatenate([first.logits[0], step(lm.model, np.array([IDS[20:21]]), first.cache).logits[0]])
        assert np.median(nmse(got, want, axis=-1)) < 3e-3
        if name == "gpu":  # where an engine's layer might be taken for one that a fused kernel computes
            assert_is_greedy(lm, lm.generate(IDS[:20], **GREEDY | {"max_tokens": 2}), bound=0.1)
    assert all(label.startswith(name) for label in kernels.used.values())


@pytest.mark.exhaustive
def test_the_config_that_compares_pruning_across_families(tmp_path):
    for name, config in CONFIGS.items():
        random_model(config).save(tmp_path / f"{name}.gguf")
    sources = [str(tmp_path / f"{name}.gguf") for name in CONFIGS]
    overrides = [f"sweep.model.source={sources}", "steps.stats.chunks=1", "steps.evaluate.chunks=1"]
    rows = moejax.run(Path(__file__).parents[2] / "configs/families.yaml", [*overrides, f"output={tmp_path}/run"]).rows
    assert [row["model.source"] for row in rows[::2]] == sources
    assert len({row["evaluate.kl"] for row in rows if row["evaluate.kl"] > 0}) > len(CONFIGS)


def test_a_setting_of_another_family_is_refused_by_name():
    for name in ("window", "swiglu"):
        with pytest.raises(MoejaxError, match=f"in the family olmoe, {name} must be None"):
            moejax.init(replace(CONFIGS["olmoe"], **{name: getattr(CONFIGS["gpt-oss"], name)}))
    with pytest.raises(MoejaxError, match=r"latents must be a moejax\.Latents"):
        moejax.init(replace(CONFIGS["deepseek2"], latents=None))
