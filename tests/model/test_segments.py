"""Padding and packing, and a loop of the user's own around them."""

import jax
import numpy as np
import pytest

import moejax
from tests.support.compiling import compilations
from tests.support.models import SMALL, tensor_values
from tests.support.numpy_model import forward, softmax
from tests.support.weights import nmse

VALUES = tensor_values(SMALL)
SEGMENTS = np.array([[0] * 5 + [1] * 35, [4] * 9 + [0, 0, 4, 4] + [2] * 20 + [4, 7] + [0] * 5])
IDS = np.where(SEGMENTS, np.random.default_rng(1).integers(0, 256, SEGMENTS.shape), -100)
SEQUENCES = [(0, np.r_[5:40]), (1, np.r_[:9, 11:13]), (1, np.r_[13:33]), (1, np.r_[33]), (1, np.r_[34])]


@pytest.fixture(scope="module")
def book():
    logits, logprobs, routers = np.zeros((*IDS.shape, 300)), np.zeros(IDS.shape), []

    def note(point, layer, x):
        routers.extend(x if point == "router_logits" else [])
        return x

    for row, columns in SEQUENCES:
        logits[row, columns] = own = forward(SMALL, VALUES, IDS[row, columns], edit=note)
        logprobs[row, columns[1:]] = np.log(softmax(own))[np.arange(len(own) - 1), IDS[row, columns[1:]]]
    return logits, logprobs, np.array(routers)


@pytest.mark.parametrize("jit", [False, True])
def test_each_sequence_is_as_if_alone(anywhere, book, jit):
    def run(lm, ids, segments):
        return lm.logits(ids, segments), lm.trace(ids, segments=segments)

    logits, trace = (jax.jit(run) if jit else run)(anywhere, IDS, SEGMENTS)
    assert nmse(np.asarray(logits)[SEGMENTS > 0], book[0][SEGMENTS > 0]) < 1e-9
    np.testing.assert_allclose(trace.logprobs, book[1], atol=1e-4)
    assert ((trace.expert_ids == -1) == (SEGMENTS == 0)[..., None]).all()
    assert (trace.layers, trace.modality.shape, len(trace.to_pandas())) == ((0, 2), IDS.shape, 6 * (SEGMENTS > 0).sum())
    shares = np.bincount(np.argsort(-book[2])[:, :3].ravel()) / len(book[2])
    assert trace.balance_loss == pytest.approx(10 * shares @ softmax(book[2]).mean(axis=0), rel=1e-5)
    assert trace.z_loss == pytest.approx(np.mean(np.log(np.exp(book[2]).sum(axis=1)) ** 2), rel=1e-5)


def test_a_trace_replays_in_its_own_columns_under_jit(small):
    recorded = small.route(bias=np.arange(10.0)).trace(IDS, segments=SEGMENTS)
    replay = jax.jit(lambda lm, routes: lm.route(replay=routes).trace(IDS, segments=SEGMENTS))
    np.testing.assert_array_equal(replay(small, recorded.expert_ids).expert_ids, recorded.expert_ids)
    assert np.isnan(replay(small, recorded.expert_ids + 5).logprobs).any()


def test_a_recording_without_the_padding_replays_on_a_padded_row(small):
    recorded = small.route(bias=np.arange(10.0)).trace(IDS[0, 5:]).expert_ids
    got = small.route(replay=recorded).trace(IDS[:1], segments=SEGMENTS[:1]).expert_ids
    np.testing.assert_array_equal(got[:, 0, 5:], recorded)


def test_logits_can_be_used_beside_the_model_wherever_it_is(anywhere):
    wanted = anywhere.logits(IDS[0, 5:])
    assert (
        jax.jit(lambda lm, wanted: abs(lm.unembed(np.zeros(96)) - wanted).max())(anywhere, wanted) == abs(wanted).max()
    )


def test_a_padded_batch_decodes_from_a_cache_and_steps_back(anywhere, book):
    step = jax.jit(lambda lm, ids, cache, segments: lm.model(ids, cache=cache, segments=segments))
    real = np.int32(SEGMENTS > 0)
    first = step(anywhere, IDS[:, :10], anywhere.cache(2, 32), real[:, :10]).cache
    step(anywhere, IDS[:, 20:30], first, real[:, 20:30])
    logits = np.asarray(step(anywhere, IDS[:, 10:20], first, real[:, 10:20]).logits)
    assert nmse(logits[0], book[0][0, 10:20]) < 1e-9
    assert nmse(logits[1, 1:3], book[0][1, 11:13]) < 1e-9
    assert np.isnan(step(anywhere, IDS[:, :10], first, np.int32(SEGMENTS[:, :10])).logits[1]).all()
    with pytest.raises(moejax.MoejaxError, match="segments must be 0 or 1"):
        anywhere.model(IDS, cache=first, segments=SEGMENTS)


@pytest.mark.slow
def test_the_gradient_of_a_packed_batch_is_the_sum_of_its_sequences(small):
    def gradient(ids, segments=None):
        loss = jax.grad(lambda w: small.replace(w).trace(ids, segments=segments).logprobs.sum())
        return np.asarray(loss(small.tensors("blk.0.attn_k.w"))["blk.0.attn_k.weight"])

    alone = np.where(np.arange(20) < 11, np.resize(IDS[SEQUENCES[1]], 20), 0), IDS[SEQUENCES[2]]
    want = gradient(alone[0][:11]) + gradient(alone[1])
    assert nmse(gradient(IDS[1], SEGMENTS[1]), want) < 1e-9


@pytest.mark.slow
def test_a_loss_never_holds_all_the_logits(small):
    wide = small.replace(dict.fromkeys(["token_embd.weight", "output.weight"], np.zeros((50_000, 96))))
    gradient = jax.jit(jax.grad(lambda w, lm, ids: lm.replace(w).trace(ids).logprobs.sum()))
    compiled = gradient.lower(wide.tensors("output_norm"), wide, np.zeros((4, 2048), np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 8192 * 50_000 / 3


def test_lengths_in_a_bucket_compile_nothing(small):
    small.trace(IDS[0, 5:]), small.logits(IDS[0, 5:])
    with compilations() as seen:
        small.trace(IDS[0, 7:]), small.logits(IDS[0, 6:])
    assert not seen


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.logits(IDS), "token id -100"),
        (lambda lm: lm.logits(IDS, SEGMENTS[0]), r"segments has shape \(40,\)"),
        (lambda lm: lm.trace(IDS, segments=SEGMENTS / 2), "segments are whole numbers"),
        (lambda lm: lm.trace([1], record=["hidden"]), "the point 'hidden' is unknown"),
        (lambda lm: lm.trace([1])["heads", 0], "'heads' was not recorded"),
        (lambda lm: lm.trace([1])["expert_ids", 1], "layer 1 has no point"),
        (lambda lm: lm.model(np.ones(3)), "whole numbers, not float64"),
        (lambda lm: jax.jit(lambda lm: lm.generate([1]))(lm), "under jit or grad"),
        (lambda lm: jax.jit(lambda bias: lm.route(bias=bias))(np.ones(10)), "with an edit of 'router_logits'"),
        (lambda lm: lm.unembed(np.zeros((3, 95))), "the residual has shape"),
        (lambda lm: lm.generate([1], max_tokens=0, record=[]), "use `trace`"),
    ],
)
def test_mistakes(small, call, message):
    with pytest.raises(moejax.MoejaxError, match=message):
        call(small)
