"""Speculative decoding. The expectation is always the reply without drafts."""

from collections import Counter
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import moejax
from moejax import MoejaxError
from moejax.api import drafts as choosing
from moejax.inference.drafts import Drafter, ModelDrafter, compiling
from moejax.inference.drafts.lengths import StepCosts, TrackRecord, best_lengths
from moejax.inference.drafts.lookup import longest_match
from moejax.inference.engine import Engine
from moejax.inference.reply import Request
from moejax.inference.sampling import Sampling
from moejax.nn.points import named_places
from tests.support.compiling import compilations
from tests.support.engines import GREEDY, answered, prompts
from tests.support.numpy_model import softmax
from tests.support.servers import in_this_process
from tests.support.tiny import TINY

slow = pytest.mark.slow
SAMPLED = {"temperature": 1.2, "top_k": 5, "seed": 3, "repetition_penalty": 1.3, "frequency_penalty": 0.2}


@pytest.fixture(params=["lm", "hybrid"])
def model(request):
    return request.getfixturevalue(request.param)


def assert_same(got, want):
    assert (got.token_ids, got.finish_reason) == (want.token_ids, want.finish_reason)
    assert_array_equal(got.logprobs, want.logprobs)


def knowing(replies, wrong):
    """A drafter that knows these replies, and is mistaken at the places that are `wrong`."""
    known = {tuple(reply.request.prompt): reply.token_ids + [0] * 40 for reply in replies}

    class Knowing(Drafter):
        def _risks(self, slot, most):
            return np.full(most, 0.02)

        def _draft(self, slots, lengths):
            return [self._one(slot.reply, length) for slot, length in zip(slots, lengths, strict=True)]

        def _one(self, reply, length):
            places = range(len(reply.token_ids), len(reply.token_ids) + length)
            return [(known[tuple(reply.request.prompt)][at] + (at in wrong)) % 256 for at in places]

    return Knowing


@settings(max_examples=6)
@given(wrong=st.sets(st.integers(0, 50), max_size=20))
@pytest.mark.parametrize("name", ["lm", "hybrid"])
def test_wherever_drafts_are_wrong_no_reply_changes(lm, hybrid, name, wrong):
    runner = (lm if name == "lm" else hybrid)._runner()
    first, second, third = prompts(5, 20, 9)
    requests = [
        Request(first, 50, GREEDY, record=(places := named_places(lm.config, "expert_ids")), ignore_eos=True),
        Request(second, 35, Sampling(**SAMPLED), min_tokens=7, alternatives=2),
        Request(third, 21, GREEDY, experts_per_token=2),
    ]
    plain = answered(Engine(runner, None, {258}, 2, 64, places=places), *requests)
    engine = Engine(runner, None, {258}, 2, 64, places=places, make_drafter=knowing(plain, wrong))
    drafted = answered(engine, *requests)
    for got, want in zip(drafted, plain, strict=True):
        assert_same(got, want)
        assert got.scores == want.scores
        assert got.accepted_draft_tokens <= got.draft_tokens > 0
    hidden = (np.concatenate([piece for piece, _ in replies[0].recorded]) for replies in (drafted, plain))
    assert_array_equal(*hidden)


def test_a_reply_that_ends_inside_a_draft_leaves_a_cache_that_its_next_turn_can_use(model):
    (prompt,), runner = prompts(9), model._runner()
    (whole,) = answered(Engine(runner, None, set(), 2, 64), Request(prompt, 30, Sampling(**SAMPLED)))
    end = next(at for at in range(5, 30) if whole.token_ids[at] not in whole.token_ids[:at])
    again = Request([*prompt, *whole.token_ids[:end], 1, 2], 1, GREEDY)
    engine = Engine(runner, None, {whole.token_ids[end]}, 2, 64, make_drafter=knowing([whole], ()))
    (reply,) = answered(engine, whole.request)
    assert (reply.token_ids, reply.finish_reason) == (whole.token_ids[:end], "stop")
    (later,), (fresh,) = answered(engine, again), answered(Engine(runner, None, engine._end_ids, 2, 64), again)
    assert later.cached_tokens == len(prompt) + end
    assert_same(later, fresh)


@slow
def test_a_draft_stops_at_the_end_of_the_context_and_the_cache_still_grows(lm):
    prompt = [1, 2, 3] * 337
    for view in (lm, replace(lm, context=1030)):
        asked = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}
        assert_same(view.generate(prompt, draft=lm, **asked), view.generate(prompt, draft=None, **asked))


@slow
def test_a_model_that_drafts_for_itself_is_always_right(model):
    asked = {"max_tokens": 30, "temperature": 0, "ignore_eos": True}
    shared = prompts(100)[0]
    batch = [[*shared, 1], [*shared, 2], *prompts(3)]
    drafted = model.generate_batch(batch, draft=model, batch_size=2, **asked)
    for got, want in zip(drafted, model.generate_batch(batch, draft=None, batch_size=2, **asked), strict=True):
        assert_same(got, want)
        assert got.accepted_draft_tokens == got.draft_tokens >= 14


@slow
def test_a_recurrent_drafter_forgets_its_long_drafts(hybrid, monkeypatch):
    monkeypatch.setattr("moejax.inference.drafts.ModelDrafter._cost", lambda *_: 0)
    monkeypatch.setattr("moejax.inference.drafts.lengths.StepCosts.of", lambda *_: 1e9)
    done = hybrid.generate(prompts(9)[0], draft=hybrid, max_tokens=40, temperature=0, ignore_eos=True)
    assert done.accepted_draft_tokens == done.draft_tokens > 30


@slow
def test_a_recurrent_drafter_that_must_start_again_catches_up_in_steps(hybrid, monkeypatch):
    fed, feed = [], ModelDrafter._feed

    def noting(self, pieces):
        fed.extend(len(piece.ids) for piece in pieces)
        return feed(self, pieces)

    monkeypatch.setattr(ModelDrafter, "_feed", noting)
    engine, (text,) = hybrid._session(draft=hybrid).engine(1, 2048, interactive=True), prompts(1600)
    answered(engine, Request(text, 4, GREEDY))
    (reply,) = answered(engine, Request([*text[:-1], 1, 2], 12, GREEDY, ignore_eos=True))
    assert reply.cached_tokens > max(fed)
    assert reply.accepted_draft_tokens == reply.draft_tokens > 0


@slow
def test_a_view_and_a_model_of_another_family_draft_too(lm, hybrid):
    (prompt,) = prompts(12)
    want = lm.generate(prompt, max_tokens=24, draft=None, **SAMPLED)
    for draft in (lm.route(experts_per_token=2), replace(hybrid, context=20)):
        assert_same(got := lm.generate(prompt, max_tokens=24, draft=draft, **SAMPLED), want)
        assert got.draft_tokens > got.accepted_draft_tokens


@slow
def test_sampled_replies_keep_the_model_s_distribution(small):
    """Of the second and third tokens, where a greedy draft would show as a bias to the likeliest."""
    (prompt,), count, asked = prompts(6), 1500, {"temperature": 2.0, "top_k": 2, "top_p": 1, "ignore_eos": True}
    exact = {(): 1.0}
    for _ in range(3):
        longer = {}
        for tokens, chance in exact.items():
            logits = np.float64(small.logits([*prompt, *tokens])[-1])
            best = np.argsort(-logits)[:2]
            longer |= {(*tokens, t): chance * p for t, p in zip(best.tolist(), softmax(logits[best] / 2), strict=True)}
        exact = longer
    seeds = [{"seed": seed} for seed in range(count)]
    replies = small.generate_batch([prompt] * count, each=seeds, max_tokens=3, draft=small, **asked)
    assert 0.3 < sum(reply.accepted_draft_tokens for reply in replies) / count < 0.8
    seen = Counter(tuple(reply.token_ids) for reply in replies)
    assert seen.keys() <= exact.keys()
    chi_squared = sum((seen[tokens] - count * p) ** 2 / (count * p) for tokens, p in exact.items())
    assert chi_squared < 24.3  # which 7 degrees of freedom pass once in a thousand


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30))
def test_lookup_finds_the_latest_of_the_longest_matches(text):
    places = ((n, stop) for stop in range(len(text)) for n in range(1, stop + 1) if text[stop - n : stop] == text[-n:])
    assert longest_match(np.int32(text)) == max(places, default=(0, 0))


@pytest.fixture
def any_size(monkeypatch):
    """As if the model were large enough for drafts to be its default, and to earn their compilation at once."""
    monkeypatch.setattr(choosing, "_SMALLEST_STEP", 0)
    monkeypatch.setattr(compiling, "_COMPILING", 0)
    compiling.budget_for.cache_clear()


def test_by_default_a_step_is_compiled_only_once_drafts_would_have_saved_as_much(lm, script, any_size, monkeypatch):
    monkeypatch.setattr(compiling, "_COMPILING", 50 * StepCosts(lm.model).of())
    script(passage := list(range(100, 140)))
    drafted = [lm.generate([*passage, 200], max_tokens=len(passage)).draft_tokens for _ in range(6)]
    assert drafted[0] == 0  # no draft saves a whole step for each token
    assert drafted[-1] > 0


def test_by_default_a_copied_passage_is_drafted_and_new_text_is_not(lm, script, any_size):
    passage = list(range(100, 200))
    for said, least, most in ((passage, 80, 99), (list(range(99, 0, -1)), 0, 0)):
        script(said)
        done = lm.generate([200, *passage, 201], max_tokens=len(said))
        assert done.token_ids == said
        assert least <= done.accepted_draft_tokens == done.draft_tokens <= most


def test_by_default_drafts_that_keep_failing_stop(lm, script, any_size):
    passage = list(range(100, 112))
    script(said := [token for odd in range(60) for token in (*passage[:8], odd)])
    done = lm.generate(passage, max_tokens=len(said))
    assert done.token_ids == said
    assert done.draft_tokens - done.accepted_draft_tokens < 0.25 * len(said)


def test_by_default_nothing_is_drafted_where_it_could_change_the_reply(lm, exact_lm, any_size):
    views = lm, exact_lm, lm.edit("mlp_out", lambda x, at: x)
    assert [view._session()._make_drafter is not None for view in views] == [True, False, False]


def test_a_track_record_moves_the_chances_and_fades():
    risks, record = np.full(1, 0.3), TrackRecord()
    assert record.chances(risks) == [0.7]
    for _ in range(20):
        record.chances(risks)
        record.note(0, rejected=True)
    assert record.chances(risks)[0] < 0.2
    assert [record.chances(risks) for _ in range(300)][-1][0] > 0.68


def test_the_lengths_are_those_with_the_best_rate():
    def cost(lengths):
        return 2 + 0.5 * sum(lengths)

    assert best_lengths([[0.9, 0.8, 0.3], [0.4]], cost, at_least=0) == [2, 0]  # 3.7 tokens for 3
    assert best_lengths([[0.5], [0.4]], cost, at_least=0) == [0, 0]
    assert best_lengths([[0.1, 0.1], []], cost, at_least=1) == [1, 0]


@slow
def test_the_server_drafts_and_compiles_nothing_after_its_warm_up(hybrid, script, any_size):
    script(said := list(range(65, 91)))
    with in_this_process(hybrid, slots=2, warm=True) as (client, service), compilations() as compiled:
        answer = client.completions.create(model="small", prompt=[*said, 1], max_tokens=26)
        assert sum(slot.reply.accepted_draft_tokens for slot in service.engine._slots if slot.reply) > 10
    assert (answer.choices[0].text, compiled) == (bytes(said).decode(), [])


@pytest.mark.exhaustive
def test_on_a_mesh_and_the_reference(hybrid_file):
    lm = moejax.load(hybrid_file, backend="reference", mesh={"data": 2, "expert": 2})
    asked = {"max_tokens": 12, "temperature": 0}
    drafted, plain = (lm.generate_batch(prompts(5, 9), draft=draft, **asked) for draft in (lm.route(2), None))
    for got, want in zip(drafted, plain, strict=True):
        assert got.token_ids == want.token_ids
        assert got.draft_tokens
        np.testing.assert_allclose(got.logprobs, want.logprobs, atol=1e-4)


def test_what_cannot_draft_is_refused(small):
    stateful = small.edit("mlp_out", lambda x, at, state: (x, state), state=jnp.zeros(()))
    for view, draft, message in [
        (small, "look", "draft must be 'auto', 'lookup', 'head', another model or None, not 'look'"),
        (small, True, "not True"),
        (small, "head", "this model has no draft head"),
        (small, moejax.init(TINY), "and the draft model one of 259"),
        (stateful, "lookup", "an edit with `state`"),
    ]:
        with pytest.raises(MoejaxError, match=message):
            view.generate([1], draft=draft)
