from dataclasses import replace

import numpy as np
import pytest

import moejax
from moejax import MoejaxError
from moejax.inference import kv_cache
from moejax.inference.full_pass import recorded_experts
from moejax.inference.reply import Request
from moejax.inference.sampling import Sampling
from moejax.nn.points import named_places
from tests.support.engines import GREEDY, answered, new_engine, prompts, submit
from tests.support.models import LOPSIDED, tensor_values
from tests.support.numpy_model import forward, softmax


def assert_follows_the_equations(reply):
    """Its scores, and if it is greedy its tokens."""
    request = reply.request
    config = LOPSIDED | {"num_experts_per_tok": request.experts_per_token or LOPSIDED["num_experts_per_tok"]}
    ids = request.prompt + reply.token_ids
    want = np.log(softmax(forward(config, tensor_values(LOPSIDED, "Q4_K_M"), ids)))
    assert reply.token_ids == want[len(request.prompt) - 1 : -1].argmax(-1).tolist()
    first = request.score_from or len(request.prompt)
    scores = [score.logprob for score in reply.prompt_scores + reply.scores]
    assert scores == pytest.approx([want[at - 1, ids[at]] for at in range(first, len(ids))], abs=2e-4)
    assert len(reply.token_ids) == request.max_tokens


@pytest.mark.parametrize("look_ahead", [False, True])
@pytest.mark.slow
def test_requests_join_and_leave_with_settings_of_their_own(exact_lm, look_ahead):
    engine = new_engine(exact_lm)
    engine.look_ahead = look_ahead
    requests = [
        Request(prompt, 1 + 2 * index, GREEDY, experts_per_token=index % 3, alternatives=2)
        for index, prompt in enumerate(prompts(1, 150, 32, 33, 7, 64))
    ]
    early = submit(engine, *requests[:2])
    engine.step()
    scored = Request(*prompts(40), alternatives=0, score_from=5), replace(requests[3], score_from=1)
    for reply in early + answered(engine, *requests[2:], *scored):
        assert_follows_the_equations(reply)


@pytest.mark.exhaustive
def test_more_experts_than_usual(exact_lm):
    requests = (Request(*prompts(9), 3, GREEDY, experts_per_token=count, alternatives=0) for count in (5, 0))
    for reply in answered(new_engine(exact_lm), *requests):
        assert_follows_the_equations(reply)


@pytest.mark.parametrize("model", [pytest.param("exact_lm", marks=pytest.mark.slow), "lm"])
def test_neighbours_change_nothing(request, model):
    lm, sampling = request.getfixturevalue(model), Sampling(temperature=1, frequency_penalty=0.5, seed=5)
    own = Request(*prompts(45), 12, sampling, alternatives=3)
    (alone,) = answered(new_engine(lm), own)
    others = [Request(prompt, 9, Sampling(), experts_per_token=2) for prompt in prompts(70, 3, 20, 300)]
    among = answered(new_engine(lm), *others[:2], own, *others[2:])[2]
    assert among.token_ids == alone.token_ids
    assert model == "lm" or among.scores == alone.scores


def test_decoding_goes_on_while_a_long_prompt_is_fed(lm):
    engine = new_engine(lm, interactive=True)
    (first,) = submit(engine, Request([1], 100, GREEDY))
    engine.step()
    (second,) = submit(engine, Request(*prompts(1000), 1))
    while not second.done:
        engine.step()
    assert len(first.token_ids) >= 8


def test_a_prefix_is_fed_once(exact_lm):
    engine, (common,) = new_engine(exact_lm), prompts(100)
    first, second = answered(engine, *(Request([*common, end], 4, GREEDY, alternatives=0) for end in (1, 2)))
    turn = Request([*first.request.prompt, *first.token_ids, 7, 8], 3, GREEDY, alternatives=0)
    next_turn, rerouted = answered(engine, turn, replace(turn, experts_per_token=2))
    assert [reply.cached_tokens for reply in (first, second, next_turn, rerouted)] == [0, 100, 104, 0]
    for reply in (second, next_turn, rerouted):
        assert_follows_the_equations(reply)


@pytest.mark.parametrize("look_ahead", [False, True])
@pytest.mark.parametrize("steps", [1, 4])
def test_a_cancelled_request_frees_its_slot_and_leaves_no_trace(exact_lm, look_ahead, steps):
    engine, (prompt,) = new_engine(exact_lm), prompts(130)
    engine.look_ahead = look_ahead
    doomed = submit(engine, *[Request(prompt, 500, Sampling(seed=1))] * 5)
    for _ in range(steps):
        engine.step()
    for reply in doomed:
        engine.cancel(reply)
    assert engine.idle
    assert_follows_the_equations(*answered(engine, Request([*prompt, 9], 3, GREEDY, alternatives=0)))


def test_a_batch_keeps_its_order_and_each_prompts_settings(lm):
    texts, each = ["b" * 40, "a", "c"] * 2, [{"seed": seed, "max_tokens": 1 + seed} for seed in range(6)]
    replies = lm.generate_batch(texts, each=each, batch_size=4, temperature=1.2)
    want = [lm.generate(text, temperature=1.2, **own) for text, own in zip(texts, each, strict=True)]
    assert [(r.text, r.token_ids) for r in replies] == [(r.text, r.token_ids) for r in want]
    assert lm.generate_batch([]) == []


def test_several_samples_for_each_prompt_differ_and_follow_from_its_seed(lm):
    settings = {"max_tokens": 6, "temperature": 2, "top_k": 0, "seed": 5}
    groups = lm.generate_batch(["b" * 40, "a"], n=3, **settings)
    assert [[reply.prompt_ids[0] for reply in group] for group in groups] == [[98] * 3, [97] * 3]
    assert len({tuple(reply.token_ids) for group in groups for reply in group}) == 6
    assert groups[1][0].token_ids == lm.generate("a", **settings).token_ids
    assert [r.token_ids for r in lm.generate_batch(["a"], n=2, **settings)[0]] == [r.token_ids for r in groups[1][:2]]


@pytest.mark.parametrize("look_ahead", [False, True])
@pytest.mark.parametrize("model", ["lm", pytest.param("hybrid", marks=pytest.mark.slow)])
def test_samples_share_a_prefill_and_what_was_recorded_of_it(request, model, look_ahead):
    lm, (prompt,) = request.getfixturevalue(model), prompts(100)
    engine = new_engine(lm, places=(places := named_places(lm.config, "expert_ids")))
    engine.look_ahead = look_ahead
    replies = answered(engine, *(Request(prompt, 3, Sampling(temperature=2, seed=n), record=places) for n in range(5)))
    assert [reply.cached_tokens for reply in replies] == [0, 99, 99, 99, 99]
    for reply in replies:
        want = lm.trace(prompt + reply.token_ids[:2]).expert_ids
        np.testing.assert_array_equal(recorded_experts(reply)[:, : want.shape[1]], want)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [({"each": [{}]}, "list of 2 dicts"), ({"batch_size": 0}, "batch_size"), ({"experts_per_token": 11}, "experts")],
)
def test_bad_batches(lm, settings, complaint):
    with pytest.raises(MoejaxError, match=complaint):
        lm.generate_batch(["a", "b"], **settings)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"data": 2, "expert": 2}, pytest.param({"expert": 3}, marks=pytest.mark.exhaustive)])
def test_on_a_mesh(packed_file, mesh):
    engine, (common,) = new_engine(moejax.load(packed_file, backend="reference", mesh=mesh)), prompts(70)
    requests = [Request(common + rest, 4, GREEDY, alternatives=0) for rest in prompts(1, 40, 5, 9, 2)]
    replies = answered(engine, *requests, Request(*prompts(3), 3, GREEDY, experts_per_token=2, alternatives=0))
    assert replies[3].cached_tokens == 70
    for reply in replies:
        assert_follows_the_equations(reply)


@pytest.mark.parametrize("mesh", [None, pytest.param({"expert": 3}, marks=pytest.mark.slow)])
def test_a_chat_feeds_only_what_is_new_even_when_its_cache_grows(packed_file, monkeypatch, mesh):
    monkeypatch.setattr(kv_cache, "SMALLEST_POOL", 256)
    session, said, cached = moejax.load(packed_file, backend="reference", mesh=mesh)._session(keep=True), [], []
    for turn in prompts(20, 21, 223):
        generation = session.stream(Request([*said, *turn], 3, GREEDY, alternatives=0))
        said += turn + generation.finish().token_ids
        cached.append(generation._reply.cached_tokens)
        assert_follows_the_equations(generation._reply)
    assert cached == [0, 22, 46]
    assert session._spare.cache.capacity == 512
