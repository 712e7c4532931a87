"""Images, video and sound beside transformers, which writes the models, and beside llama.cpp."""

import json
from dataclasses import fields

import numpy as np
import pytest

import moejax
from moejax.media.patches import frame_size, image_size
from tests.support import peers
from tests.support.families import PUBLISHED
from tests.support.media_files import audio, chat, film, image, image_file, picture, sound, sound_file, video
from tests.support.multimodal import DECODERS, IMAGE_AREAS, write_mmproj, write_multimodal
from tests.support.weights import nmse

pytestmark = pytest.mark.peers
FPS = {"vl": 2, "3.5": 2, "omni": 4}  # at which Omni's positions are not whole numbers
SEEN = ["one image", "two images", "video", "all at once"]
HEARD = ["1 s", "9 s", "31 s", "0.4 s", "image and sound"]
CASES = [(kind, name) for kind in DECODERS for name in SEEN + HEARD * (kind == "omni")]
FIELDS = [field.name for field in fields(moejax.Inputs)]
IMAGES = [(400, 720), (33, 47), (3024, 4032), (10, 1500), (1080, 1920), (80, 48), (2000, 16)]
FILMS = [(4, 20, 30), (20, 1080, 1920), (768, 720, 1280), (2, 240, 336)]


def _chats(folder, kind):
    def written(name, data):
        (folder / name).write_bytes(data)
        return str(folder / name)

    # The table of positions has a side of 7 patches: these lie on both sides of that, and the first has three tiles.
    wide, tall = (
        image(written("a.png", image_file(picture(300, 500)))),
        image(written("b.jpg", image_file(picture(150, 60, 1), "JPEG"))),
    )
    np.save(folder / f"{kind}.npy", film(10, 320, 416) if kind == "omni" else film(25))
    moving = video(str(folder / f"{kind}.npy"))
    chats = {
        "one image": chat("Look: ", wide, "What?"),
        "two images": chat(tall, " or ", wide),
        "video": chat(moving, "And?"),
    }
    chats["all at once"] = chat(tall, moving, "then", tall)
    if kind == "omni":
        clips = {seconds: audio(written(f"{seconds}.wav", sound_file(sound(seconds)))) for seconds in (1, 9, 31, 0.4)}
        chats |= {f"{seconds} s": chat(clip, "Who?") for seconds, clip in clips.items()}
        chats["image and sound"] = chat(clips[9], tall, "and", wide)
    return chats


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """By kind, the folder and its chats."""
    root = tmp_path_factory.mktemp("media")
    found = {kind: (root / kind, _chats(root, kind)) for kind in DECODERS}
    calls = [
        (
            "write_and_answer",
            {
                "source": write_multimodal(root / f"source {kind}", kind),
                "folder": folder,
                "chats": chats,
                "fps": FPS[kind],
            },
        )
        for kind, (folder, chats) in found.items()
    ]
    images = [(*size, IMAGE_AREAS["shortest_edge"], 2048 * 1024) for size in IMAGES]
    films = [(*shape, 4096, min(25_165_824, shape[0] * 768 * 1024)) for shape in FILMS]
    return found | {"sizes": peers.media("several", calls=[*calls, ("sizes", {"images": images, "films": films})])[-1]}


@pytest.fixture(scope="module")
def models(written):
    return {kind: moejax.load(written[kind][0]) for kind in DECODERS}


def case(written, kind, name):
    """The messages, and what transformers made of them."""
    folder, chats = written[kind]
    parts = [video(np.load(part["video"])) if "video" in part else part for part in chats[name][0]["content"]]
    return chat(*parts), dict(np.load(folder / f"{name}.npz"))


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_inputs_features_and_logits_equal_transformers(written, models, kind, name):
    (messages, want), lm = case(written, kind, name), models[kind]
    inputs = lm.prepare(messages, fps=FPS[kind])
    assert set(inputs._arrays) == want.keys() & FIELDS
    for field, got in inputs._arrays.items():
        np.testing.assert_allclose(
            got, want[field].reshape(got.shape), atol=1e-4 if field == "input_features" else 1e-6
        )
    theirs = moejax.Inputs(**{field: want[field] for field in FIELDS if field in want})
    trace = lm.trace(theirs, record="residual")
    errors = [
        nmse(lm.logits(inputs), want["logits"]),
        nmse(trace["residual", 0][trace.modality > 0], want["embeddings"][trace.modality > 0]),
    ]
    if "deepstack" in want:
        encoded = lm._reader().tokens(theirs)[1].features(0, len(trace.modality))
        errors.append(nmse(encoded.features[1:, 0, trace.modality == 1], want["deepstack"]))
    print(kind, name, errors)
    assert errors[0] < 1e-8
    assert max(errors[1:]) < 1e-11  # the wrong GELU gives 1e-7


@pytest.mark.exhaustive
def test_qwen4_sees_as_in_transformers(tmp_path):
    """Its n-grams hash an image's placeholders, and its indexer turns a block by three positions."""
    source = write_multimodal(tmp_path / "source", "3.5")
    config = json.loads((source / "config.json").read_text())
    config |= {"model_type": "qwen4_exp", "text_config": PUBLISHED["qwen4_exp"], "tie_word_embeddings": False}
    config["vision_config"]["out_hidden_size"] = PUBLISHED["qwen4_exp"]["hidden_size"]
    (source / "config.json").write_text(json.dumps(config))
    chats = {"two images": _chats(tmp_path, "3.5")["two images"]}
    peers.media("write_and_answer", source=source, folder=tmp_path / "model", chats=chats, fps=2)
    lm, want = moejax.load(tmp_path / "model"), np.load(tmp_path / "model/two images.npz")["logits"]
    inputs = lm.prepare(chats["two images"])
    assert nmse(lm.logits(inputs), want) < 1e-8
    reply = lm.generate(inputs, max_tokens=1, temperature=0)
    assert reply.logprobs[0] == pytest.approx(want[-1].max() - np.log(np.exp(want[-1]).sum()), abs=1e-3)
    for name, options in {"model.gguf": {}, "export": {"format": "safetensors", "dtype": "float32"}}.items():
        lm.save(tmp_path / name, **options)
        assert nmse(moejax.load(tmp_path / name).logits(inputs), want) < 1e-8


def test_sizes_equal_transformers(written, models):
    config = models["vl"]._encoders.vision
    assert [list(image_size(config, size, None)) for size in IMAGES] == written["sizes"][0]
    assert [list(frame_size(config, size, frames, None)) for frames, *size in FILMS] == written["sizes"][1]


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("how", ["mmproj", pytest.param("mesh", marks=pytest.mark.exhaustive)])
def test_from_an_mmproj_and_on_four_devices(written, models, tmp_path, kind, how):
    folder = written[kind][0]
    if how == "mmproj":
        models[kind].save(tmp_path / "model.gguf")
        write_mmproj(tmp_path / "theirs.gguf", folder)
    lm = (
        moejax.load(folder, mesh={"expert": 4})
        if how == "mesh"
        else moejax.load(tmp_path / "model.gguf", mmproj=tmp_path / "theirs.gguf")
    )
    for name in (name for own, name in CASES if own == kind):
        want = case(written, kind, name)[1]
        inputs = moejax.Inputs(**{field: want[field] for field in FIELDS if field in want})
        print(kind, how, name, error := nmse(lm.logits(inputs), want["logits"]))
        assert error < 1e-8
    assert lm.generate(inputs, max_tokens=1, temperature=0).token_ids == [want["logits"][-1].argmax()]


def test_transformers_runs_what_we_export(written, models, tmp_path, rng):
    exports, wanted = [], []
    for kind, lm in models.items():
        name, pruned = "image and sound" if kind == "omni" else "all at once", lm.prune(0.2)
        pruned.save(tmp_path / kind, "safetensors", dtype="float32")
        if adapter := None if kind == "3.5" else tmp_path / f"{kind} adapter":
            pruned = pruned.lora(2, match="attn_q|_exps")
            pruned = pruned.replace({n: rng.normal(0, 0.1, b.shape) for n, b in pruned.tensors("lora_b").items()})
            pruned.save_adapter(adapter, "peft")
        exports.append([tmp_path / kind, adapter, written[kind][0] / f"{name}.npz"])
        wanted.append(pruned.logits(inputs := lm.prepare(case(written, kind, name)[0])))
        assert nmse(moejax.load(tmp_path / kind, adapter=adapter).logits(inputs), wanted[-1]) < 1e-10
    assert max(map(nmse, peers.media("logits_of_exports", exports=exports), wanted)) < 1e-8


@pytest.mark.parametrize(("kind", "medium"), [("vl", "image"), ("omni", "audio")])
def test_llama_cpp_says_the_same_from_our_two_files(written, models, tmp_path, kind, medium):
    """It pads a sound to whole seconds, after adding a frame."""
    models[kind].save(tmp_path / "m.gguf")
    (tmp_path / "file").write_bytes(image_file(picture(96, 160)) if medium == "image" else sound_file(sound(1.99)))
    files = "-m", tmp_path / "m.gguf", "--mmproj", tmp_path / "mmproj-m.gguf", f"--{medium}", tmp_path / "file"
    exact = "--temp", 0, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup"
    said = peers.llama_cpp("llama-mtmd-cli", *files, *exact, "-p", "Hi", "-n", 12)
    want = models[kind].generate(chat({"type": medium, medium: tmp_path / "file"}, "Hi"), max_tokens=12, temperature=0)
    assert len(want.token_ids) == 12
    assert models[kind].tokenizer.decode(want.token_ids) in said
