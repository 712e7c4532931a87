"""Runs in transformers' own environment, like transformers_peer.py. It lacks torchvision, which resizes video."""

import json
import shutil
import sys
import wave
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize as resize_video
from transformers.video_utils import VideoMetadata

torch.set_grad_enabled(False)
_OMNIS_TOKENS = {"vision_bos": "vision_start", "vision_eos": "vision_end", "audio_bos": "audio_start"}
_OMNIS_TOKENS |= {"audio_eos": "audio_end"} | {kind: f"{kind}_pad" for kind in ("image", "video", "audio")}


def _class_of(folder):
    kind = json.loads(Path(folder, "config.json").read_text())["model_type"]
    names = {"qwen3_vl_moe": "Qwen3VLMoe", "qwen3_omni_moe": "Qwen3OmniMoe", "qwen3_5_moe": "Qwen3_5Moe"}
    names["qwen4_exp"] = "Qwen4Exp"
    return getattr(transformers, f"{names[kind]}ForConditionalGeneration")


def _loaded(folder):
    model, faults = _class_of(folder).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(faults.values()), faults
    return model


def _processor(folder, omni):
    """Its video processor is Qwen3-VL's for Omni too, where it only cuts patches."""
    named = {f"{name}_token": f"<|{token}|>" for name, token in _OMNIS_TOKENS.items()}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=f"{folder}/tokenizer.json", extra_special_tokens=named
    )
    parts = {
        "tokenizer": tokenizer,
        "image_processor": Qwen2VLImageProcessorPil.from_pretrained(folder),
        "video_processor": Qwen3VLVideoProcessor(
            do_resize=False, do_rescale=False, do_normalize=False, do_convert_rgb=False
        ),
        "chat_template": json.loads(Path(folder, "chat_template.json").read_text())["chat_template"],
    }
    base = transformers.Qwen3OmniMoeProcessor if omni else transformers.Qwen3VLProcessor
    unchecked = type("Unchecked", (base,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked(**parts | ({"feature_extractor": transformers.WhisperFeatureExtractor(128)} if omni else {}))


def _samples(path):
    with wave.open(path) as file:
        return np.float32(np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768)


def _inputs(processor, omni, messages, fps):
    """A video is a .npy file of frames that need no resizing, at 10 a second."""
    files = {kind: [p[kind] for p in messages[0]["content"] if kind in p] for kind in ("image", "video", "audio")}
    text = processor.tokenizer.apply_chat_template(
        messages, chat_template=processor.chat_template, tokenize=False, add_generation_prompt=True
    )
    given = {"images": list(map(Image.open, files["image"]))} if files["image"] else {}
    given |= {"audio": list(map(_samples, files["audio"]))} if files["audio"] else {}
    if films := list(map(np.load, files["video"])):
        mean, deviation = (np.array(getattr(processor.image_processor, f"image_{key}")) for key in ("mean", "std"))
        given["videos"] = [torch.tensor((film / 255 - mean) / deviation).float().permute(0, 3, 1, 2) for film in films]
        given |= {"fps": fps, "video_metadata": [VideoMetadata(len(film), fps=10) for film in films]}
    return processor(text=[text], **given, return_tensors="pt")


def _answer(model, inputs):
    thinker = getattr(model, "thinker", model)
    thinker.model.rope_deltas, layers, found = None, thinker.model.language_model.layers, {}
    hook = layers[0].register_forward_pre_hook(lambda _, arguments: found.update(embeddings=arguments[0][0].clone()))
    found["logits"] = thinker(**{key: value for key, value in inputs.items() if key != "video_metadata"}).logits[0]
    hook.remove()
    if "pixel_values" in inputs:
        deep = thinker.model.visual(inputs["pixel_values"], inputs["image_grid_thw"]).get("deepstack_features")
        found |= {"deepstack": torch.stack(deep)} if deep else {}
    return found


def write_and_answer(source, folder, chats, fps):
    """A model with the config of `source` and weights of its own. For each chat, NAME.npz has inputs and outputs."""
    torch.manual_seed(0)
    model = _class_of(source)(transformers.AutoConfig.from_pretrained(source)).eval()
    for name, weight in model.named_parameters():
        if name.endswith("bias") or (weight.ndim == 1 and "visual" not in name and "3_5" in model.config.model_type):
            weight.normal_(0, 0.2)
        else:
            columns = weight.shape[-1] if "experts" in name else weight[0].numel()
            weight.uniform_(0.5, 1.5) if weight.ndim == 1 else weight.normal_(
                0, 1 if "embed_t" in name else columns**-0.5
            )
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    model.save_pretrained(folder)
    processor = _processor(folder, omni := hasattr(model, "thinker"))
    for name, messages in chats.items():
        inputs = _inputs(processor, omni, messages, fps)
        np.savez(
            Path(folder, name),
            **{
                key: np.asarray(value)
                for key, value in {**inputs, **_answer(model, inputs)}.items()
                if key != "video_metadata"
            },
        )


def logits_of_exports(exports):
    """Each is a folder, an adapter or None, and the .npz file of some inputs."""
    import peft

    results = []
    for folder, adapter, saved in exports:
        model = _loaded(folder)
        Qwen2VLImageProcessorPil.from_pretrained(folder)
        model = peft.PeftModel.from_pretrained(model, adapter).get_base_model() if adapter else model
        inputs = {key: torch.tensor(value) for key, value in np.load(saved).items()}
        inputs = {key: value for key, value in inputs.items() if key not in ("logits", "embeddings", "deepstack")}
        results.append(_answer(model, inputs)["logits"].tolist())
    return results


def sizes(images, films):
    """What transformers makes of (height, width, least, most), and of (frames, height, width, least, most)."""

    return [
        [smart_resize(height, width, 32, *areas) for height, width, *areas in images],
        [resize_video(*shape, 2, 32, least, most) for *shape, least, most in films],
    ]


def several(calls):
    return [globals()[function](**arguments) for function, arguments in calls]


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(globals()[sys.argv[1]](**json.load(sys.stdin))))
