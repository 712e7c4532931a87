"""Prefixes are reused on a model whose state cannot go back."""

from dataclasses import replace

import numpy as np
import pytest

import moejax
from moejax.inference import scheduler
from moejax.inference.reply import Request
from tests.support.engines import GREEDY, answered, new_engine, prompts, submit
from tests.support.hybrids import QWEN35, TINY, hybrid_values, write_hybrid_gguf
from tests.support.models import byte_vocabulary
from tests.support.numpy_model import forward, softmax

VALUES, START, END = hybrid_values(QWEN35 | TINY), 257, 258


def ask(prompt, **settings):
    return Request(prompt, 3, GREEDY, alternatives=0, **settings)


def assert_as_if_cold(*replies):
    for reply in replies:
        ids, scores = reply.request.prompt + reply.token_ids, reply.prompt_scores + reply.scores
        want = np.log(softmax(forward(QWEN35 | TINY, VALUES, ids)))[np.arange(len(ids) - 1), ids[1:]]
        assert [score.logprob for score in scores] == pytest.approx(want[-len(scores) :], abs=2e-4)


@pytest.mark.slow
def test_a_chats_third_turn_feeds_only_the_last_exchange(tmp_path, data_folder):
    """Qwen3.5's template ends a prompt with `<think>`, and drops that from the next."""
    vocabulary = *byte_vocabulary(300), (data_folder / "Qwen3.5-4B.jinja").read_text()
    lm = moejax.load(write_hybrid_gguf(tmp_path / "model.gguf", QWEN35 | TINY, vocabulary=vocabulary))
    tokenizer, session, messages, fed = lm.tokenizer, lm._session(keep=True), [], []
    for turn in ("first " * 20, "second " * 9, "third"):
        messages.append({"role": "user", "content": turn})
        generation = session.stream(ask(tokenizer.encode(tokenizer.apply_chat_template(messages))))
        generation.finish()
        messages.append({"role": "assistant", "content": "<think>\nhm\n</think>\n\nYes."})
        assert_as_if_cold(reply := generation._reply)
        fed.append(tokenizer.decode(reply.request.prompt[reply.cached_tokens :]))
    assert fed[2] == (
        "\n<|im_start|>assistant\nYes.<|im_end|>\n<|im_start|>user\nthird<|im_end|>\n<|im_start|>assistant\n<think>\n"
    )


@pytest.mark.parametrize("look_ahead", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(("end", "cached"), [([END], [0, 301, 322]), ([], [0, 256, 256])], ids=["messages", "text"])
def test_turns_that_share_a_system_prompt(hybrid, look_ahead, end, cached):
    engine, (system, first, second) = new_engine(hybrid, 2, interactive=True), prompts(300, 20, 25)
    engine.look_ahead = look_ahead
    replies = [answered(engine, ask([*system, *end, *turn, *end, START, 9]))[0] for turn in (first, second, first)]
    assert [reply.cached_tokens for reply in replies] == cached
    assert_as_if_cold(*replies)


def test_a_batch_feeds_a_common_context_once(hybrid):
    (context,) = prompts(90)
    choices = [Request([*context, *ending], alternatives=0, score_from=90) for ending in prompts(3, 4, 5)]
    replies = answered(new_engine(hybrid, 2), *choices)
    assert [reply.cached_tokens for reply in replies] == [0, 89, 89]
    assert_as_if_cold(*replies)


def test_a_place_where_prompts_have_parted_gets_a_snapshot(hybrid):
    engine, (common,) = new_engine(hybrid, 2), prompts(90)
    replies = [answered(engine, ask([*common, ending, 5]))[0] for ending in range(3)]
    assert [reply.cached_tokens for reply in replies] == [0, 0, 90]
    assert_as_if_cold(*replies)


def test_a_cancelled_request_leaves_nothing_behind(hybrid):
    engine, (long, short) = new_engine(hybrid, 2, interactive=True), prompts(700, 40)
    doomed = submit(engine, *[replace(ask(long), max_tokens=99)] * 2)
    engine.step()
    for reply in doomed:
        engine.cancel(reply)
    assert_as_if_cold(*answered(engine, ask(short), ask(long[:500]), ask(long[:600])))


def test_a_server_without_room_for_its_snapshots_is_refused_as_it_starts(hybrid, monkeypatch):
    monkeypatch.setattr(scheduler, "_FEWEST_SNAPSHOTS", 10**9)
    monkeypatch.setattr(scheduler, "_MOST_SNAPSHOTS", 10**9)
    with pytest.raises(moejax.MoejaxError, match=r"snapshots.*fewer slots"):
        new_engine(hybrid, 2, interactive=True)


def test_snapshots_are_bounded_and_the_most_useful_stay(hybrid, monkeypatch):
    monkeypatch.setattr(scheduler, "_BUDGET_BYTES", 0)
    engine, said = new_engine(hybrid, 2, interactive=True), [*prompts(900)[0], END]
    for turn in prompts(10, 11, 12):
        said += [*turn, END]
        answered(engine, ask([*said, START, 9]))
    assert [list(slot.snapshots) for slot in engine._slots] == [[901, len(said)], []]
