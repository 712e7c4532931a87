"""The real compilers, at the real shapes, for devices that are not there."""

import re

import pytest

from moejax.checkpoints.presets import PRESETS
from moejax.inference.plan import make_plan
from moejax.kernels.mosaic_gpu import CAPABILITIES
from tests.support.absent_devices import (
    CARDS,
    assert_compiles_well,
    compile_for,
    count_bundles,
    count_launches,
    most_shared_bytes,
)
from tests.support.families import PUBLISHED_SHAPES
from tests.support.full_size import CONTEXT, outline_of
from tests.support.weights import DISTINCT, FLOAT_TYPES, KINDS

pytestmark = pytest.mark.compile
exhaustive = pytest.mark.exhaustive
COMMON = ["Q4_K", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS", "BF16"]
GRADIENTS = ["input_gradient", "weight_gradient", "attention_gradient", "experts_gradient"]


def cases(operations, types, token_counts):
    return [f"{name}:{kind}:{tokens}" for name in operations for kind in types for tokens in token_counts]


@pytest.mark.parametrize("device", ["h100", "v5e"])
@pytest.mark.parametrize("tokens", [1, 512])
def test_each_way_of_decoding(device, tokens):
    assert_compiles_well(device, "30b", cases(["product"], [*KINDS, "BF16"], [tokens]))


@pytest.mark.parametrize("device", ["h100", "v5e"])
def test_two_layer_steps_and_gradients(device):
    backward = cases(GRADIENTS, ["Q4_K"], [512])
    assert_compiles_well(device, "30b", [*cases(["step"], ["Q4_K_M"], [1, 512]), *backward])


@pytest.mark.parametrize("device", [pytest.param(card, marks=() if card == "h100" else exhaustive) for card in CARDS])
def test_a_recurrent_layer_and_one_with_heads_of_256(device):
    """Packed rows take the most registers."""
    steps = cases(["step"], ["Q4_K_M"], [1, 512])
    results = assert_compiles_well(device, "next-80b", [*steps, "attention_gradient:Q4_K_M:512"])
    operations = "attention", "decode_layer", "delta_rule", "experts", "matmul"
    assert results[steps[1]].kernels == dict.fromkeys(operations, "gpu")


@exhaustive
@pytest.mark.parametrize("device", ["h100", "a100"])
@pytest.mark.parametrize("model", PUBLISHED_SHAPES)
def test_the_other_families_steps(device, model):
    results = assert_compiles_well(device, model, cases(["step"], ["Q4_K_M"], [1, 512]))
    assert all(done.kernels["attention"] == done.kernels["matmul"] == "gpu" for done in results.values())


@exhaustive
def test_offloaded_layers_call_the_host_and_share_their_programs():
    shallow, deep = assert_compiles_well("h100", "30b", ["offloaded_step:Q4_K:1:3", "offloaded_step:Q4_K:1:6"]).values()
    assert shallow.programs == deep.programs == 3  # the first layer, one of the others, and the last with the head
    assert (deep.kernels["attention"], deep.kernels["decode_layer"]) == ("gpu", "gpu")
    assert "offloaded to cpu" in deep.kernels["experts"]


@exhaustive
def test_adapters_and_the_largest_table_fit_a_small_card():
    (done,) = compile_for("rtx4090", "30b", ["experts_gradient:IQ1_S:512"]).values()
    assert 32 << 10 < most_shared_bytes(done.log) <= 99 << 10


def test_decoding_is_one_cuda_graph_of_few_launches():
    shallow, deep, sampling = count_launches("h100", "30b", ["step:Q4_K_M:1:2", "step:Q4_K_M:1:4", "sampling:Q4_K_M:1"])
    print(shallow, deep, sampling)
    ((two_layers,),), ((four_layers,),), ((sampled,),) = shallow, deep, sampling  # each one program, and one graph
    assert (four_layers - two_layers) / 2 <= 12
    assert two_layers - 2 * 12 <= 12
    assert sampled <= 12


@exhaustive
def test_an_adapter_adds_three_launches_to_a_decoding_layer():
    ((((two,),)), (((four,),))) = count_launches("h100", "30b", ["adapted_step:Q4_K_M:1:2", "adapted_step:Q4_K_M:1:4"])
    assert (four - two) / 2 <= 15


@exhaustive
@pytest.mark.parametrize("model", ["next-80b", "3.5-35b"])
def test_a_hybrid_decodes_in_few_launches_and_prefills_without_a_loop(model):
    """Of so few layers only the first is recurrent, so a third adds one with attention."""
    steps = [f"step:Q4_K_M:{tokens}:{layers}" for tokens, layers in [(1, 1), (1, 2), (1, 3), (64, 1)]]
    ((recurrent,),), ((two,),), ((three,),), prefill = count_launches("h100", model, steps)
    print(recurrent, two, three, prefill)
    assert recurrent - 8 <= 16  # the embedding and the head take at least so many
    assert three - two <= 16
    assert all(len(graphs) == 1 for graphs in prefill)  # a loop would lie between two CUDA graphs


@exhaustive
def test_the_memory_of_attentions_gradient_is_linear_in_the_length():
    short, long = compile_for("h100", "30b", cases(["attention_gradient"], ["Q4_K"], [8192, 32768])).values()
    assert short.kernels["attention_gradient"] == "gpu"
    assert long.temporary_bytes <= 4.1 * short.temporary_bytes < 4.1 * 8192 * 32 * 128 * 16


@exhaustive
def test_sampling_many_rows_never_stores_the_pairs_that_it_compares():
    (done,) = compile_for("h100", "30b", ["sampling:Q4_K_M:64"]).values()
    assert done.temporary_bytes < 8 * 64 * 151936 * 4  # the pairs would take 28 times the logits


def test_the_users_settings_of_jax_do_not_reach_the_kernels():
    settings = {"JAX_ENABLE_X64": "1", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    steps = [
        *cases(["step"], ["Q4_K_M"], ["1:1", "512:1"]),
        *cases(["input_gradient", "weight_gradient"], ["Q4_K"], [512]),
    ]
    assert set(compile_for("h100", "30b", steps, **settings)[steps[-1]].kernels.values()) == {"gpu"}


def test_every_supported_card_is_among_those_compiled_for():
    assert set(CAPABILITIES) == {f"{major}.{minor}" for _, (major, minor), *_ in CARDS.values()}


@pytest.mark.libtpu
def test_looking_up_tokens_leaves_the_embedding_where_it_is():
    assert_compiles_well("v5e", "30b", cases(["embed"], ["Q8_0", "IQ2_XS"], [1, 512]))


@pytest.mark.parametrize("model", [pytest.param(n, marks=[exhaustive] * bool(c.delta)) for n, c in PRESETS.items()])
@pytest.mark.parametrize("device", ["h100", "a100"])
def test_the_usual_files_at_every_size(device, model):
    assert_compiles_well(device, model, ["experts:Q4_K_M:1", "experts:Q4_K_M:2048", "experts:Q8_0:128"])


@pytest.mark.libtpu
def test_a_q4_k_tile_takes_at_most_a_thousand_bundles():
    assert count_bundles("v5e", ["Q4_K"])["Q4_K"] <= 1000


@exhaustive
@pytest.mark.parametrize("device", ["h100", "v5e"])
@pytest.mark.parametrize("part", range(4))
def test_every_format(device, part):
    types = [*DISTINCT, *FLOAT_TYPES][part::4]
    types = [name for name in types if (device, name) != ("v5e", "F16")]  # loaded as F32 there
    forward = cases(["experts"], types, [1, 2048 if device in CARDS else 128])
    assert_compiles_well(device, "30b", forward + cases(["input_gradient"], types, [4]))


@exhaustive
@pytest.mark.parametrize("device", ["a100", "rtx4090", "v5p", "v6e"])
def test_common_formats_elsewhere(device):
    others = cases(
        ["attention", "packed_attention", "qkv", "head", "input_gradient", "weight_gradient"], ["Q4_K_M"], [1, 512]
    )
    assert_compiles_well(device, "30b", cases(["experts"], COMMON, [1, 2048]) + others)


@exhaustive
@pytest.mark.parametrize("device", CARDS)
def test_steps_and_gradients_on_every_supported_card(device):
    others = cases(GRADIENTS, ["Q4_K"], [512]) + cases(["product"], KINDS[2:5], [1])
    assert_compiles_well(device, "30b", [*cases(["step"], ["Q4_K_M"], [1, 512]), *others])


@exhaustive
@pytest.mark.parametrize(("name", "programs"), [("self_check", 40), ("report", 60)])
def test_no_check_fails_for_its_own_shapes(name, programs):
    (done,) = compile_for("h100", "30b", [f"{name}:Q4_K_M:0"]).values()
    print(done.programs, "programs in", done.seconds, *re.findall(r"checked (.*)", done.log), sep="\n")
    assert done.programs >= programs


@exhaustive
@pytest.mark.parametrize("device", ["h100", "a100", "v5e"])
def test_every_tiling_at_the_235b_size(device):
    dense = cases(["qkv", "output", "head"], ["Q4_K_M"], [1, 512])
    assert_compiles_well(device, "235b", cases(["experts"], ["Q4_K_M"], [32, 128, 256, 512]) + dense)


@exhaustive
@pytest.mark.parametrize("device", ["h100", "v5p"])  # 18.6 GB would not fit on one v5e
@pytest.mark.parametrize("tokens", [1, 2048])
def test_all_48_layers(device, tokens):
    assert_compiles_well(device, "30b", [f"whole_step:Q4_K_M:{tokens}"])


@exhaustive
@pytest.mark.parametrize("device", ["h100", "h100:4"])
@pytest.mark.parametrize("tokens", [1, 2048])
def test_all_of_qwen3_next_compiles_and_fits_as_planned(device, tokens):
    (step,) = assert_compiles_well(device, "next-80b", [f"whole_step:Q4_K_M:{tokens}"]).values()
    plan = make_plan(outline_of("next-80b", "Q4_K_M", None), device, None, CONTEXT, 1)
    print(device, tokens, plan.bytes_per_device, step[1:6])
    assert plan.bytes_per_device == pytest.approx(step.bytes_per_device, rel=0.04)
    assert step.collectives.get("collective-permute", 0) <= 1  # the one cuts the padding off the vocabulary


@exhaustive
@pytest.mark.parametrize("tokens", [1, 2048])
@pytest.mark.libtpu
def test_all_48_layers_on_a_v5e_in_a_format_that_fits(tokens):
    assert_compiles_well("v5e", "30b", [f"whole_step:Q3_K:{tokens}"])
