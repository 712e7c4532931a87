"""Placeholders, sizes and positions, and inputs that do not fit each other."""

import re
from dataclasses import replace

import numpy as np
import pytest

import moejax
from moejax import MoejaxError
from moejax.text import ChatTemplate
from tests.support.media_files import audio, chat, film, image, picture, sound, video
from tests.support.multimodal import IDS

SMALL = image(picture(64, 96))


def count(inputs, kind):
    return int((inputs.input_ids == IDS[f"{kind}_token_id"]).sum())


def test_the_budget_of_pixels(vl):
    photo = chat(image(np.zeros((3024, 4032, 3), np.uint8)))
    assert count(vl.prepare(photo), "image") == 39 * 52
    assert count(vl.prepare(photo, max_pixels=64 * 1024), "image") == 6 * 9
    assert (
        count(vl.prepare(chat(image(picture(40, 50))), max_pixels=1024), "image") == 1
    )  # below the checkpoint's least
    assert vl.prepare(chat(video(film(4, 200, 300))), max_pixels=6144).video_grid_thw.tolist() == [[2, 4, 6]]
    with pytest.raises(MoejaxError, match="11,851 tokens, too many for the context of 4,096; try a lower max_pixels"):
        vl.prepare(photo, max_pixels=1 << 24)


def test_timestamps_come_from_the_frames_that_were_taken(vl):
    def stamps(frames, **options):
        return re.findall(
            r"<([\d.]+) seconds>", vl.tokenizer.decode(vl.prepare(chat(video(frames)), **options).input_ids)
        )

    assert stamps(film(25)) == ["0.3", "1.5", "2.4"]
    assert stamps(film(6), fps=100) == ["0.1", "0.2", "0.5"]
    assert stamps(film(1)) == ["0.0"]


@pytest.mark.parametrize(
    ("frames", "tokens"), [(1, 1), (99, 13), (100, 13), (101, 14), (800, 104), (801, 105), (3100, 403)]
)
def test_no_sound_is_cut(omni, frames, tokens):
    inputs = omni.prepare(chat(audio(sound(frames / 100 + 0.005))))
    assert (inputs.feature_attention_mask.sum(), count(inputs, "audio")) == (frames, tokens)
    assert (
        sum(omni._encoders.features(span.piece).shape[1] for span in omni._reader().tokens(inputs)[1].spans) == tokens
    )


def test_a_pad_token_in_the_text_stays_text(vl):
    said = "<|vision_start|><|image_pad|><|vision_end|> or <|video_pad|>"
    inputs = vl.prepare(chat(said, SMALL))
    assert (count(inputs, "image"), count(inputs, "video")) == (6, 0)
    assert vl.tokenizer.decode(inputs.input_ids).startswith(f"<|im_start|>user\n{said}<|vision_start|><|image_pad|>")
    assert np.flatnonzero(vl.trace(inputs).modality)[0] > len("<|image_pad|> or <|video_pad|>")


def test_qwen35s_own_template(vl, data_folder, monkeypatch):
    monkeypatch.setattr(vl.tokenizer, "_template", ChatTemplate((data_folder / "Qwen3.5-4B.jinja").read_text()))
    frames = "".join(f"<{t} seconds><|vision_start|>{'<|video_pad|>' * 6}<|vision_end|>" for t in ("0.1", "0.2"))
    want = f"<|im_start|>user\na<|vision_start|>{'<|image_pad|>' * 6}<|vision_end|>{frames}b<|im_end|>\n"
    inputs = vl.prepare(chat("a", SMALL, video(film(4)), "b"), enable_thinking=False)
    assert vl.tokenizer.decode(inputs.input_ids) == want + "<|im_start|>assistant\n<think>\n\n</think>\n\n"


def test_the_generation_prompt_follows_any_turn_but_the_assistants(vl):
    answered = [*chat("a"), {"role": "assistant", "content": "b"}]
    assert vl.tokenizer.decode(vl.prepare(answered).input_ids).endswith("assistant\nb<|im_end|>\n")
    for inputs in (vl.prepare(answered[:1]), vl.prepare(answered, add_generation_prompt=True)):
        assert vl.tokenizer.decode(inputs.input_ids).endswith("<|im_end|>\n<|im_start|>assistant\n")
        assert inputs.pixel_values is None


MISTAKES = [
    (lambda lm, x: lm.prepare("a"), "list of messages"),
    (lambda lm, x: lm.prepare(chat(SMALL), max_pixels=0), "max_pixels must be"),
    (lambda lm, x: lm.prepare(chat(SMALL), fps=-1), "fps must be"),
    (lambda lm, x: lm.prepare(chat(*[SMALL] * 1025)), "at most 1,024"),
    (lambda lm, x: lm.prepare([{"role": "system", "content": [SMALL]}]), "template leaves out 1 of the chat's image"),
    (lambda lm, x: lm.prepare(chat("<|image_", "pad|>", SMALL)), "stands for no part"),
    (lambda lm, x: lm.generate(x, max_pixels=4096), "give max_pixels to `prepare`"),
    (lambda lm, x: lm.generate(x, enable_thinking=False), "give enable_thinking to `prepare`"),
    (lambda lm, x: lm.generate_batch(x), "takes a list of prompts"),
    (lambda lm, x: lm.logits([x, x]), "must be given by itself"),
    (lambda lm, x: lm.logits(replace(x, image_grid_thw=[[1, 4, 6], [1]])), "differ in length"),
    (lambda lm, x: lm.logits(x, segments=np.ones_like(x.input_ids)), "takes no segments"),
    (lambda lm, x: lm.logits(replace(x, input_ids=x.input_ids[10:])), "has 3 image tokens, and image_grid_thw makes 6"),
    (lambda lm, x: lm.logits(replace(x, input_ids=np.insert(x.input_ids, 9, 1))), "interrupt"),
    (lambda lm, x: lm.logits(replace(x, image_grid_thw=None)), "need both"),
    (lambda lm, x: lm.logits(replace(x, image_grid_thw=[[1, 8, 3]])), "divisible by 2"),
    (lambda lm, x: lm.logits(replace(x, image_grid_thw=[1, 4, 6])), r"image_grid_thw has shape \(3,\)"),
    (lambda lm, x: lm.logits(replace(x, pixel_values=x.pixel_values[1:])), r"pixel_values has shape \(23, 1536\)"),
    (lambda lm, x: lm.logits(replace(x, pixel_values=x.pixel_values * np.nan)), "NaN"),
    (lambda lm, x: lm.logits(replace(x, video_second_per_grid=None)), "needs video_second_per_grid"),
    (lambda lm, x: lm.logits(replace(x, feature_attention_mask=x.feature_attention_mask * 0)), "no frames"),
    (lambda lm, x: lm.logits(replace(x, input_features=x.input_features[0])), "input_features has shape"),
    (lambda lm, x: moejax.finetune(lm, [chat(SMALL)]), "record 1: this takes only text"),
    (lambda lm, x: moejax.compare(lm, None, x), "the data: this takes only text"),
]


@pytest.mark.parametrize(("call", "complaint"), MISTAKES)
def test_mistakes(omni, call, complaint):
    with pytest.raises(MoejaxError, match=complaint):
        call(omni, omni.prepare(chat(SMALL, video(film(2)), audio(sound(1))), max_pixels=6144))


def test_a_missing_encoder_is_named_before_anything_is_decoded(vl, small):
    with pytest.raises(MoejaxError, match="no audio encoder: there is none in"):
        vl.generate(chat(image(b"damaged"), audio(b"damaged")))
    with pytest.raises(MoejaxError, match="no vision encoder: it takes only text"):
        small.trace(chat(image(b"damaged")))
