"""The texts, llama-quantize's files and llama.cpp's scores for `benchmarks.calibration`. What exists is kept."""

import json
import os
import re
import sysconfig
from pathlib import Path

import numpy as np

import moejax
from moejax.checkpoints import open_checkpoint
from tests.support.peers import llama_cpp

CONTEXT, TEST_CHUNKS, KINDS = 512, 16, ("prose", "code")
CALIBRATION_CHUNKS = {"prose": 40, "code": 24}
_OPTIONS = "-c", CONTEXT, "-b", CONTEXT, "-t", os.cpu_count()


def _passages(documents: list[str], count: int) -> str:
    """A chunk's worth from the middle of each of `count` documents, and a little more for tokens that merge."""
    tokenizer = open_checkpoint("granite").load_tokenizer()
    long = [text for text in documents if len(text) > 8000]
    chosen = (long[at] for at in np.linspace(0, len(long) - 1, count, dtype=int))
    return "".join(tokenizer.decode(tokenizer.encode(text[len(text) // 4 :][:6000])[: CONTEXT + 2]) for text in chosen)


def write_texts(folder: Path, wikitext: Path) -> None:
    """Articles of WikiText-2 and modules of Python's library. No document is in both parts."""
    valid, test = (re.split(r"\n = [^=]", (wikitext / f"wiki.{part}.txt").read_text()) for part in ("valid", "test"))
    modules = [path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))]
    for kind, (seen, unseen) in zip(KINDS, [(valid, test), (modules[::2], modules[1::2])], strict=True):
        (folder / f"calibration-{kind}.txt").write_text(_passages(seen, CALIBRATION_CHUNKS[kind]))
        (folder / f"test-{kind}.txt").write_text(_passages(unseen, TEST_CHUNKS))


def floats(folder: Path) -> Path:
    if not (path := folder / "bf16.gguf").exists():
        moejax.quantize("granite", path, "BF16")
    return path


def imatrix(folder: Path, kinds: tuple[str, ...]) -> Path:
    if (path := folder / f"imatrix-{'-'.join(kinds)}.gguf").exists():
        return path
    if len(kinds) == 1:
        text = folder / f"calibration-{kinds[0]}.txt"
        llama_cpp("llama-imatrix", "-m", floats(folder), "-f", text, "-o", path, "--no-ppl", *_OPTIONS)
    else:
        first, second = (moejax.Imatrix.load(imatrix(folder, (kind,))) for kind in kinds)
        (first + second).save(path)
    return path


def _divergence(folder: Path, model: Path, kind: str) -> list[float]:
    """The mean, and its standard error."""
    logits, text = folder / f"{kind}.logits", folder / f"test-{kind}.txt"
    options = "-f", text, "--chunks", TEST_CHUNKS, "--kl-divergence-base", logits, *_OPTIONS
    if not logits.exists():
        llama_cpp("llama-perplexity", "-m", floats(folder), *options)
    log = llama_cpp("llama-perplexity", "-m", model, "--kl-divergence", "--no-repack", *options)  # a VM may bar AMX
    return list(map(float, re.search(r"Mean +KLD: +(\S+) ± +(\S+)", log).groups()))


def score(folder: Path, model: Path) -> dict:
    found = {"bytes": model.stat().st_size} | {kind: _divergence(folder, model, kind) for kind in KINDS}
    model.with_suffix(".json").write_text(json.dumps(found))
    model.unlink()
    return found


def baseline(folder: Path, preset: str, kinds: tuple[str, ...] = KINDS) -> dict:
    model = folder / f"llama-quantize-{preset}-{'-'.join(kinds)}.gguf"
    if model.with_suffix(".json").exists():
        return json.loads(model.with_suffix(".json").read_text())
    llama_cpp("llama-quantize", "--imatrix", imatrix(folder, kinds), floats(folder), model, preset)
    return score(folder, model)
