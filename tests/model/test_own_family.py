"""A family that is defined outside the package. tests/references/test_ideas.py holds Mixtral to transformers."""

import json
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import moejax
from experiments.own_family import MIXTRAL, MixtralLayer, MixtralModel
from moejax import CheckpointError, MoejaxError, models
from moejax.models import family
from tests.support.tiny import TINY
from tests.support.weights import nmse

IDS = np.arange(5, 25)
STOCK = replace(TINY, qk_norm=False)


class BiasedLayer(MixtralLayer):
    def __init__(self, config, index):
        super().__init__(config, index)
        self.bias = nnx.Param(jnp.zeros(config.hidden_size))

    def __call__(self, x, ctx):
        return super().__call__(x, ctx) + self.bias[...]


class BiasedModel(MixtralModel):
    def __init__(self, config):
        super().__init__(config)
        self.layers = nnx.List(BiasedLayer(config, index) for index in range(config.layer_count))


@pytest.fixture(autouse=True)
def registered():
    models.register(replace(MIXTRAL, model=BiasedModel))


@pytest.fixture
def folder(tmp_path):
    """A Qwen3-MoE whose norms of queries and keys are taken out, with a bias."""
    moejax.init(TINY).save(path := tmp_path / "folder", "safetensors", dtype="float32")
    (file,) = path.glob("*.safetensors")
    tensors = {name: value for name, value in load_file(file).items() if "_norm." not in name}
    save_file(tensors | {"model.layers.0.bias": np.linspace(-0.1, 0.1, 32, dtype="f")}, file)
    (path / "model.safetensors.index.json").unlink(missing_ok=True)
    config = json.loads((path / "config.json").read_text()) | {"model_type": "mixtral", "intermediate_size": 32}
    (path / "config.json").write_text(json.dumps(config))
    return path


def test_its_own_parameters_are_read_by_their_paths_and_saved(folder, tmp_path):
    lm, bias = moejax.load(folder), np.linspace(-0.1, 0.1, 32)
    assert nmse(lm.logits(IDS), moejax.init(STOCK).edit("residual", lambda x, at: x + bias, 1).logits(IDS)) < 1e-10
    lm.save(tmp_path / "saved")
    np.testing.assert_array_equal(moejax.load(tmp_path / "saved").logits(IDS), lm.logits(IDS))
    family.FAMILIES.pop()
    with pytest.raises(CheckpointError, match="family 'mixtral' is not supported"):
        moejax.load(tmp_path / "saved")


@pytest.mark.slow
def test_it_is_packed_trained_and_pruned_like_any_other(folder):
    lm = moejax.load(folder, quantize="Q8_0")
    assert lm.types["blk.0.ffn_up_exps.weight"] == "Q8_0"
    tuned = moejax.finetune(lm, IDS, steps=8, learning_rate=0.01).prune([(0, 2)])
    assert tuned.history.losses[-1] < tuned.history.losses[0] - 0.05
    assert (tuned.tensors("bias")["layers.0.bias"] != lm.tensors("bias")["layers.0.bias"]).all()
    assert len(tuned.generate(IDS, max_tokens=3, ignore_eos=True).token_ids) == 3


def test_gguf_and_safetensors_refuse_it(tmp_path):
    lm = moejax.init(replace(STOCK, family="mixtral"))
    for format in ("gguf", "safetensors"):
        with pytest.raises(MoejaxError, match="cannot hold the family mixtral"):
            lm.save(tmp_path / "out", format)
    with pytest.raises(MoejaxError, match="imatrix cannot hold the family mixtral"):
        moejax.imatrix(lm, IDS)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"name": "qwen3moe"}, "qwen3moe has that name"),
        ({"model_types": {"qwen3": "Qwen3ForCausalLM"}}, "qwen3 has that name or model_type"),
        ({"model": MixtralLayer}, "subclass of moejax.models.Decoder"),
        ({"config_keys": {"expert_with": "intermediate_size"}}, "did you mean 'expert_width'"),
    ],
)
def test_mistakes_are_named(change, complaint):
    with pytest.raises(MoejaxError, match=complaint):
        models.register(replace(MIXTRAL, **change))
    assert family.FAMILIES[-1].model is BiasedModel
