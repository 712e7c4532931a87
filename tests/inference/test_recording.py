"""What generation reports of itself, against a pass over the same tokens."""

import numpy as np
import pytest

import moejax
from tests.support.models import SMALL, tensor_values
from tests.support.numpy_model import forward, softmax
from tests.support.weights import nmse

IDS = np.random.default_rng(1).integers(0, 256, 80)


@pytest.mark.slow
def test_a_reply_has_its_routes_and_uncut_log_probabilities(anywhere):
    prompts = [IDS[:70], IDS[:71], IDS[:3]]
    each = [{"record": ["residual", "expert_outputs"]}, {"record": "expert_ids", "experts_per_token": 5}, {}]
    replies = anywhere.generate_batch(prompts, each=each, max_tokens=5, temperature=2, top_k=5, seed=1)
    assert replies[2].trace is None
    for prompt, settings, reply in zip(prompts, each, replies, strict=True):
        ids, k, want = [*reply.prompt_ids, *reply.token_ids], settings.get("experts_per_token", 3), {}
        assert reply.prompt_ids == prompt.tolist()

        def note(point, layer, x, want=want):
            return want.setdefault((point, layer), x)

        logprobs = np.log(softmax(forward(SMALL, tensor_values(SMALL), ids[:-1], k, edit=note)))
        logprobs = [0, *logprobs[np.arange(len(ids) - 1), ids[1:]]]
        np.testing.assert_allclose(reply.logprobs, logprobs[-5:], atol=1e-4)
        if trace := reply.trace:
            np.testing.assert_allclose(trace.logprobs, logprobs[:-1], atol=1e-4)
            np.testing.assert_array_equal(trace.expert_ids, [want["expert_ids", 0], want["expert_ids", 2]])
        if k == 3 and trace:
            assert nmse(trace["residual"], [want["residual", layer] for layer in range(4)]) < 1e-9
            assert nmse(trace["expert_outputs", 2], want["expert_outputs", 2]) < 1e-9


def test_a_reply_that_ends_itself_leaves_out_its_last_token_too(small, script):
    for said, covered in [([], 4), ([7, 8], 5)]:
        script(said)
        reply = small.stream(IDS[:4], record=[]).finish()
        assert (reply.trace.expert_ids.shape, reply.logprobs.shape) == ((2, covered, 3), (len(said),))


def test_replay_holds_the_routes_when_the_router_has_moved(small):
    reply = small.generate(IDS[:9], max_tokens=4, record=["expert_ids"], seed=0)
    moved, ids = small.replace({"blk.0.ffn_gate_inp.weight": np.eye(10, 96)}), reply.prompt_ids + reply.token_ids
    got, live = moved.route(replay=reply.trace.expert_ids).trace(ids).expert_ids, moved.trace(ids).expert_ids
    np.testing.assert_array_equal(got[:, :-1], reply.trace.expert_ids)
    np.testing.assert_array_equal(got[0, -1], live[0, -1])
    with pytest.raises(moejax.MoejaxError, match="a recording of several sequences"):
        small.route(replay=np.stack([got, live], axis=1)).generate_batch([IDS[:3], IDS[:4]])
