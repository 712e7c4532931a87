"""Chunks, batches, decoding and reused prefixes each equal one whole pass."""

import pickle
from dataclasses import replace

import jax
import numpy as np
import pytest

import moejax
from tests.support.engines import answered, new_engine, submit
from tests.support.media_files import audio, chat, film, image, picture, sound, video
from tests.support.multimodal import write_multimodal
from tests.support.weights import nmse

GREEDY = {"max_tokens": 4, "temperature": 0}
WIDE, TALL = image(picture(200, 500)), image(picture(150, 60, 1))


def assert_equals_a_whole_pass(lm, inputs, reply):
    trace = lm.trace(replace(inputs, input_ids=np.append(inputs.input_ids, reply.token_ids)))
    assert len(reply.token_ids) == 4
    np.testing.assert_allclose(reply.logprobs, trace.logprobs[-4:], atol=2e-5)
    return trace


def request(lm, messages):
    return lm._request(lm._session(), messages, **GREEDY)


@pytest.fixture(
    scope="module",
    params=["omni", pytest.param("3.5", marks=pytest.mark.slow), pytest.param("mesh", marks=pytest.mark.slow)],
)
def model(request, omni, omni_folder, tmp_path_factory):
    if request.param == "3.5":
        return moejax.load(write_multimodal(tmp_path_factory.mktemp("hybrid"), "3.5"))
    return moejax.load(omni_folder, mesh={"data": 2, "expert": 2}) if request.param == "mesh" else omni


def test_a_batch_of_unequal_prompts_whose_chunks_cut_through_their_items(model):
    heard = [] if model.config.delta else [chat(audio(sound(3)), "a"), chat(TALL, audio(sound(1)))]
    chats = [chat("x" * 450, WIDE, "b"), chat("no media"), chat(TALL, WIDE), chat(video(film(20), 5), "c"), *heard]
    prompts = [
        model.prepare(each, fps=4, max_pixels=6144 if "video" in each[0]["content"][0] else None) for each in chats
    ]
    for inputs, reply in zip(prompts, model.generate_batch(prompts, batch_size=4, **GREEDY), strict=True):
        assert_equals_a_whole_pass(model, inputs, reply)


def test_a_prefix_is_shared_only_as_far_as_its_media_are_the_same(model):
    engine, grey = new_engine(model, interactive=True), np.full(64 * 96 * 3, 77, np.uint8)
    items = image(grey.reshape(64, 96, 3)), image(grey.reshape(96, 64, 3)), image(picture(64, 96))
    chats = [chat("x" * 80, TALL, "y" * 70, item, "z" * 80) for item in items]
    replies = [answered(engine, request(model, each))[0] for each in chats]
    replies += answered(engine, *(request(model, each) for each in chats))
    for each, reply in zip(chats * 2, replies, strict=True):
        assert_equals_a_whole_pass(model, model.prepare(each), reply)
    second_image = replies[0].request.media.spans[1].start
    assert max(reply.cached_tokens for reply in replies[:3]) <= second_image < replies[5].cached_tokens
    assert replies[2].cached_tokens == second_image
    (plain,) = answered(engine, replace(replies[0].request, media=None))
    assert plain.cached_tokens <= replies[0].request.media.spans[0].start


def test_a_request_that_joins_leaves_anothers_positions_alone(omni):
    engine, chats = new_engine(omni), [chat(WIDE), chat(TALL, "a")]
    replies = submit(engine, request(omni, chats[0]))
    while len(replies[0].token_ids) < 2:
        engine.step()
    replies += answered(engine, request(omni, chats[1]))
    for each, reply in zip(chats, replies, strict=True):
        assert_equals_a_whole_pass(omni, omni.prepare(each), reply)


def test_the_same_frames_at_another_speed_share_only_their_first_pair(omni):
    engine, frames = new_engine(omni), film(4, 320, 416)
    slow, fast = (answered(engine, request(omni, chat(video(frames, fps))))[0] for fps in (1, 2))
    assert fast.cached_tokens == slow.request.media.spans[1].start


def test_traces_edits_and_statistics_know_the_modality(omni):
    inputs = omni.prepare(chat("a", TALL, video(film(2)), audio(sound(1))), max_pixels=10_240)
    want = np.select([inputs.input_ids == id_ for id_ in (261, 262, 265)], [1, 2, 3])
    reply = omni.generate(inputs, record="expert_ids", **GREEDY)
    assert reply.trace.modality.tolist() == [*want, 0, 0, 0]
    assert (reply.trace.expert_ids == assert_equals_a_whole_pass(omni, inputs, reply).expert_ids[:, :-1]).all()
    trace, stats = omni.trace(inputs), moejax.expert_stats(omni, [inputs, chat("b"), inputs], chunks=2)
    assert list(stats.by_modality) == ["text", "image", "video", "audio"]
    assert (stats.load == trace.loads + omni.trace(chat("b")).loads).all()
    for number, own in list(enumerate(stats.by_modality.values()))[1:]:
        assert own.tokens == (want == number).sum()
        assert own.load.tolist() == [
            np.bincount(ids[want == number].ravel(), minlength=10).tolist() for ids in trace.expert_ids
        ]
    assert trace.to_pandas().query("modality == 'audio'").token.nunique() == 13
    blind = omni.edit("expert_weights", lambda x, at: x * (at.modality != 1)[..., None]).trace(inputs)
    assert (blind.expert_weights.any(axis=(0, 2)) == (want != 1)).all()


def test_traces_of_one_prompt_can_be_pickled_and_subtracted(omni):
    first, second = (omni.trace(chat(TALL)) for _ in range(2))
    assert not jax.tree.map(np.not_equal, first, pickle.loads(pickle.dumps(second))).logprobs.any()


def test_routing_is_drawn_over_the_picture(omni):
    trace = omni.trace(chat(TALL, image(pixels := picture(64, 96))))
    ids, weights = (trace[point, 2][trace.modality == 1][-6:] for point in ("expert_ids", "expert_weights"))
    plain, covered, *_ = trace.plot_image(2, index=1, expert=int(ids[0, 0])).axes
    np.testing.assert_allclose(plain.images[0].get_array(), pixels / 255, atol=1e-6)
    np.testing.assert_allclose(covered.images[1].get_array(), (weights * (ids == ids[0, 0])).sum(axis=1).reshape(2, 3))
    legend = trace.plot_image(2, index=1).axes[1].get_legend()
    assert {int(text.get_text()) for text in legend.texts} == set(ids[:, 0])
    with pytest.raises(moejax.MoejaxError, match="with 2 pictures, the index"):
        trace.plot_image(index=2)


@pytest.mark.slow
def test_under_the_users_settings_and_mesh(omni, omni_folder):
    lm, messages = moejax.load(omni_folder, mesh={"expert": 2}), chat(TALL, audio(sound(1)))
    strict = jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict")
    with jax.set_mesh(lm.mesh), jax.enable_x64(), strict[0], strict[1]:
        got = lm.generate(messages, **GREEDY)
    np.testing.assert_allclose(got.logprobs, omni.generate(messages, **GREEDY).logprobs, atol=2e-5)


@pytest.mark.slow
def test_under_jit_and_grad_the_features_are_constants(omni_folder):
    lm = moejax.load(omni_folder)
    inputs = lm.prepare(chat(TALL, audio(sound(1))))

    def loss(scale, lm):
        edit = jax.tree_util.Partial(lambda scale, x, at: x * (1 + scale * (at.modality == 1)[..., None]), scale)
        return lm.edit("mlp_out", edit).trace(inputs).logprobs[-5:].sum()

    value, slope = jax.jit(jax.value_and_grad(loss))(np.float32(0), lm)
    assert nmse(value, lm.trace(inputs).logprobs[-5:].sum()) < 1e-10
    assert nmse(slope, (loss(np.float32(1e-3), lm) - loss(np.float32(-1e-3), lm)) / 2e-3) < 1e-2
