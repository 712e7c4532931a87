"""A user's own modules, wherever a model is used. Expected values are the NumPy model's."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import moejax
from moejax import CheckpointError, MoejaxError, cli, nn
from moejax.api import model_loader
from moejax.checkpoints.identity import model_identity
from moejax.decoder.decoder import declared_model
from moejax.models import Qwen3MoeModel
from moejax.models.family import family_of
from moejax.nn.tree import has_custom_code
from tests.support.compiling import compilations
from tests.support.families import CONFIGS
from tests.support.faults import pretend_to_be_on_a_tpu
from tests.support.models import SMALL, tensor_values
from tests.support.numpy_model import forward
from tests.support.servers import in_this_process
from tests.support.tiny import TEXT, TINY, Gained
from tests.support.weights import nmse

IDS = np.random.default_rng(2).integers(0, 256, 40)
MLPS, ROUTERS, MIXERS = r"layers\.\d+\.mlp$", r"mlp\.gate$", "(self|linear)_attn$"
slow = pytest.mark.slow


def doubled(wanted, ids=IDS):
    """`small`'s logits, with the activations at a point doubled."""
    return forward(SMALL, tensor_values(SMALL), ids, edit=lambda point, layer, x: 2 * x if point == wanted else x)


@pytest.fixture(scope="module")
def tiny():
    return moejax.init(TINY, tokenizer="bytes")


@pytest.fixture(scope="module")
def gained(small):
    return small.swap(MLPS, Gained)


class DoubledMoE(nn.SparseMoE):
    def __call__(self, x, ctx):
        return 2 * super().__call__(x, ctx)


class FreshRouter(nnx.Module):
    """It drops the stock router, and starts from its values."""

    def __init__(self, stock):
        self.rows = nnx.Param(jnp.array(stock.weight[...]), expert_axis=0)

    def __call__(self, x, ctx):
        return x @ self.rows[...].T


class Calling(nnx.Module):
    def __init__(self, inner, function):
        self.inner, self.function = inner, function

    def __call__(self, *operands):
        return self.function(self.inner, *operands)


def calling(function):
    return lambda inner: Calling(inner, function)


@pytest.mark.parametrize(
    ("pattern", "point"),
    [
        (MLPS, "mlp_out"),
        (ROUTERS, "router_logits"),
        pytest.param("self_attn$", "mixer_out", marks=slow),
        pytest.param("v_proj", "values", marks=slow),
        pytest.param("post_attention_layernorm", "mlp_in", marks=slow),
        pytest.param(r"experts$|mlp\.down_proj", "mlp_out", marks=slow),
    ],
)
def test_a_wrapped_block_runs_and_keeps_its_tensors_names(small, pattern, point):
    own = small.swap(pattern, Gained)
    assert nmse(own.logits(IDS), doubled(point)) < 1e-9
    assert own.types.keys() - small.types.keys() == own.tensors("gain").keys()
    assert small.types.items() <= own.types.items()


@slow
@pytest.mark.parametrize("tied", [False, True])
def test_the_embedding_the_last_norm_the_head_and_whole_layers_can_be_wrapped(tied):
    lm = moejax.init(replace(TINY, tied_embeddings=tied))
    own = lm.swap(r"^(embed_tokens|norm|lm_head|layers\.0)$", Gained)
    want = lm.edit("residual", lambda x, at: 2 * x).logits(IDS) * (2 if tied else 4)
    assert nmse(own.logits(IDS), want) < 1e-10
    assert own.generate(IDS, max_tokens=1, temperature=0).token_ids == [want[-1].argmax()]


def test_new_parameters_go_by_their_paths(gained):
    assert gained.tensors("gain") == {f"layers.{layer}.mlp.gain": 2 for layer in range(3)}
    plain = gained.replace(dict.fromkeys(gained.tensors("gain"), np.float32(1)))
    assert nmse(plain.logits(IDS), doubled("nothing")) < 1e-9
    with pytest.raises(MoejaxError, match=r"layers\.0\.mlp\.gain has shape \(2,\)"):
        gained.replace({"layers.0.mlp.gain": np.ones(2)})


def assert_greedy(reply):
    ids = reply.prompt_ids + reply.token_ids
    assert reply.token_ids == doubled("mlp_out", ids)[len(reply.prompt_ids) - 1 : -1].argmax(axis=-1).tolist()


def test_generating_alone_and_in_a_batch(gained):
    settings = {"max_tokens": 5, "temperature": 0, "ignore_eos": True}
    assert_greedy(gained.generate(IDS[:35], **settings))
    for reply in gained.generate_batch([IDS[:3], IDS[5:]], **settings):
        assert_greedy(reply)


@slow
def test_the_server(gained):
    with in_this_process(gained) as (client, _):
        reply = client.completions.create(model="any", prompt=IDS.tolist(), max_tokens=0, echo=True, logprobs=0)
    want = jax.nn.log_softmax(doubled("mlp_out"))[np.arange(len(IDS) - 1), IDS[1:]]
    np.testing.assert_allclose(reply.choices[0].logprobs.token_logprobs[1:], want, atol=1e-3)


@slow
def test_a_mesh(small_file, tmp_path):
    swap = {MLPS: Gained, "q_proj": calling(lambda inner, x: inner(x)), ROUTERS: FreshRouter}
    own = moejax.load(small_file, mesh={"data": 2, "expert": 2})
    for pattern in (ROUTERS, "q_proj", MLPS):
        own = own.swap(pattern, swap[pattern])
    assert nmse(own.logits(IDS), doubled("mlp_out")) < 1e-9
    assert_greedy(own.generate(IDS[:9], max_tokens=3, temperature=0, ignore_eos=True))
    tuned = moejax.finetune(own, IDS, steps=1, checkpoint_dir=tmp_path / "checkpoints").prune([(0, 1), (2, 5)])
    tuned.save(tmp_path / "saved")
    loaded = moejax.load(tmp_path / "saved", swap={pattern: swap[pattern] for pattern in (ROUTERS, "q_proj", MLPS)})
    assert nmse(loaded.logits(IDS), tuned.logits(IDS)) < 1e-9


@slow
def test_a_subclass_outlives_every_change_of_the_weights(tiny):
    own, edited = tiny.swap(MLPS, DoubledMoE.from_module), tiny.edit("mlp_out", lambda x, at: 2 * x)
    norm = {"output_norm.weight": np.full(32, 1.5)}

    def changed(lm):
        lm = lm.lora(rank=2)
        factors = {name: jnp.full_like(value, 0.01) for name, value in lm.tensors("lora_b").items()}
        return lm.replace(factors | norm).prune([(0, 3)]).merge_adapter()

    assert type(changed(own).model.layers[0].mlp) is DoubledMoE
    assert nmse(changed(own).logits(IDS), changed(edited).logits(IDS)) < 1e-10


def test_traces_and_routing_see_through_a_wrapper(small, gained):
    own, stock = (lm.route(mask=[(0, 1)]).trace(IDS, record="mlp_out") for lm in (gained, small))
    assert nmse(own["mlp_out", 0], 2 * stock["mlp_out", 0]) < 1e-10
    assert own.loads[0, 1] == 0


def test_new_parameters_get_the_gradients_that_differences_give(tiny):
    own, name = tiny.swap(MLPS, Gained), "layers.0.mlp.gain"

    tuned = moejax.finetune(own, IDS, targets=[], steps=1, optimizer=optax.sgd(1.0))

    def loss(gain):
        return -np.float64(own.replace({name: np.float32(gain)}).trace(IDS).logprobs[1:]).mean()

    assert 2 - tuned.tensors(name)[name] == pytest.approx(loss(2.5) - loss(1.5), rel=0.02)
    assert tuned.types == own.types


@slow
def test_they_train_beside_lora_and_resume_only_as_the_same_code(tiny, tmp_path):
    settings = {"sequence_length": 32, "checkpoint_dir": tmp_path / "checkpoints"}
    own = tiny.swap(MLPS, Gained)
    moejax.finetune(own, TEXT, steps=1, **settings)
    resumed, whole = (
        moejax.finetune(own, TEXT, steps=2, **settings),
        moejax.finetune(own, TEXT, steps=2, sequence_length=32),
    )
    jax.tree.map(np.testing.assert_array_equal, resumed.tensors("gain|lora"), whole.tensors("gain|lora"))
    assert whole.tensors("gain")["layers.0.mlp.gain"] != 2
    with pytest.raises(CheckpointError, match="modules"):
        moejax.finetune(tiny.swap("self_attn$", Gained), TEXT, steps=3, **settings)


@slow
def test_the_identity_covers_the_code_and_its_parameters(tiny):
    def identity(factor):
        return model_identity(tiny.swap(MLPS, calling(lambda inner, *rest: factor * inner(*rest))).model)

    assert identity(2) == identity(2) != identity(3)
    own = tiny.swap(MLPS, Gained)
    assert model_identity(own.model) != model_identity(own.replace({"layers.0.mlp.gain": np.float32(3)}).model)


class WithBlocks(nnx.Module):
    def __init__(self, inner, temperature=1.0):
        self.inner, self.temperature, self.rngs = inner, temperature, nnx.Rngs(0)
        self.norm, self.side = nn.RMSNorm(32, 1e-6), nn.MLP(32, 8)
        self.last = nnx.Linear(32, 32, rngs=self.rngs)

    def __call__(self, x, ctx):
        return self.inner(x, ctx) + self.last(self.side(self.norm(x), ctx)) / self.temperature


def scaled_in_place(norm):
    norm.weight[...] *= 3
    return Gained(norm)


@pytest.mark.parametrize(
    "swap", [{MLPS: WithBlocks}, {ROUTERS: FreshRouter}, pytest.param({"input_layernorm": scaled_in_place}, marks=slow)]
)
def test_it_comes_back_from_a_folder(tiny, tmp_path, swap):
    before = tiny.tensors()
    own = tiny.swap(*next(iter(swap.items()))).lora(rank=1)
    own = own.replace({name: value + 0.01 for name, value in own.tensors("^layers|lora_b").items()})
    own.save(tmp_path / "saved")
    loaded = moejax.load(tmp_path / "saved", swap=swap)
    jax.tree.map(np.testing.assert_array_equal, (loaded.tensors(), tiny.tensors()), (own.tensors(), before))
    np.testing.assert_array_equal(loaded.logits(IDS), own.logits(IDS))


def test_a_folder_needs_the_modules_that_it_was_saved_with(tiny, tmp_path):
    tiny.swap(MLPS, WithBlocks).save(path := tmp_path / "saved")
    with pytest.raises(CheckpointError, match=r"WithBlocks\(temperature=1.0\) at layers\.0\.mlp"):
        moejax.load(path)
    with pytest.raises(CheckpointError, match=r"at layers\.0\.mlp, and swap gives Gained"):
        moejax.load(path, swap={MLPS: Gained})
    with pytest.raises(CheckpointError, match=r"only one of .* has layers\.0\.mlp\.gain"):
        moejax.load(path, swap={MLPS: Gained}, allow_mismatch=True)
    warmer = {MLPS: lambda old: WithBlocks(old, 2.0)}
    with pytest.raises(CheckpointError, match=r"swap gives WithBlocks\(temperature=2.0\)"):
        moejax.load(path, swap=warmer)
    assert moejax.load(path, swap=warmer, allow_mismatch=True).model.layers[0].mlp.temperature == 2


def test_only_a_folder_with_custom_modules_needs_a_newer_release(tiny, tmp_path):
    for version, lm in enumerate([tiny, tiny.swap(MLPS, Gained)], 1):
        lm.save(tmp_path / str(version))
        assert json.loads((tmp_path / f"{version}/moejax.json").read_text())["format_version"] == version


def test_other_formats_refuse_it_by_name(tiny, tmp_path):
    own = tiny.swap(MLPS, Gained).lora()
    own.save(tmp_path / "saved")
    for write in (
        lambda: own.save(tmp_path / "out.gguf"),
        lambda: own.save(tmp_path / "out", "safetensors"),
        lambda: own.save_adapter(tmp_path / "out.gguf"),
        lambda: moejax.quantize(own, tmp_path / "out.gguf", "Q8_0"),
        lambda: moejax.quantize(tmp_path / "saved", tmp_path / "out.gguf", "Q8_0"),
        lambda: moejax.imatrix(own, TEXT),
    ):
        with pytest.raises(MoejaxError, match=r"Gained at layers\.0\.mlp"):
            write()
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


def test_a_module_that_was_changed_in_place_is_not_lost_either(tmp_path):
    lm = moejax.init(TINY)
    lm.model.norm.epsilon = 0.5
    assert lm.lora().model.norm.epsilon == 0.5
    with pytest.raises(MoejaxError, match=r"RMSNorm\(epsilon=0.5\) at norm"):
        lm.save(tmp_path / "out.gguf")


@slow
def test_the_command_line_takes_it(tiny, tmp_path, capsys):
    (own := tiny.swap(MLPS, Gained)).save(tmp_path / "saved")
    flags = ["--prompt", "a", "--max-tokens", "4", "--temperature", "0", "--json"]
    cli.main(["generate", str(tmp_path / "saved"), "--swap", f"{MLPS}=tests.support.tiny:Gained", *flags])
    want = own.generate([{"role": "user", "content": "a"}], max_tokens=4, temperature=0)
    assert json.loads(capsys.readouterr().out)["token_ids"] == want.token_ids


@slow
def test_pruning_cuts_a_parameter_along_the_axis_that_it_declares(small):
    pairs = [(0, 1), (0, 4), (2, 9)]
    pruned = small.swap(ROUTERS, FreshRouter).prune(pairs)
    assert nmse(pruned.logits(IDS), small.route(mask=pairs).logits(IDS)) < 1e-9

    def undeclared(stock):
        router = FreshRouter(stock)
        router.rows = nnx.Param(router.rows[...])
        return router

    with pytest.raises(MoejaxError, match=r"layers\.0\.mlp\.gate\.rows has an axis as long as .* expert_axis"):
        small.swap(ROUTERS, undeclared).prune(pairs)


def test_new_tensors_that_would_rebuild_a_custom_layer_are_refused(gained):
    with pytest.raises(MoejaxError, match=r"how layers\.0 is built.*replace first"):
        gained.replace(dict.fromkeys(gained.tensors("attn_[qk]_norm")))
    shallow = gained.replace(dict.fromkeys(gained.tensors(r"blk\.2")))
    assert list(shallow.tensors("gain")) == ["layers.0.mlp.gain", "layers.1.mlp.gain"]


def test_a_hook_at_a_point_that_a_module_skips_is_refused(tiny):
    own = tiny.swap(MLPS, lambda old: nn.MLP(32, 16))
    assert np.isfinite(own.trace(IDS).logprobs).all()
    for use in (
        lambda: own.route(mask=[(0, 1)]).logits(IDS),
        lambda: own.edit("expert_ids", lambda x, at: x).logits(IDS),
        lambda: own.trace(IDS).expert_ids,
        lambda: moejax.expert_stats(own, TEXT),
    ):
        with pytest.raises(MoejaxError, match="never reach"):
            use()


def assert_has_no_cache(lm, part="layer 0"):
    with pytest.raises(MoejaxError, match=f"in {part} lets tokens see each other"):
        lm.generate(IDS, max_tokens=1)


def token_before(x, ctx):
    """Right for whole sequences, however they are packed."""
    return jnp.where(ctx.batch.positions[..., None] > 0, jnp.roll(x, 1, axis=1), 0)


def adding(leak, strength):
    return calling(lambda inner, x, ctx: inner(x, ctx) + strength * leak(x, ctx))


@pytest.mark.parametrize("strength", [1, 1e-4, 1e-6])
def test_a_module_that_looks_across_tokens_scores_but_has_no_cache(tiny, strength):
    own = tiny.swap(MLPS, adding(token_before, strength))
    assert np.isfinite(own.logits(IDS)).all()
    assert_has_no_cache(own)


LEAKS = {
    "a later token": lambda x, ctx: jnp.roll(x, -5, axis=1),
    "the first token": lambda x, ctx: x[:, :1],
    "the other rows": lambda x, ctx: x.mean(axis=0),
    "one pair of tokens": lambda x, ctx: jnp.zeros_like(x).at[1, 2].set(x[-1, -1]),
    "a rank among the tokens": lambda x, ctx: x == x.max(axis=1, keepdims=True),
    "the index in the piece": lambda x, ctx: jnp.arange(x.shape[1])[:, None],
    "the length of the piece": lambda x, ctx: ctx.batch.mask.sum(axis=1)[:, None, None],
    "the number of the row": lambda x, ctx: jnp.arange(len(x))[:, None, None],
}


@slow
@pytest.mark.parametrize("leak", LEAKS)
def test_each_kind_of_weak_leak_is_refused(tiny, leak):
    assert_has_no_cache(tiny.swap(MLPS, adding(LEAKS[leak], 1e-4)))


def with_earlier_tokens(inner, x, *rest):
    return inner(x + 1e-5 * x.cumsum(axis=1), *rest)


@slow
@pytest.mark.parametrize(
    ("pattern", "function", "part"),
    [
        ("q_proj", with_earlier_tokens, "layer 0"),
        ("k_proj", with_earlier_tokens, "layer 0"),
        (r"mlp\.gate$", with_earlier_tokens, "layer 0"),
        ("^norm", with_earlier_tokens, "the head"),
        ("embed_tokens", lambda inner, ids: inner(ids) + 1e-5 * inner(jnp.roll(ids, 1, axis=1)), "embed_tokens"),
        ("rotary_emb", lambda inner, positions: inner(positions / positions.max()), "rotary_emb"),
    ],
)
def test_a_leak_is_found_wherever_it_is(tiny, pattern, function, part):
    assert_has_no_cache(tiny.swap(pattern, calling(function)), part)


@slow
@pytest.mark.parametrize(
    "function",
    [
        with_earlier_tokens,
        lambda inner, x, ctx: inner(x[:, ::-1], ctx)[:, ::-1],
        lambda inner, x, ctx: inner(x[::-1], ctx)[::-1],
        lambda inner, x, ctx: inner(x, ctx) + 1e-3 * inner(x, nn.Context(ctx.batch, ctx.layer)),
    ],
    ids=["leaking", "backwards", "in other rows", "round the cache"],
)
def test_a_stock_mixer_that_is_misused_is_refused(tiny, hybrid, function):
    for lm in (tiny, hybrid):
        assert_has_no_cache(lm.swap(MIXERS, calling(function)))


class Smoothed(nnx.Module):
    def __init__(self, inner):
        self.inner, self.strength = inner, nnx.Param(jnp.zeros(()))

    def __call__(self, x, ctx):
        return self.inner(x + self.strength[...] * token_before(x, ctx), ctx)


@slow
def test_mixing_that_starts_from_zero_is_refused_once_it_has_moved(tiny):
    own = tiny.swap(MLPS, Smoothed)
    own.model.new_cache(64)
    assert_has_no_cache(own.replace({"layers.0.mlp.strength": np.float32(1e-5)}))


class OwnExperts(nnx.Module):
    """Treats each token alone, though it sorts them all, and uses their ids and positions."""

    def __init__(self, inner):
        size = inner.gate.weight.shape[1]
        self.inner = inner
        self.stack = nnx.Param(jax.random.normal(jax.random.key(0), (3, size, size)) / size**0.5)

    def __call__(self, x, ctx):
        rows, groups = lax.collapse(x, 0, 2), (ctx.batch.ids + ctx.batch.positions).ravel() % 3
        order = jnp.argsort(groups)
        products = lax.ragged_dot(rows[order], self.stack[...], jnp.bincount(groups, length=3))
        return self.inner(x + jnp.tanh(products)[jnp.argsort(order)].reshape(x.shape), ctx)


def assert_only_leaks_are_refused(lm):
    wrapped = f"{MIXERS}|_proj$|embed_tokens|^norm|lm_head"
    lm.swap(MLPS, OwnExperts).swap(wrapped, Gained).model.new_cache(64)
    assert_has_no_cache(lm.swap(MLPS, adding(token_before, 1e-5)))


@slow
@pytest.mark.parametrize("file", ["packed_file", "hybrid_file"])
@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "bfloat16"}, {"backend": "reference"}, {"mesh": {"data": 2, "expert": 4}}],
    ids=["cpu", "bfloat16", "reference", "mesh"],
)
def test_the_verdict_is_the_same_however_the_model_runs(request, file, options):
    assert_only_leaks_are_refused(moejax.load(request.getfixturevalue(file), **options))


@slow
def test_the_verdict_is_the_same_on_an_interpreted_tpu(packed_file, monkeypatch):
    pretend_to_be_on_a_tpu(monkeypatch.setattr)
    monkeypatch.setattr(model_loader, "devices_for", lambda backend: jax.devices())
    monkeypatch.setattr(model_loader, "SelfCheck", lambda: None)
    assert_only_leaks_are_refused(moejax.load(packed_file, backend="tpu"))


class EqualShares(nn.SparseMoE):
    def select_experts(self, logits, ctx):
        ids, _ = super().select_experts(logits, ctx)
        return nn.ExpertChoice(ids, jnp.where(ids >= 0, 0.5, 0))


def test_hooks_and_traces_get_the_weights_that_a_subclass_gives(tiny):
    own = tiny.swap(MLPS, EqualShares.from_module)
    assert (own.trace(IDS).expert_weights == 0.5).all()
    assert not own.route(zero=[(0, expert) for expert in range(8)]).trace(IDS, "mlp_out")["mlp_out"].any()


class Stretched(nnx.Module):
    def __init__(self, inner):
        self.inner, self.stretch = inner, nnx.Param(jnp.ones((), jnp.bfloat16))

    def __call__(self, positions):
        return self.inner(positions * self.stretch[...].astype(jnp.float32))


@slow
def test_a_parameter_of_rope_trains_and_keeps_its_type(tiny, tmp_path):
    own, name = tiny.swap("rotary_emb", Stretched), "rotary_emb.stretch"
    want = jax.grad(lambda value: -own.replace({name: value}).trace(IDS).logprobs[1:].mean())(jnp.ones(()))
    tuned = moejax.finetune(own, IDS, targets=[], steps=1, optimizer=optax.sgd(0.5 / float(want)))
    tuned.save(tmp_path / "saved")
    loaded = moejax.load(tmp_path / "saved", swap={"rotary_emb": Stretched})
    assert (loaded.types[name], loaded.tensors(name)[name]) == ("BF16", pytest.approx(0.5, abs=0.01))


class Shrunk(nnx.Module):
    """A layer with none of the stock weights."""

    def __init__(self, old):
        self.gain = nnx.Param(jnp.full(32, 0.5))

    def __call__(self, x, ctx):
        return self.gain[...] * x


@slow
@pytest.mark.parametrize("layer", [0, 1])
def test_a_layer_without_stock_weights_is_kept(layer):
    own = moejax.init(replace(TINY, layer_count=2)).swap(rf"layers\.{layer}$", Shrunk)
    changed = own.replace(own.tensors("output_norm")).prune(0.25).lora().merge_adapter()
    assert changed.config.experts_by_layer == (6, 6)
    assert list(changed.tensors("gain")) == [f"layers.{layer}.gain"]


@slow
def test_stock_weights_do_the_job_of_the_place_that_holds_them(tiny):
    def exchanged(experts):
        experts.gate_proj, experts.up_proj = experts.up_proj, experts.gate_proj
        return experts

    gate, up = tiny.tensors("ffn_(gate|up)_exps").items()
    want = tiny.replace({gate[0]: up[1], up[0]: gate[1]})
    np.testing.assert_array_equal(tiny.swap("experts$", exchanged).logits(IDS), want.logits(IDS))


def test_a_setting_of_a_wrapped_block_and_a_patched_class_count_as_custom(tiny, tmp_path, monkeypatch):
    def sharpened(attention):
        attention.scale = 5.0
        return Gained(attention)

    tiny.swap("self_attn$", sharpened).save(tmp_path / "saved")
    with pytest.raises(CheckpointError, match=r"scale=5\.0\) at layers\.0\.self_attn\.inner"):
        moejax.load(tmp_path / "saved", swap={"self_attn$": Gained})
    monkeypatch.setattr(nn.SparseMoE, "__call__", lambda self, x, ctx: x)
    with pytest.raises(MoejaxError, match="a patched SparseMoE"):
        tiny.save(tmp_path / "out.gguf")


def test_a_layer_that_attends_twice_scores_but_has_no_cache(tiny):
    own = tiny.swap("self_attn$", calling(lambda inner, x, ctx: inner(x, ctx) + inner(x, ctx)))
    assert nmse(own.logits(IDS), tiny.edit("mixer_out", lambda x, at: 2 * x).logits(IDS)) < 1e-10
    with pytest.raises(MoejaxError, match="attends twice"):
        own.generate(IDS, max_tokens=1)


def test_ids_that_name_no_expert_are_never_read_as_one(tiny):
    def beyond(inner, x, choice, ctx):
        return inner(x, choice._replace(ids=choice.ids + TINY.expert_count), ctx)

    assert np.isnan(tiny.swap("experts$", calling(beyond)).logits(IDS)).all()


class Counting(Gained):
    def __call__(self, x, *context):
        self.gain[...] += 1
        return super().__call__(x, *context)


class Untapped(nn.SparseMoE):
    def select_experts(self, logits, ctx):
        weights, ids = jax.lax.top_k(jax.nn.softmax(logits), ctx.top_k)
        return nn.ExpertChoice(ids, weights)


class WithBoundMethod(Gained):
    def __init__(self, inner):
        super().__init__(inner)
        self.forward = self.__call__


def held_twice(old):
    return Calling(nnx.List([old, nnx.clone(old)]), lambda both, *operands: both[0](*operands))


SHARED = nnx.Linear(2, 2, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("pattern", "make", "complaint"),
    [
        ("feed_forward", Gained, "matches no module"),
        ("(", Gained, "not a regular expression"),
        (MLPS, "Gained", "takes a function or class"),
        (MLPS, lambda old: None, r"place of layers\.0\.mlp must be an nnx.Module"),
        (MLPS, held_twice, "holds its .* weight twice"),
        ("layernorm", lambda old: Calling(SHARED, None), "are one parameter"),
        (MLPS, lambda old: nn.SparseMoE(TINY, 0), "has experts of its own"),
        (MLPS, lambda old: Calling(None, lambda _, *operands: old(*operands)), "keeps hold of a SparseMoE"),
        (MLPS, WithBoundMethod, "keeps hold of a WithBoundMethod"),
        (MLPS, Untapped.from_module, "must go through ctx.tap"),
        (MLPS, Counting, "changes its own variables"),
        (ROUTERS, calling(lambda inner, x, ctx: inner(x, ctx)[..., :4]), "what the router gives has shape"),
        (r"layers\.0$", calling(lambda inner, x, ctx: inner(x, ctx)[..., :4]), "the output of layer 0 has shape"),
    ],
)
def test_mistakes_are_named(tiny, pattern, make, complaint):
    with pytest.raises(MoejaxError, match=complaint):
        tiny.swap(pattern, make).logits(IDS)


def test_swapping_again_reads_what_the_code_closes_over_again(tiny):
    factor = [1]
    make = calling(lambda inner, x, ctx: factor[0] * inner(x, ctx))

    def output():
        return tiny.swap(MLPS, make).replace({}).trace(IDS, "mlp_out")["mlp_out"]

    before, factor[0] = output(), 3
    assert nmse(output(), 3 * before) < 1e-10


@slow
def test_swapped_layers_still_share_their_programs():
    counts = []
    for layers in (2, 5):
        own = moejax.init(replace(TINY, layer_count=layers)).swap(MLPS, Gained)
        with compilations() as seen:
            own.logits(IDS[:7])
        counts.append(len(seen))
    assert 0 < counts[1] <= counts[0]


@pytest.mark.parametrize(
    ("family", "base", "method", "subclass"),
    [("olmoe", nn.Attention, "attend", "OlmoeAttention"), ("qwen2moe", Qwen3MoeModel, "unembed", "Qwen2MoeModel")],
)
def test_a_patch_of_an_inherited_method_is_not_lost_in_an_export(family, base, method, subclass, monkeypatch, tmp_path):
    lm = moejax.init(CONFIGS[family])
    monkeypatch.setattr(base, method, lambda self, x, *_: x)
    with pytest.raises(MoejaxError, match=f"a patched {subclass}"):
        lm.save(tmp_path / "out", format="safetensors")


@pytest.mark.parametrize("family", CONFIGS)
def test_no_family_counts_as_patched_by_itself(family):
    assert not has_custom_code(declared_model(family_of(CONFIGS[family]).model, CONFIGS[family]))
