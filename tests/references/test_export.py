"""What is saved for transformers and PEFT, loaded by them; and what PEFT saves. With -s, the errors are printed."""

from types import SimpleNamespace

import numpy as np
import pytest

import moejax
from moejax.checkpoints.hugging_face import safetensors_file
from tests.support import peers
from tests.support.chats import CHATS, TEXTS, assert_same_as_transformers
from tests.support.exports import SMALL, with_random_adapter
from tests.support.folders import write_hugging_face
from tests.support.models import TEMPLATE, VARIANTS, VL, byte_vocabulary, write_gguf
from tests.support.weights import nmse

pytestmark = pytest.mark.peers
EXACT = {"backend": "reference", "dtype": "float32"}
IDS = np.random.default_rng(1).integers(0, 300, 32).tolist()
BASES = {name: VARIANTS[name] | SMALL for name in ("plain", "interleaved-yarn", "dense", "granite")}
BASES["plain"] |= {"norm_topk_prob": False}
MODELS = [*BASES, "vl", "packed", "pruned and adapted"]
OURS = {
    "every matrix": ("interleaved-yarn", lambda layer, role: True),
    "granite": ("granite", lambda layer, role: True),
    "dense": ("dense", lambda layer, role: True),
    "one gate, one up": ("plain", lambda layer, role: (layer, role) in [(0, "gate"), (1, "up"), (1, "down")]),
    "one down, one query": ("plain", lambda layer, role: (layer, role) in [(0, "down"), (1, "query")]),
}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
THEIRS = {
    "every matrix": ("interleaved-yarn", {"target_modules": "all-linear", "r": 4, "lora_alpha": 6}),
    "patterns": (
        "plain",
        {
            "target_modules": ["q_proj", "o_proj", "embed_tokens", "lm_head"],
            "target_parameters": ["mlp.gate.weight", *EXPERTS["target_parameters"]],
            "use_rslora": True,
            "rank_pattern": {r"layers\.1\..*_proj": 3, "gate_up_proj": 5, "gate.weight": 2},
            "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 20, "down_proj": 3, "proj": 99},
        },
    ),
    "bfloat16": ("granite", {"target_modules": r".*\.0\..*[kv]_proj"} | EXPERTS),
    "only gate and up": (
        "granite",
        {"target_modules": [], "target_parameters": ["1.block_sparse_moe.experts.gate_up_proj"]},
    ),
    "tied": ("dense", {"target_modules": ["embed_tokens", "up_proj"], "ensure_weight_tying": True}),
    "one layer": ("dense", {"target_modules": ["v_proj", "gate_proj"], "layers_to_transform": [1]}),
}

UNMERGED = ("our dense", "their every matrix", "their tied")  # the rest run their base's programs, and compile none


def _padded_vocabulary():
    """With a token that begins every text, and unused ones at the end."""
    tokens, types, merges = byte_vocabulary(300)

    def edit(writer, table):
        writer.add_bos_token_id(256)
        writer.add_add_bos_token(True)
        writer.add_pad_token_id(ord("a"))  # which must not keep "ab" from merging

    return {"vocabulary": (tokens, types[:290] + [5] * 10, merges, TEMPLATE), "edit": edit}


@pytest.fixture(scope="module")
def exchange(tmp_path_factory):
    """Saves everything, and starts transformers once."""
    home, calls = tmp_path_factory.mktemp("export"), {}
    sources = {name: write_hugging_face(home / name, config) for name, config in BASES.items()}
    sources["vl"] = write_gguf(home / "vl.gguf", VL | SMALL | {"mrope_section": [4, 2, 2]})
    sources["packed"] = write_gguf(home / "packed.gguf", VARIANTS["granite"], "Q4_K_M", **_padded_vocabulary())
    models = {name: moejax.load(source, **EXACT) for name, source in sources.items()}
    models["pruned and adapted"] = with_random_adapter(models["plain"])[0].prune(0.3).route(2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(safetensors_file, "SHARD_BYTES", 10**7)
        for name, lm in models.items():
            lm.save(folder := home / f"saved {name}", "safetensors", dtype="float32")
            calls[f"model {name}"] = "logits", {"folder": folder, "ids": IDS}
    for name in ("vl", "packed"):
        calls[f"tokens {name}"] = (
            "tokenize",
            {"folder": home / f"saved {name}", "texts": [*TEXTS, "abc"], "chats": CHATS},
        )
    calls["ends"] = "end_ids", {"folder": home / "saved packed"}
    adapted = {name: with_random_adapter(models[base], chosen)[0] for name, (base, chosen) in OURS.items()}
    for name, lm in adapted.items():
        lm.save_adapter(folder := home / f"our {name}", "peft")
        calls[f"our {name}"] = "adapted_logits", {"folder": sources[OURS[name][0]], "adapter": folder, "ids": IDS}
    for name, (base, settings) in THEIRS.items():
        given = {"folder": sources[base], "adapter": home / f"their {name}", "ids": IDS, "settings": settings}
        calls[f"their {name}"] = "write_peft", given | {"dtype": name if name == "bfloat16" else "float32"}
    return SimpleNamespace(
        home=home, models=models, adapted=adapted, answers=peers.transformers("several", calls=calls)
    )


def _assert_same_logits(exchange, key, lm, base=None):
    if base and key not in UNMERGED:
        lm = lm.merge_adapter()
    error = nmse(lm.logits(IDS), exchange.answers[key])
    print(f"{key}: {error:.1e}")
    assert error < 1e-9
    if base:
        assert nmse(exchange.models[base].logits(IDS), exchange.answers[key]) > 1e-7


@pytest.mark.parametrize("name", MODELS)
def test_transformers_gives_our_logits(exchange, name):
    _assert_same_logits(exchange, f"model {name}", exchange.models[name])


@pytest.mark.parametrize("name", ["vl", "packed"])
def test_transformers_gives_the_ids_of_a_ggufs_tokenizer(exchange, name):
    assert_same_as_transformers(exchange.models[name].tokenizer, exchange.answers[f"tokens {name}"], [*TEXTS, "abc"])


def test_transformers_ends_a_reply_where_we_do(exchange):
    assert exchange.answers["ends"] == [258, 256]


@pytest.mark.parametrize("name", OURS)
def test_peft_gives_our_logits_with_our_adapter(exchange, name):
    _assert_same_logits(exchange, f"our {name}", exchange.adapted[name], OURS[name][0])


@pytest.mark.parametrize("name", THEIRS)
def test_we_give_pefts_logits_with_its_adapter(exchange, name):
    lm = moejax.load(exchange.home / (base := THEIRS[name][0]), adapter=exchange.home / f"their {name}", **EXACT)
    _assert_same_logits(exchange, f"their {name}", lm, base)
