"""A checkpoint's sampling settings are read in each spelling, and come through every export."""

import json
from dataclasses import replace

import gguf
import pytest

import moejax
from moejax import CheckpointError, MoejaxError
from moejax.api.prompts import make_request
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.generation import read_generation
from moejax.settings import Settings
from tests.support.folders import write_hugging_face
from tests.support.models import SMALL, write_gguf

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ONE_LAYER = SMALL | {"num_hidden_layers": 1, "mlp_only_layers": []}
THINKING = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}


def folder_stating(folder, stated, in_config=None):
    write_hugging_face(folder, ONE_LAYER | (in_config or {}))
    if stated is not None:
        (folder / "generation_config.json").write_text(json.dumps(stated))
    return folder


@pytest.mark.parametrize(
    ("stated", "in_config", "want"),
    [
        (THINKING, {"temperature": 0.3}, {"temperature": 0.6, "top_k": 20, "top_p": 0.95}),
        ({"do_sample": False, "temperature": 0.6}, None, {"temperature": 0}),
        ({"max_new_tokens": 9, "max_length": 20, "top_k": -1, "min_p": None}, None, {"max_tokens": 9, "top_k": 0}),
        ({"pad_token_id": 1, "max_length": 2048, "talker_top_k": 50, "num_beams": 1}, None, {}),
        (None, {"do_sample": True, "temperature": 0.3}, {"temperature": 0.3}),
        (None, {"do_sample": False, "temperature": 1.0, "top_k": 50, "max_length": 20}, {}),
    ],
)
def test_only_what_a_folder_states_is_taken(tmp_path, stated, in_config, want):
    assert open_checkpoint(folder_stating(tmp_path, stated, in_config)).sampling == want


def test_llama_cpps_keys(tmp_path):
    def state(writer, _):
        writer.add_sampling_temp(0.6)
        writer.add_sampling_top_k(1)
        writer.add_sampling_min_p(0.05)
        writer.add_sampling_penalty_repeat(1.1)

    sampling = open_checkpoint(write_gguf(tmp_path / "model.gguf", ONE_LAYER, edit=state)).sampling
    assert sampling == {"temperature": 0.6, "top_k": 1, "min_p": 0.05, "repetition_penalty": 1.1}


@pytest.mark.parametrize(
    "stated", [{"top_p": 1.5}, {"temperature": "0.6"}, {"top_k": 2.5}, {"temperature": float("nan")}, {"do_sample": 1}]
)
def test_an_impossible_value_is_named(tmp_path, stated):
    with pytest.raises(CheckpointError, match=rf"generation_config\.json: {next(iter(stated))} must be"):
        open_checkpoint(folder_stating(tmp_path, stated))


@pytest.mark.parametrize(
    ("stated", "temp"), [(THINKING | {"presence_penalty": 1.5, "max_new_tokens": 99}, 0.6), ({"do_sample": False}, 0)]
)
def test_settings_come_through_every_format_in_turn(tmp_path, stated, temp):
    unmet = {"no_repeat_ngram_size": 3, "mirostat": 2, "stop_strings": ["."], "min_new_tokens": 2}
    moejax.quantize(folder_stating(tmp_path / "source", stated | unmet), tmp_path / "model.gguf", "F32")
    moejax.load(tmp_path / "model.gguf").save(tmp_path / "saved")
    (saved := moejax.load(tmp_path / "saved")).save(tmp_path / "exported", "safetensors")
    with pytest.raises(MoejaxError, match="no_repeat_ngram_size"):
        saved.generate([1], stop=[])
    fields = gguf.GGUFReader(tmp_path / "model.gguf").fields
    assert fields["general.sampling.temp"].contents() == pytest.approx(temp)
    assert fields["general.sampling.mirostat"].contents() == 2
    written = json.loads((tmp_path / "exported/generation_config.json").read_text())
    assert written == stated | unmet | {"bos_token_id": None, "eos_token_id": [258]}


@pytest.fixture
def asked(lm):
    """The request for a prompt of three tokens, to a checkpoint that states these settings."""

    def request(stated, **given):
        sampling, metadata = read_generation(Settings("generation_config.json", stated), 2048)
        return make_request(replace(lm, _sampling=sampling, _metadata=metadata)._reader(), [1, 2, 3], **given)

    return request


@pytest.mark.parametrize(
    ("stated", "given", "want"),
    [
        ({"stop_strings": "."}, {}, {"stop": ["."]}),
        ({"stop_strings": ["."], "min_new_tokens": 5}, {"stop": [], "min_tokens": 0}, {"stop": [], "min_tokens": 0}),
        ({"min_new_tokens": 5}, {}, {"min_tokens": 5}),
        ({"min_new_tokens": 5}, {"max_tokens": 2}, {"min_tokens": 2, "max_tokens": 2}),
        ({"max_new_tokens": 2}, {"min_tokens": 5}, {"min_tokens": 5, "max_tokens": 5}),
        ({"min_length": 7, "max_length": 64}, {}, {"min_tokens": 4, "max_tokens": 61}),
        ({"max_length": 2, "max_new_tokens": 9}, {}, {"max_tokens": 9}),
    ],
)
def test_where_a_reply_ends_is_the_checkpoints_unless_the_caller_says(asked, stated, given, want):
    request = asked(stated, **given)
    assert {name: getattr(request, name) for name in want} == want


@pytest.mark.parametrize(
    ("stated", "way_out"),
    [
        ({"suppress_tokens": [3]}, {"ignore_unsupported": True}),
        ({"num_beams": 4}, {"ignore_unsupported": True}),
        ({"typical_p": 0.9}, {"temperature": 0}),
        ({"penalty_last_n": 64, "penalty_repeat": 1.1}, {"repetition_penalty": 1.1}),
    ],
)
def test_what_cannot_be_applied_is_refused_at_generation(asked, stated, way_out):
    with pytest.raises(MoejaxError, match=f"{next(iter(stated))}, which moejax cannot apply.*ignore_unsupported"):
        asked(stated)
    assert asked(stated, max_tokens=2, **way_out).max_tokens == 2


def test_neutral_values_ask_for_nothing(asked):
    neutral = {
        "num_beams": 1, "typical_p": 1.0, "epsilon_cutoff": 0.0, "suppress_tokens": [], "bad_words_ids": None,
        "max_length": 20, "min_length": 0, "token_healing": False, "num_assistant_tokens": 20, "mirostat": 0,
        "mirostat_tau": 5.0, "penalty_last_n": 64, "penalty_repeat": 1.0, "xtc_probability": 0.0, "xtc_threshold": 0.1,
        "sequence": "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature",
    }  # fmt: skip
    assert asked(neutral) == asked({})
