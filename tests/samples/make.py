"""Writes the samples of the newest formats, from those of version 1: python tests/samples/make.py tests/samples/v2.

The samples of a version that has been released are never made again. They stand for what users have stored.
"""

import sys
from pathlib import Path

import moejax

RUN = """\
model: {source: ../v1/saved, backend: cpu}
data: {text: ../v1/text.txt}
steps:
  - finetune: {data: text, steps: 2, lora_rank: 2, targets: [experts], sequence_length: 16, learning_rate: 0.05}
  - evaluate: {data: text, context: 16}
"""


def run_folder(home):
    """Its first step holds a fine-tuning's checkpoint."""
    (home / "run.yaml").write_text(RUN)
    moejax.run(home / "run.yaml", [f"output={home / 'run'}"])
    for path in home.glob("run/*/*.png"):
        path.unlink()
    for path in [home / "run/run.json", home / "run/config.yaml", *home.rglob("commit_success.txt")]:
        path.write_text(path.read_text().replace(str(home.parent), "/samples"))


def reference_cache(home):
    lm = moejax.load(home / "../v1/saved", backend="reference")
    moejax.compare(lm, lm, home / "../v1/text.txt", context=16, cache=home / "reference_cache")


def adapter(home):
    """With the record of its base."""
    moejax.load(home / "../v1/own_blocks").lora(rank=1, match="attn_k").save_adapter(home / "adapter.gguf")


if __name__ == "__main__":
    (folder := Path(sys.argv[1]).resolve()).mkdir()
    for make in (run_folder, reference_cache, adapter):
        make(folder)
