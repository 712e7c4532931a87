"""Each family against transformers and llama.cpp, on a model that transformers made. With -s, errors are printed."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx

import moejax
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.tensors.published import from_published
from tests.support import peers
from tests.support.families import BEYOND_LLAMA_CPP, PUBLISHED
from tests.support.models import SMALL, write_gguf
from tests.support.weights import nmse

pytestmark = pytest.mark.peers
EXACT = {"backend": "reference", "dtype": "float32"}
IDS = np.random.default_rng(0).integers(0, 300, 90).tolist()
IDS[40] = IDS[70] = IDS[71] = 258  # which no n-gram reaches across
every_family = pytest.mark.parametrize("name", PUBLISHED)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The folder of all the models and their gradients, and by name what transformers computes."""
    root, calls = tmp_path_factory.mktemp("families"), {}
    for name, config in PUBLISHED.items():
        calls[f"write {name}"] = "write", {"folder": root / name, "config": config}
        calls[name] = "run", {"folder": root / name, "ids": IDS, "gradients_to": root / f"{name}-gradients"}
    return root, peers.families("several", calls=calls)


def through_the_cache(lm, ids):
    cache, logits = lm.model.new_cache(128), []
    for piece in np.split(np.array([ids]), [37, 38, 39, 40, 41, 42, 79], axis=1):
        output = lm.model(piece, cache=cache)
        cache = output.cache
        logits.append(output.logits[0])
    return np.concatenate(logits)


@every_family
@pytest.mark.parametrize("backend", ["cpu", pytest.param("reference", marks=pytest.mark.exhaustive)])
def test_logits_whole_and_through_the_cache(made, name, backend):
    lm, want = moejax.load(made[0] / name, backend=backend), made[1][name]
    errors = nmse(lm.logits(IDS), want["logits"]), nmse(through_the_cache(lm, IDS), want["logits"])
    print(f"{name}: whole {errors[0]:.1e}, through the cache {errors[1]:.1e}")
    assert max(errors) < 1e-6
    last = lm.config.layer_count - 1
    patterns = lm.trace(IDS, record={"attention": last})["attention", last]
    assert nmse(patterns[-1], want["last_patterns"]) < 1e-6


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * name.startswith("qwen4")) for name in PUBLISHED]
)
def test_gradients(made, name):
    """Of every weight. Those of transformers are read as a checkpoint, and so get its changes of form."""
    lm, ids = moejax.load(made[0] / name), np.array(IDS)
    if lm.config.ngrams:  # on the device, it has one too
        lm = lm.replace(lm.tensors("per_layer_token_embd.weight"))
    graph, parameters, rest = nnx.split(lm.model, nnx.Param, ...)

    def loss(parameters):
        logits = nnx.merge(graph, parameters, rest)(ids).logits[:-1]
        return -jax.nn.log_softmax(logits)[np.arange(len(logits)), ids[1:]].mean()

    got = nnx.merge(graph, jax.jit(jax.grad(loss))(parameters), rest).weights()
    weights, errors = lm.model.weights(), {}
    for (layer, role), tensor in open_checkpoint(made[0] / f"{name}-gradients").tensors.items():
        want, values = np.asarray(tensor.read(), float), from_published(lm.config, role).values
        want = values[1](want) if values else want
        own = got[layer, role] * (weights[layer, role] if role == "delta_rate" else 1)  # theirs is of the logarithm
        if role.startswith("index_"):
            assert not want.any()
            assert not np.asarray(own).any()
        elif role != "router_bias":
            errors[layer, role] = nmse(own, want)
    print(f"{name}: at most {max(errors.values()):.1e}, in {max(errors, key=errors.get)}")
    assert max(errors.values()) < 1e-6


@pytest.mark.exhaustive
def test_transformers_and_peft_read_what_is_saved(made, tmp_path):
    calls, adapted = {}, {}
    for name in PUBLISHED:
        lm = moejax.load(made[0] / name)
        lm.save(tmp_path / name, format="safetensors", dtype="float32")
        lm = lm.lora(4, match="blk")
        rng, factors = np.random.default_rng(0), lm.tensors("lora_b")
        lm = lm.replace({label: 0.03 * rng.standard_normal(factor.shape) for label, factor in factors.items()})
        lm.save_adapter(adapter := tmp_path / f"{name}-adapter", format="peft")
        adapted[name] = lm.logits(IDS)
        assert nmse(moejax.load(tmp_path / name, adapter=adapter).logits(IDS), adapted[name]) < 1e-9
        assert nmse(through_the_cache(lm, IDS), adapted[name]) < 1e-9
        calls[name] = "run", {"folder": tmp_path / name, "ids": IDS}
        calls[f"adapted {name}"] = "adapted_logits", {"folder": tmp_path / name, "adapter": adapter, "ids": IDS}
    found = peers.families("several", calls=calls)
    for name in PUBLISHED:
        assert nmse(found[name]["logits"], made[1][name]["logits"]) < 1e-9, name
        assert nmse(found[f"adapted {name}"], adapted[name]) < 1e-6, name


def with_a_tokenizer(folder, tmp_path):
    """One that llama.cpp reads."""
    tokenizer = moejax.load(write_gguf(tmp_path / "tokenizer.gguf", SMALL)).tokenizer
    return replace(moejax.load(folder), _load_tokenizer=lambda: tokenizer)


# This llama.cpp is older than Qwen4, which test_converter.py has.
@pytest.mark.parametrize("name", [name for name in PUBLISHED if name not in (*BEYOND_LLAMA_CPP, "qwen4_exp")])
def test_llama_cpp_reads_what_is_saved(made, name, tmp_path):
    lm = with_a_tokenizer(made[0] / name, tmp_path)
    lm.save(path := tmp_path / "model.gguf")
    print(f"{name}: {(distance := peers.distance_from_llama_cpp(lm, path, tmp_path)):.1e}")
    assert distance < 1e-6


@pytest.mark.parametrize("name", BEYOND_LLAMA_CPP)
def test_what_llama_cpp_would_run_wrongly_is_a_file_for_moejax_alone(made, name, tmp_path):
    with pytest.warns(UserWarning, match="only moejax"):
        moejax.load(made[0] / name).save(tmp_path / "model.gguf")
    assert nmse(moejax.load(tmp_path / "model.gguf").logits(IDS), made[1][name]["logits"]) < 1e-6
