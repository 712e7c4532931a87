"""The cache follows the tokens in use."""

import weakref

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moejax
from moejax.errors import ContextError
from moejax.inference import kv_cache
from moejax.inference import reply as replies
from moejax.inference.engine import Engine
from moejax.inference.pages import PageTable
from moejax.inference.reply import Request
from moejax.inference.runner import Runner
from moejax.inference.sampling import Sampling
from moejax.kernels.attention import PAGE_TOKENS
from tests.support.engines import GREEDY, answered, prompts, submit

SLOTS = 4
PLACES = st.integers(0, 3 * PAGE_TOKENS)


@given(st.sampled_from([1, 2]), st.lists(st.tuples(*[st.integers(0, SLOTS - 1)] * 2, PLACES, PLACES), max_size=25))
def test_every_slot_reads_what_it_would_from_a_cache_of_its_own(pools, requests):
    table, texts = PageTable(SLOTS, pools, 1, 8), [np.zeros(0, int)] * SLOTS
    memory = np.zeros((pools, PAGE_TOKENS), int)
    for number, (source, slot, shared, added) in enumerate(requests, 1):
        shared = min(shared, len(texts[source]), 4 * PAGE_TOKENS)
        table.share(source, slot, shared)
        texts[slot] = np.append(texts[source][:shared], [number] * (added + 1))
        if shortage := table.shortage(slot, shared, len(texts[slot])):
            table.grow(table.pool_size + shortage)
            memory = np.pad(memory.reshape(pools, -1), [(0, 0), (0, shortage * PAGE_TOKENS)]).reshape(-1, PAGE_TOKENS)
        for copy in table.claim(slot, shared, len(texts[slot])):
            memory[copy.target] = memory[copy.source]
        page, place = np.divmod(np.arange(shared, len(texts[slot])), PAGE_TOKENS)
        memory[table.of_rows([slot], 1)[0, page], place] = number

        for own, (pages, text) in enumerate(zip(table.of_rows(range(SLOTS), SLOTS), texts, strict=True)):
            np.testing.assert_array_equal(memory[pages].ravel()[: len(text)], text)
            assert (pages[: table.room(own) // PAGE_TOKENS] // table.pool_size == own * pools // SLOTS).all()
    for slot in range(SLOTS):
        table.share(slot, slot, 0)
    assert table.in_use == 0


@pytest.fixture
def engines(monkeypatch):
    """Those that are made, each with the most pages that it has had in use."""
    most, step = {}, Engine.step

    def watched(engine):
        step(engine)
        most[engine] = max(most.get(engine, 0), engine.cache.pages.in_use)

    monkeypatch.setattr(Engine, "step", watched)
    return most


@pytest.fixture
def small_caches(monkeypatch):
    monkeypatch.setattr(kv_cache, "SMALLEST_POOL", PAGE_TOKENS)
    monkeypatch.setattr(replies, "_RESERVED_TOKENS", 4)


def assert_greedy(lm, prompt, token_ids):
    """Beside one pass over the whole text, which has no pages."""
    assert token_ids == np.argmax(lm.logits(prompt + token_ids), -1)[len(prompt) - 1 : -1].tolist()


def test_one_long_request_among_fifteen_short_ones_costs_what_its_tokens_cost(lm, engines):
    batch = lm.generate_batch(prompts(1900, *range(5, 20)), max_tokens=3, temperature=0, ignore_eos=True)
    ((engine, pages),) = engines.items()
    assert pages <= 8 + 15
    held = sum(array.nbytes for array in jax.tree.leaves(engine.cache._cache.layers))
    assert held == lm.model.cache_bytes(32 * PAGE_TOKENS, 1) == lm.model.cache_bytes(2048, 16) // 4
    for done in batch[:2]:
        assert_greedy(lm, done.prompt_ids, done.token_ids)


@pytest.mark.parametrize("model", ["lm", pytest.param("hybrid", marks=pytest.mark.slow)])
def test_samples_share_their_prompts_pages_and_are_as_if_alone(request, model, engines):
    lm, settings = request.getfixturevalue(model), {"max_tokens": 12, "ignore_eos": True, "temperature": 1}
    (prompt,) = prompts(3 * PAGE_TOKENS - 6)
    together = lm.generate_batch([prompt] * 4, each=[{"seed": seed} for seed in range(4)], **settings)
    assert list(engines.values()) == [2 + 4 * 2]
    assert len({tuple(done.token_ids) for done in together}) == 4
    for seed, done in enumerate(together):
        assert done.token_ids == lm.generate(prompt, seed=seed, **settings).token_ids


@pytest.mark.parametrize("look_ahead", [False, True])
def test_the_cache_grows_with_a_reply(lm, small_caches, look_ahead):
    request = Request(*prompts(250), 12, GREEDY, ignore_eos=True)
    engine = lm._session(draft=None).engine(1, request.tokens_to_reserve)
    engine.look_ahead = look_ahead
    assert engine.cache.capacity == 256
    (reply,) = answered(engine, request)
    assert (len(reply.token_ids), engine.cache.capacity) == (12, 512)
    assert_greedy(lm, request.prompt, reply.token_ids)


@pytest.mark.parametrize("look_ahead", [False, True])
def test_without_memory_requests_wait_for_pages_and_only_what_can_never_fit_ends(
    lm, small_caches, monkeypatch, look_ahead
):
    monkeypatch.setattr(Runner, "has_memory_for", lambda *_: False)
    engine = lm._session(draft=None).engine(2, 1)
    engine.look_ahead = look_ahead
    asked = zip(prompts(252, 30, 300, 600, 508), [12, 20, 3, 3, 12], strict=True)
    waits, short, later, too_long, cut = submit(engine, *(Request(*each, GREEDY, ignore_eos=True) for each in asked))
    answered(engine)
    assert engine.cache.capacity == 512
    assert [len(reply.token_ids) for reply in (waits, short, later, cut)] == [12, 20, 3, 5]
    assert isinstance(too_long.error, ContextError)
    assert (cut.out_of_room, waits.out_of_room) == (True, False)
    for reply in (waits, short, later, cut):
        assert_greedy(lm, reply.request.prompt, reply.token_ids)


def test_growing_frees_the_old_pages_even_while_a_step_is_under_way(lm, small_caches):
    engine = lm._session(draft=None).engine(1, 1)
    engine.look_ahead = True
    submit(engine, Request(*prompts(20), 12, GREEDY, ignore_eos=True))
    engine.step()
    old = weakref.ref(engine.cache._cache.layers[0].mixer.keys)
    assert engine.cache.grow(0, 0, 300)
    assert old() is None


def test_a_prompt_that_cannot_fit_costs_no_chat_its_cache(lm, small_caches, monkeypatch):
    monkeypatch.setattr(Runner, "has_memory_for", lambda *_: False)
    engine, (chat, too_long) = lm._session(draft=None).engine(2, 1, interactive=True), prompts(100, 600)
    answered(engine, Request(chat, 1, GREEDY))
    for prompt in (too_long, chat + too_long):
        assert isinstance(answered(engine, Request(prompt, 1, GREEDY))[0].error, ContextError)
    (reply,) = answered(engine, Request([*chat, 1, 2], 3, GREEDY, ignore_eos=True))
    assert reply.cached_tokens == 100
    assert_greedy(lm, reply.request.prompt, reply.token_ids)


def test_replies_that_stand_in_each_others_way_are_made_again_with_fewer(lm, small_caches, monkeypatch):
    monkeypatch.setattr(Runner, "has_memory_for", lambda *_: False)
    monkeypatch.setattr(kv_cache, "SMALLEST_POOL", 512)
    for done in lm.generate_batch(prompts(250, 251), max_tokens=12, temperature=0, ignore_eos=True):
        assert len(done.token_ids) == 12
        assert_greedy(lm, done.prompt_ids, done.token_ids)


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.slow
def test_pages_are_shared_and_grow_across_the_rows_of_a_mesh(small_file, small, small_caches, slots):
    (prompt,) = prompts(PAGE_TOKENS + 250)
    requests = [Request(prompt, 10, Sampling(temperature=1, seed=seed), ignore_eos=True) for seed in range(4)]
    engine = moejax.load(small_file, mesh={"data": 2, "expert": 2})._session().engine(slots, 1)
    got, want = answered(engine, *requests), answered(small._session().engine(1, 1), *requests)
    assert [reply.token_ids for reply in got] == [reply.token_ids for reply in want]
    assert [reply.cached_tokens for reply in got] == [0, *[len(prompt) - 1] * 3]
