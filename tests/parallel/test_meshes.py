"""Whole models on virtual devices, against the NumPy model and against one device."""

from functools import cache

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moejax
from tests.support.models import LOPSIDED, QWEN3_235B, VARIANTS, tensor_values, write_gguf
from tests.support.numpy_model import forward
from tests.support.weights import nmse

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
IDS = np.random.default_rng(1).integers(0, 300, (2, 48))
# A dense layer and a sparse one, with shapes that 2, 3, 4, 6 and 8 devices each split in a different way.
CONFIG = LOPSIDED | {
    "num_attention_heads": 48, "num_key_value_heads": 4, "head_dim": 128, "intermediate_size": 1536,
    "moe_intermediate_size": 256, "mlp_only_layers": [0],
}  # fmt: skip
MESHES = [
    pytest.param({"data": 2, "expert": 2}, id="2x2"),
    *(pytest.param({"expert": count}, id=str(count), marks=exhaustive) for count in (1, 2, 3, 4, 6, 8)),
]
BACKENDS = [pytest.param("reference", marks=exhaustive), "cpu"]
TOLERANCE = {"reference": 1e-9, "cpu": 1e-3}  # rounding to 8 bits magnifies a change in the order of a sum


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meshes")
    path_of = cache(lambda mix: write_gguf(folder / f"{mix}.gguf", CONFIG, mix))
    return lambda backend, mesh=None, mix="Q4_K_M", **rest: moejax.load(
        path_of(mix), backend=backend, mesh=mesh, **rest
    )


@pytest.fixture(scope="module")
def want():
    return forward(CONFIG, tensor_values(CONFIG, "Q4_K_M"), IDS[0])


def gradients(model, ids=IDS):
    """For the embeddings, and for the float weights in the order of the file."""
    graph, floats, rest = nnx.split(model, nnx.Param, ...)
    rows = np.random.default_rng(2).standard_normal((*ids.shape, model.config.hidden_size), np.float32)

    def loss(floats, rows, rest):
        model = nnx.merge(graph, floats, rest)
        logits = model(embeddings=model.embed(jnp.asarray(ids)) + rows).logits
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), ids[..., ::-1, None], -1).mean()

    to_floats, to_rows = jax.jit(jax.grad(loss, (0, 1)))(floats, rows, rest)
    named = nnx.merge(graph, to_floats, rest).weights()
    found = {name: np.asarray(w) for name, w in named.items() if isinstance(w, jax.Array) and name[1] != "expert_map"}
    for (layer, role), stack in found.items():
        if stack.ndim == 3 and (layer, "expert_map") in named:
            found[layer, role] = stack[np.asarray(named[layer, "expert_map"])]
    return found | {"rows": np.asarray(to_rows)}


def worst_error(got, want):
    assert got.keys() == want.keys()
    return max(nmse(got[name], want[name]) for name in want)


@pytest.fixture(scope="module")
def alone(load):
    """The gradients on one device."""
    return cache(lambda backend, mix: gradients(load(backend, mix=mix).model))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mesh", MESHES)
def test_logits_and_greedy_tokens(load, want, mesh, backend):
    lm, greedy = load(backend, mesh), {"max_tokens": 8, "temperature": 0}
    assert np.median(nmse(lm.logits(IDS[0]), want, axis=-1)) < TOLERANCE[backend]
    assert lm.generate(IDS[0], **greedy).token_ids == load(backend).generate(IDS[0], **greedy).token_ids
    assert lm.kernels["exchange"] == ("all-to-all and sum" if mesh["expert"] > 1 else "sum")
    assert lm.kernels["matmul"].startswith(backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mix", ["F32", pytest.param("Q4_K_M", marks=exhaustive)])
@pytest.mark.parametrize("mesh", MESHES)
@slow
def test_gradients(load, alone, mesh, backend, mix):
    tolerance = TOLERANCE["reference" if mix == "F32" else backend]
    assert worst_error(gradients(load(backend, mesh, mix).model), alone(backend, mix)) < tolerance


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("tokens", [pytest.param(5, marks=exhaustive), 35], ids=["sum", "all-to-all"])
@slow
def test_every_token_sent_to_one_device(load, backend, tokens):
    def skewed(mesh):
        model = load(backend, mesh, "F32").model
        model.layers[1].mlp.gate.weight[...] *= 0  # ties go to experts 0 to 2
        return model

    ids, spread, single = IDS[:1, :tokens], skewed({"expert": 4}), skewed(None)
    assert np.asarray(spread.layers[1].mlp.experts.expert_map[:3]).tolist() == [0, 1, 2]
    run = jax.jit(lambda model: model(ids).logits)
    assert nmse(run(spread), run(single)) < 1e-9
    got = gradients(spread, ids)
    assert worst_error(got, gradients(single, ids)) < 1e-9
    assert not got[1, "gate"][3:].any()


@pytest.mark.parametrize(
    ("experts", "devices"), [(3, 8), pytest.param(7, 3, marks=exhaustive), pytest.param(103, 4, marks=exhaustive)]
)
@pytest.mark.slow
def test_a_spare_slot_is_never_chosen(tmp_path, experts, devices):
    config = LOPSIDED | {"num_hidden_layers": 1, "num_experts": experts, "moe_intermediate_size": 32}
    lm = moejax.load(write_gguf(tmp_path / "model.gguf", config), mesh={"expert": devices})
    values, model = tensor_values(config), lm.model
    # One large feature makes every logit negative, so that a spare slot's zero would win.
    values["token_embd"][:, 0], values["blk.0.ffn_gate_inp"][:, 0] = 40, -1
    model.embed_tokens.weight[...] = jax.device_put(
        np.float32(values["token_embd"]), model.embed_tokens.weight[...].sharding
    )
    model.layers[0].mlp.gate.weight[...] = model.layers[0].mlp.gate.weight[...].at[:, 0].set(-1)
    assert lm.trace(IDS[0]).router_logits.max() < 0
    assert nmse(lm.logits(IDS[0]), forward(config, values, IDS[0])) < 1e-9


@slow
@pytest.mark.parametrize(
    ("variant", "mix", "devices"),
    [
        ("granite", "Q4_K_M", 4),
        pytest.param("dense", "Q8_0", 2, marks=exhaustive),
        pytest.param("interleaved", "exotic", 3, marks=exhaustive),
        pytest.param("plain", "Q4_K_M", 2, marks=exhaustive),
        pytest.param("plain", "BF16", 6, marks=exhaustive),
    ],
)
def test_other_families_and_types(tmp_path, variant, mix, devices):
    """In `plain`, two devices would cut a block of the attention's 768 columns."""
    config = VARIANTS[variant]
    lm = moejax.load(write_gguf(tmp_path / "model.gguf", config, mix), mesh={"expert": devices})
    assert np.median(nmse(lm.logits(IDS[0]), forward(config, tensor_values(config, mix), IDS[0]), axis=-1)) < 1e-3


@slow
def test_a_batch_continues_from_its_cache(load, want):
    model = load("reference", {"data": 2, "expert": 4}).model
    step = jax.jit(lambda model, ids, cache: model(ids, cache=cache))
    _, filled = step(model, IDS[:, :40], model.new_cache(64, sequences=2))
    assert filled.layers[0].mixer.keys.addressable_shards[0].data.shape == (1, 1, 64, 128)
    assert nmse(step(model, IDS[:, 40:], filled).logits[0], want[40:]) < 1e-9


@slow
def test_the_module_runs_without_jit(load, want):
    assert np.median(nmse(load("cpu", {"expert": 2}).model(IDS[0]).logits, want, axis=-1)) < 1e-3


@exhaustive
def test_any_placement_gives_the_same_model(load, alone):
    lm = load("cpu", {"expert": 4}, "F32", placement=[3, 0, 3, 1, 0, 3, 1, 0, 1, 2])
    assert worst_error(gradients(lm.model), alone("cpu", "F32")) < 1e-9
    np.testing.assert_array_equal(lm.trace(IDS[0]).expert_ids, load("cpu", mix="F32").trace(IDS[0]).expert_ids)
    last = tensor_values(CONFIG)["blk.1.ffn_gate_exps"][9]
    np.testing.assert_array_equal(lm.model.layers[1].mlp.experts.gate_proj[...].addressable_shards[2].data[0], last)


@pytest.mark.exhaustive
def test_three_layers_of_the_235b_shape_on_four_devices(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", QWEN3_235B | {"num_hidden_layers": 3}, "Q4_K_M")
    in_file = sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors if "_exps" in tensor.name)
    want, lm = np.asarray(moejax.load(path).logits(IDS[0])), moejax.load(path, mesh={"expert": 4})
    path.unlink()
    stacks = jax.tree.leaves([weight for weight in lm.model.weights().values() if weight.ndim == 3])
    held = np.sum([[shard.data.nbytes for shard in plane.addressable_shards] for plane in stacks], axis=0)
    assert held / in_file == pytest.approx([0.25] * 4, abs=0.01)
    assert np.median(nmse(lm.logits(IDS[0]), want, axis=-1)) < 1e-3
    assert len(lm.generate(IDS[0], max_tokens=4, temperature=0).token_ids) == 4


def test_random_weights_do_not_depend_on_the_mesh(lm):
    got, want = (moejax.init(lm.config, 3, mesh=mesh).logits(IDS[0, :9]) for mesh in ({"expert": 3}, None))
    assert nmse(got, want) < 1e-9


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"mesh": {"data": 3, "expert": 4}}, "needs 12 devices, and JAX finds 8"),
        ({"mesh": {"experts": 4}}, "axis 'experts'"),
        ({"mesh": {"expert": 0}}, "size of the mesh's expert axis"),
        ({"mesh": "expert=4"}, "a mesh is a table"),
        ({"placement": [0] * 10}, "needs a mesh"),
        ({"mesh": {"expert": 2}, "placement": [0] * 10}, "gives device 0 10 experts, and each has room for 5"),
        ({"mesh": {"expert": 2}, "placement": [0, 2] * 5}, "names device 2"),
        ({"mesh": {"expert": 2}, "placement": [0, 1]}, "10 experts"),
        ({"mesh": {"expert": 2}, "placement": [0.5] * 10}, "not float64"),
    ],
)
def test_a_wrong_mesh_is_refused_before_reading(load, monkeypatch, settings, complaint):
    monkeypatch.setattr("moejax.parallel.MeshPartition.place", lambda *_: pytest.fail("a weight was read"))
    with pytest.raises(moejax.MoejaxError, match=complaint):
        load("cpu", **settings)


def test_a_model_that_cannot_fit_or_be_offloaded_is_refused_before_reading(tmp_path, monkeypatch):
    path = write_gguf(
        tmp_path / "model.gguf", CONFIG | {"num_experts": 4096, "moe_intermediate_size": 2**15}, source=None
    )
    with path.open("r+b") as file:
        file.truncate(420 * 10**9)  # sparse
    monkeypatch.setattr("moejax.parallel.MeshPartition.place", lambda *_: pytest.fail("a weight was read"))
    with pytest.raises(moejax.MoejaxError, match=r"mesh of 4 devices.* needs 5\d\d\.\d GB, and the cpu has [\d.]+ GB"):
        moejax.load(path, backend="reference", mesh={"expert": 4})
