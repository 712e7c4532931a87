"""What lm-eval is told that a model said."""

from dataclasses import replace

import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM

from moejax import MoejaxError
from moejax.harness import MoejaxLM
from moejax.text import ChatTemplate
from tests.support.chats import FULL_TEMPLATE


def answer(model, context="Q:", **settings):
    return model.generate_until([Instance("generate_until", {}, (context, settings), 0)])[0]


@pytest.mark.parametrize("think_end_token", [None, "</think>"])
@pytest.mark.parametrize(("context", "opening"), [("Q:", b"<think>"), ("Q:\n<think>\n", b"")])
def test_reasoning_is_neither_stopped_nor_scored(lm, script, think_end_token, context, opening):
    model = MoejaxLM(lm, think_end_token=think_end_token)
    script(opening + b"7?\n\n" * 70 + b"</think>\n\n42\n\nQ:")
    assert answer(model, context, until=["\n\n"]) == "42"
    with pytest.warns(match="1 of 1 replies were cut off"):
        assert answer(model, context, until=["\n\n"], max_gen_toks=12) == ""


@pytest.mark.parametrize(
    ("context", "said", "want"),
    [
        ("Q: x\nA:", b" <think>\nmaybe 7\n\nno</think>42", "42"),
        ("Q: x\nA: <think>\nLet me see. ", b"7\n\nno</think>\n\n42\n\nQ", "42"),
        ("Q:", b"maybe 7, no</think>\n\n42\n\nQ", "42"),
        ("Begin with\n<think>\nand count.", b"1, 2\n\nQ", "1, 2"),
        ("user: Count.<|im_end|>\n<think>\n", b"1, 2", ""),
    ],
)
def test_the_answer_is_found_however_reasoning_begins(lm, script, context, said, want):
    script(said)
    assert answer(MoejaxLM(lm), context, until=["\n\n"]) == want


def test_choices_are_not_scored_inside_reasoning(lm):
    def scores(context):
        return MoejaxLM(lm).loglikelihood([Instance("loglikelihood", {}, (context, "A"), 0)])

    with pytest.raises(MoejaxError, match="enable_thinking=False"):
        scores("Q<|im_end|>\n<think>\n")
    assert scores("Q<|im_end|>\n<think>\n\n</think>\n\n")[0][0] < 0


def test_an_answer_without_reasoning_has_lm_evals_limit(lm, script):
    script(b" a" * 150)
    assert answer(MoejaxLM(replace(lm, _sampling={"max_tokens": 5}))) == " a" * 128


def test_the_task_says_whether_to_sample_and_the_checkpoint_how(lm):
    greedy = lm.generate("Q:", max_tokens=8, temperature=0).text
    assert answer(MoejaxLM(replace(lm, _sampling={"temperature": 5.0})), max_gen_toks=8) == greedy
    narrow = MoejaxLM(replace(lm, _sampling={"top_k": 1}))
    sampled = {"max_gen_toks": 8, "do_sample": True, "temperature": 5.0}
    assert answer(narrow, **sampled) == greedy != answer(narrow, **sampled, top_k=0)


def test_variables_reach_the_template_and_name_the_prompts(lm, monkeypatch):
    monkeypatch.setattr(lm.tokenizer, "_template", ChatTemplate(FULL_TEMPLATE))
    plain, low = MoejaxLM(lm), MoejaxLM(lm, template={"reasoning_effort": "low"})
    chat = [{"role": "user", "content": "Q"}]
    prompt = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    assert (plain.apply_chat_template(chat), low.apply_chat_template(chat)) == (prompt, prompt + "[low]")
    assert plain.apply_chat_template([*chat, {"role": "assistant", "content": "A:"}], False) == prompt + "A:"
    assert plain.tokenizer_name != low.tokenizer_name


def test_the_cache_serves_each_model_its_own_answers(lm, tmp_path, monkeypatch):
    def score(model):
        return model.loglikelihood([Instance("loglikelihood", {}, ("Is it", " so?"), 0)])

    def cached(view):
        model = CachingLM(MoejaxLM(view), str(tmp_path / "answers.db"))
        with model.dbdict:
            return score(model)

    views = [lm, lm.route(experts_per_token=1), lm.edit("residual", lambda x, at: x + 1, 0), replace(lm, context=5)]
    want = [score(MoejaxLM(view)) for view in views]
    assert len({each[0] for each in want}) == 4
    assert list(map(cached, views)) == want
    monkeypatch.delattr(MoejaxLM, "_score")
    assert list(map(cached, views)) == want
