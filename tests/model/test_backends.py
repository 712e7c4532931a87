"""Whole models on the fast backends."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moejax
from moejax.api.model_loader import ModelLoader
from moejax.checkpoints import open_checkpoint
from moejax.compress.on_load import read_weight
from moejax.decoder.building import build
from moejax.inference.kv_cache import ROW_TOKENS, KVCache, rows_of
from moejax.inference.runner import Runner
from moejax.inference.step import Row
from moejax.models import Qwen3MoeModel
from tests.support.accelerators import GPUS, accelerator
from tests.support.models import LOPSIDED, VARIANTS, tensor_values, write_gguf
from tests.support.numpy_model import forward
from tests.support.weights import nmse

IDS = np.random.default_rng(1).integers(0, 300, 21)


@pytest.fixture
def kernels(request, capfd):
    with accelerator(request.param, capfd) as kernels:
        yield kernels


def on_an_accelerator(kernels, path):
    """Without the self-check, which has tests of its own."""
    checkpoint = open_checkpoint(path)
    read = partial(read_weight, checkpoint, checkpoint.outline)
    return build(Qwen3MoeModel, *ModelLoader(kernels, None, jnp.bfloat16).read(checkpoint.outline, read, "a layer"))


ONE_LAYER = LOPSIDED | {"num_hidden_layers": 1, "num_experts": 4, "moe_intermediate_size": 256}


@pytest.mark.parametrize("kernels", GPUS, indirect=True)
def test_a_whole_model_prefills_and_decodes_on_a_gpu(tmp_path, kernels):
    config = ONE_LAYER | {"head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    slots = KVCache(Runner(on_an_accelerator(kernels, write_gguf(tmp_path / "m.gguf", config, "Q4_K_M"))), 1, 64)
    got = [slots.advance(rows_of(0, 0, IDS[:9]), ROW_TOKENS).logits[0]]
    got += [slots.advance([Row(0, at, IDS[at : at + 1])], 1).logits[0] for at in range(9, 12)]
    want = forward(config, tensor_values(config, "Q4_K_M"), IDS[:12])[8:]
    assert nmse(np.array(got), want, axis=-1).max() < 1e-3
    assert kernels.used == dict.fromkeys(["attention", "decode_layer", "experts", "matmul"], "gpu")


@pytest.mark.parametrize("kernels", ["gpu", "tpu"], indirect=True)
def test_an_edited_layer_with_packed_sequences_on_an_accelerator(tmp_path, kernels):
    config = ONE_LAYER
    model = on_an_accelerator(kernels, write_gguf(tmp_path / "model.gguf", config, "Q4_K_M"))
    view, segments = (
        moejax.LanguageModel(model).edit("expert_ids", lambda x, at: x // 2 - 1),
        np.repeat([0, 1, 2], [2, 6, 13]),
    )
    got = jax.jit(lambda lm, ids: lm.logits(ids, segments))(view, IDS)

    def edit(point, layer, x):
        return x // 2 - 1 if point == "expert_ids" else x

    for own in (segments == 1, segments == 2):
        want = forward(config, tensor_values(config, "Q4_K_M"), IDS[own], edit=edit)
        assert np.median(nmse(got[own], want, axis=-1)) < 1e-3
    assert all(label.startswith(kernels.backend) for label in kernels.used.values())


def test_past_the_width_limit_dense_and_sparse_layers_run_unfused(tmp_path):
    config = VARIANTS["interleaved"]
    path, want = (
        write_gguf(tmp_path / "model.gguf", config, "Q4_K_M"),
        forward(config, tensor_values(config, "Q4_K_M"), IDS),
    )
    lm = moejax.load(path, fused_max_width=511)
    assert np.median(nmse(lm.logits(IDS), want, axis=-1)) < 1e-3
    assert "experts" not in lm.kernels
    assert all(path.endswith("is past fused_max_width, 511") for path in lm.expert_paths)


def test_each_layer_reports_its_own_path(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", VARIANTS["interleaved"], "Q4_K_M")
    lm = moejax.load(path, fused_max_width=512, backend="cpu")
    program = jax.jit(lambda model, ids: model(ids).logits).lower(lm.model, IDS).compile().as_text()
    assert [path == "fused" for path in lm.expert_paths] == [False, True, False, False]
    assert program.count('custom_call_target="moejax_experts"') == 1
    assert moejax.load(path, fused=False).expert_paths == ["unfused: turned off"] * 4


@pytest.mark.parametrize(("mix", "tolerance"), [("F32", 1e-9), ("Q4_K_M", 3e-3)])
@pytest.mark.slow
def test_gradients_equal_the_references(tmp_path, mix, tolerance):
    config = LOPSIDED | {"num_hidden_layers": 1, "num_experts": 3}  # all are chosen, so no choice can flip
    path = write_gguf(tmp_path / "model.gguf", config, mix)

    def gradients(backend):
        graph, parameters, packed = nnx.split(moejax.load(path, backend=backend).model, nnx.Param, ...)

        def loss(parameters, packed):
            return -jax.nn.log_softmax(nnx.merge(graph, parameters, packed)(IDS[:-1]).logits)[
                np.arange(20), IDS[1:]
            ].mean()

        return jax.tree.leaves(jax.jit(jax.grad(loss))(parameters, packed))

    assert max(map(nmse, gradients("cpu"), gradients("reference"))) < tolerance
