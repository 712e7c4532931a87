"""Where encoders are found, and that they stay with their model."""

import json
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest

import moejax
from moejax import CheckpointError, MoejaxError
from moejax.checkpoints.mmproj import select_mmproj
from moejax.compress import to_gguf
from tests.support import schemes
from tests.support.media_files import audio, chat, film, image, picture, sound, video
from tests.support.multimodal import IDS, PIXELS, change_tensors, encoder_values, write_mmproj, write_multimodal
from tests.support.weights import nmse

SEEN = chat(image(picture(64, 96)), "a")
BOTH = chat(image(picture(64, 96)), audio(sound(1)), video(film(2)))


def encoded(lm, messages):
    """The inputs are the same for every model, whatever limits its files have."""
    media = lm._reader().tokens(messages, max_pixels=6144)[1]
    return np.concatenate([media.encoders.features(span.piece).ravel() for span in media.spans])


@pytest.fixture(scope="module")
def text_file(vl, tmp_path_factory):
    vl.save(path := tmp_path_factory.mktemp("text") / "model.gguf")
    path.with_name("mmproj-model.gguf").unlink()
    return path


QWEN = [
    "Qwen3VL-30B-A3B-Instruct-Q4_K_M.gguf",
    "mmproj-Qwen3VL-30B-A3B-Instruct-Q8_0.gguf",
    "mmproj-Qwen3VL-30B-A3B-Instruct-F16.gguf",
]


@pytest.mark.parametrize(
    ("names", "want"),
    [
        ([*QWEN, "mmproj-Qwen3VL-30B-A3B-Thinking-BF16.gguf"], (2, True)),
        (["Q8_0/m-UD-Q8_0-00001-of-00002.gguf", "m-Q2_K.gguf", "mmproj-F32.gguf", "mmproj-BF16.gguf"], (3, True)),
        (["m.Q4_K_S.gguf", "m.mmproj-f16.gguf", "n.mmproj-f16.gguf"], (1, True)),
        (["m.gguf", "mmproj-F16.gguf", "pruned.gguf", "mmproj-pruned.gguf"], (1, True)),
        (["m-Q8_0.gguf", "mmproj-m-F16.gguf", "mmproj-m-Q8_0.gguf"], (2, True)),
        (["m.gguf", "mmproj-F16.gguf", "other.gguf"], (1, False)),
        (["m.gguf", QWEN[1]], (1, False)),
        (["m.gguf", *QWEN], (None, False)),
        (["m.gguf", "._mmproj.gguf", "mmproj.gguf.part", "other/mmproj.gguf"], (None, False)),
    ],
)
def test_an_mmproj_is_chosen_by_its_name(names, want):
    assert select_mmproj(names[0], names) == (want[0] and names[want[0]], want[1])


def test_an_mmproj_is_looked_for_at_first_use(vl, vl_folder, text_file, tmp_path):
    (tmp_path / "F32").mkdir()
    path = shutil.copy(text_file, tmp_path / "F32")
    with pytest.raises(MoejaxError, match=r"no vision encoder: no mmproj file was found beside .*--mmproj"):
        moejax.load(path).prepare(SEEN)
    lm = moejax.load(path)
    write_mmproj(tmp_path / "mmproj-a.gguf", vl_folder)
    with pytest.raises(CheckpointError, match=r"mmproj-a\.gguf may be another model's"):
        lm.prepare(SEEN)
    write_mmproj(own := tmp_path / "mmproj-model.gguf", vl_folder)
    assert nmse(encoded(lm, SEEN), encoded(vl, SEEN)) < 1e-12
    own.unlink()
    write_mmproj(tmp_path / "mmproj-b.gguf", vl_folder)
    with pytest.raises(CheckpointError, match=r"any of mmproj-a\.gguf, mmproj-b\.gguf"):
        moejax.load(path).prepare(SEEN)
    with pytest.raises(CheckpointError, match="encoders cannot be written: any of"):
        moejax.load(path).save(tmp_path / "F32/copy.gguf")


@pytest.mark.parametrize("type_name", ["BF16", "Q8_0"])
def test_a_rounded_mmproj_equals_its_own_values(omni_folder, text_file, tmp_path, type_name):
    twin = shutil.copytree(omni_folder, tmp_path / "twin")
    change_tensors(twin, write_mmproj(tmp_path / "given.gguf", omni_folder, type_name))
    lm = moejax.load(text_file, mmproj=tmp_path / "given.gguf")
    assert nmse(want := encoded(lm, BOTH), encoded(moejax.load(twin), BOTH)) < 1e-12
    lm.save(tmp_path / "copy.gguf")
    assert (encoded(moejax.load(tmp_path / "copy.gguf"), BOTH) == want).all()
    assert type_name in {tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "mmproj-copy.gguf").tensors}


def test_omnis_mmproj_without_deepstack_warns(omni, omni_folder, text_file, tmp_path):
    write_mmproj(tmp_path / "given.gguf", omni_folder, without="deepstack")
    with pytest.warns(UserWarning, match="lacks Omni's DeepStack"):
        lm = moejax.load(text_file, mmproj=tmp_path / "given.gguf")
    assert nmse(encoded(lm, SEEN), encoded(omni, SEEN)[: 6 * 96]) < 1e-12


def test_a_wrong_mmproj_is_refused_as_the_model_loads(vl_folder, text_file, small_file, tmp_path):
    write_mmproj(whole := tmp_path / "whole.gguf", vl_folder)
    write_mmproj(tmp_path / "short.gguf", vl_folder, without="v.blk.1.ln2")
    (tmp_path / "cut.gguf").write_bytes(whole.read_bytes()[:-999])
    moejax.init(replace(moejax.load(text_file).config, hidden_size=128)).save(tmp_path / "wide.gguf")
    for model, mmproj, complaint in [
        (text_file, text_file, "not an mmproj file"),
        (text_file, tmp_path / "short.gguf", r"v\.blk\.1\.ln2\.weight is missing"),
        (text_file, tmp_path / "cut.gguf", "cut short"),
        (text_file, tmp_path / "none.gguf", "No such file"),
        (small_file, whole, "text alone"),
        (tmp_path / "wide.gguf", whole, "another model's: it makes rows of 96"),
        (whole, None, "pass it with --mmproj"),
    ]:
        with pytest.raises(CheckpointError, match=complaint):
            moejax.load(model, mmproj=mmproj)


def test_mlxs_layout_with_a_packed_table(omni_folder, tmp_path):
    scheme, held = schemes.mlx(8), {}

    def as_mlx(tensors):
        for name, values in encoder_values("omni").items():
            del tensors[name]
            theirs = name.replace("visual", "vision_tower").replace("merger_list", "deepstack_merger_list")
            for old, new in {"ln_q": "norm", "mlp.0": "linear_fc1", "mlp.2": "linear_fc2"}.items():
                theirs = theirs.replace(old, new)
            if values.ndim == 2 and values.shape[1] % 32 == 0:
                planes, rounded = scheme.pack(theirs, values)
                tensors |= planes
                held[name] = np.float32(rounded)
            else:
                tensors[theirs] = np.moveaxis(values, 1, -1) if values.ndim > 2 else values
        assert "thinker.vision_tower.pos_embed.scales" in tensors

    folder = write_multimodal(tmp_path / "mlx", "omni", as_mlx)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | scheme.config))
    change_tensors(twin := shutil.copytree(omni_folder, tmp_path / "twin"), held)
    assert nmse(want := encoded(moejax.load(folder), BOTH), encoded(moejax.load(twin), BOTH)) < 1e-11
    moejax.load(folder).save(tmp_path / "copy.gguf")
    assert (encoded(moejax.load(tmp_path / "copy.gguf"), BOTH) == want).all()


@pytest.mark.parametrize(
    "how",
    [
        "gguf",
        "safetensors",
        pytest.param("orbax", marks=pytest.mark.slow),
        pytest.param("quantize", marks=pytest.mark.slow),
    ],
)
def test_a_changed_and_saved_model_keeps_its_encoders(omni, omni_folder, tmp_path, how):
    source = shutil.copytree(omni_folder, tmp_path / "source")
    path = tmp_path / ("out.gguf" if how in ("gguf", "quantize") else "out")
    if how == "quantize":
        moejax.quantize(source, path, "Q8_0")
    else:
        moejax.load(source).prune(0.2).save(path, how, dtype="float32" if how == "safetensors" else None)
    shutil.rmtree(source)
    lm = moejax.load(path)
    assert (lm._encoders.vision, lm._encoders.audio) == (omni._encoders.vision, omni._encoders.audio)
    assert lm.prepare(BOTH).input_ids.tolist() == omni.prepare(BOTH).input_ids.tolist()
    assert (encoded(lm, BOTH) == encoded(omni, BOTH)).all()


def test_the_mmproj_that_a_model_came_from_is_never_rewritten(vl_folder, text_file, tmp_path):
    write_mmproj(given := tmp_path / "mmproj-out.gguf", vl_folder)
    before = given.read_bytes()
    moejax.load(text_file, mmproj=given).save(tmp_path / "out.gguf")
    with pytest.raises(CheckpointError, match="is the source"):
        moejax.load(text_file, mmproj=given).save(given)
    assert given.read_bytes() == before


def test_files_that_were_replaced_are_not_mixed_up(vl, omni, tmp_path):
    vl.save(path := tmp_path / "m.gguf")
    prepared = moejax.load(path)
    prepared.prepare(SEEN)
    omni.save(path)
    assert (encoded(prepared, SEEN) == encoded(vl, SEEN)).all()
    overwritten = moejax.load(path)
    overwritten.prepare(SEEN)
    (tmp_path / "mmproj-m.gguf").write_bytes(b"GGUF")
    with pytest.raises(CheckpointError, match="has changed since the model was loaded"):
        overwritten.logits(SEEN)


def test_an_older_models_files_go_with_it(vl, text_file, tmp_path):
    moejax.quantize(vl, path := tmp_path / "m.gguf", "F32", split="1MB")
    assert len(list(tmp_path.glob("m-0*.gguf"))) > 1
    moejax.load(text_file).save(path)
    assert [file.name for file in tmp_path.iterdir()] == ["m.gguf"]
    vl.save(path)
    path.unlink()
    with pytest.raises(CheckpointError, match=r"mmproj-m\.gguf is not this model's"):
        moejax.load(text_file).save(path)


def test_a_model_is_not_replaced_if_its_mmproj_cannot_be(vl, omni, tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise CheckpointError("the disk is full")

    vl.save(path := tmp_path / "m.gguf")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(to_gguf, "write_mmproj", fill_the_disk)
    with pytest.raises(CheckpointError, match="the disk is full"):
        omni.route(2).save(path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("format", ["safetensors", "orbax", "gguf"])
def test_encoders_and_tokenizer_outlive_their_source(vl, tmp_path, format):
    (tmp_path / "home").mkdir()
    vl.save(
        source := tmp_path / "home" / f"source.{format}".removesuffix(".safetensors"),
        format,
        dtype="float32" if format == "safetensors" else None,
    )
    lm = moejax.load(source)
    shutil.rmtree(source.parent)
    lm.save(tmp_path / "copy.gguf")
    copy = moejax.load(tmp_path / "copy.gguf")
    assert copy.prepare(SEEN).input_ids.tolist() == vl.prepare(SEEN).input_ids.tolist()
    assert (encoded(copy, SEEN) == encoded(vl, SEEN)).all()


def test_settings_from_a_resaved_processor_and_ids_without_a_tokenizer(vl, vl_folder, tmp_path):
    folder = shutil.copytree(vl_folder, tmp_path / "folder", ignore=shutil.ignore_patterns("prep*", "tokenizer*"))
    videos = {"size": {"shortest_edge": 5000, "longest_edge": 9000}, "fps": 1, "max_frames": 6}
    nested = {"image_processor": PIXELS | {"min_pixels": 3136, "max_pixels": 50_000}, "video_processor": videos}
    (folder / "processor_config.json").write_text(json.dumps(nested))
    moejax.load(folder).save(tmp_path / "out.gguf")
    for lm in map(moejax.load, (folder, tmp_path / "out.gguf")):
        config = lm._encoders.vision
        assert (config.image_pixels, config.video_pixels, config.video_frames) == ((3136, 50_000), (5000, 9000), (4, 6))
        assert lm._encoders.token_id("image") == IDS["image_token_id"]
        assert (encoded(lm, vl.prepare(SEEN)) == encoded(vl, SEEN)).all()


@pytest.mark.parametrize(
    ("name", "values", "complaint"),
    [
        ("blocks.1.norm1.bias", np.zeros(95, np.float32), r"norm1\.bias has shape \(95,\), where .* give \(96,\)"),
        ("blocks.9.norm1.bias", np.zeros(96, np.float32), "has no place"),
        ("merger.norm.bias", np.full(96, np.nan, np.float32), "NaN"),
    ],
)
def test_a_damaged_encoder_is_named_and_leaves_text_alone(vl, vl_folder, tmp_path, name, values, complaint):
    change_tensors(folder := shutil.copytree(vl_folder, tmp_path / "folder"), {f"model.visual.{name}": values})
    lm = moejax.load(folder)
    assert (lm.logits("text") == vl.logits("text")).all()
    if complaint != "NaN":  # which is copied like any other value
        with pytest.raises(CheckpointError, match=f"encoders cannot be written: .*{complaint}"):
            lm.save(tmp_path / "still.gguf")
    lm.save(tmp_path / "still.gguf", encoders=False)
    assert [file.name for file in tmp_path.glob("*.gguf")] == ["still.gguf"]
    with pytest.raises(CheckpointError, match=complaint):
        lm.logits(SEEN)
