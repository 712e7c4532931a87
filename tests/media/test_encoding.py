"""What an item's features may depend on, and what they cost."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moejax
from moejax.kernels import Kernels
from moejax.media.config import VisionConfig
from moejax.media.towers import Block, Numerics
from tests.support.compiling import compilations
from tests.support.media_files import audio, chat, film, image, picture, sound, video
from tests.support.weights import nmse


def features(lm, *parts, **options):
    return [lm._encoders.features(span.piece) for span in lm._reader().tokens(chat(*parts), **options)[1].spans]


def test_an_item_is_the_same_alone_with_others_and_in_any_bucket(omni, omni_folder, monkeypatch):
    parts = image(picture(300, 500)), audio(sound(0.4)), image(picture(64, 96)), audio(sound(9))
    together, fresh = features(omni, *parts), moejax.load(omni_folder)
    monkeypatch.setattr("moejax.media.towers._TILE_TOKENS", 6)  # which the second image fills
    for part, want in zip(parts, together, strict=True):
        assert nmse(features(fresh, part)[0], want) < 1e-11


def test_a_sounds_windows_do_not_see_each_other(omni):
    spectrogram, encode = omni.prepare(chat(audio(sound(10)))).input_features[0], omni._encoders.module("audio")
    changed = spectrogram * (np.arange(1000) < 900)
    differs = (encode(spectrogram) != encode(np.float32(changed)))[0].any(axis=1)
    assert differs.tolist() == [False] * 104 + [True] * 26


def test_both_frames_of_a_pair_count_and_no_other(vl):
    frames = film(4)
    before, after = features(vl, video(frames)), features(vl, video(frames[[0, 0, 2, 3]]))
    assert nmse(after[0], before[0]) > 1e-2
    assert (after[1] == before[1]).all()


def test_the_same_bytes_in_another_shape_are_another_image(vl):
    grey = np.full(64 * 96 * 3, 77, np.uint8)
    assert nmse(*features(vl, image(grey.reshape(64, 96, 3)), image(grey.reshape(96, 64, 3)))) > 1e-4


def test_features_are_kept_up_to_a_limit(vl_folder, monkeypatch):
    lm, parts = moejax.load(vl_folder), [image(picture(64, 96, seed)) for seed in range(3)]
    monkeypatch.setattr("moejax.media.encoders._KEPT_BYTES", 2 * 3 * 6 * 96 * 4)
    first = features(lm, *parts)
    again = features(lm.route(1), *parts[::-1])[::-1]
    assert [old is new for old, new in zip(first, again, strict=True)] == [False, True, True]


def test_new_sizes_seldom_compile(omni):
    features(omni, *(image(picture(256, width)) for width in (256, 512, 1024)), audio(sound(1)))
    sizes = np.random.default_rng(0).integers(40, 500, (12, 2))
    with compilations() as compiled:
        features(omni, *(image(picture(*size)) for size in sizes), audio(sound(0.3)), audio(sound(17.7)))
    assert not compiled


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_full_size_blocks_memory_is_linear_in_the_patches(backend):
    config = VisionConfig(layer_count=1, width=1152, head_count=16, mlp_width=4304, output_size=8, norm_epsilon=1e-6)
    weights = {name: jnp.zeros(shape) for name, shape in config.shapes.items() if "blk" in name}
    block = Block(config, weights, "v.blk.0", Numerics(Kernels(backend), jnp.float32), tanh_gelu=True)

    def scratch(patches):
        x, turns = (jax.ShapeDtypeStruct((patches // 256, 256, *rest), jnp.float32) for rest in ([1152], [1, 36]))
        return (
            Block.__call__.lower(block, x, np.int32(patches), (turns, turns))
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert scratch(65_536) < 4.1 * scratch(16_384) < 4.1 * 16_384 * 1152 * 4 * 8


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-11), ("bfloat16", 1e-3)])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_backends_and_types(omni, omni_folder, backend, dtype, limit):
    parts = image(picture(300, 500)), audio(sound(2))
    got = features(moejax.load(omni_folder, backend=backend, dtype=dtype), *parts)
    assert max(map(nmse, got, features(omni, *parts))) < limit
