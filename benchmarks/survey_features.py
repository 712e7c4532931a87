"""The work that benchmarks/survey.py times. Each feature takes a `Bench` and a size, and returns a `Job`."""

import io
import itertools
import json
import math
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
from PIL import Image

import moejax
from moejax.data.tokens import CONTEXT
from moejax.kernels.check.limits import Limits, measure_limits
from moejax.runs.inputs import data_named
from moejax.text import template_worker
from tests.support.media_files import image_file, picture
from tests.support.multimodal import write_multimodal

LIST_OF_WORDS = {"type": "array", "items": {"type": "string", "maxLength": 12}, "minItems": 1000}
_GROUP = 8
_FLOAT_COST = 4  # a vector has a quarter as many floats as bytes
_LAYERS_TO_QUANTIZE = 2  # of the 24, or calibrating at the large size would take half an hour


class Job(NamedTuple):
    run: Callable[[], Any]
    limit: Callable[[], float]  # the seconds that the machine, or a plain library, needs for the same work


def seconds_of(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


@dataclass
class Bench:
    """Granite's files and a text. The limits are worked out from the model's sizes and the machine's measured rates."""

    folder: Path
    _outputs = itertools.count()

    @property
    def model_file(self) -> Path:
        return self.folder / "Q4_K_M.gguf"

    def prepare(self) -> None:
        if (self.folder / "vl").exists():
            return
        moejax.quantize("granite", self.model_file, "Q4_K_M")
        self.lm.save(self.folder / "saved")
        self.lm.save(self.folder / "safetensors", "safetensors")
        floats = moejax.load("granite")
        later = [name for name in floats.types if name.startswith("blk.")]
        later = [name for name in later if int(name.split(".")[1]) >= _LAYERS_TO_QUANTIZE]
        floats.replace(dict.fromkeys(later)).save(self.folder / "shallow.gguf")
        write_multimodal(self.folder / "vl")

    def output(self, suffix: str = "") -> Path:
        (scratch := self.folder / "scratch").mkdir(exist_ok=True)
        return scratch / f"{next(self._outputs)}{suffix}"

    @cached_property
    def lm(self) -> moejax.LanguageModel:
        return moejax.load(self.model_file)

    def ids(self, count: int) -> list[int]:
        return self.lm.tokenizer.encode(str(data_named("sample:train")))[:count]

    def text(self, count: int) -> str:
        return self.lm.tokenizer.decode(self.ids(count))

    @cached_property
    def _rates(self) -> Limits:
        return measure_limits(self.lm.model.runtime.kernels.target)

    def step(self, tokens: int, scored: float = 0, context: float = 0, sequences: int = 1) -> float:
        """One pass: the longer of its arithmetic at the peak, and of reading the weights and the cache that it uses.

        `scored` is the share of tokens that get logits, and `context` the mean number of keys that a token sees.
        """
        config = self.lm.config
        per_key = 2 * config.layer_count * config.head_size * context  # numbers, for each head
        operations = 2 * per_key * config.head_count * tokens * _FLOAT_COST
        read = 2 * per_key * config.key_head_count * sequences
        for (layer, _), weight in self.lm.model.weights().items():
            share = config.experts_per_token / weight.shape[0] if len(weight.shape) == 3 else 1
            operations += 2 * share * math.prod(weight.shape) * tokens * (scored if layer is None else 1)
            read += (1 - (1 - share) ** tokens) * sum(array.nbytes for array in jax.tree.leaves(weight))
        return max(operations / self._rates.operations, read / self._rates.bytes)

    def in_chunks(self, tokens: int, scored: float = 0) -> float:
        return self.step(tokens, scored, min(tokens, CONTEXT) / 2)

    def decoding(self, tokens: int, sequences: int = 1) -> float:
        return tokens * self.step(sequences, 1, tokens / 2, sequences)

    def starting(self) -> float:
        """What any process needs that runs this model in JAX."""
        importing = [sys.executable, "-c", "from flax import nnx"]
        return seconds_of(lambda: subprocess.check_call(importing)) + self.copying(self.model_file)

    def copying(self, path: Path) -> float:
        """Into a new file. Like loading, that takes fresh memory."""
        copy = shutil.copytree if path.is_dir() else shutil.copy
        return seconds_of(lambda: str(copy(path, self.output())))


def _loading(name: str) -> Callable[[Bench, int], Job]:
    return lambda bench, _: Job(lambda: moejax.load(bench.folder / name), lambda: bench.copying(bench.folder / name))


def _saving(format: str, name: str) -> Callable[[Bench, int], Job]:
    def job(bench: Bench, _: int) -> Job:
        lm = bench.lm
        return Job(lambda: lm.save(bench.output(Path(name).suffix), format), lambda: bench.copying(bench.folder / name))

    return job


def _reading(call: Callable[[moejax.LanguageModel, list[int]], Any], scored: float) -> Callable[[Bench, int], Job]:
    """One pass over so many tokens, of which this share gets logits."""

    def job(bench: Bench, tokens: int) -> Job:
        ids = bench.ids(tokens)
        return Job(lambda: call(bench.lm, ids), lambda: bench.in_chunks(tokens, scored))

    return job


def _prefill(bench: Bench, tokens: int) -> Job:
    ids = bench.ids(tokens)
    return Job(lambda: bench.lm.generate(ids, max_tokens=1), lambda: bench.step(tokens, context=tokens / 2))


def _decoding(sequences: int = 1, **settings: Any) -> Callable[[Bench, int], Job]:
    def job(bench: Bench, tokens: int) -> Job:
        lm, own = bench.lm, {"ignore_eos": "schema" not in settings, "draft": None, "seed": 0} | settings
        return Job(
            lambda: lm.generate_batch(["Words:"], n=sequences, max_tokens=tokens, **own),
            lambda: bench.decoding(tokens, sequences),
        )

    return job


def _pruning(bench: Bench, _: int) -> Job:
    lm = bench.lm
    return Job(lambda: lm.prune(0.25), lambda: 0.75 * bench.copying(bench.model_file))


def _finetuning(bench: Bench, tokens: int) -> Job:
    """LoRA needs a pass forward and one back. So it is with DPO and GRPO, besides their reference and their samples."""
    ids = bench.ids(tokens)
    return Job(
        lambda: moejax.finetune(bench.lm, ids, epochs=1, checkpoint_dir=False), lambda: 2 * bench.in_chunks(tokens, 1)
    )


def _dpo(bench: Bench, tokens: int) -> Job:
    ids = bench.ids(tokens)
    thirds = [bench.lm.tokenizer.decode(ids[start : start + 16]) for start in range(0, tokens, 16)]
    pairs = [
        dict(zip(("prompt", "chosen", "rejected"), each, strict=True))
        for each in zip(*[iter(thirds)] * 3, strict=False)
    ]
    return Job(
        lambda: moejax.dpo(bench.lm, pairs, epochs=1, checkpoint_dir=False), lambda: 3 * bench.step(tokens, 2 / 3)
    )


def _grpo(bench: Bench, tokens: int) -> Job:
    lm, length = bench.lm, tokens // _GROUP
    settings = {"steps": 1, "accumulation": 1, "checkpoint_dir": False}
    return Job(
        lambda: moejax.grpo(lm, ["1, 2, 3, 4, 5,"], lambda _, reply: reply.logprobs.sum(), _GROUP, length, **settings),
        lambda: bench.decoding(length, _GROUP) + 2 * bench.step(tokens, 1),
    )


def _calibrating(bench: Bench, tokens: int) -> Job:
    """Beside the same preset without calibration."""
    source, ids = bench.folder / "shallow.gguf", bench.ids(tokens)
    return Job(
        lambda: moejax.quantize(source, bench.output(".gguf"), "Q4_K_M", calibration=ids, calibration_tokens=tokens),
        lambda: min(
            seconds_of(lambda: str(moejax.quantize(source, bench.output(".gguf"), "Q4_K_M"))) for _ in range(2)
        ),
    )


def _image(bench: Bench, pixels: int) -> Job:
    """Beside Pillow's decoding and resizing alone."""
    lm, side = moejax.load(bench.folder / "vl"), math.isqrt(pixels)
    data, shown = image_file(picture(side, side), "JPEG"), min(side, 1440)
    chat = [{"role": "user", "content": [{"type": "image", "image": data}]}]
    return Job(
        lambda: lm.prepare(chat), lambda: seconds_of(lambda: Image.open(io.BytesIO(data)).resize((shown + 8,) * 2).size)
    )


def _records(bench: Bench, count: int) -> Job:
    """Beside Jinja in this process and the tokenizer, for the prompt and for the whole, as TRL does it."""
    chats = [
        [{"role": "user", "content": f"Double {n}."}, {"role": "assistant", "content": f"{2 * n}"}]
        for n in range(count)
    ]
    (path := bench.output(".jsonl")).write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    lm, template = bench.lm, template_worker._compile(str(bench.lm.tokenizer._template.source))

    def plainly() -> None:
        for line in path.read_text().splitlines():
            chat = json.loads(line)["messages"]
            for messages in (chat[:1], chat):
                lm.tokenizer.encode(template.render(messages=messages))

    return Job(lambda: lm.batch(path, 512), lambda: seconds_of(plainly))


_WHOLE, _TOKENS, _NEW_TOKENS = (1,), (48, 1008, 10080), (8, 64, 640)
# Each with its sizes: small, usual, and ten times that.
FEATURES = {
    "load GGUF": (_loading("Q4_K_M.gguf"), _WHOLE),
    "load a folder": (_loading("saved"), _WHOLE),
    "load safetensors": (_loading("safetensors"), _WHOLE),
    "save GGUF": (_saving("gguf", "Q4_K_M.gguf"), _WHOLE),
    "save a folder": (_saving("orbax", "saved"), _WHOLE),
    "save safetensors": (_saving("safetensors", "safetensors"), _WHOLE),
    "prune": (_pruning, _WHOLE),
    "prefill": (_prefill, _TOKENS),
    "decode": (_decoding(), _NEW_TOKENS),
    "decode 16": (_decoding(16), _NEW_TOKENS),
    "decode 16, uncut": (_decoding(16, temperature=1.5, top_k=0, top_p=1), _NEW_TOKENS),
    "schema": (_decoding(schema=LIST_OF_WORDS), _NEW_TOKENS),
    "compare": (_reading(lambda lm, ids: moejax.compare(lm, None, ids, context=min(504, len(ids))), 0.5), _TOKENS),
    "statistics": (_reading(lambda lm, ids: moejax.expert_stats(lm, ids), 0), _TOKENS),
    "imatrix": (_reading(lambda lm, ids: moejax.imatrix(lm, ids, context=min(504, len(ids))), 0), _TOKENS),
    "trace": (_reading(lambda lm, ids: [each.ids for each in lm.traces(ids, ["residual"])], 1), _TOKENS),
    "finetune": (_finetuning, _TOKENS),
    "dpo": (_dpo, _TOKENS),
    "grpo": (_grpo, (48, 256, 2560)),
    "calibrate": (_calibrating, _TOKENS),
    "image": (_image, (100_000, 2_000_000, 20_000_000)),
    "chats": (_records, (10, 1000, 10_000)),
}
