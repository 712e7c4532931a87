"""Gives each of our parsers damaged inputs. It may accept one or raise `MoejaxError`, and may do nothing else.

    python -m tests.support.fuzzing [PARSER ...] [--cases 100] [--first 0]

It prints the first case of each kind of failure. To repeat one, give its parser, and its seed as --first.
"""

import contextlib
import io
import json
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from functools import cache, partial
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # a damaged path might read as a name on the hub

import cyclopts
import numpy as np
import psutil
import pydantic
import yaml

import moejax
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.imatrix_file import Entry
from moejax.checkpoints.mmproj import read_mmproj
from moejax.checkpoints.selection import parse_address
from moejax.cli.options import parse_mesh, parse_variables
from moejax.compress.budget import read_plan
from moejax.media.decoding import read_sound, read_video
from moejax.media.images import read_image
from moejax.parallel.cluster import Job, find_job
from moejax.runs.config import read_config
from moejax.server.protocol import ChatBody, with_inline_media
from moejax.sizes import parse_size
from moejax.text.grammar import Constraint, grammar_for
from moejax.text.message import assistant_turn
from moejax.training.stored_history import read_history
from tests.support import media_files, schemes
from tests.support.families import CONFIGS
from tests.support.folders import write_hugging_face
from tests.support.models import LOPSIDED, write_gguf
from tests.support.multimodal import write_multimodal
from tests.support.mutating import mutated_bytes, mutated_file, mutated_text, mutated_value
from tests.support.schemas import SCHEMAS

_MOST_SECONDS, _MOST_BYTES = 30, 2 << 30  # for one case
_ROOT = Path(__file__).parents[2]
_SAMPLES = _ROOT / "tests/samples"
_SMALL = LOPSIDED | {"num_hidden_layers": 1, "moe_intermediate_size": 256, "num_experts": 4}
_FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": ["integer", "null"]}}}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
_CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": "Yes", "reasoning_content": "Hm", "weight": 1},
]
_RECORDS = [
    {"messages": _CHAT, "system": "Be brief", "chat_template_kwargs": {"a": 1}},
    {"messages": [_CHAT[0], {"role": "assistant", "tool_calls": [_CALL]}], "tools": _TOOLS},
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
    {"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "attention_mask": [1, 1, 1]},
    {"instruction": "Add", "input": "1", "output": "2"},
    {"prompt": _CHAT[:1], "completion": "Yes"},
    {"text": "Some prose"},
]
_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
_REQUEST = {
    "messages": [{"role": "user", "content": [_IMAGE]}],
    "tools": _TOOLS, "tool_choice": _TOOLS[0], "stop": ["x"], "logit_bias": {"1": 2}, "chat_template_kwargs": {"a": 1},
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMAS[0]}},
}  # fmt: skip
_REPLIES = [
    '<think>\nHm\n</think>\n\nYes<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>',
    "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>",
]


@cache
def _model():
    return moejax.load(write_gguf(Path("small.gguf"), _SMALL), backend="reference")


def _files(read, path, *names):
    """Cases in which `path` is damaged, or one of these files within it."""
    files = [file for name in names for file in sorted(path.glob(name))] or [path]
    read(path)  # which shows that the input is good to begin with

    def case(rng):
        file = rng.choice(files)
        whole = file.read_bytes()
        file.write_bytes(mutated_file(rng, file))
        try:
            read(path)
        finally:
            file.write_bytes(whole)

    return case


def _values(read, mutated, *inputs):
    return lambda rng: read(mutated(rng, rng.choice(inputs)))


def _either(*cases):
    return lambda rng: rng.choice(cases)(rng)


def _sample(name):
    copy = shutil.copytree if (_SAMPLES / name).is_dir() else shutil.copy
    return Path(copy(_SAMPLES / name, name.replace("/", "-")))


def _open(path):
    checkpoint = open_checkpoint(path)
    checkpoint.outline.weight_bytes("cpu", moejax.parallel.Splits())
    if checkpoint.load_tokenizer:
        checkpoint.load_tokenizer().encode("Some text")
    if checkpoint.draft:
        checkpoint.draft.to_keep()
    checkpoint.encoders.to_keep()


def _families(format):
    for name, config in CONFIGS.items():
        path = Path(f"{name}.gguf" if format == "gguf" else name)
        moejax.init(config).save(path, format)
        yield _files(_open, path, *([] if format == "gguf" else ["config.json"]))


def _packed():
    for index, scheme in enumerate([schemes.mlx(), schemes.fp8(), schemes.gptq(), schemes.awq(), schemes.compressed()]):
        yield _files(_open, write_hugging_face(Path(f"packed-{index}"), _SMALL, scheme=scheme), "config.json")


def _exported():
    _model().save("exported", "safetensors")
    return _files(_open, Path("exported"), "*")


def _adapters():
    def read(path):
        moejax.load("small.gguf", adapter=path, backend="reference")

    adapted = _model().lora(2)
    adapted.save_adapter("adapter.gguf")
    adapted.save_adapter("peft", "peft")
    return _either(_files(read, Path("adapter.gguf")), _files(read, Path("peft"), "*"))


def _imatrix():
    moejax.Imatrix({"blk.0.attn_q.weight": Entry(np.ones((1, 8)), np.ones(1))}, 1, 8).save("imatrix.gguf")
    return _files(moejax.Imatrix.load, Path("imatrix.gguf"))


def _records():
    Path("data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in _RECORDS[2:]))
    return _either(_values(_model().batch, mutated_value, *_RECORDS), _files(_model().batch, Path("data.jsonl")))


def _configs():
    def read(config):
        return read_config(config | {"data": {"train": "sample:train", "test": "sample:test"}}, [])

    files = [Path(shutil.copy(_ROOT / "configs" / name, ".")) for name in ("prune_then_heal.yaml", "from_scratch.yaml")]
    loaded = [yaml.safe_load(file.read_text()) for file in files]
    return _either(
        *(_files(read_config, file) for file in files),
        _values(lambda config: isinstance(config, dict) and read(config), mutated_value, *loaded),
        _values(lambda text: read_config(files[0], [text]), mutated_text, "sweep.steps.prune.fraction=[0.1,0.2]"),
    )


def _history():
    read = partial(read_history, config=open_checkpoint(_SAMPLES / "v1/saved").config)
    return _files(read, _sample("v1/run/0-finetune/checkpoints/step_2"), "*.json", "*.npy")


def _predictions():
    lm, text = moejax.load(_SAMPLES / "v1/saved", backend="reference"), (_SAMPLES / "v1/text.txt").read_text()
    return _files(
        lambda path: moejax.compare(lm, None, text, context=16, cache=path), _sample("v2/reference_cache"), "*"
    )


def _read_request(body):
    with contextlib.suppress(pydantic.ValidationError):  # which the server answers with a 400
        request = ChatBody.model_validate(body)
        request.settings()
        for message in request.messages:
            with_inline_media(message)


def _media():
    def read_frames(file):
        video = read_video(file)
        return list(video.frames([0, video.frame_count - 1]))

    picture, sound = media_files.picture(40, 50), media_files.sound(0.2)
    files = {
        read_image: [media_files.image_file(picture, kind) for kind in ("PNG", "JPEG", "TIFF")],
        read_sound: [media_files.sound_file(sound), media_files.sound_file(sound, 16_000, "mp3", "mp3")],
        read_frames: [media_files.video_file(media_files.film(4))],
    }
    return _either(
        *(_values(lambda data, read=read: read(io.BytesIO(data)), mutated_bytes, *files[read]) for read in files)
    )


def _flags():
    slurm = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}
    return _either(
        _values(partial(parse_size, "size"), mutated_text, "7.5GiB"),
        _values(parse_mesh, mutated_text, "data=2,expert=4"),
        _values(lambda text: parse_variables([text]), mutated_text, 'a={"b": 1}'),
        _values(parse_address, mutated_text, "owner/name:Q4_K_M@main"),
        _values(lambda text: find_job(Job(), slurm | {"SLURM_STEP_NODELIST": text}), mutated_text, "node[01-04,7],b"),
        _values(lambda text: find_job(Job(text, 2, 0), {}), mutated_text, "127.0.0.1:1234"),
    )


# Each makes its good inputs in the working folder, and returns a function that runs one case.
PARSERS = {
    "gguf": lambda: _files(_open, _sample("v1/model.gguf")),
    "gguf-families": lambda: _either(*_families("gguf")),
    "mmproj": lambda: _files(read_mmproj, _sample("v1/mmproj-model.gguf")),
    "safetensors": _exported,
    "config-families": lambda: _either(*_families("safetensors")),
    "config-packed": lambda: _either(*_packed()),
    "config-media": lambda: _files(_open, write_multimodal(Path("omni"), "omni"), "*config.json"),
    "saved": lambda: _either(
        *(
            _files(_open, _sample(name), "moejax.json")
            for name in ("v1/saved", "v3/qwen4exp", "v3/gpt-oss", "v3/deepseek2")
        )
    ),
    "adapters": _adapters,
    "imatrix": _imatrix,
    "plan": lambda: _files(partial(read_plan, open_checkpoint(_SAMPLES / "v1/model.gguf")), _sample("v1/types.json")),
    "records": _records,
    "run-configs": _configs,
    "run-folders": lambda: _files(
        lambda path: str(moejax.RunResults.load(path)), _sample("v2/run"), "run.json", "*/result.json"
    ),
    "history": _history,
    "predictions": _predictions,
    "requests": lambda: _values(_read_request, mutated_value, _REQUEST),
    "schemas": lambda: _values(
        lambda schema: grammar_for(Constraint(schema, None, _TOOLS), _model().tokenizer, [1], True),
        mutated_value,
        *SCHEMAS,
    ),
    "replies": lambda: _values(
        lambda text: assistant_turn(text, False, _TOOLS, cut_off=False), mutated_text, *_REPLIES
    ),
    "media": _media,
    "flags": _flags,
}


class _TooSlow(BaseException):
    """Not an `Exception`, which a parser might catch."""


def _give_up(*_):
    raise _TooSlow


def _failure(case, seed):
    """The error, and the last line of ours that it came through. None if all went well."""
    held = psutil.Process().memory_info().data
    resource.setrlimit(resource.RLIMIT_DATA, (held + _MOST_BYTES, resource.RLIM_INFINITY))
    signal.alarm(_MOST_SECONDS)
    try:
        case(random.Random(seed))
    except moejax.MoejaxError:
        pass
    except (Exception, _TooSlow) as error:
        ours = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(str(_ROOT))]
        return f"{type(error).__name__} at {ours[-1].filename}:{ours[-1].lineno}", f"{error!r:.200}"
    finally:
        signal.alarm(0)
        resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    return None


def main(*parsers: str, cases: int = 100, first: int = 0):
    signal.signal(signal.SIGALRM, _give_up)
    warnings.simplefilter("ignore")
    seen = set()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in parsers or PARSERS:
            case = PARSERS[name]()
            for seed in range(first, first + cases):
                if (failure := _failure(case, seed)) and failure[0] not in seen:
                    seen.add(failure[0])
                    print(f"{name}, seed {seed}: {': '.join(failure)}", flush=True)
    sys.exit(bool(seen))


if __name__ == "__main__":
    cyclopts.run(main)
