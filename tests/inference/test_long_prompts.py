import jax
import numpy as np
import pytest

import moejax
from moejax.inference import runner as runners
from tests.support.models import LOPSIDED, write_gguf
from tests.support.weights import nmse

NARROW = LOPSIDED | {
    "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "num_hidden_layers": 2,
    "moe_intermediate_size": 32, "num_experts": 9, "num_experts_per_tok": 8, "max_position_embeddings": 131072,
}  # fmt: skip


@pytest.fixture(scope="module")
def narrow_file(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("narrow") / "model.gguf", NARROW, "Q8_0")


@pytest.mark.exhaustive
def test_70000_tokens_give_one_answer_in_any_chunks(narrow_file, rng, monkeypatch):
    lm, ids = moejax.load(narrow_file, backend="cpu"), rng.integers(0, 300, 70000, np.int32)

    def last_hidden(chunk):
        monkeypatch.setattr(runners, "largest_chunk", lambda platform, size=chunk: size)
        return lm._runner().record(ids)[0][-1]

    assert nmse(last_hidden(512), last_hidden(32768)) < 1e-8


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_memory_is_linear_in_the_length(narrow_file, backend):
    model = moejax.load(narrow_file, backend=backend).model

    def temporaries(tokens):
        program = jax.jit(lambda model, ids: model(ids).logits[-1]).lower(model, np.zeros(tokens, np.int32))
        return program.compile().memory_analysis().temp_size_in_bytes

    # XLA's layout of the buffers moves the bytes for each token by 7% from one length to another.
    assert temporaries(70000) < min(2.2 * temporaries(35000), 70000 * 4096)
