"""Two models have one identity exactly when they compute the same, wherever they lie."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import moejax
from moejax.checkpoints.identity import differences, model_identity
from tests.support.tiny import TINY

DOWN = "blk.0.ffn_down_exps.weight"


def identity(lm, **options):
    return model_identity(lm.model, **options)


def one_changed(values):
    changed = np.array(values)
    changed[5, 17, 3] += 0.05
    return changed


@pytest.mark.parametrize("quantize", [None, "Q8_0"])
def test_any_change_of_a_weight_shows(quantize):
    lm = moejax.init(TINY)
    values = np.asarray(lm.tensors(DOWN)[DOWN])
    variants = values, values.copy(), -values, 4 * values, values[::-1], values[:, ::-1], one_changed(values)
    found = [identity(lm.replace({DOWN: each}, quantize))["weights"] for each in variants]
    assert found[0] == found[1]
    assert len(set(found)) == len(variants) - 1


def test_adapters_and_routing_show():
    lm = moejax.init(TINY)
    views = {
        "weights": [lm.lora(), lm.lora(alpha=2), lm.lora(seed=1)],
        "routing": [
            lm.route(1),
            lm.route(mask=[(0, 1)]),
            lm.route(zero=[(0, 1)]),
            lm.route(replay=np.ones((1, 3, 2), int)),
        ],
    }
    for key, own in views.items():
        assert {differences(identity(lm), identity(view)) for view in own} == {key}
        assert len({identity(view)[key] for view in own}) == len(own)


def test_an_edit_counts_by_what_it_computes():
    lm, table = moejax.init(TINY), np.arange(32, dtype=np.float32)

    def helper(x):
        return x + table

    def of(function, point="mlp_out"):
        return identity(lm.edit(point, function))["edits"]

    first = of(lambda x, at: helper(x))
    assert first == of(lambda renamed, _: renamed + np.arange(32, dtype=np.float32))
    table[31] = 0
    others = [of(lambda x, at: helper(x)), of(lambda x, at: helper(x), "mixer_out"), of(lambda x, at: x - table)]
    others += [of(Partial(lambda size, x, at: size * jnp.tanh(x), size)) for size in (1.0, 1.0001)]
    assert len({first, *others}) == 6


def test_an_edit_counts_by_its_gradient_and_at_the_shapes_that_it_will_see():
    lm = moejax.init(TINY)

    def scaling_gradients(factor):
        rule = jax.custom_vjp(lambda x: x)
        rule.defvjp(lambda x: (x, None), lambda _, gradient: (factor * gradient,))
        return lm.edit("mlp_out", lambda x, at: rule(x))

    assert identity(scaling_gradients(2)) == identity(scaling_gradients(2)) != identity(scaling_gradients(3))
    late = [lm.edit("mlp_out", lambda x, at, start=start: x.at[:, start:].set(0)) for start in (40, 50)]
    assert identity(late[0], shapes=[(1, 64)]) != identity(late[1], shapes=[(1, 64)])
    with pytest.raises(moejax.MoejaxError, match="calls back into Python"):
        identity(lm.edit("mlp_out", lambda x, at: jax.pure_callback(np.sin, x, x)))


@pytest.mark.slow
def test_it_is_the_same_on_any_mesh_and_can_be_compared_across_backends(packed_file):
    def loaded(**options):
        return moejax.load(packed_file, **options).lora(2, match="down_exps|attn_output|^output.w")

    on_a_mesh, exact = loaded(mesh={"data": 2, "expert": 4}), loaded(backend="reference")
    want = identity(loaded())
    assert identity(on_a_mesh) == want
    assert identity(exact, layout=want["layout"])["weights"] == want["weights"]
    assert identity(on_a_mesh, layout="file")["weights"] == identity(exact)["weights"] != want["weights"]
